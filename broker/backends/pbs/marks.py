"""The two marks beside a pilot's output.

`ID.stop` is a folder that the broker makes before it deletes a waiting pilot. A script that finds it starts
no pilot. That makes qdel safe: it takes no condition, and a scheduler in mid-cycle starts even a held job.

`ID.run` is a file in which the script notes its start and its end, for servers that keep no history.
"""

import re
import signal
from collections.abc import Iterable
from typing import Any

from broker.backends import ClusterBackend, Command, Ending, Outcome, PilotRef, chunks

PREAMBLE = (
    "PILOT_JOB_ID=$PBS_JOBID",
    """log=$batch/logs/$(echo "$PBS_JOBID" | tr '[' _ | tr -d ']')""",
    '[ ! -d "$log.stop" ] || exit 0',
    'echo "started $(date +%s) $(uname -n)" >"$log.run"',
    'exec 9>&2 >>"$log.out" 2>>"$log.err"',
)
RUN = (
    # Before PBS stops a job that is over a limit, it names the limit in the job's spooled standard error.
    r"limit() { [ -f /dev/fd/9 ] && sed -n 's/.*PBS: job killed: \(.\{1,100\}\).*/\1/p' /dev/fd/9; }",
    'note() { echo "$1 $(date +%s) $status $(limit | tail -n 1)" >>"$log.run" || true; }',
    "status=0 how=ended",
    # PBS signals every process of a job. The shell acts on that only once the pilot has ended, which may be
    # too late, so a second one notes it at once.
    "(trap : TERM; sleep 99999999 || note stopped) 2>/dev/null &",
    "trap how=stopped TERM",
    '"$@" 9>&- || status=$?',
    "exec 2>/dev/null",
    "note $how",
    "kill -9 $! || true",
    'exit "$status"',
)

_LONGEST = 600
_AT_ONCE = 200
_RUN = re.compile(r"started (\d{1,12}) (\S*)\n(?:.*\n)?(ended|stopped) (\d{1,12}) (\d{1,3}) (.*)\n")
_LIMITS = {
    **dict.fromkeys(("walltime", "cput"), Outcome.TIMED_OUT),
    **dict.fromkeys(("mem", "vmem"), Outcome.OUT_OF_MEMORY),
}
_DELETED = "it was deleted or preempted; without job_history_enable, PBS does not say by whom"


class Marks:
    def __init__(self, backend: ClusterBackend[Any, Any]) -> None:
        self._login, self._work_dir = backend.login, backend.work_dir

    def _paths(self, pilots: Iterable[PilotRef], kind: str) -> dict[str, PilotRef]:
        return {self._work_dir.pilot_file(pilot, kind): pilot for pilot in pilots}

    async def stop(self, pilots: Iterable[PilotRef]) -> None:
        for some in chunks(list(self._paths(pilots, "stop")), _AT_ONCE):
            await self._login.output(Command(["mkdir", "-p", *some]))

    async def stopped(self, pilots: Iterable[PilotRef]) -> set[PilotRef]:
        by_path, found = self._paths(pilots, "stop"), set()
        for some in chunks(list(by_path), _AT_ONCE):
            call = Command(["find", *some, "-prune", "-type", "d"])
            found |= set((await self._login.output(call, ok=(0, 1))).splitlines())
        return {pilot for path, pilot in by_path.items() if path in found}

    async def runs(self, pilots: Iterable[PilotRef]) -> dict[PilotRef, str]:
        """The `ID.run` of those whose script has started."""
        by_path = self._paths(pilots, "run")
        texts = await self._work_dir.tails(list(by_path), _LONGEST)
        return {by_path[path]: text for path, text in texts.items()}


def ending(text: str) -> Ending | None:
    """From `ID.run`. None if the script did not get to note its end."""
    if not (match := _RUN.fullmatch(text)):
        return None
    started, node, ended, status, limit = int(match[1]), match[2], int(match[4]), int(match[5]), match[6]
    if limit:
        outcome = _LIMITS.get(limit.partition(" ")[0], Outcome.FAILED)
        return Ending(outcome, started, ended, message=limit, node=node)
    if match[3] == "stopped" or status == 128 + signal.SIGTERM:  # The pilot may get the signal first.
        return Ending(Outcome.REMOVED, started, ended, message=_DELETED, node=node)
    return Ending(Outcome.FAILED if status else Outcome.COMPLETED, started, ended, status, node=node)
