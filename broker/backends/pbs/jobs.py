"""What PBS's records of jobs mean, and how its commands name jobs."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

from broker.backends import BackendError, Ending, Outcome, PilotRef, Place, Seen, State
from broker.backends.pbs.qstat import Record, amount, read_time

# A job or a whole array, as qsub and qselect print it.
JOB_ID = re.compile(r"^(\d+(?:\[\])?\.[\w.-]+)\s*$", re.MULTILINE)
_SUBJOB_ID = re.compile(r"(\d+)\[(\d+)\](.*)")

_STATES = {
    **dict.fromkeys("QWTM", State.IDLE),
    **dict.fromkeys("HSU", State.HELD),
    "R": State.RUNNING,
    "E": State.LEAVING,
}
_DELETED, _FINISHED = "91", "92"  # Substates.
_EXIT_STATUSES = {
    **dict.fromkeys((-26, -27), Outcome.OUT_OF_MEMORY),  # vmem, mem
    **dict.fromkeys((-28, -29), Outcome.TIMED_OUT),  # cput, walltime
}
_BY_SIGNAL = 256
NEVER_RAN = "it left the queue before it ran"
# What a waiting subjob shows of its array's comment, which says nothing of the subjob.
_NO_REASON = ("Job Array Began", "Subjob ")


def whole_id(job_id: str) -> str:
    """`12[3].server` becomes `12[].server`."""
    return _SUBJOB_ID.sub(r"\1[]\3", job_id)


def whole_ids(pilots: Iterable[PilotRef]) -> list[str]:
    """Each once, in the pilots' order."""
    return list(dict.fromkeys(whole_id(pilot.job_id) for pilot in pilots))


def number(job_id: str) -> str:
    """`12[3].server` becomes `12`."""
    return re.split(r"\D", job_id)[0]


def ranges(job_ids: Iterable[str]) -> Iterator[str]:
    """The same jobs, with consecutive subjobs as `12[3-9].server`."""
    arrays = defaultdict(set)
    for job_id in dict.fromkeys(job_ids):
        if subjob := _SUBJOB_ID.fullmatch(job_id):
            arrays[subjob[1], subjob[3]].add(int(subjob[2]))
        else:
            yield job_id
    for (number, server), indices in arrays.items():
        for _, run in groupby(enumerate(sorted(indices)), lambda pair: pair[1] - pair[0]):
            first, *more = (index for _, index in run)
            yield f"{number}[{first}-{more[-1]}]{server}" if more else f"{number}[{first}]{server}"


def has_finished(record: Record) -> bool:
    """A job that was moved keeps that state here, and the other server reports its end in the substate."""
    state = record.get("job_state")
    return state in ("F", "X") or (state == "M" and record.get("substate") == _FINISHED)


class Job(NamedTuple):
    """One pilot: a subjob, or a job that is not an array."""

    job_id: str
    place: Place
    batch: str
    record: Record
    whole: Record  # Its array's, or else its own.

    @property
    def state(self) -> str:
        """A subjob says that it is queued even if its array is held, or has moved to another server."""
        own, whole = self.record["job_state"], self.whole["job_state"]
        return whole if own == "Q" and whole in ("H", "W", "T", "M") else own

    @property
    def finished(self) -> bool:
        return has_finished(self.record) or has_finished(self.whole)

    @property
    def waits(self) -> bool:
        return self.state in ("Q", "W", "H", "M") and not self.finished

    def seen(self) -> Seen:
        on_node = self.state in ("R", "S", "U", "E")
        comment = self.record.get("comment", "")
        return Seen(
            *(self.job_id, self.place, self.batch, _STATES.get(self.state, State.UNKNOWN), self.state),
            submitted=read_time(self.whole.get("ctime")),
            started=read_time(self.record.get("stime")) if on_node else None,
            reason="" if on_node or comment.startswith(_NO_REASON) else comment,
            at_site=self.state == "M",
            node=self._node if on_node else "",
        )

    def ending(self) -> Ending | None:
        """None where PBS has no record of the run.

        It makes one up for a subjob that never ran or is forgotten, with its array's start and exit status.
        """
        record, comment = self.record, self.record.get("comment", "")
        deleted = record.get("substate") == _DELETED
        if not self._node:
            if record is not self.whole or self.state == "M":
                return None
            outcome = Outcome.REMOVED if deleted else Outcome.FAILED
            return Ending(outcome, ended=read_time(record.get("mtime")), message=comment or NEVER_RAN)
        text = record.get("Exit_status", "")
        status = int(text) if re.fullmatch(r"-?\d+", text) else None
        outcome = self._outcome(status, deleted)
        if status is None or status < 0:  # PBS's own codes.
            code, message = None, f"{comment} (Exit_status {text or 'unset'})".lstrip()
        else:
            code = status - _BY_SIGNAL + 128 if status > _BY_SIGNAL else status
            message = comment if deleted else ""
        return Ending(
            outcome,
            started=read_time(record.get("stime")),
            ended=read_time(record.get("obittime") or record.get("mtime")),
            exit_code=code,
            message=message,
            node=self._node,
            by_operator=f"terminated by {_owner(record)}@" in comment,
            cpu_time=amount(record.get("resources_used.cput")),
        )

    def _outcome(self, status: int | None, deleted: bool) -> Outcome:
        if deleted:
            preempted = "terminated by Scheduler@" in self.record.get("comment", "")
            return Outcome.PREEMPTED if preempted else Outcome.REMOVED
        if status is None or status == 0:
            return Outcome.FAILED if status is None else Outcome.COMPLETED
        # Older versions have no code for the wall time, and show only the signal.
        used, limit = (
            amount(self.record.get(f"{of}.walltime")) for of in ("resources_used", "Resource_List")
        )
        late = status > 0 and used and limit and used >= limit
        return Outcome.TIMED_OUT if late else _EXIT_STATUSES.get(status, Outcome.FAILED)

    @property
    def _node(self) -> str:
        """From `node1/0*4+node2/0`."""
        return self.record.get("exec_host", "").partition("/")[0]


def _owner(record: Record) -> str:
    return record["Job_Owner"].rpartition("@")[0]


def ours(
    found: Mapping[str, Record], user: str, read_tags: Callable[[str], tuple[Place, str] | None]
) -> Iterator[Job]:
    arrays_with_subjobs = {whole_id(job_id) for job_id in found if "[]" not in job_id}
    for job_id, record in found.items():
        whole = found.get(whole_id(job_id), {})
        if not all({"Job_Name", "Job_Owner", "job_state"} <= each.keys() for each in (record, whole)):
            raise BackendError(f"qstat: the record of {job_id} cannot be read")
        # A site's hook may rename a job, but qsub's arguments stay as they were.
        names = [whole["Job_Name"], *re.findall(r"(?:^| )-N (\S+)", whole.get("Submit_arguments", ""))]
        if _owner(whole) != user or not (tagged := next(filter(None, map(read_tags, names)), None)):
            continue
        if "[]" not in job_id:
            yield Job(job_id, *tagged, record, whole)
        elif job_id not in arrays_with_subjobs and not has_finished(record):
            raise BackendError(f"qstat: the subjobs of {job_id} are missing")
