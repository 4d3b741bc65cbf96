"""The columns that reports use, and how a cell of each is read. A bad cell raises ValueError."""

import re
from collections.abc import Callable
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, NamedTuple

from broker.model.pilots import Outcome
from broker.model.units import parse_size, parse_slurm_duration

# A job, an array's task or pending range, or a heterogeneous component; then perhaps a step.
JOB_ID = r" *\d+(?:_\d+|_\[[^\]\n]*\]?|\+\d+)?(?:\.[\w+-]*)? *"

_OUTCOMES = {
    "COMPLETED": Outcome.COMPLETED,
    "TIMEOUT": Outcome.TIMED_OUT,
    "OUT_OF_MEMORY": Outcome.OUT_OF_MEMORY,
    **dict.fromkeys(("FAILED", "NODE_FAIL", "BOOT_FAIL", "DEADLINE"), Outcome.FAILED),
    **dict.fromkeys(("PREEMPTED", "REQUEUED"), Outcome.PREEMPTED),
    **dict.fromkeys(("CANCELLED", "REVOKED"), Outcome.REMOVED),
    **dict.fromkeys(("PENDING", "RUNNING", "SUSPENDED", "RESIZING"), None),
}
_NUMBER = re.compile(r"(\d{1,15}(?:\.\d+)?)([KM]?)", re.ASCII)
_CPU_TIME = re.compile(r"\d\d:\d\d\.\d\d\d", re.ASCII).fullmatch
_WHOLE_DURATION = re.compile(r"(\d+-)?\d+:\d\d(:\d\d(\.\d+)?|\.\d\d\d)", re.ASCII).fullmatch
# Lookup tables for the two halves of a duration, which are far faster than parsing.
_TAILS = {f":{second // 60:02}:{second % 60:02}": second for second in range(3600)}
_HEADS = {f"{hour // 24}-{hour % 24:02}".removeprefix("0-"): hour * 3600 for hour in range(24 * 400)}


class Truncated(ValueError):
    """Fixed-width output ends a value that does not fit with a plus sign."""


class Tres(NamedTuple):
    billing: Decimal | None = None
    cpus: int | None = None
    cut: bool = False  # Truncated before its billing.


def _untruncated(text: str) -> str:
    text = text.strip()
    if text.endswith("+"):
        raise Truncated
    return text


def job_id(text: str) -> str:
    if re.fullmatch(JOB_ID, text, re.ASCII):
        return text.strip()
    _untruncated(text)
    raise ValueError("is not a job id")


def duration(text: str) -> float | None:
    try:
        return _HEADS[text[:-6]] + _TAILS[text[-6:]]
    except KeyError:
        if _CPU_TIME(text):
            return int(text[:2]) * 60 + float(text[3:])
    text = _untruncated(text)
    try:
        parsed = parse_slurm_duration(text)
    except ValueError:
        raise ValueError("is not a duration such as 1-02:03:04") from None
    if parsed is None:
        return None
    if ":" not in text:
        raise ValueError("is not a duration such as 1-02:03:04; a column of numbers has a name ending in Raw")
    # 12:30, cut from 12:30:00, would be misread as minutes and seconds.
    if not _WHOLE_DURATION(text):
        raise ValueError(
            "is not a whole duration such as 01:02:03: the file is cut short, or was reformatted"
        )
    seconds = parsed.total_seconds()
    return seconds if parsed.microseconds else int(seconds)


def count(text: str) -> int | None:
    if text.isdecimal() and len(text) < 16:
        return int(text)
    text = _untruncated(text)
    if match := _NUMBER.fullmatch(text):
        number = Decimal(match[1]) * 1024 ** ("", "K", "M").index(match[2])
        # 1.000 is a thousand in some spreadsheets, and sacct never writes it.
        if match[2] or re.fullmatch(r"\d+(\.00?)?", text):
            return int(number)
    if text:
        raise ValueError("is not a whole number")
    return None


def minutes(text: str) -> float | None:
    number = count(text) if text.strip()[:1].isdigit() else duration(text)
    return None if number is None else number * 60


def timestamp(text: str) -> datetime | None:
    """Naive, since sacct writes no time zone."""
    try:
        if len(text) == 19 and (parsed := datetime.fromisoformat(text)).tzinfo is None:
            return parsed
        text = _untruncated(text)
        if text.lower() in ("", "unknown", "none"):
            return None
        if text.isdecimal() and len(text) in (9, 10):
            return datetime.fromtimestamp(int(text), UTC).replace(tzinfo=None)
        return datetime.fromisoformat(text).replace(tzinfo=None)
    except Truncated:
        raise
    except ValueError:
        raise ValueError("is not a time such as 2026-03-01T12:00:00; unset SLURM_TIME_FORMAT") from None


def outcome(text: str) -> Outcome | None:
    match = re.fullmatch(r"([A-Z_]*)(?: BY \d*)?(\+?)", text.strip().upper())
    if match is None:
        raise ValueError("is not a job state")
    word, cut = match.groups()
    states = [state for state in _OUTCOMES if (state.startswith(word) if cut else state == word)]
    if cut and len(states) != 1:
        raise Truncated
    return _OUTCOMES[states[0]] if states else Outcome.UNKNOWN


def size(text: str) -> int | None:
    text = _untruncated(text)
    try:
        return parse_size(f"{text}B" if text[-1:].isdigit() else text) if text else None
    except ValueError:
        raise ValueError("is not a size such as 512M") from None


def requested_memory(text: str) -> tuple[int | None, str]:
    """Bytes, and what they are for: each cpu (c), each node (n) or the whole job (empty)."""
    text = _untruncated(text)
    per = text[-1:] if text.endswith(("c", "n", "?")) else ""
    # Zero asks for all of a node's memory, however much that is.
    return size(text.removesuffix(per)) or None, per


def tres(text: str) -> Tres:
    items = text.strip().split(",")
    cut = items[-1].endswith("+")
    if cut:
        items.pop()
    found = dict(item.strip().partition("=")[::2] for item in items if item)
    if not all(found.values()):
        raise ValueError("is not a TRES list such as billing=4,cpu=2")
    billing, cpus = count(found.get("billing", "")), count(found.get("cpu", ""))
    return Tres(None, cpus, cut) if billing is None else Tres(Decimal(billing), cpus)


PARSERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("JobID", "JobIDRaw"), job_id),
    **dict.fromkeys(("User", "Partition", "Account", "Cluster", "NodeList", "ExitCode"), str.strip),
    **dict.fromkeys(("Elapsed", "Timelimit", "CPUTime", "TotalCPU"), duration),
    **dict.fromkeys(("ElapsedRaw", "CPUTimeRAW", "AllocCPUS", "NCPUS", "ReqCPUS", "NNodes", "NTasks"), count),
    **dict.fromkeys(("Submit", "Start", "End"), timestamp),
    **dict.fromkeys(("AllocTRES", "ReqTRES"), tres),
    "TimelimitRaw": minutes,
    "State": outcome,
    "ReqMem": requested_memory,
    "MaxRSS": size,
}
# sacct escapes nothing, so users' text in these columns can hold the delimiter or a line break.
FREE_TEXT = (
    *("JobName", "Comment", "AdminComment", "SystemComment", "SubmitLine", "Constraints"),
    *("WorkDir", "Extra", "Container", "StdIn", "StdOut", "StdErr", "WCKey"),
)
