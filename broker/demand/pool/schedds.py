"""Reads a schedd's idle jobs, in groups. Runs only in a worker process."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator

from classad2 import ClassAd, ExprTree
from htcondor2 import QueryOpts, Schedd

from broker.demand.pool import ads
from broker.demand.pool.messages import JobGroup
from broker.model.text import digest

# Scheduler, grid and local jobs take no slot, and parallel ones need dedicated nodes.
# An idle pilot must not cause more pilots.
_NEEDS_A_PILOT = "!member(JobUniverse, {7, 9, 11, 12}) && GlideinFactory is undefined"
_MATERIALIZING = "ProcId is undefined && JobMaterializeNextProcId < TotalSubmitProcs"
# Jobs that differ in one of the last three can match the same slots, and yet only some of them start.
_IDENTITY = (
    *("Requirements", *(f"Request{resource}" for resource in ads.RESOURCES)),
    *("Owner", "AccountingGroup", "ConcurrencyLimits"),
)


class JobQueue:
    def __init__(self, name: str, location: str, constraint: str, attributes: frozenset[str]) -> None:
        self._name = name
        self._schedd = Schedd(ClassAd(location))
        self._constraint = f"{_NEEDS_A_PILOT} && ({constraint})"
        self._attributes = attributes

    def idle_jobs(self, min_age: float) -> list[JobGroup]:
        """The schedd does the grouping, so the answer does not grow with the number of jobs."""
        latest = int(time.time() - min_age)
        groups = sorted(map(self._group, self._grouped("JobStatus == 1")))
        if groups and min_age:
            # Grouping the old jobs by their age would make a group of every cluster.
            young = self._grouped(f"JobStatus == 1 && EnteredCurrentStatus > {latest}")
            groups = list(_without(groups, map(self._group, young)))
        return [*groups, *self._unmaterialized(latest if min_age else None)]

    def _unmaterialized(self, latest: int | None) -> Iterator[JobGroup]:
        """The jobs that a cluster with `max_idle` has yet to make. They are taken to be like its others."""
        constraint = _MATERIALIZING if latest is None else f"{_MATERIALIZING} && QDate <= {latest}"
        clusters = self._schedd.query(constraint, opts=QueryOpts.IncludeClusterAd)
        if to_come := {ad["ClusterId"]: count for ad in clusters if (count := _to_come(ad)) > 0}:
            for ad in self._grouped(f"JobStatus <= 2 && member(ClusterId, {{{str(list(to_come))[1:-1]}}})"):
                if count := to_come.pop(ad["ClusterId"], 0):
                    yield self._group(ad)._replace(number=count)

    def _grouped(self, which: str) -> list[ClassAd]:
        constraint = f"{which} && {self._constraint}"
        # A grouped query silently finds nothing unless it groups by all that its constraint looks at.
        names = self._attributes | ads.outside_references(ClassAd({"It": ExprTree(constraint)}), ["It"])
        projection = [*sorted(names), *_IDENTITY]
        groups: list[ClassAd] = self._schedd.query(constraint, projection, opts=QueryOpts.GroupBy)
        if not groups and self._schedd.query(constraint, ["ProcId"], limit=1):
            # Either the first job has just come, or the constraint hides what it looks at.
            groups = self._schedd.query(constraint, projection, opts=QueryOpts.GroupBy)
            if not groups and self._schedd.query(constraint, ["ProcId"], limit=1):
                raise ValueError("it has idle jobs, but cannot group them under this constraint")
        return groups

    def _group(self, ad: ClassAd) -> JobGroup:
        number, first = ad.pop("JobCount"), ad.pop("JobIds").split()[0]
        del ad["Id"]
        key = digest([self._name, *ads.values_behind(ad, _IDENTITY)])
        return JobGroup(repr(ad), number, f"{first} at {self._name}", key)


def _to_come(cluster: ClassAd) -> int:
    def number(name: str) -> int:
        return ads.number(cluster, name)

    # Held jobs count toward `max_idle`, so they may keep the cluster from making more.
    if number("JobMaterializePaused") or (number("JobsHeld") and not number("JobsIdle")):
        return 0
    left = number("TotalSubmitProcs") - number("JobMaterializeNextProcId")
    return min(left, (number("JobMaterializeLimit") or number("TotalSubmitProcs")) - number("JobsPresent"))


def _without(groups: Iterable[JobGroup], young: Iterable[JobGroup]) -> Iterator[JobGroup]:
    left: Counter[str] = Counter()
    for group in young:
        left[group.key] += group.number
    for group in groups:
        taken = min(left[group.key], group.number)
        left[group.key] -= taken
        if taken < group.number:
            yield group._replace(number=group.number - taken)
