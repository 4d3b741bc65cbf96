"""What operators change while the daemon runs: limits, and whether a scope is open."""

from dataclasses import dataclass, fields
from decimal import Decimal
from enum import StrEnum
from math import inf

from broker.model.recurrence import Recurrence
from broker.model.scopes import Scope
from broker.model.units import format_time

IN_FILE = "the configuration"  # The `who` of a downtime or a recurring limit that the file gives.


@dataclass(frozen=True, slots=True)
class Override:
    """Replaces one limit of the file. A value of None lifts the limit."""

    scope: Scope
    key: str  # One of `OVERRIDE_KEYS`.
    value: Decimal | None
    who: str
    at: float
    until: float | None = None
    reason: str = ""
    every: Recurrence | None = None  # It binds only in these windows.


class ClosureKind(StrEnum):
    PAUSE = "pause"
    DRAIN = "drain"
    DOWNTIME = "downtime"


@dataclass(frozen=True, slots=True)
class Closure:
    """Stops submission in a scope from `start` until `until`, or for good."""

    scope: Scope
    kind: ClosureKind
    who: str
    start: float
    until: float | None = None
    reason: str = ""
    drain_ahead: bool = False  # A downtime also holds back and retires pilots that would run into it.
    remove_running: bool = False  # A drain also removes pilots that have started.
    retire: bool = False  # A drain also tells glideins to start no payload, and to leave after the last.
    deadline: float | None = None  # When a drain that retires removes what still runs.
    every: Recurrence | None = None  # A downtime closes only these windows between `start` and `until`.
    skipped: float | None = None  # The end of the window, or announced downtime, that an operator has opened.
    announcement: str | None = None  # For a downtime from a feed: the feed's type, and its id there.
    overruled_by: str | None = None  # Who has opened that downtime until `skipped`.

    def removes_running(self, now: float) -> bool:
        return self.remove_running or (self.deadline is not None and self.deadline <= now)

    def occurrence(self, now: float) -> "Occurrence | None":
        """The one that closes the scope now, or else the next."""
        start, until = self.start, self.until
        if self.every:
            window = self.every.window(max(now, start))
            if min(window.end, end_of(self)) == self.skipped:
                window = self.every.window(window.end)
            start, until = max(start, window.start), min(window.end, end_of(self))
        elif self.skipped is not None:
            start = max(start, self.skipped)
        if until is not None and (until <= now or (until <= start and (self.every or self.skipped))):
            return None
        own = {name: getattr(self, name) for name in _CLOSURE_FIELDS}
        own.update(start=start, until=until)
        return Occurrence(**own, closure=self, active=start <= now)


_CLOSURE_FIELDS = [field.name for field in fields(Closure)]


@dataclass(frozen=True, slots=True, kw_only=True)
class Occurrence(Closure):
    """One unbroken period of a closure. Readers get these, so they need not know whether it recurs."""

    closure: Closure
    active: bool

    @property
    def series_until(self) -> float | None:
        return self.closure.until if self.every else None


@dataclass(frozen=True, slots=True)
class Announcement:
    """A feed's word that one compute service is down. One downtime may have several, with one `id`."""

    id: str
    host: str
    resource: str  # Topology's name for the service.
    site: str  # GOCDB's name for the site that runs it.
    start: float
    until: float
    text: str


Control = Override | Closure


def end_of(change: Control) -> float:
    return inf if change.until is None else change.until


def signature(change: Control) -> str:
    """Who set it, until when, and why."""
    until = "" if change.until is None else f" until {format_time(change.until)}"
    every = f" (every {change.every})" if change.every else ""
    return f"by {change.who}{until}{every}" + (f": {change.reason}" if change.reason else "")
