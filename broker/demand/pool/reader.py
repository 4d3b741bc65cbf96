"""Queries a pool's collector and schedds, in a worker process, since the bindings hold the GIL."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from classad2 import ClassAd, ClassAdException, ExprTree
from htcondor2 import AdType, Collector, QueryOpts, Schedd

from broker.demand.pool import matching, slot
from broker.demand.pool.matching import RESOURCES, amount, offer_ad, outside_references
from broker.demand.pool.messages import FreeSlot, JobGroup, Offer, PilotId, PoolState
from broker.demand.pool.packing import Shape

# Scheduler, grid and local jobs take no slot, and an idle pilot must not cause more pilots.
_IDLE = "JobStatus == 1 && !member(JobUniverse, {7, 9, 12}) && GlideinFactory is undefined"
_MAY_HAVE_ROOM = 'DynamicSlot =!= true && Activity =?= "Idle" && State =!= "Drained"'
_TAGS = (slot.FACTORY, slot.CLIENT, slot.BACKEND, slot.JOB_ID)


class Reader:
    def __init__(self, collector: str | None, constraint: str) -> None:
        self._collector = collector
        self._constraint = constraint

    wanted = staticmethod(matching.wanted)

    def state(self, broker_name: str, client: str, offers: Sequence[Offer]) -> PoolState:
        collector = Collector(self._collector)
        schedds = collector.query(AdType.Schedd, projection=["Name", "MyAddress", "CondorVersion"])
        others = collector.query(
            AdType.Startd, f"!({_MAY_HAVE_ROOM})", ["Name", "DynamicSlot", "Activity", *RESOURCES, *_TAGS]
        )
        busy = defaultdict(list)
        for ad in others:
            if ad.get("DynamicSlot") is True and ad.get("Activity") != "Idle":
                busy[re.sub(r"_\d+@", "@", ad["Name"], count=1)].append(_shape(ad))
        slots = collector.query(AdType.Startd, _MAY_HAVE_ROOM)
        free = [(ad, room) for ad in slots if min((room := _room(ad, busy[ad["Name"]]))[:2]) > 0]
        starts = [*(ad for ad, _ in free), *map(offer_ad, offers)]
        return PoolState(
            schedds={ad["Name"]: repr(ad) for ad in schedds},
            free=[FreeSlot(repr(ad), room, _pilot_id(ad, broker_name, client)) for ad, room in free],
            joined=frozenset(tag for ad in (*slots, *others) if (tag := _pilot_id(ad, broker_name, client))),
            job_attributes=frozenset(name for ad in starts for name in outside_references(ad, ["Start"])),
        )

    def constraint_problem(self) -> str | None:
        try:
            ExprTree(self._constraint)
            ExprTree(f"({self._constraint})")  # The first parse overlooks what follows a semicolon.
        except ClassAdException:
            return f"the constraint {self._constraint!r} is not a ClassAd expression"
        return None

    def idle_jobs(self, name: str, location: str, attributes: frozenset[str]) -> list[JobGroup]:
        """The schedd does the grouping, so the answer does not grow with the number of jobs."""
        schedd = Schedd(ClassAd(location))
        constraint = f"{_IDLE} && ({self._constraint})"
        # A grouped query silently finds nothing unless it groups by all that its constraint looks at.
        names = attributes | outside_references(ClassAd({"It": ExprTree(constraint)}), ["It"])
        projection = [*sorted(names), "Requirements", *(f"Request{resource}" for resource in RESOURCES)]
        groups = schedd.query(constraint, projection, opts=QueryOpts.GroupBy)
        if not groups and schedd.query(constraint, ["ProcId"], limit=1):
            # Either the first job has just come, or the constraint hides what it looks at.
            groups = schedd.query(constraint, projection, opts=QueryOpts.GroupBy)
            if not groups:
                raise ValueError("it has idle jobs, but cannot group them under this constraint")
        found = []
        for ad in groups:
            number, example = ad.pop("JobCount"), ad.pop("JobIds").split()[0]
            del ad["Id"]
            found.append(JobGroup(repr(ad), number, f"{example} at {name}"))
        return sorted(found)


def _pilot_id(ad: ClassAd, broker_name: str, client: str) -> PilotId | None:
    its_broker, its_client, backend, job_id = (str(ad.get(name, "")) for name in _TAGS)
    return (backend, job_id) if (its_broker, its_client) == (broker_name, client) and job_id else None


def _shape(ad: ClassAd, prefix: str = "") -> Shape:
    return Shape(*(amount(ad.eval(prefix + name)) if prefix + name in ad else 0 for name in RESOURCES))


def _room(ad: ClassAd, busy: Iterable[Shape]) -> Shape:
    """A slot's free resources. A claimed but idle slot is free, since its job still shows as idle."""
    if ad.get("PartitionableSlot") is not True:
        return _shape(ad)
    room = _shape(ad, "TotalSlot")
    for taken in busy:
        room = room.less(taken)
    return room
