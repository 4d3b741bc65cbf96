"""Right-sizing: the wall time and memory that would have covered a share of completed jobs."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from broker.accounting.jobs import Job
from broker.accounting.totals import Key, key_maker
from broker.model.pilots import Outcome
from broker.model.units import MB, megabytes
from broker.policy.prices import cost, hours


class _Request(NamedTuple):
    limit: float | None
    cpus: int | None
    memory: int | None
    billing: Decimal | None
    price: Decimal | None


_Completed = tuple[str, float, _Request]  # A job's id, elapsed time and request.
_shared = lru_cache(maxsize=50_000)(_Request)  # Jobs with equal requests share one object.


@dataclass(slots=True)
class Saving:
    """What the jobs reserved, before and after capping their requests at the recommended shape."""

    before: Decimal = Decimal(0)
    after: Decimal = Decimal(0)

    def add(self, before: Decimal, after: Decimal) -> None:
        self.before += before
        self.after += min(before, after)


@dataclass(slots=True)
class Sizing:
    completed: int = 0
    # These jobs needed an unknown amount more than they had, so the shape ignores them.
    timed_out: int = 0
    out_of_memory: int = 0
    walltime: int | None = None  # Seconds, in whole minutes.
    memory: int | None = None  # Bytes on a node, in whole MB.
    with_memory: int = 0  # Completed jobs whose peak is known.
    covered: int = 0  # Jobs that fit both wall time and memory. Only these count in the savings.
    core_hours: Saving = field(default_factory=Saving)
    memory_hours: Saving = field(default_factory=Saving)  # GB hours.
    cost: Saving = field(default_factory=Saving)


def right_size(
    jobs: Iterable[Job], peaks: Mapping[str, int], share: Decimal, by: Sequence[str]
) -> dict[Key, Sizing]:
    """`peaks` is read only after the last job, since a step may stand anywhere in a file."""
    key_of = key_maker(by)
    sizings: defaultdict[Key, Sizing] = defaultdict(Sizing)
    completed: defaultdict[Key, list[_Completed]] = defaultdict(list)
    for job in jobs:
        if job.outcome is Outcome.TIMED_OUT:
            sizings[key_of(job)].timed_out += 1
        elif job.outcome is Outcome.OUT_OF_MEMORY:
            sizings[key_of(job)].out_of_memory += 1
        elif job.outcome is Outcome.COMPLETED and (elapsed := job.whole_elapsed) is not None:
            request = _shared(job.limit, job.cpus, job.memory, job.billing, job.price)
            completed[key_of(job)].append((job.id, elapsed, request))
    for key, group in completed.items():
        _fit(sizings[key], group, peaks, share)
    return dict(sizings)


def _fit(sizing: Sizing, jobs: list[_Completed], peaks: Mapping[str, int], share: Decimal) -> None:
    known = [peaks[job] for job, _, _ in jobs if job in peaks]
    sizing.completed, sizing.with_memory = len(jobs), len(known)
    # Slurm keeps limits in whole minutes, and takes zero for no limit.
    walltime = sizing.walltime = max(math.ceil(_percentile([job[1] for job in jobs], share) / 60), 1) * 60
    memory = sizing.memory = megabytes(int(_percentile(known, share))) * MB if known else None
    most = memory or 0
    covered = Counter(
        request for job, time, request in jobs if time <= walltime and peaks.get(job, 0) <= most
    )
    sizing.covered = covered.total()
    for (limit, cpus, requested, billing, price), count in covered.items():
        if limit is None:
            continue
        if cpus:
            sizing.core_hours.add(hours(limit, cpus * count), hours(walltime, cpus * count))
        if requested and memory:
            in_gb = Decimal(count) / 1024**3
            sizing.memory_hours.add(hours(limit, requested * in_gb), hours(walltime, memory * in_gb))
        if billing is not None and price is not None:
            sizing.cost.add(cost(limit, billing, price) * count, cost(walltime, billing, price) * count)


def _percentile(needs: Sequence[float], share: Decimal) -> float:
    """The smallest value that at least `share` of the needs do not exceed."""
    return sorted(needs)[math.ceil(share * len(needs)) - 1]
