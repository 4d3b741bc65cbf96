"""A node of the grid that runs one glidein."""

import subprocess

import pytest

from broker.model.work import last_work, parse_work
from tests.grid import TOOL
from tests.payloads.glideins import ON_LOOPBACK, PLACE, batch_of, write_token


class Node:
    """Runs one glidein as a batch system would."""

    def __init__(self, grid, folder, broker_name):
        self.grid, self.folder, self.broker_name = grid, folder, broker_name
        self.token = write_token(grid, folder)
        self.scratch = folder / "local scratch"
        grid.run("mkdir", self.scratch, user="pilot")
        self.process = None

    def start(self, *, user="pilot", **keys):
        variables = [f"PILOT_FILES={self.folder}", "PILOT_JOB_ID=7_1", "_CONDOR_NUM_CPUS=99"]
        command = [TOOL, "exec", "runuser", "-u", user, "--", "env", *variables]
        command += ["sh", "-c", '"$0"; exit', self.write_script(**keys)]  # Else runuser would stop with it.
        with (self.folder / "stdout").open("w") as stdout, (self.folder / "stderr").open("w") as stderr:
            self.process = subprocess.Popen(command, stdout=stdout, stderr=stderr)
        return self

    def write_script(self, *, shape=None, setup=(), settings=None, interval=1, **keys):
        glidein = {
            "collector": self.grid.collector,
            "token_file": self.token,
            "setup": [f"echo $$ >{self.folder}/pid", f"export TMPDIR='{self.scratch}'", *setup],
            "settings": ON_LOOPBACK | (settings or {}),
            **keys,
        }
        batch = batch_of(self.folder, glidein, name=self.broker_name, interval=interval, **shape or {})
        script = self.folder / "glidein.sh"
        script.write_bytes(batch.generated[batch.executable])
        script.chmod(0o755)
        return script

    def signal(self, name):
        self.grid.run("kill", f"-{name}", (self.folder / "pid").read_text().strip(), check=False)

    def ending(self):
        """Its status and last words, once it has left nothing behind."""
        self.process.wait(timeout=150)
        self.stdout, self.stderr = ((self.folder / name).read_text() for name in ("stdout", "stderr"))
        work = parse_work(self.stdout.splitlines()[-1].removeprefix("pilot work: "))
        assert work == self.work()
        assert work.final
        assert work.busy + work.lost + work.startup + work.waiting + work.draining == pytest.approx(
            work.cpus * work.age
        )
        assert list(self.scratch.iterdir()) == []
        assert not (left := self.working_in(self.scratch)), left
        assert "eyJ" not in self.stdout + self.stderr
        return self.process.returncode, self.stderr.splitlines()[-1].removeprefix("glidein: ")

    def working_in(self, folder):
        """The processes whose directory is under it, as text."""
        each = "xargs -r -n 1 basename | xargs -r -n 1 ps -o pid=,stat=,args= -p"
        script = f"""find /proc/[0-9]*/cwd -lname "$0*" -printf '%h\\n' | {each}"""
        return self.grid.run("sh", "-c", script, folder, check=False)

    def work(self):
        return last_work((self.folder / "stdout").read_text())

    def order(self, job_id="7_1", **attributes):
        """As the broker sends it."""
        ad = {
            "MyType": '"DaemonMaster"',
            "Name": f'"{self.broker_name}"',
            "MyAddress": '"<127.0.0.1:1>"',
            "PilotOrderFor": f'"{self.broker_name}/{PLACE.backend}/{job_id}"',
            **attributes,
        }
        self._advertise("UPDATE_MASTER_AD", ad)

    def withdraw_order(self):
        name = f'"{self.broker_name}"'
        ad = {"MyType": '"Query"', "TargetType": '"DaemonMaster"', "Name": name}
        self._advertise("INVALIDATE_MASTER_ADS", ad | {"Requirements": f"TARGET.Name == {name}"})

    def _advertise(self, command, ad):
        text = "".join(f"{name} = {value}\n" for name, value in ad.items())
        self.grid.run("condor_advertise", command, "-", input=text)
