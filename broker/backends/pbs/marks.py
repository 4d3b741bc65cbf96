"""The mark that each pilot's script leaves beside its output, as `ID.run`.

qdel takes no condition, and a scheduler in mid-cycle starts even a job that has just been held. So the mark
decides who was first. The script makes it a file before it starts the pilot; the broker makes it a folder
before it deletes the job; and neither can replace the other's.

The file also says how the pilot ended, for servers that keep no history.
"""

import re

from broker.backends import Ending, Outcome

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

_MARK = re.compile(r"started (\d{1,12}) (\S*)\n(ended|stopped) (\d{1,12}) (\d{1,3})\n")


def name(job_id: str) -> str:
    return job_id.replace("[", "_").replace("]", "") + ".run"


def ending(recorded: Ending | None, mark: str | None) -> Ending | None:
    """From PBS's record and the mark's text, which is empty for a folder. Either may be missing."""
    if mark == "" and (recorded is None or recorded.outcome is not Outcome.FAILED):
        return Ending(Outcome.REMOVED, by_operator=True)  # Even if PBS started the script.
    if recorded or not (match := _MARK.fullmatch(mark or "")):
        return recorded
    started, node, ended, status = int(match[1]), match[2], int(match[4]), int(match[5])
    if match[3] == "stopped":
        message = "PBS stopped it, and has no record that says why"
        return Ending(Outcome.UNKNOWN, started, ended, message=message, node=node)
    return Ending(Outcome.FAILED if status else Outcome.COMPLETED, started, ended, status, node=node)
