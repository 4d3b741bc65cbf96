"""What the ledger holds and the store keeps."""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

from broker.model.pilots import Ending, PilotRef, Place, Seen, State
from broker.model.work import Work


class Terms(NamedTuple):
    """The shape, price and site that a batch was sent with. Later changes to the file leave them alone."""

    cpus: int | None = None
    gpus: int | None = None
    memory: int | None = None
    disk: int | None = None
    walltime: float | None = None
    whole_node: bool = False
    billing: Decimal | None = None  # What was reserved for each pilot.
    account: str | None = None
    tier: str | None = None
    cluster: str | None = None
    price: Decimal | None = None
    currency: str | None = None
    site: str | None = None  # For grid accounting. Empty if it is left out; None if the file did not say.
    hepscore23: float | None = None
    vo: str | None = None


@dataclass(slots=True, eq=False)
class BatchRecord:
    id: str
    place: Place
    count: int
    created: float
    terms: Terms
    probe: bool = False  # Asked for by an operator.
    result: str = "in_doubt"  # Or accepted, refused, lost (no pilot of it was ever found), or released.
    reason: str = ""
    landed: float | None = None  # When the batch was settled. Rates count from then.
    epoch: int = 0  # Of the leader that sent it, where there is a standby.


@dataclass(slots=True, eq=False)
class Pilot:
    id: int
    place: Place
    batch: str  # Empty for one that another factory submitted.
    terms: Terms
    submitted: float
    state: State = State.IN_DOUBT
    since: float = 0  # When it was first seen in this state.
    job_id: str = ""
    listed: bool = False
    native_state: str = ""
    started: float | None = None
    on_node: bool = False
    reason: str = ""
    hold_is_transient: bool = False  # `Seen.passing`
    at_site: bool = False
    site_job_id: str = ""
    node: str = ""
    billing: Decimal | None = None
    releases: int = 0
    removal: str = ""  # Why the broker asked for its removal.
    ending: Ending | None = None
    ended_at_site: bool = False  # `Seen.ended`. It is not stored: a daemon's first listing has every pilot.
    work: Work | None = None  # Its latest report. None means unknown, and never that it did nothing.

    @property
    def ref(self) -> PilotRef:
        return PilotRef(self.job_id, self.batch, self.submitted, self.at_site)

    @property
    def seen(self) -> Seen:
        """What a listing would show if nothing had changed."""
        return Seen(
            *(self.job_id, self.place, self.batch, self.state, self.native_state),
            started=self.started if self.on_node else None,
            reason=self.reason,
            passing=self.hold_is_transient,
            at_site=self.at_site,
            ended=self.ended_at_site,
        )


class Spend(NamedTuple):
    """One figure for each measure of a budget."""

    amount: Decimal = Decimal(0)
    core_hours: Decimal = Decimal(0)
    gpu_hours: Decimal = Decimal(0)

    def plus(self, other: "Spend", times: int = 1) -> "Spend":
        return Spend(*(mine + theirs * times for mine, theirs in zip(self, other, strict=True)))


class SpendKey(NamedTuple):
    day: int  # Of submission, in days since the epoch, UTC.
    entry: str
    sub_entry: str
    client: str


class Event(NamedTuple):
    """One step in a pilot's history."""

    pilot: int
    at: float
    what: str
    detail: str = ""


@dataclass(frozen=True, slots=True)
class AuditRecord:
    at: float
    who: str
    action: str
    target: str = ""
    detail: dict[str, object] = field(default_factory=dict)
    allowed: bool = True
