"""Expects payloads to go on ending as they lately did, and counts on the slots that they will leave."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import repeat

from broker.demand.pool.messages import JoinedPilot
from broker.model.slots import Shape

_REMEMBERED_ENDS = 20
# How much longer than for a new pilot a job may wait. More gains little efficiency for much waiting.
_EXTRA_LEAD_TIMES, _MOST_INTERVALS = 2, 10


class Turnover:
    """How often payloads end. Those that still run count too, so a change to long ones shows soon."""

    def __init__(self) -> None:
        self._ends = 0.0
        self._seconds = 0.0

    def ran(self, seconds: float) -> None:
        self._seconds += seconds

    def ended(self, count: int) -> None:
        self._ends += count
        if self._ends > _REMEMBERED_ENDS:
            self._ends, self._seconds = _REMEMBERED_ENDS, self._seconds * _REMEMBERED_ENDS / self._ends

    @property
    def rate(self) -> float:
        """For each second of one busy slot."""
        return self._ends / self._seconds if self._seconds else 0


class Forecast:
    """A pilot wastes time as it starts and drains, so a job waits a little longer rather than get its own."""

    def __init__(self, rate: float, lead_times: Mapping[str, float], interval: float) -> None:
        self._rate = rate
        self._lead_times = lead_times
        shortest = min(filter(None, lead_times.values()), default=0)
        self._extra_wait = min(_EXTRA_LEAD_TIMES * shortest, _MOST_INTERVALS * interval)
        self._jobs_per_slot = 1 + rate * self._extra_wait

    def horizon(self, entries: Iterable[str]) -> float:
        """How long a job that fits these entries may be left waiting for a busy slot."""
        return min(map(self._lead_times.get, entries, repeat(0)), default=0) + self._extra_wait

    def followers(self, jobs: int) -> int:
        """Those of the jobs that can follow the others on the same slots."""
        return jobs - max(round(jobs / self._jobs_per_slot), 1)

    def soon_free(self, entry: str, pilots: Iterable[JoinedPilot], now: float) -> dict[Shape, int]:
        """The slots that payloads should leave in time, apart from those that `followers` counts on."""
        horizon = self.horizon([entry])
        running = Counter(
            each for pilot in pilots if pilot.retires > now + horizon for each in pilot.payloads
        )
        share = self._rate * horizon / self._jobs_per_slot
        return {shape: ends for shape, number in running.items() if (ends := round(number * share))}
