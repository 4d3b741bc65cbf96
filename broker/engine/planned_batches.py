"""The batches that the plan has yet to send."""

import asyncio
from collections import deque
from collections.abc import Sequence

from broker.model.pilots import Place


class PlannedBatches:
    """Those for one back end. Entries take turns, one batch each."""

    def __init__(self) -> None:
        self.any = asyncio.Event()
        self._by_entry: dict[str, deque[tuple[Place, int]]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_entry)

    def replace(self, entry: str, batches: Sequence[tuple[Place, int]]) -> None:
        """The entry keeps its turn."""
        self._by_entry[entry] = deque(batches)
        if batches:
            self.any.set()
        else:
            del self._by_entry[entry]

    def add(self, place: Place, count: int) -> None:
        self._by_entry.setdefault(place.entry, deque()).append((place, count))
        self.any.set()

    def pop(self) -> tuple[Place, int] | None:
        if (entry := next(iter(self._by_entry), None)) is None:
            self.any.clear()
            return None
        batches = self._by_entry.pop(entry)
        batch = batches.popleft()
        if batches:
            self._by_entry[entry] = batches
        return batch
