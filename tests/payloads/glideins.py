"""Glideins and their users' jobs, for tests."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from broker.backends.protocol import Batch
from broker.config.effective import Config, Entry
from broker.config.fields import Table
from broker.config.tables import BrokerSettings, Limits, PilotSettings
from broker.model.pilots import Place
from broker.payloads.glidein import GlideinPayload
from tests.grid import TOOL

PLACE = Place("cluster", "north", "default", "astro")
ON_LOOPBACK = {"NETWORK_INTERFACE": "127.0.0.1", "BIND_ALL_INTERFACES": False, "ENABLE_IPV6": False}
_SUBMIT = """
import sys, htcondor2
location = htcondor2.Collector().locate(htcondor2.DaemonType.Schedd, sys.argv[1])
for description in sys.stdin.read().split("\\n\\n"):
    htcondor2.Schedd(location).submit(htcondor2.Submit(description))
"""


def batch_of(
    folder, glidein, *, name="site-a", attributes=None, place=PLACE, batch_id="0" * 16, interval=30, **shape
):
    entry = Entry(place.entry, Limits(), {}, attributes=attributes or {})
    config = Config(
        Path("broker.toml"),
        BrokerSettings(name=name, state_dir=folder, interval=f"{interval}s"),
        entries={entry.name: entry},
    )
    pilot = PilotSettings.model_validate({"glidein": glidein, **shape})
    return GlideinPayload().build(Batch(batch_id, place, 1, Path(), pilot, Table()), config, None)


def write_token(grid, folder, lifetime=None):
    """With no more rights than the docs ask for. It replaces an earlier one by a rename."""
    words = [word for right in ("READ", "ADVERTISE_STARTD", "ADVERTISE_MASTER") for word in ("-authz", right)]
    words += ["-lifetime", lifetime] if lifetime else []
    path = folder / "new.token"
    path.write_text(grid.run("condor_token_create", "-identity", "pilot@grid", *words))
    shutil.chown(path, "pilot")
    path.chmod(0o600)
    return path.replace(folder / "pool.token")


class User:
    """Submits jobs that only a glidein of one broker can run."""

    def __init__(self, grid, folder, broker_name, schedd="factory@grid"):
        self.grid, self.folder, self.broker_name, self.schedd = grid, folder, broker_name, schedd
        self.constraint = f'ForBroker == "{broker_name}"'

    def submit(self, *arguments, **keys):
        """With the grid's own condor_submit."""
        text = self.description(*arguments, **keys)
        self.grid.run("condor_submit", "-name", self.schedd, "-", user="pilot", input=text)

    def submit_with_bindings(self, *descriptions):
        """They are newer than the grid's HTCondor, and add other requirements."""
        command = [TOOL, "as-pilot", sys.executable, "-c", _SUBMIT, self.schedd]
        subprocess.run(command, input="\n".join(descriptions), text=True, cwd=self.folder, check=True)

    def description(self, count=1, *, script="true", requirements="true", **keys):
        description = {
            "executable": "/bin/sh",
            "arguments": f"\"-c '{script}'\"",
            "transfer_executable": "false",
            "should_transfer_files": "yes",
            "initialdir": self.folder,
            "output": "out.$(Cluster).$(Process)",
            "request_memory": 100,
            "requirements": f"TARGET.GLIDEIN_Factory == MY.ForBroker && ({requirements})",
            "MY.ForBroker": f'"{self.broker_name}"',
            **keys,
        }
        return "".join(f"{key} = {value}\n" for key, value in description.items()) + f"queue {count}\n"

    def statuses(self):
        query = ("-name", self.schedd, "-allusers", "-constraint", self.constraint, "-af", "JobStatus")
        return [int(status) for status in self.grid.run("condor_q", *query).split()]

    def history(self, *attributes):
        return self._ads(["condor_history"], attributes)

    def queue(self, *attributes):
        return self._ads(["condor_q", "-allusers"], attributes)

    def _ads(self, command, attributes):
        query = "-name", self.schedd, "-constraint", self.constraint, "-attributes", ",".join(attributes)
        return json.loads(self.grid.run(*command, "-json", *query) or "[]")

    def outputs(self):
        return [text for path in sorted(self.folder.glob("out.*")) if (text := path.read_text())]

    def slots(self):
        query = ("-json", "-constraint", f'GLIDEIN_Factory == "{self.broker_name}"')
        return json.loads(self.grid.run("condor_status", *query) or "[]")

    def slots_with_policy(self):
        """On a busy node, a slot's first ad may lack it."""
        return [ad for ad in self.slots() if "GLIDEIN_ToRetire" in ad]

    def remove_jobs(self):
        self.grid.run("condor_rm", "-name", self.schedd, "-constraint", self.constraint, check=False)
