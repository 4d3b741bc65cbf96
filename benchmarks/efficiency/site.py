"""A copy of the testbed that serves one run: its Slurm is the site, and its HTCondor the users' pool."""

import itertools
import os
import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

GRID = Path(__file__).resolve().parents[2] / "testbed" / "grid"
SCALE = 30  # One second here stands for this many in production.
PILOTS, PILOT_CORES, MEMORY_PER_CORE = 8, 4, 512  # The cluster has room for just these pilots.
PILOT_MINUTES = 48 * 60 // SCALE

# The testbed already negotiates at this scale. These would still hold a job or a pilot for seconds.
_SLURM_RULES = (
    f"NodeName=grid NodeAddr=127.0.0.1 CPUs={PILOTS * PILOT_CORES} RealMemory=64000",
    "SchedulerParameters=batch_sched_delay=0,sched_interval=2,bf_interval=1",
)
_CONDOR_RULES = (
    "SCHEDD_MIN_INTERVAL = 1",
    "NEGOTIATOR_MIN_INTERVAL = 1",
    "DEFAULT_USERLOG_FORMAT_OPTIONS = ISO_DATE UTC SUB_SECOND",
)
_SUBMIT = f"""
executable = /bin/sleep
transfer_executable = false
should_transfer_files = yes
arguments = $(seconds)
request_cpus = $(cores)
request_memory = $(cores) * {MEMORY_PER_CORE}
requirements = TARGET.IS_GLIDEIN
log = jobs.log
ulog_execute_attrs = GLIDEIN_Job_Id
queue cores, seconds from (
"""


def _run(*command, **options):
    """In a session of its own, so that Ctrl-C leaves no copy half made or half stopped."""
    done = subprocess.run(command, capture_output=True, text=True, start_new_session=True, **options)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed: {done.stderr or done.stdout}")
    return done.stdout


class Site:
    def __init__(self, folder, variables):
        self.folder, self.dir = folder, Path(variables["GRID_DIR"])
        self.collector = f"127.0.0.1:{variables['GRID_PORT']}"
        self.token, self.job_log = folder / "pool.token", folder / "jobs.log"
        self.environment = os.environ | variables
        self.path = f"{folder}/bin:{self.dir}/bin:{os.environ['PATH']}"

    def grid(self, *arguments, input=""):
        return _run(GRID, *arguments, input=input, env=self.environment, timeout=300)

    def write(self, name, content, mode=0o600):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        path.chmod(mode)
        shutil.chown(path, "pilot")
        return path

    def prepare(self, queue_wait):
        self.grid("rule", "slurm", *_SLURM_RULES)
        self.grid("rule", "condor", *_CONDOR_RULES)
        rights = ("-authz", "READ", "-authz", "ADVERTISE_STARTD", "-authz", "ADVERTISE_MASTER")
        self.write(self.token, self.grid("exec", "condor_token_create", "-identity", "pilot@grid", *rights))
        self.write(self.job_log, "")
        if queue_wait:
            command = f'exec {self.dir}/bin/sbatch --begin=now+{queue_wait} "$@"'
            self.write("bin/sbatch", f"#!/bin/sh\n{command}\n", 0o755)

    def submit(self, jobs):
        text = _SUBMIT + "".join(f"{job.cores}, {job.seconds}\n" for job in jobs) + ")\n"
        as_user = ("setpriv", "--reuid=pilot", "--regid=pilot", "--clear-groups", "env", "-C", self.folder)
        self.grid("exec", *as_user, "condor_submit", "-", input=text)

    def sacct(self):
        fields = "--format=JobID,Submit,Start,End"
        options = ("--allusers", "--allocations", "--array", "--noheader", "--parsable2", "-Snow-1day")
        return self.grid("exec", "SLURM_TIME_FORMAT=%s", "sacct", *options, fields)


def _claim_copy():
    """The first number that is free, so that other runs and the tests keep their copies."""
    copies = Path(os.environ.get("GRID_DIR", "/var/tmp/pilot-grid"), "copies")
    copies.mkdir(exist_ok=True)
    for number in itertools.count(1):
        copy, claim = copies / str(number), copies / f"{number}.claimed"
        with suppress(FileExistsError):
            if not copy.exists():
                claim.touch(exist_ok=False)
                break
    return copy


@contextmanager
def new_site(folder, queue_wait):
    """Stopping the copy ends its jobs and pilots too."""
    folder.mkdir()
    shutil.chown(folder, "pilot")
    copy = _claim_copy()
    try:
        site = Site(folder, dict(line.split("=", 1) for line in _run(GRID, "copy", copy.name).splitlines()))
        site.prepare(queue_wait)
        yield site
    finally:
        _run(GRID, "down", env=os.environ | {"GRID_DIR": str(copy)})
        _run("rm", "-rf", "--one-file-system", copy, f"{copy}.claimed")
