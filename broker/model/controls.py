"""What operators change while the daemon runs: limits, and whether a scope is open."""

from dataclasses import dataclass
from decimal import Decimal
from enum import StrEnum

from broker.model.scopes import Scope
from broker.model.units import format_time

IN_FILE = "the configuration"  # The `who` of a downtime that the file gives.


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

    def removes_running(self, now: float) -> bool:
        return self.remove_running or (self.deadline is not None and self.deadline <= now)


Control = Override | Closure


def signature(change: Control) -> str:
    """Who set it, until when, and why."""
    until = "" if change.until is None else f" until {format_time(change.until)}"
    return f"by {change.who}{until}" + (f": {change.reason}" if change.reason else "")
