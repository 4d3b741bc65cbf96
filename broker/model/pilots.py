"""Pilots: where they belong, the states they pass through, and how they end."""

from dataclasses import dataclass, field
from decimal import Decimal
from enum import StrEnum
from typing import NamedTuple


class State(StrEnum):
    """Every state counts toward `max_total`."""

    IN_DOUBT = "in_doubt"  # The broker's own word; a back end never reports it.
    IDLE = "idle"
    RUNNING = "running"
    HELD = "held"
    LEAVING = "leaving"  # Finished or removed, but still in the queue.
    UNKNOWN = "unknown"  # A state that the back end has no meaning for.


class Outcome(StrEnum):
    COMPLETED = "completed"
    FAILED = "failed"
    TIMED_OUT = "timed_out"
    PREEMPTED = "preempted"
    OUT_OF_MEMORY = "out_of_memory"
    REMOVED = "removed"
    UNKNOWN = "unknown"


class Place(NamedTuple):
    """Whose a pilot is and where it queues. Pilots are counted by place."""

    backend: str
    entry: str
    sub_entry: str
    client: str
    request: str = ""  # `Request.tag`


class Seen(NamedTuple):
    """One pilot as a listing shows it. Times are seconds since the epoch."""

    job_id: str
    place: Place
    batch: str  # Empty for a pilot that another factory submitted.
    state: State
    native_state: str = ""  # The queue's own word.
    submitted: float | None = None
    started: float | None = None  # Set only while it occupies a node: running or suspended.
    reason: str = ""  # Why it is held or waits, in the site's words.
    passing: bool = False  # Held for a fault that a release may cure.
    at_site: bool = False  # Forwarded to a site, so `state` may lag the truth.
    site_job_id: str = ""
    node: str = ""
    billing: Decimal | None = None  # Allocated billing units, else the requested ones.
    ended: bool = False  # Held, but its run at the site is over: a release would be a new submission.


@dataclass(frozen=True, slots=True)
class Ending:
    """A back end's record of a pilot that has left its queue."""

    outcome: Outcome
    started: float | None = None
    ended: float | None = None
    exit_code: int | None = None
    message: str = ""
    node: str = ""
    billing: Decimal | None = None
    by_operator: bool = False  # Removed with the queue's own command, and not by the site. It is not stored.
    cpu_time: float | None = None  # Seconds of user and system time of its last run, on all its cores.
    # The back end is to be asked again: its record, or its cpu time, is still to come.
    provisional: bool = field(default=False, compare=False)


@dataclass(frozen=True, slots=True)
class PilotRef:
    """Names one pilot to its back end. Queues reuse job ids; with the batch, it is unique."""

    job_id: str
    batch: str
    submitted: float
    # As last listed. A removal that spares started pilots also spares one that has reached its site since.
    at_site: bool = field(default=False, compare=False)


class Counts(NamedTuple):
    """`idle` includes `in_doubt`; `total` includes every state."""

    idle: int = 0
    running: int = 0
    held: int = 0
    in_doubt: int = 0
    total: int = 0
