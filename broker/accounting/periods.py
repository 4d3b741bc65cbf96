"""Cuts jobs at the bounds of a report's period and of its days or months. A job's parts add up to it."""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, time, timedelta
from itertools import pairwise
from typing import NamedTuple

from broker.accounting.jobs import Job, Part
from broker.policy.usage import Usage

Step = Callable[[datetime], datetime]  # Gives the next bound after a time.
_DAY, _TICK = timedelta(days=1), timedelta.resolution


class Period(NamedTuple):
    """From `since` to just before `until`, by the jobs' own clock."""

    since: datetime = datetime.min
    until: datetime = datetime.max


ALL_TIME = Period()


def next_day(at: datetime) -> datetime:
    return datetime.combine(at, time.min) + _DAY if at < datetime.max - _DAY else datetime.max


def next_month(at: datetime) -> datetime:
    year, month = divmod(at.year * 12 + at.month, 12)
    return datetime(year, month + 1, 1) if year <= datetime.max.year else datetime.max


class Cutter:
    """The counts are complete once the jobs have passed."""

    def __init__(self, period: Period, step: Step | None) -> None:
        self.carried_over = 0  # Submitted before the period, with a part in it.
        self.undated = 0  # Left out, as they have no time at all.
        self._period = period
        self._step = step or (lambda _: datetime.max)

    def parts(self, jobs: Iterable[Job]) -> Iterator[Job]:
        (since, until), step = self._period, self._step
        for job in jobs:
            submitted, ended = job.submitted, job.ended
            if submitted is None or ended is None:
                if self._period == ALL_TIME:
                    yield job
                else:
                    self.undated += 1
            elif since <= submitted and ended < until and ended < step(submitted):
                yield job
            elif since <= ended and submitted < until:
                parts = list(self._cut(job, submitted, job.started or ended, ended))
                self.carried_over += bool(parts) and submitted < since
                yield from parts

    def _cut(self, job: Job, submitted: datetime, started: datetime, ended: datetime) -> Iterator[Job]:
        """The run is spread evenly from its start to its end."""
        last = max(ended - _TICK, started)  # A run that ends at midnight has no part in the next day.
        bounds = [max(self._period.since, submitted)]
        while bounds[-1] <= last and bounds[-1] < self._period.until:
            bounds.append(min(self._step(bounds[-1]), self._period.until))

        def share(until: datetime) -> float:
            if until > last:
                return 1
            return _share(started, until, ended, job.elapsed) if until > started else 0

        is_first = True
        for since, until in pairwise(bounds):
            low, high = share(since), share(until)
            has_submission, has_start, has_end = since <= submitted, since <= started < until, until > last
            if has_submission or has_start or has_end or (high > low and (job.elapsed or job.cpu_seconds)):
                before = round((job.elapsed or 0) * low, 3)
                yield job._replace(
                    part=Part(since, is_first, has_submission, has_end, before, job.elapsed),
                    wait=job.wait if has_start else None,
                    outcome=job.outcome if has_end else None,
                    elapsed=_between(job.elapsed, low, high),
                    cpu_seconds=_between(job.cpu_seconds, low, high),
                    total_cpu_seconds=_between(job.total_cpu_seconds, low, high),
                    usage=job.usage and _usage_between(job.usage, low, high, has_end),
                )
                is_first = False


def _share(started: datetime, at: datetime, ended: datetime, elapsed: float | None) -> float:
    """The share of a run that lies before `at`."""
    span = ended - started
    if (
        elapsed
        and abs(span.total_seconds() - elapsed) == 3600
        and ended.timestamp() - started.timestamp() == elapsed
    ):
        # The times are local, and this machine's zone says when the clocks changed.
        return min((at.timestamp() - started.timestamp()) / elapsed, 1)
    return (at - started) / span


def _between(seconds: float | None, low: float, high: float) -> float | None:
    """Rounding the running total, and not each part, loses nothing."""
    return seconds and round(round(seconds * high, 3) - round(seconds * low, 3), 3)


def _usage_between(usage: Usage, low: float, high: float, has_end: bool) -> Usage:
    good, failed = (
        int(count * high) - int(count * low) for count in (usage.jobs - usage.failed, usage.failed)
    )
    share = high - low
    return Usage(
        reported=usage.reported if share else 0,  # In each part of the run, whose figures it makes known.
        unreported=usage.unreported * has_end,
        empty=usage.empty * has_end,
        jobs=good + failed,
        failed=failed,
        busy=usage.busy * share,
        startup=usage.startup * share,
        waiting=usage.waiting * share,
        draining=usage.draining * share,
        lost=usage.lost * share,
        unmeasured=usage.unmeasured * share,
    )
