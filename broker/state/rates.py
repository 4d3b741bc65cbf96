"""Exact sliding windows over submissions.

A pilot reaches its queue at some moment between its intent and the end of its call, or later if it is
in doubt. It counts through all of that time, and for a whole window after it.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable

from broker.config.effective import Config
from broker.model.limits import LIMITS, LONGEST_WINDOW
from broker.model.pilots import Place

WINDOWS = {kind.key: kind.window for kind in LIMITS.values() if kind.window}


class Rates:
    """Times are monotonic."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._under_way: dict[str, tuple[Place, int]] = {}
        self._under_way_in: Counter[str] = Counter()
        self._landed: deque[tuple[float, Place, int]] = deque()
        self._landed_in: dict[str, deque[tuple[float, int]]] = defaultdict(deque)

    def reconfigured(self, config: Config) -> "Rates":
        rates = Rates(config)
        for at, place, count in self._landed:
            rates.add(at, config.renamed(place), count)
        for batch, (place, count) in self._under_way.items():
            rates.begin(batch, config.renamed(place), count)
        return rates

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
        self._landed.append((at, place, count))
        for scope in self._config.scopes_of(place):
            self._landed_in[scope].append((at, count))
        while self._landed[0][0] < at - LONGEST_WINDOW:
            for scope in self._config.scopes_of(self._landed.popleft()[1]):
                self._landed_in[scope].popleft()

    def add_past(self, batches: Iterable[tuple[float, Place, int]]) -> None:
        """Batches that may be older than those already counted."""
        landed = sorted([*self._landed, *batches])
        self._landed.clear()
        self._landed_in.clear()
        for at, place, count in landed:
            self.add(at, place, count)

    def use(self, scope: str, window: float, limit: int, now: float) -> tuple[int, float | None]:
        """The pilots in the window; and if it is full, the seconds until one more fits."""
        used, wait = self._under_way_in[scope], None
        if used >= limit > 0:
            wait = window
        for at, count in reversed(self._landed_in.get(scope, ())):
            if at <= now - window:
                break
            used += count
            if wait is None and used >= limit > 0:
                wait = at + window - now
        return used, wait
