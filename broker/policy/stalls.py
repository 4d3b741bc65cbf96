"""Finds the sub-entries at which a client's pilots wait, and none starts."""

from collections.abc import Collection, Mapping
from math import inf
from typing import NamedTuple

from broker.config.effective import Entry
from broker.policy.snapshot import ClientState


class Stalls(NamedTuple):
    idle: Mapping[str, int] = {}  # By stalled sub-entry.
    # Siblings to send more pilots to: each has started one lately, or has none waiting and so is untried.
    starting: Collection[str] = ()
    until: float = inf  # When time alone may change the answer.
    in_downtime: Collection[str] = ()  # Those of `idle` that a downtime stalls.


_NONE = Stalls()


def find_stalls(entry: Entry | None, client: ClientState, now: float) -> Stalls:
    if entry is None or (stall_after := entry.upkeep.stall_after) is None or not client.counts.idle:
        return _NONE
    lately = now - stall_after
    started = {name: health.last_start for name, health in client.health.items()}
    waits = [
        (each.place.sub_entry, max(each.idle_since, started[each.place.sub_entry]))
        for each in client.places
        if each.idle_since is not None
    ]
    idle = {name: client.idle_at(name) for name, since in waits if since <= lately}
    enabled = [sub.name for sub in entry.sub_entries.values() if idle and sub.enabled]
    starting = {name for name in enabled if started[name] > lately or not client.idle_at(name)}
    times = [*(since for _, since in waits), *(started[name] for name in starting)]
    return Stalls(idle, starting, min((time for time in times if time > lately), default=inf) + stall_after)
