"""Finds the sub-entries at which a client's pilots wait, and none starts or a downtime has begun."""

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
    site_full: bool = False  # Pilots wait at every open sibling, so only a downtime's are made up for.

    def made_up_for(self) -> Collection[str]:
        """The sub-entries whose idle pilots get substitutes."""
        return self.in_downtime if self.site_full else self.idle


_NONE = Stalls()


def find_stalls(entry: Entry | None, client: ClientState, now: float) -> Stalls:
    if entry is None or not client.counts.idle:
        return _NONE
    stalls, down = _by_waiting(entry, client, now), client.in_downtime
    if not down:
        return stalls
    up = {sub.name for sub in entry.sub_entries.values() if sub.enabled and sub.name not in down}
    stranded = {name: idle for name in down if up and (idle := client.idle_at(name))}
    starting = up.intersection(stalls.starting)
    return Stalls(
        {**stalls.idle, **stranded},
        # A downtime's share goes also to siblings that have yet to start a pilot.
        up - stalls.idle.keys() if stranded else starting,
        stalls.until,
        set(stranded),
        site_full=not starting,
    )


def _by_waiting(entry: Entry, client: ClientState, now: float) -> Stalls:
    if (stall_after := entry.upkeep.stall_after) is None:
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
