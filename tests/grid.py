"""The testbed as tests see it: a real HTCondor pool and Slurm cluster on loopback."""

import ctypes
import json
import os
import pwd
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
TOOL = ROOT / "testbed" / "grid"
WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))

_PR_SET_SECUREBITS, _NO_SETUID_FIXUP = 28, 4
_PR_CAP_AMBIENT, _RAISE, _CLEAR_ALL = 47, 2, 4
_CAP_DAC_READ_SEARCH = 2


def is_up():
    return os.getuid() == 0 and subprocess.run([TOOL, "env"], capture_output=True).returncode == 0


@contextmanager
def own_copy(number):
    """Starts a copy of the grid, which this process and its children use in its place."""
    place = subprocess.check_output([TOOL, "copy", str(number)], text=True)
    with pytest.MonkeyPatch.context() as patch:
        for line in place.splitlines():
            patch.setenv(*line.split("=", 1))
        try:
            yield
        finally:
            subprocess.run([TOOL, "down"], check=True)


class Grid:
    """Its commands run as root, also inside `as_pilot`."""

    def __init__(self):
        self.folder = Path(os.environ.get("GRID_DIR", "/var/tmp/pilot-grid"))
        self.account = pwd.getpwnam("pilot")
        self.environment = {
            "CONDOR_CONFIG": str(self.folder / "condor_config"),
            "PATH": f"{self.folder / 'bin'}:{os.environ['PATH']}",
        }
        self.collector = self.run("condor_config_val", "COLLECTOR_HOST").strip()
        self.ce = f"condor ce@grid {self.collector}"  # A `grid_resource`.

    def tool(self, *arguments, check=True, input=""):
        user = 0 if os.geteuid() else None  # Naming one makes Python copy this whole process with fork.
        done = subprocess.run(
            [TOOL, *map(str, arguments)], input=input, capture_output=True, text=True, user=user, timeout=120
        )
        assert not (check and done.returncode), f"{arguments} failed: {done.stdout}{done.stderr}"
        return done.stdout

    def run(self, *command, user="root", check=True, input=""):
        """The output of a command of the grid, which starts in /tmp."""
        become = () if user == "root" else ("runuser", "-u", user, "--")
        return self.tool("exec", "env", "-C", "/tmp", *become, *command, check=check, input=input)

    def condor_q(self, broker_name, *attributes, schedd="factory@grid"):
        """The jobs of any account that carry a broker's name, as dictionaries."""
        wanted = (
            "ClusterId ProcId JobStatus Owner GlideinEntryName GlideinSubEntry GlideinClient GlideinBatch"
        )
        return json.loads(
            self.run(
                *("condor_q", "-name", schedd, "-allusers", "-json"),
                *("-constraint", f'GlideinFactory == "{broker_name}"'),
                *("-attributes", ",".join([*wanted.split(), *attributes])),
            )
            or "[]"
        )

    def squeue(self, broker_name):
        """The live jobs of any account that have a broker's name in their name or comment."""
        keys = ("id", "state", "user", "reason", "name", "comment")
        lines = self.run("squeue", "--noheader", "--all", "--array", "--format=%i\t%T\t%u\t%r\t%j\t%k")
        jobs = [dict(zip(keys, line.split("\t"), strict=False)) for line in lines.splitlines()]
        return [job for job in jobs if broker_name in job.get("name", "") + job.get("comment", "")]

    @contextmanager
    def frozen(self, name):
        """Hangs factory, ce, parked or slurmctld."""
        self.tool("freeze", name)
        try:
            yield
        finally:
            self.tool("thaw", name)

    def slurm_rule(self, *lines, files=None):
        """Lines that win over slurm.conf, and programs or files for /etc/slurm, until the test ends."""
        for name, text in (files or {}).items():
            self.tool("rule", "slurm-file", name, input=text)
        self.tool("rule", "slurm", *lines)

    def account_rule(self, *limits):
        """Limits of sacctmgr on the account `pilot`, enforced until the test ends."""
        self.tool("rule", "account", *limits)

    def condor_rule(self, *lines):
        """Configuration of every HTCondor daemon until the test ends. `CE.` before a knob picks that one."""
        self.tool("rule", "condor", *lines)

    def restart_slurm_empty(self):
        """The queue is lost and job ids start again, from `FirstJobId`. Accounting remembers."""
        self.tool("rule", "forget")

    def remove_jobs(self, broker_name):
        """Of every broker whose name starts with this one."""
        tagged = f'substr(GlideinFactory, 0, {len(broker_name)}) == "{broker_name}"'
        for schedd in ("factory@grid", "ce@grid", "parked@grid"):
            self.run("condor_rm", "-name", schedd, "-constraint", tagged, check=False)
        # No gridmanager runs there to finish a removal.
        self.run("condor_rm", "-name", "parked@grid", "-forcex", "-constraint", tagged, check=False)
        if arrays := {job["id"].partition("_")[0] for job in self.squeue(broker_name)}:
            self.run("scancel", *arrays, check=False)

    @contextmanager
    def as_pilot(self):
        """Makes this process, its new files and its children the account's, as `grid as-pilot` does.

        Children may still read any file, since a checkout or its Python often lies under /root.
        """
        libc = ctypes.CDLL(None)
        header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert libc.capget(header, sets) == 0
        sets[2] |= 1 << _CAP_DAC_READ_SEARCH  # Inheritable.
        assert libc.capset(header, sets) == 0
        assert libc.prctl(_PR_SET_SECUREBITS, _NO_SETUID_FIXUP, 0, 0, 0) == 0
        assert libc.prctl(_PR_CAP_AMBIENT, _RAISE, _CAP_DAC_READ_SEARCH, 0, 0) == 0
        os.setresgid(self.account.pw_gid, self.account.pw_gid, 0)
        os.setresuid(self.account.pw_uid, self.account.pw_uid, 0)
        try:
            yield
        finally:
            os.setresuid(0, 0, 0)
            os.setresgid(0, 0, 0)
            libc.prctl(_PR_CAP_AMBIENT, _CLEAR_ALL, 0, 0, 0)
            libc.prctl(_PR_SET_SECUREBITS, 0, 0, 0, 0)
