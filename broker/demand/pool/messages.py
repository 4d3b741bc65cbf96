"""What passes between the pool source and its worker. ClassAds travel as text."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from broker.config.fields import Scalar
from broker.demand.pool.packing import Availability, PilotId, Placement, Supply
from broker.model.slots import SeenSlot, Shape
from broker.model.work import Work


class Offer(NamedTuple):
    """The slot that a pilot of an entry would add to the pool, as the configuration describes it."""

    entry: str
    shape: Shape
    attributes: Mapping[str, Scalar]
    starts: Sequence[str]  # The START settings of its sub-entries.
    gpu_properties: Mapping[str, Scalar] = {}


class Outlook(NamedTuple):
    """All that is known of the client's next pilots at one entry."""

    offer: Offer
    supply: Supply
    seen: Sequence[SeenSlot] = ()  # They replace the offer.
    worth_a_look: bool = False  # A new pilot may show another slot than those that are known.
    starting: int = 0  # Pilots that run, and are about to join the pool.
    soon_free: Mapping[Shape, int] = {}  # Slots whose payloads should end before a new pilot could start.


class FreeSlot(NamedTuple):
    ad: str
    room: Shape
    pilot: PilotId | None  # Set if the slot belongs to one of the client's pilots.
    entry: str = ""
    availability: Availability = Availability.FREE


class JoinedPilot(NamedTuple):
    """One of the client's pilots, as its pool shows it."""

    shape: Shape
    payloads: Sequence[Shape]  # Those that run.
    retires: float
    work: Work | None
    is_reserved: bool = False  # It still shows an order to take only large jobs.


class PoolState(NamedTuple):
    """The result of querying the collector."""

    schedds: Mapping[str, str]  # Name to ad.
    free: Sequence[FreeSlot]
    joined: Mapping[PilotId, JoinedPilot]
    new_slots: Mapping[PilotId, SeenSlot]  # Of some of the pilots that were not known yet.
    job_attributes: frozenset[str]  # Those that the START expressions of slots and offers refer to.


class JobGroup(NamedTuple):
    ad: str
    number: int
    first: str  # The id and schedd of its oldest job.
    key: str  # Stays the same from one reading to the next. Groups that differ in little may share it.
    # Set by the source, from how these jobs have fared.
    counted: int | None = None  # The most of them that may ask for pilots.
    slowed_at: str = ""  # The entry whose empty pilot slowed them.
    avoids: frozenset[str] = frozenset()
    ignores: tuple[Availability, ...] = ()  # Slots that they do not count on.
    followers: int = 0  # So many take free slots, but ask for no pilot.


class GroupResult(NamedTuple):
    needs: Mapping[str, Shape]  # What one job takes of a pilot, at each entry that it fits.
    placement: Placement
    misfit: str = ""  # Why they do not fit at `slowed_at`, if they do not.


class PoolDemand(NamedTuple):
    pilots: Mapping[str, int]  # By entry.
    groups: Sequence[GroupResult]  # In the order in which they were given.
    unmatched: Sequence[str]  # A sentence for each reason why jobs fit nowhere.
