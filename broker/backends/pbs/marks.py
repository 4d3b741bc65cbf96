"""The mark that each pilot's script leaves beside its output, as `ID.run`.

qdel takes no condition, and a scheduler in mid-cycle starts even a job that has just been held. So the mark
decides who was first. The script makes it a file before it starts the pilot; the broker makes it a folder
before it deletes the job; and neither can replace the other's.

The file also says how the pilot ended, for servers that keep no history.
"""

import re
import signal
from collections.abc import Sequence

from broker.backends import BackendError, Command, Ending, Login, Outcome, chunks

PREAMBLE = (
    "PILOT_JOB_ID=$PBS_JOBID",
    """log=$batch/logs/$(echo "$PBS_JOBID" | tr '[' _ | tr -d ']')""",
    'echo "started $(date +%s) $(uname -n)" >"$log.run" || { [ -d "$log.run" ]; exit; }',
    'exec >>"$log.out" 2>>"$log.err"',
)
# PBS signals every process of a job, so the script need not pass the signal on.
RUN = (
    "status=0 how=ended",
    "trap how=stopped TERM",
    '"$@" || status=$?',
    'echo "$how $(date +%s) $status" >>"$log.run" || true',
    'exit "$status"',
)
LONGEST = 400

_AT_ONCE = 200
_MARK = re.compile(r"started (\d{1,12}) (\S*)\n(ended|stopped) (\d{1,12}) (\d{1,3})\n")


def name(job_id: str) -> str:
    return job_id.replace("[", "_").replace("]", "") + ".run"


async def withdraw(login: Login, paths: Sequence[str]) -> list[str]:
    """Keep these marks' pilots from ever starting. Those that were faster are left out."""
    withdrawn = []
    for some in chunks(paths, _AT_ONCE):
        call = Command(["mkdir", "-p", *some])
        made = await login.run(call)  # It fails for each pilot that was faster.
        try:
            withdrawn += await folders(login, some, all_exist=True)
        except BackendError as error:
            raise BackendError(login.explain(call, made) if made.status else str(error)) from None
    return withdrawn


async def folders(login: Login, paths: Sequence[str], *, all_exist: bool = False) -> list[str]:
    found = set()
    for some in chunks(paths, _AT_ONCE):
        call = Command(["find", *some, "-prune", "-type", "d"])
        found |= set((await login.output(call, ok=(0,) if all_exist else (0, 1))).splitlines())
    return [path for path in paths if path in found]


def ending(text: str) -> Ending | None:
    """None if the script did not get to write its last line."""
    if not (match := _MARK.fullmatch(text)):
        return None
    started, node, ended, status = int(match[1]), match[2], int(match[4]), int(match[5])
    if match[3] == "stopped" or status == 128 + signal.SIGTERM:  # The pilot may get the signal first.
        message = "PBS stopped it, and has no record that says why"
        return Ending(Outcome.UNKNOWN, started, ended, message=message, node=node)
    return Ending(Outcome.FAILED if status else Outcome.COMPLETED, started, ended, status, node=node)
