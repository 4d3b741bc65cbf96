"""Finds the sub-entries at which a client's pilots wait, and none starts."""

from collections.abc import Collection, Mapping

from broker.config.effective import Entry
from broker.model.health import HealthKey
from broker.model.pilots import State
from broker.state.ledger import Ledger

Stalls = tuple[Mapping[str, int], Collection[str]]


def stalls(ledger: Ledger, entry: Entry, client: str, now: float) -> Stalls:
    """The idle pilots at each stalled sub-entry; and if there are any, the siblings to make up at.

    Such a sibling has started a pilot lately, or has none waiting and so has yet to show that it can.
    """
    if entry.upkeep.stall_after is None:
        return {}, ()
    lately, memo = now - entry.upkeep.stall_after, ledger.pilots.memo(entry.name)
    if client not in memo or not memo[client][0] <= lately < memo[client][1]:
        memo[client] = lately, *_look(ledger, entry, client, lately)
    found: Stalls = memo[client][2]
    return found


def _look(ledger: Ledger, entry: Entry, client: str, lately: float) -> tuple[float, Stalls]:
    """First comes the time that `lately` must reach for the answer to change."""
    census = ledger.pilots
    oldest = [
        (place.sub_entry, next(iter(pilots)).since)
        for place in census.places(entry.name)
        if place.client == client and (pilots := census.at(place, State.IDLE))
    ]
    keys = {name: HealthKey(entry.name, name, client) for name in (*entry.sub_entries, *dict(oldest))}
    started = {name: ledger.health[key].last_start for name, key in keys.items()}
    times = [*started.values(), *(since for _, since in oldest)]
    change = min((time for time in times if time > lately), default=float("inf"))
    stalled = {
        name: census.counts(keys[name]).idle for name, since in oldest if max(since, started[name]) <= lately
    }
    enabled = [sub.name for sub in entry.sub_entries.values() if stalled and sub.enabled]
    starting = {name for name in enabled if started[name] > lately or not census.counts(keys[name]).idle}
    return change, (stalled, starting)
