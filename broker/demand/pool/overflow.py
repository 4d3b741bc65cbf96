"""Ranks the entries, and says how many pilots each gets before its jobs go to the next."""

from math import inf

from broker.config.effective import Config
from broker.demand.pool.entries import sub_entries
from broker.demand.pool.messages import Offer
from broker.demand.pool.packing import Supply
from broker.demand.pool.pilots import AtEntry
from broker.demand.protocol import Room, View
from broker.model.pilots import Place

_MANY = 10**9
_AWAITED_INTERVALS = 10  # For which an entry that cannot be listed keeps its jobs from worse entries.
_SLOW_FOR = 4  # Times `overflow_after`. Withdrawn pilots cannot show that the entry is still slow.


class Overflow:
    def __init__(self, client: str, overflow_after: float | None) -> None:
        self._client = client
        self._overflow_after = overflow_after
        self._unlisted_since: dict[str, float] = {}
        self._overdue_at: dict[str, float] = {}

    def supply(self, view: View, offer: Offer, room: Room, pilots: AtEntry, lead_time: float) -> Supply:
        now, config, entry, shape = view.now, view.config, offer.entry, offer.shape
        patience = self._overflow_after or config.upkeep_of(entry).stall_after or inf
        if overdue := sum(wait > patience for wait in pilots.waits):
            self._overdue_at[entry] = now
        is_slow = now - self._overdue_at.get(entry, -inf) < _SLOW_FOR * patience
        plainness = shape.gpus, shape.memory / shape.cpus

        queued = len(pilots.waits) + pilots.in_doubt
        at_once, in_all = queued + room.now, queued + room.in_all
        # Each pilot that starts makes room under `max_idle` for another.
        rounds = max(patience / max(lead_time, *pilots.waits, config.broker.interval), 1)
        in_time = int(min(at_once * rounds, in_all)) if at_once else 0
        is_awaited = self._is_awaited(entry, room, config, now)
        return Supply(
            room=at_once,
            queued=queued,
            overdue=overdue,
            started=pilots.started,
            is_open=is_awaited or not room.closed,
            later=_MANY if is_awaited else max(in_time - at_once, 0),
            rank=(is_slow, -config.entries[entry].priority, float(room.price), *plainness),
            shared=room.shared,
            scopes=self._common_scopes(config, entry),
        )

    def _is_awaited(self, entry: str, room: Room, config: Config, now: float) -> bool:
        """A back end is unlisted for a moment at each start, which is no reason to pay another."""
        if not room.closed or room.closed.code != "unlisted":
            self._unlisted_since.pop(entry, None)
            return False
        return now - self._unlisted_since.setdefault(entry, now) < _AWAITED_INTERVALS * config.broker.interval

    def _common_scopes(self, config: Config, entry: str) -> frozenset[str]:
        subs = (sub for sub, _ in sub_entries(config, self._client, entry))
        places = (Place(backend, entry, sub.name, self._client) for sub in subs for backend in sub.backends)
        return frozenset.intersection(*(frozenset(config.scopes_of(place)) for place in places))
