"""Counts jobs in fixed bins of time, cpus and days, for the report's plots."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date, timedelta
from typing import SupportsFloat

from broker.accounting import plots
from broker.accounting.jobs import Job
from broker.accounting.totals import Totals
from broker.model.units import format_duration

_EDGES = (10, 60, 300, 900, 3600, 3 * 3600, 6 * 3600, 12 * 3600, 86400, 3 * 86400)
_TIMES = [*(f"<{format_duration(edge)}" for edge in _EDGES), f"≥{format_duration(_EDGES[-1])}"]
_MOST_DAYS = 120


class Histograms:
    def __init__(self) -> None:
        self._shapes: Counter[tuple[int, int]] = Counter()
        self._tenths: Counter[int] = Counter()
        self._waits: Counter[int] = Counter()
        self._days: defaultdict[str, defaultdict[date, Totals]] = defaultdict(lambda: defaultdict(Totals))

    def count(self, jobs: Iterable[Job]) -> Iterator[Job]:
        """Passes the jobs through, so that their source is read only once."""
        for job in jobs:
            if (elapsed := job.whole_elapsed) and (job.part is None or job.part.has_end):
                if job.cpus:
                    self._shapes[(job.cpus - 1).bit_length(), bisect_right(_EDGES, elapsed)] += 1
                if job.limit and job.outcome:
                    self._tenths[min(int(10 * elapsed / job.limit), 9)] += 1
            if job.wait is not None:
                self._waits[bisect_right(_EDGES, job.wait)] += 1
            if day := job.day:
                self._days[job.currency][day].add(job)
            yield job

    def draw(self, noun: str) -> list[plots.Plot]:
        widest = max((power for power, _ in self._shapes), default=0)
        cpus = [str(2**power) if power < 2 else f"≤{2**power}" for power in range(widest + 1)]
        tenths = [f"<{tenth}0%" for tenth in range(1, 10)] + ["≥90%"]
        return [
            plots.heat_map("Elapsed time against cpus", cpus, _TIMES, self._shapes, "cpus", "elapsed"),
            _histogram("Use of the time limit", tenths, self._tenths, "share of the limit", noun),
            _histogram("Waits", _TIMES, self._waits, "from submission to start", noun),
            *(list(self._costs()) or [self._core_hours()]),
        ]

    def _costs(self) -> Iterator[plots.Plot]:
        for currency, days in sorted(self._days.items()):
            if any(each.with_reserved or each.with_used for each in days.values()):
                costs = [(day, {"reserved": each.reserved, "used": each.used}) for day, each in days.items()]
                yield _over_time("Cost over time", costs, currency)

    def _core_hours(self) -> plots.Plot:
        days = [day for each in self._days.values() for day in each.items() if day[1].with_cpu_seconds]
        hours = [(day, {"core hours": totals.cpu_seconds / 3600}) for day, totals in days]
        return _over_time("Cost over time: unpriced, so in core hours", hours, "core hours")


def _histogram(title: str, labels: list[str], counts: Counter[int], x: str, noun: str) -> plots.Plot:
    series = {noun: [counts[at] for at in range(len(labels))]} if counts else {}
    return plots.bars(title, labels, series, x, noun)


def _over_time(title: str, days: Sequence[tuple[date, Mapping[str, SupportsFloat]]], unit: str) -> plots.Plot:
    if not days:
        return plots.Plot(title, "", unit)
    first, last = min(day for day, _ in days), max(day for day, _ in days)
    width = (last - first).days // _MOST_DAYS + 1
    labels = [str(first + timedelta(days=at)) for at in range(0, (last - first).days + 1, width)]
    series: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(labels))
    for day, figures in days:
        for name, value in figures.items():
            series[name][(day - first).days // width] += float(value)
    x = "day" if width == 1 else f"{width} days a bar"
    return plots.bars(title, labels, series, x, unit)
