"""Adds jobs up: their use and cost, by group."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, fields
from decimal import Decimal
from functools import lru_cache
from operator import attrgetter
from typing import Any

from broker.accounting.jobs import FAILURES, Job, pricing_faults
from broker.model.pilots import Outcome
from broker.policy import prices
from broker.policy.usage import Usage, total

GROUPINGS = ("client", "entry", "site", "node", "account", "day", "month")

Key = tuple[Any, ...]
Faults = Counter[tuple[str, str]]  # Unpriced jobs, by failed step and cluster.
_NO_USAGE = Usage()
_reserved_cost = lru_cache(maxsize=50_000)(prices.cost)


@dataclass(slots=True)
class Totals:
    """Each sum comes with the number of jobs in it, so that "not known" is never taken for zero."""

    jobs: int = 0
    later_parts: int = 0  # Of jobs that were submitted in an earlier period, and count there.
    failed: int = 0
    timed_out: int = 0
    elapsed: float = 0
    with_elapsed: int = 0
    cpu_seconds: float = 0
    with_cpu_seconds: int = 0
    without_cpu_seconds: int = 0
    total_cpu_seconds: float = 0
    with_total_cpu_seconds: int = 0
    wait: float = 0
    with_wait: int = 0
    limit_used: float = 0  # Shares, of the jobs that ran and have ended.
    with_limit_used: int = 0
    reserved: Decimal = Decimal(0)
    with_reserved: int = 0
    used: Decimal = Decimal(0)
    with_used: int = 0
    unpriced: int = 0  # Jobs that lack either cost.
    unpriced_parts: int = 0
    pilots: Usage = _NO_USAGE
    sacct_jobs: int = 0  # Those that have or may have run.

    @property
    def usage(self) -> Usage:
        if any(self.pilots):
            return self.pilots
        return Usage(unreported=self.sacct_jobs, unmeasured=self.cpu_seconds)

    def add(self, job: Job) -> bool:
        """Returns whether the job has both its costs."""
        outcome, wait, elapsed, limit, cpu_seconds, total_cpu_seconds, _, _, billing, price = job[7:17]
        _, is_first, has_submission, has_end, before, whole = job.part or (None, True, True, True, 0, elapsed)
        if has_submission:
            self.jobs += 1
        else:
            self.later_parts += 1
        if job.usage is not None:
            self.pilots = self.pilots.plus(job.usage)
        elif has_end and whole != 0:
            self.sacct_jobs += 1
        if outcome in FAILURES:
            self.failed += 1
        elif outcome is _TIMED_OUT:
            self.timed_out += 1
        if elapsed is not None:
            self.elapsed += elapsed
            self.with_elapsed += 1
            if whole and limit and outcome:
                self.limit_used += whole / limit
                self.with_limit_used += 1
        if cpu_seconds is not None:
            self.cpu_seconds += cpu_seconds
            self.with_cpu_seconds += 1
        else:
            self.without_cpu_seconds += is_first
        if total_cpu_seconds is not None:
            self.total_cpu_seconds += total_cpu_seconds
            self.with_total_cpu_seconds += 1
        if wait is not None:
            self.wait += wait
            self.with_wait += 1
        if price is not None and billing is not None:
            if limit is not None:
                if has_submission:
                    self.reserved += _reserved_cost(limit, billing, price)
                self.with_reserved += 1
            if elapsed is not None:
                if before:  # Costs are rounded, so only a difference of running totals adds up.
                    self.used -= prices.cost(before, billing, price)
                    elapsed = round(before + elapsed, 3)
                self.used += prices.cost(elapsed, billing, price)
                self.with_used += 1
                if limit is not None:
                    return True
        self.unpriced += has_submission
        self.unpriced_parts += 1
        return False


_TIMED_OUT = Outcome.TIMED_OUT  # Looking up an enum's member for each job is slow.


def sum_of(parts: Collection[Totals]) -> Totals:
    names = (each.name for each in fields(Totals) if each.name != "pilots")
    sums: dict[str, Any] = {name: sum(map(attrgetter(name), parts)) for name in names}
    return Totals(**sums, pilots=total(each.pilots for each in parts))


def key_maker(names: Sequence[str]) -> Callable[[Job], Key]:
    if len(names) > 1:
        return attrgetter(*names)
    return lambda job: tuple(getattr(job, name) for name in names)


def add_up(jobs: Iterable[Job], by: Sequence[str]) -> tuple[dict[Key, Totals], Faults]:
    """A key is the values of `by` and then the currency, since two currencies have no sum."""
    key_of = key_maker([*by, "currency"])
    groups: defaultdict[Key, Totals] = defaultdict(Totals)
    lacking: defaultdict[tuple[str, tuple[bool, ...]], int] = defaultdict(int)
    for job in jobs:
        if not groups[key_of(job)].add(job) and (job.part is None or job.part.is_first):
            missing = job.billing is None, job.limit is None, job.elapsed is None, job.price is None
            lacking[job.cluster, missing] += 1
    faults = Faults()
    for (cluster, steps), count in lacking.items():
        faults.update({(step, cluster): count for step in pricing_faults(*steps)})
    return groups, faults
