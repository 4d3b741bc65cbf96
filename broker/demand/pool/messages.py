"""What passes between the pool source and its worker. ClassAds travel as text."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from broker.demand.pool.packing import Shape

PilotId = tuple[str, str]  # A pilot's back end and job id.


class Offer(NamedTuple):
    """The slot that a pilot of an entry would add to the pool."""

    entry: str
    shape: Shape
    attributes: Mapping[str, str | bool | int | float]
    starts: Sequence[str]  # The START settings of its sub-entries.


class FreeSlot(NamedTuple):
    ad: str
    room: Shape
    pilot: PilotId | None  # Set if the slot belongs to one of the client's pilots.


class PoolState(NamedTuple):
    """The result of querying the collector."""

    schedds: Mapping[str, str]  # Name to ad.
    free: Sequence[FreeSlot]
    joined: frozenset[PilotId]
    job_attributes: frozenset[str]  # Those that the START expressions of slots and offers refer to.


class JobGroup(NamedTuple):
    ad: str
    number: int
    example: str  # One job's id and schedd.


class PoolDemand(NamedTuple):
    pilots: Mapping[str, int]  # By entry.
    unmatched: Sequence[str]  # A sentence for each reason why jobs fit nowhere.
