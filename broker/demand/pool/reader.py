"""Queries a pool's collector and schedds, in a worker process, since the bindings hold the GIL."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import islice

from classad2 import ClassAd, ClassAdException, ExprTree
from htcondor2 import AdType, Collector

from broker.demand.pool import ads, matching, slot
from broker.demand.pool.messages import FreeSlot, JobGroup, JoinedPilot, Offer, PoolState
from broker.demand.pool.packing import PilotId
from broker.demand.pool.schedds import JobQueue
from broker.model.slots import Shape
from broker.model.work import parse_work

_MAY_HAVE_ROOM = 'DynamicSlot =!= true && Activity =?= "Idle" && State =!= "Drained"'
_TAGS = (slot.FACTORY, slot.CLIENT, slot.BACKEND, slot.JOB_ID)
_MOST_NEW_SLOTS = 100  # At one reading, since each takes milliseconds. The others follow.


class Reader:
    def __init__(self, collector: str | None, constraint: str) -> None:
        self._collector = collector
        self._constraint = constraint

    wanted = staticmethod(matching.wanted)

    def state(
        self, broker_name: str, client: str, offers: Sequence[Offer], unseen: Collection[PilotId]
    ) -> PoolState:
        """`unseen` are the pilots whose slots are wanted in full."""
        collector = Collector(self._collector)
        schedds = collector.query(AdType.Schedd, projection=["Name", "MyAddress", "CondorVersion"])
        projection = ["Name", "DynamicSlot", "Activity", slot.WORK, *ads.RESOURCES, *_TAGS]
        others = collector.query(AdType.Startd, f"!({_MAY_HAVE_ROOM})", projection)
        busy = defaultdict(list)
        for ad in others:
            if ads.value_of(ad, "DynamicSlot") is True and _is_busy(ad):
                busy[re.sub(r"_\d+@", "@", _text(ad, "Name"), count=1)].append(ads.shape_of(ad))
        slots = collector.query(AdType.Startd, _MAY_HAVE_ROOM)
        free = [(ad, room) for ad in slots if min((room := _room(ad, busy[_text(ad, "Name")]))[:2]) > 0]
        own = defaultdict(list)
        for ad in (*slots, *others):
            if pilot := _pilot_id(ad, broker_name, client):
                own[pilot].append(ad)
        whole = (pilot for pilot in unseen if pilot in own and _is_whole(own[pilot][0]))
        new = ((pilot, seen) for pilot in whole if (seen := ads.seen_slot(own[pilot][0])))
        starts = [*(ad for ad, _ in free), *map(ads.offer_ad, offers)]
        looked_at = {name for ad in starts for name in ads.outside_references(ad, ["Start"])}
        return PoolState(
            schedds={_text(ad, "Name"): repr(ad) for ad in schedds},
            free=[FreeSlot(repr(ad), room, _pilot_id(ad, broker_name, client)) for ad, room in free],
            joined={pilot: _joined(its_ads) for pilot, its_ads in own.items()},
            new_slots=dict(islice(new, _MOST_NEW_SLOTS)),
            job_attributes=frozenset(filter(str.isidentifier, looked_at)),
        )

    def constraint_problem(self) -> str | None:
        try:
            ExprTree(self._constraint)
            ExprTree(f"({self._constraint})")  # The first parse overlooks what follows a semicolon.
        except ClassAdException:
            return f"the constraint {self._constraint!r} is not a ClassAd expression"
        return None

    def idle_jobs(
        self, name: str, location: str, attributes: frozenset[str], min_age: float
    ) -> list[JobGroup]:
        return JobQueue(name, location, self._constraint, attributes).idle_jobs(min_age)


def _pilot_id(ad: ClassAd, broker_name: str, client: str) -> PilotId | None:
    its_broker, its_client, backend, job_id = (_text(ad, name) for name in _TAGS)
    return (backend, job_id) if (its_broker, its_client) == (broker_name, client) and job_id else None


def _text(ad: ClassAd, name: str) -> str:
    value = ads.value_of(ad, name)
    return "" if value is None else str(value)


def _is_busy(ad: ClassAd) -> bool:
    return _text(ad, "Activity") != "Idle"


def _is_whole(ad: ClassAd) -> bool:
    """Whether it is a partitionable slot's ad, with all its attributes."""
    return ads.value_of(ad, "PartitionableSlot") is True


def _joined(slots: Sequence[ClassAd]) -> JoinedPilot:
    """From all of one pilot's ads, of which a partitionable slot's is the first."""
    first = slots[0]
    if _is_whole(first):
        shape = ads.shape_of(first, "TotalSlot")
    else:
        shape = Shape(*map(sum, zip(*map(ads.shape_of, slots), strict=True)))
    payloads = [ads.shape_of(ad) for ad in slots if _is_busy(ad)]
    retires = ads.number(first, "GLIDEIN_ToRetire") or slot.NEVER
    # On a claim that is reused, only the dynamic slot's ad is sent anew.
    reports = filter(None, (parse_work(_text(ad, slot.WORK)) for ad in slots))
    work = max(reports, key=lambda work: work.age, default=None)
    return JoinedPilot(shape, payloads, retires, work, ads.number(first, "GLIDEIN_MinCpus") > 0)


def _room(ad: ClassAd, busy: Iterable[Shape]) -> Shape:
    """A slot's free resources. A claimed but idle slot is free, since its job still shows as idle."""
    if not _is_whole(ad):
        return ads.shape_of(ad)
    room = ads.shape_of(ad, "TotalSlot")
    for taken in busy:
        room = room.less(taken)
    return room
