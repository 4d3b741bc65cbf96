"""Exact sliding windows over submissions.

A pilot reaches its queue at some moment between its intent and the end of its call, or later if it is
in doubt. It counts through all of that time, and for a whole window after it.
"""

from bisect import bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterable
from operator import attrgetter
from typing import NamedTuple

from broker.config.effective import Config
from broker.model.limits import LONGEST_WINDOW
from broker.model.pilots import Place
from broker.model.scopes import Scope


class _Settled(NamedTuple):
    at: float
    pilots: int
    before: int  # The running total of the scope's pilots, so that a window's sum is one subtraction.


class Rates:
    """Times are monotonic."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._under_way: dict[str, tuple[Place, int]] = {}
        self._under_way_in: Counter[Scope] = Counter()
        self._settled: deque[tuple[float, Place, int]] = deque()
        self._settled_in: dict[Scope, deque[_Settled]] = defaultdict(deque)

    def reconfigure(self, config: Config, entries: Container[str]) -> None:
        """`entries` are those whose name or groups have changed."""
        under_way = dict(self._under_way)
        for batch in under_way:
            self.end(batch, None)
        self._config = config
        for batch, (place, count) in under_way.items():
            self.begin(batch, config.renamed(place), count)
        if any(place.entry in entries for _, place, _ in self._settled):
            self.add_past(())

    def begin(self, batch: str, place: Place, count: int) -> None:
        self._under_way[batch] = (place, count)
        for scope in self._config.scopes_of(place):
            self._under_way_in[scope] += count

    def end(self, batch: str, at: float | None) -> None:
        """`at` is None for a batch that was refused."""
        place, count = self._under_way.pop(batch)
        for scope in self._config.scopes_of(place):
            self._under_way_in[scope] -= count
        if at is not None:
            self.add(at, place, count)

    def add(self, at: float, place: Place, count: int) -> None:
        self._settled.append((at, place, count))
        for scope in self._config.scopes_of(place):
            settled = self._settled_in[scope]
            settled.append(_Settled(at, count, settled[-1].before + settled[-1].pilots if settled else 0))
        while self._settled[0][0] < at - LONGEST_WINDOW:
            for scope in self._config.scopes_of(self._settled.popleft()[1]):
                self._settled_in[scope].popleft()

    def add_past(self, batches: Iterable[tuple[float, Place, int]]) -> None:
        """Count all batches anew, with these, which may be older than the others."""
        settled = sorted([*self._settled, *batches])
        self._settled.clear()
        self._settled_in.clear()
        for at, place, count in settled:
            self.add(at, self._config.renamed(place), count)

    def use(self, scope: Scope, window: float, limit: int, now: float) -> tuple[int, float]:
        """The pilots in the window, and the seconds until one more fits once the window is full."""
        settled, used = self._settled_in.get(scope, deque()), self._under_way_in[scope]
        first = bisect_right(settled, now - window, key=attrgetter("at"))
        if first == len(settled):
            return used, window
        ever = settled[-1].before + settled[-1].pilots + used
        # Room comes when this batch leaves the window: the oldest, or the last that keeps the window full.
        last = max(first, bisect_right(settled, ever - limit, key=attrgetter("before")) - 1)
        return ever - settled[first].before, window if used >= limit else settled[last].at + window - now
