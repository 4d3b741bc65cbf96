"""Which pilots are to be removed or released."""

from collections.abc import Collection, Iterable
from heapq import nsmallest

from broker.config.tables import HeldSettings
from broker.model.pilots import Counts
from broker.model.records import Pilot


def idle_excess(counts: Counts, idle: int, total: int | None, stalled: int) -> int:
    """Idle pilots beyond a request. Those that make up for stalled ones are not."""
    beyond_idle = counts.idle - idle - min(stalled, idle)
    beyond_total = 0 if total is None else counts.idle + counts.running - total
    return min(max(beyond_idle, beyond_total, 0), counts.idle)


def first_to_go(count: int, pilots: Iterable[Pilot], stalled: Collection[str]) -> list[Pilot]:
    """Those at stalled sub-entries; then those that have not reached their site; the newest first."""
    return nsmallest(
        count, pilots, key=lambda p: (p.place.sub_entry not in stalled, p.at_site, -p.submitted, -p.id)
    )


def due_for_release(pilot: Pilot, settings: HeldSettings, now: float) -> bool:
    return is_curable(pilot, settings) and now - pilot.since >= settings.release_after * (pilot.releases + 1)


def is_curable(pilot: Pilot, settings: HeldSettings) -> bool:
    """One that its site still has is not removed, so releases must go on until one finds it again."""
    tries_left = pilot.releases < settings.releases or (pilot.at_site and settings.releases > 0)
    return pilot.hold_is_transient and not pilot.on_node and tries_left
