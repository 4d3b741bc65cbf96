"""What the rows of `squeue` and `sacct` mean."""

import re
from dataclasses import replace
from decimal import Decimal
from typing import NamedTuple

from broker.model.pilots import Ending, Outcome, Place, Seen, State
from broker.model.units import parse_slurm_duration

OUTCOMES = {
    "COMPLETED": Outcome.COMPLETED,
    "TIMEOUT": Outcome.TIMED_OUT,
    "OUT_OF_MEMORY": Outcome.OUT_OF_MEMORY,
    "PREEMPTED": Outcome.PREEMPTED,
    "CANCELLED": Outcome.REMOVED,
    **dict.fromkeys(("FAILED", "NODE_FAIL", "BOOT_FAIL", "DEADLINE"), Outcome.FAILED),
}
_STATES = {
    **dict.fromkeys(("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "EXPEDITING"), State.IDLE),
    **dict.fromkeys(("RUNNING", "RESIZING", "SIGNALING"), State.RUNNING),
    **dict.fromkeys(("REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT", "SUSPENDED", "STOPPED"), State.HELD),
    **dict.fromkeys(("COMPLETING", "STAGE_OUT", "REVOKED"), State.LEAVING),
}
_ON_A_NODE = ("RUNNING", "RESIZING", "SIGNALING", "SUSPENDED", "STOPPED")
_HOLD = re.compile(r"JobHeld|JobHoldMaxRequeue|requeued[ _]in[ _]held[ _]state|requeued[ _]held")
_STEP = re.compile(r"[\d_+]+\.[^|]*\|(\w*)")
_IDS = re.compile(r"(\d+)_\[((?:\d+(?:-\d+(?::[1-9]\d*)?)?,?)+)(?:%\d+)?\]", re.ASCII)

END = "|.\n"  # Ends a row. The names of the account's other jobs can hold anything, even a line break.
SQUEUE_FORMAT = (
    "JobID:|,JobArrayID:|,State:|,SubmitTime:|,StartTime:|,NodeList:|,tres-alloc:|,Name:|,Reason:|."
)
SQUEUE_FORMAT_WITH_COMMENT = f"{SQUEUE_FORMAT.removesuffix('.')},Comment:|."
# These two give the same columns.
SACCT_FORMAT = "JobID,State,ExitCode,Start,End,NodeList,AllocTRES,UID,JobName,Comment"
# Only sacct has the cpu time, and only if it lists the steps too: a job's figure is their sum.
SACCT_FORMAT_WITH_CPU = f"TotalCPU,{SACCT_FORMAT}"
SQUEUE_ENDINGS_FORMAT = (
    "JobArrayID:|,State:|,exit_code:|,StartTime:|,EndTime:|,NodeList:|,tres-alloc:|,UserID:|,Name:|,Comment:|"
)


class Row(NamedTuple):
    """One of the controller's records: a job, an array's task, or its pending tasks together."""

    record: str
    ids: str
    state: str
    submitted: str
    started: str
    node: str
    tres: str
    name: str
    reason: str
    comment: str = ""

    def seen(self, place: Place, batch: str) -> Seen:
        """The pilot, with an empty job id: a row may stand for many tasks."""
        state, reason = _STATES.get(self.state, State.UNKNOWN), "" if self.reason == "None" else self.reason
        if self.state == "PENDING" and _HOLD.search(reason):
            state = State.HELD
        started = _time(self.started) if self.state in _ON_A_NODE else None
        return Seen(
            *("", place, batch, state, self.state, _time(self.submitted), started, reason),
            passing=state is State.HELD and "requeued" in reason,
            node=self.node,
            billing=_billing(self.tres),
        )


def job_ids(text: str) -> list[str] | None:
    """`7_[0-2,5]` is four tasks. None for a range that was cut short."""
    if "[" not in text:
        return [text]
    if not (match := _IDS.fullmatch(text)):
        return None
    spans = re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", match[2])
    return [
        f"{match[1]}_{index}"
        for first, last, step in spans
        for index in range(int(first), int(last or first) + 1, int(step or 1))
    ]


def endings(answer: str) -> dict[tuple[str, str], Ending]:
    """The final records in an answer of sacct or squeue, by job id and batch."""
    found: dict[tuple[str, str], Ending] = {}
    for line in answer.splitlines():
        if len(cells := line.split("|")) < len(SACCT_FORMAT.split(",")):
            continue
        ids, state, status, started, ended, node, tres, uid, *texts = cells
        word = state.partition(" ")[0]  # CANCELLED by 123
        if word in OUTCOMES:
            ran = bool(node) and not node.startswith("None")
            ending = Ending(
                OUTCOMES[word],
                started=_time(started) if ran else None,
                ended=_time(ended),
                exit_code=_exit_code(status) if ran else None,
                message="" if word in ("COMPLETED", "FAILED") else state,
                node=node if ran else "",
                billing=_billing(tres),
                by_operator=state == f"CANCELLED by {uid}",
            )
            batches = {text.rpartition("/")[2] for text in texts if "/" in text}
            found |= {(job_id, batch): ending for job_id in job_ids(ids) or () for batch in batches}
    return found


def endings_with_cpu_time(answer: str) -> dict[tuple[str, str], Ending]:
    """As `endings`, from sacct's jobs and steps. A job is left out until all its steps are closed."""
    found: dict[tuple[str, str], Ending] = {}
    latest: dict[tuple[str, str], Ending] = {}  # The job's steps follow it.
    for line in answer.splitlines():
        cpu_time, _, row = line.partition("|")
        if not (step := _STEP.match(row)):
            latest = {key: replace(end, cpu_time=_cpu_time(cpu_time)) for key, end in endings(row).items()}
            found |= latest
        elif step[1] == "RUNNING":
            for key in latest:
                found.pop(key, None)
    return found


def _cpu_time(text: str) -> float | None:
    """Without a JobAcctGatherType, every job has zero."""
    try:
        used = parse_slurm_duration(text)
    except ValueError:
        return None
    return used.total_seconds() if used else None


def _exit_code(status: str) -> int | None:
    if not (match := re.fullmatch(r"(\d+):(\d+)", status)):
        return None
    code, signal = map(int, match.groups())
    return 128 + signal if 0 < signal < 65 else code


def _time(text: str) -> float | None:
    return float(text) if text.isdecimal() else None


def _billing(tres: str) -> Decimal | None:
    match = re.search(r"(?:^|,)billing=(\d+)(?:,|$)", tres)
    return Decimal(match[1]) if match else None
