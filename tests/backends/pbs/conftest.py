import marshal
import shutil
import subprocess
import sys

import pytest

from broker.backends import ClusterSettings
from broker.backends.pbs import PbsBackend, PbsOptions
from tests.backends.contract import Driver, Site
from tests.backends.pbs import standin


class StandIns:
    """PBS's commands in a folder that any account can use."""

    def __init__(self, folder):
        self.bin = folder
        (folder / "spool").mkdir(parents=True)
        (folder / "spool").chmod(0o777)
        (folder / "state").write_bytes(marshal.dumps(standin.FRESH))
        (folder / "state").chmod(0o666)
        shutil.copy(standin.__file__, folder)
        python = shutil.which("python3", path="/usr/bin") or sys.executable  # The tests' may be private.
        start = f"#!{python} -IS\nimport sys\nsys.path.insert(0, {str(folder)!r})\nimport standin\n"
        scripts = {
            name: f"{start}standin.main({name!r})" for name in ("qsub", "qselect", "qstat", "qdel", "qrls")
        }
        scripts["qrun"] = f"{start}with standin.Server() as pbs: pbs.start(sys.argv[1])"
        scripts["id"] = '#!/bin/sh\necho "${STANDIN_USER:-pilot}"'
        for name, script in scripts.items():
            (folder / name).write_text(f"{script}\n")
            (folder / name).chmod(0o755)

    def server(self):
        """Use it with `with`, to read or change the state."""
        return standin.Server(self.bin / "state")

    def change(self, job_id, **attributes):
        """`__` in a name stands for a dot."""
        with self.server() as pbs:
            pbs.jobs[job_id] |= {key.replace("__", "."): value for key, value in attributes.items()}

    def configure(self, queue=None, **attributes):
        with self.server() as pbs:
            record = pbs.queues.setdefault(queue, dict(pbs.queues["parked"])) if queue else pbs.settings
            record |= {key.replace("__", "."): value for key, value in attributes.items()}

    def run(self, name, *arguments, **variables):
        result = subprocess.run([self.bin / name, *arguments], env=variables, input=b"", capture_output=True)
        assert result.returncode == 0, result
        return result.stdout.decode().strip()


def site_with(**settings):
    return Site(PbsBackend, ClusterSettings(type="pbs", **settings), PbsOptions(), PbsOptions(queue="parked"))


@pytest.fixture
def pbs(scratch, monkeypatch):
    commands = StandIns(scratch / "pbs")
    monkeypatch.setenv("PATH", str(commands.bin), prepend=":")
    monkeypatch.setenv("TZ", "XYZ-9")
    return commands


@pytest.fixture
async def driver(pbs, scratch, broker_name):
    made = Driver(site_with(), broker_name, scratch / "state")
    yield made
    await made.backend.close()
