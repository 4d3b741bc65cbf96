"""What the answers of `bjobs -json` mean."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from broker.backends import BackendError, Ending, Outcome, Place, Seen, State
from broker.backends.cluster.tags import Tags

Record = Mapping[str, str]

FIELDS = (
    "jobid jobindex stat job_name exec_host pend_reason "
    "submit_time start_time finish_time run_time cpu_used exit_code exit_reason"
)
VARIABLES = {"TZ": "UTC0", "LSB_DISPLAY_YEAR": "Y"}  # bjobs prints times without a zone.

_STATES = {
    **dict.fromkeys(("PEND", "WAIT", "PROV"), State.IDLE),
    **dict.fromkeys(("RUN", "UNKWN"), State.RUNNING),
    **dict.fromkeys(("PSUSP", "USUSP", "SSUSP"), State.HELD),
}
_UNSTARTED = ("PEND", "WAIT", "PROV", "PSUSP")
_FINISHED = ("DONE", "EXIT", "ZOMBI")
_OUTCOMES = {
    "TERM_RUNLIMIT|run time limit": Outcome.TIMED_OUT,
    "TERM_MEMLIMIT|memory usage limit": Outcome.OUT_OF_MEMORY,
    "TERM_PREEMPT|after preemption": Outcome.PREEMPTED,
    "TERM_(FORCE_)?(OWNER|ADMIN)|killed by (owner|root|LSF admin)": Outcome.REMOVED,
}
_BY_OWNER = re.compile("TERM_(FORCE_)?OWNER|killed by owner")
_EMPTY = re.compile(r"^No (unfinished )?job found\s*$", re.MULTILINE)
_TIME = re.compile(r"([A-Z][a-z]{2}) +(\d+) (\d+):(\d+)(?::(\d+))?(?: (\d{4}))?")
_MONTHS = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec"


def records(stdout: str, stderr: str) -> Sequence[Record] | None:
    """None unless the answer is whole. Only the text can tell an empty queue from a failure."""
    start = re.search(r'\{\s*"COMMAND"', stdout)
    if start is None:
        return [] if _EMPTY.search(f"{stdout}\n{stderr}") else None
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        answer, _ = json.JSONDecoder(strict=False).raw_decode(stdout, start.start())
        found = [{key: str(value) for key, value in record.items()} for record in answer.get("RECORDS", ())]
        if len(found) == int(answer["JOBS"]):
            return found
    return None


class Job(NamedTuple):
    job_id: str
    place: Place
    batch: str
    record: Record

    @property
    def finished(self) -> bool:
        return self.record["STAT"] in _FINISHED

    @property
    def unstarted(self) -> bool:
        return self.record["STAT"] in _UNSTARTED

    def seen(self, now: float) -> Seen:
        state = self.record["STAT"]
        return Seen(
            *(self.job_id, self.place, self.batch, _STATES.get(state, State.UNKNOWN), state),
            submitted=self._time("SUBMIT_TIME", now),
            started=None if self.unstarted else self._time("START_TIME", now),
            reason=self.record.get("PEND_REASON", "").strip(" ;-"),
            node=self._node,
        )

    def ending(self, now: float) -> Ending:
        state, reason = self.record["STAT"], self.record.get("EXIT_REASON", "").strip(" -")
        code = self.record.get("EXIT_CODE", "")
        otherwise = Outcome.FAILED if state == "EXIT" else Outcome.UNKNOWN
        outcome = next((each for words, each in _OUTCOMES.items() if re.search(words, reason)), otherwise)
        started, ended = self._time("START_TIME", now), self._time("FINISH_TIME", now)
        if started and (seconds := self._duration("RUN_TIME")) is not None:
            ended = max(ended or 0, started + seconds)  # The times may be whole minutes.
        node, cpu_time = self._node, self._duration("CPU_USED")
        if state == "DONE":
            return Ending(Outcome.COMPLETED, started, ended, 0, node=node, cpu_time=cpu_time)
        exit_code, by_owner = int(code) if code.isdecimal() else None, bool(_BY_OWNER.search(reason))
        return Ending(
            outcome, started, ended, exit_code, reason, node, by_operator=by_owner, cpu_time=cpu_time
        )

    @property
    def _node(self) -> str:
        """From `4*node1` or `node1:node1`."""
        return self.record.get("EXEC_HOST", "").partition(":")[0].rpartition("*")[2].strip(" -")

    def _duration(self, key: str) -> float | None:
        """From `90.5 second(s)` or `00:01:30`."""
        match = re.match(r"(?:(\d+):(\d+):)?(\d+(?:\.\d+)?)(?: second|$)", self.record.get(key, ""))
        return match and int(match[1] or 0) * 3600 + int(match[2] or 0) * 60 + float(match[3])

    def _time(self, key: str, now: float) -> float | None:
        return read_time(self.record.get(key, ""), now)


def read_time(text: str, now: float) -> float | None:
    """A date without a year means the latest such date that is at most a day ahead."""
    if not (match := _TIME.match(text)):
        return None
    latest = now + 86400
    this_year = datetime.fromtimestamp(latest, UTC).year
    day, hour, minute, second, year = (int(part or 0) for part in match.groups()[1:])
    for each in [year] if year else [this_year, this_year - 1]:
        with suppress(ValueError):
            month = _MONTHS.split().index(match[1]) + 1
            if (time := datetime(each, month, day, hour, minute, second, tzinfo=UTC).timestamp()) <= latest:
                return time
    return None


def ours(found: Sequence[Record], tags: Tags) -> Iterator[Job]:
    for record in found:
        if not re.match(r"[1-9]", record.get("JOBID", "")) or not {"STAT", "JOB_NAME"} <= record.keys():
            raise BackendError(f"bjobs: a record cannot be read: {json.dumps(record)[:200]}")
        name = record["JOB_NAME"]
        if tagged := tags.read(name.partition("[")[0]):
            # Depending on the version and the site's settings, the index stands in one of three places.
            places = f"[{record.get('JOBINDEX')}] {record['JOBID']} {name}"
            index = re.search(r"\[[1-9]\d*\]", places)
            yield Job(record["JOBID"].partition("[")[0] + (index[0] if index else ""), *tagged, record)
