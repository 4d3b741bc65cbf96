"""What the ledger writes to the store, and what it loads from the store."""

from dataclasses import dataclass, field
from typing import Any

from broker.model.records import AuditRecord, BatchRecord, Event, Pilot, Spend, SpendKey


@dataclass(slots=True)
class Changes:
    """Changes that are not stored yet. One transaction writes all of them or none."""

    batches: dict[str, BatchRecord] = field(default_factory=dict)
    pilots: dict[int, Pilot] = field(default_factory=dict)
    cancelled: set[int] = field(default_factory=set)  # Pilots of refused batches.
    events: list[Event] = field(default_factory=list)
    spending: dict[SpendKey, Spend | None] = field(default_factory=dict)  # None deletes.
    notes: dict[tuple[str, str], Any] = field(default_factory=dict)  # JSON by kind and key; None deletes.
    audit: list[AuditRecord] = field(default_factory=list)
    renames: dict[str, str] = field(default_factory=dict)  # Entries' new names, by old name.

    def __bool__(self) -> bool:
        return any(getattr(self, name) for name in self.__slots__)

    def put_back(self, earlier: "Changes") -> None:
        """Merge in the changes of a failed transaction. Newer values win."""
        self.batches = earlier.batches | self.batches
        self.pilots = earlier.pilots | self.pilots
        self.cancelled |= earlier.cancelled
        self.events = earlier.events + self.events
        self.spending = earlier.spending | self.spending
        self.notes = earlier.notes | self.notes
        self.audit = earlier.audit + self.audit
        self.renames = earlier.renames | self.renames


@dataclass(slots=True)
class Saved:
    """The stored state that a daemon loads when it starts."""

    pilots: list[Pilot] = field(default_factory=list)  # The live ones, oldest first.
    batches: dict[str, BatchRecord] = field(default_factory=dict)  # With live pilots, or in a rate window.
    spending: dict[SpendKey, Spend] = field(default_factory=dict)
    notes: dict[str, dict[str, Any]] = field(default_factory=dict)
    epoch: int = 0  # The number of this daemon's term as leader.
    unstopped: set[int] = field(default_factory=set)  # Epochs whose leaders may still submit.
    provisional: list[Pilot] = field(default_factory=list)  # Ended, and their back end is to be asked again.
