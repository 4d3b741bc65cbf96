"""How large a batch each place takes.

A site refuses a batch whole, even where it has room for a part, and its words need not say so. So any
refused batch is halved until it is taken or is one pilot. Only from then on does the size grow back
with time: at a busy back end, a place may wait longer for its turn than a doubling takes.
"""

from typing import NamedTuple

from broker.model.pilots import Place
from broker.state.clock import Clock

DOUBLES_EVERY = 30
FORGOTTEN_AFTER = 600


class Refusal(NamedTuple):
    pilots: int
    reason: str
    grows_from: float | None = None  # Monotonic. None while the halving goes on.


class BatchSizes:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._refusals: dict[Place, Refusal] = {}

    def cut(self, place: Place, count: int, reason: str) -> None:
        self._refusals[place] = Refusal(count, reason)

    def let_grow(self, place: Place) -> None:
        """Stop halving: the place has taken a batch, or has refused a single pilot."""
        if (refusal := self._refusals.get(place)) and refusal.grows_from is None:
            self._refusals[place] = refusal._replace(grows_from=self._clock.monotonic())

    def most(self, place: Place, ceiling: int) -> int:
        refusal = self._refusals.get(place)
        if refusal is None or not self._is_recent(refusal):
            return ceiling
        doublings = int(self._growing_for(refusal) // DOUBLES_EVERY)
        return min(max(refusal.pilots // 2, 1) << doublings, ceiling)

    def recent(self) -> dict[Place, Refusal]:
        """The last batch that each place has refused lately."""
        return {place: refusal for place, refusal in self._refusals.items() if self._is_recent(refusal)}

    def _is_recent(self, refusal: Refusal) -> bool:
        return self._growing_for(refusal) < FORGOTTEN_AFTER

    def _growing_for(self, refusal: Refusal) -> float:
        return 0 if refusal.grows_from is None else self._clock.monotonic() - refusal.grows_from
