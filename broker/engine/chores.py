"""Gathers the removals and releases that are due: drains, excess, old and held pilots."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile

from broker.config.tables import Upkeep
from broker.engine.releases import releasable
from broker.engine.stalls import stalls
from broker.model import scopes
from broker.model.controls import Closure, ClosureKind
from broker.model.pilots import Place, State
from broker.model.records import Pilot
from broker.model.requests import Removal
from broker.model.units import format_duration
from broker.policy import upkeep
from broker.state.controls import signature
from broker.state.demand import Pair, added_up
from broker.state.ledger import Ledger


@dataclass(slots=True)
class Chores:
    """Pilots to remove are listed under the reason."""

    remove: dict[str, list[Pilot]] = field(default_factory=lambda: defaultdict(list))
    remove_started: dict[str, list[Pilot]] = field(default_factory=lambda: defaultdict(list))
    release: list[Pilot] = field(default_factory=list)


def may_be_running(ledger: Ledger, pilot: Pilot) -> bool:
    """A grid job's state lags its site: one that shows as idle may be at work."""
    if pilot.on_node or ledger.demand.has_joined(pilot.batch, pilot.job_id):
        return True
    allowed = ledger.config.upkeep_of(pilot.place.entry).remove_at_site
    return pilot.at_site and not pilot.ended_at_site and not allowed


class Caretaker:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._excess_since: dict[tuple[Pair, str | None], float] = {}

    def due(self, backend: str) -> Chores:
        """For one back end, just after its listing."""
        ledger, chores, now = self._ledger, Chores(), self._ledger.clock.time()
        drains = {
            change.scope: change
            for change in ledger.controls
            if isinstance(change, Closure) and change.kind is ClosureKind.DRAIN
        }
        pairs: dict[Pair, None] = {}
        for entry in ledger.pilots.entries():
            settings = ledger.config.upkeep_of(entry)
            timed = settings.idle_lifetime is not None or ledger.pilots.counts(scopes.entry(entry)).held
            for place in ledger.pilots.places(entry):
                if place.backend == backend:
                    pairs[entry, place.client] = None
                    if timed:
                        self._look_after(place, settings, chores, now)
                    for scope in ledger.config.scopes_of(place) if drains else ():
                        if scope in drains:
                            self._drain(place, drains[scope], chores)
        verdict = releasable(ledger, chores.release)
        chores.release = verdict.admitted
        for pilot in verdict.withheld:  # Its replacement may keep the room for good.
            self._remove_if_overdue(pilot, chores, now)
        for entry, client in pairs:
            tags = dict.fromkeys(request.tag for request in ledger.demand.of(entry, client))
            for tag in list(tags) if any(tags) else [None]:
                self._trim(entry, client, tag, backend, chores, now)
        for key in [key for key in self._excess_since if not ledger.pilots.has_pilots(key[0])]:
            del self._excess_since[key]
        return chores

    def _waiting(self, pilots: Iterable[Pilot]) -> list[Pilot]:
        return [pilot for pilot in pilots if pilot.listed and not may_be_running(self._ledger, pilot)]

    def _look_after(self, place: Place, settings: Upkeep, chores: Chores, now: float) -> None:
        census = self._ledger.pilots
        for pilot in census.at(place, State.HELD):
            if pilot.ended_at_site:
                chores.remove["it has ended at its site"].append(pilot)
            elif upkeep.due_for_release(pilot, settings.held, now):
                chores.release.append(pilot)
            elif not upkeep.is_curable(pilot, settings.held):
                self._remove_if_overdue(pilot, chores, now)
        if (lifetime := settings.idle_lifetime) is not None:
            old = takewhile(lambda pilot: now - pilot.since >= lifetime, census.at(place, State.IDLE))
            chores.remove[f"idle for more than {format_duration(lifetime)}"] += self._waiting(old)

    def _remove_if_overdue(self, pilot: Pilot, chores: Chores, now: float) -> None:
        longest = self._ledger.config.upkeep_of(pilot.place.entry).held.remove_after
        if longest is not None and now - pilot.since >= longest:
            chores.remove["held for too long"] += self._waiting([pilot])

    def _drain(self, place: Place, drain: Closure, chores: Chores) -> None:
        census, why = self._ledger.pilots, f"{drain.scope} was drained {signature(drain)}"
        if drain.remove_running:
            states = (State.IDLE, State.RUNNING, State.HELD, State.UNKNOWN)
            chores.remove_started[why] += [p for state in states for p in census.at(place, state) if p.job_id]
        else:
            pilots = self._waiting(census.at(place, State.IDLE))
            chores.remove[why] += [pilot for pilot in pilots if not self._ledger.is_probe(pilot)]

    def _trim(
        self, name: str, client: str, tag: str | None, backend: str, chores: Chores, now: float
    ) -> None:
        """Every back end of an entry picks the same pilots, and removes those that are its own.

        Where requests have tags, each answers for its own pilots alone.
        """
        ledger, entry = self._ledger, self._ledger.config.entries.get(name)
        counts = ledger.pilots.counts(scopes.entry_client(name, client))
        is_open = entry is not None and entry.enabled and entry.allows(client)
        requests = ledger.demand.of(name, client) if is_open else ()
        if tag is not None:
            counts = ledger.pilots.tagged(name, client, tag)
            requests = [request for request in requests if request.tag == tag]
        idle, total = added_up(requests)
        if counts.idle <= idle and (total is None or counts.total <= total):
            self._excess_since.pop(((name, client), tag), None)
            return
        margin = sum(request.margin for request in requests)
        idle, total = idle + margin, None if total is None else total + margin
        removal = min((request.removal for request in requests), default=Removal.IDLE)
        stalled = stalls(ledger, entry, client, now)[0] if entry and counts.idle > idle else {}
        excess = upkeep.idle_excess(counts, idle, total, sum(stalled.values()))
        running = counts.running - total if total is not None and removal is Removal.RUNNING else 0
        grace = ledger.config.upkeep_of(name).excess_grace
        # Pilots for which no request was ever seen were adopted; their request may be on its way.
        known = not is_open or ((name, client) in ledger.demand.last_seen and ledger.demand.is_whole(client))
        if (not excess and running <= 0) or not known or grace is None or removal is Removal.NONE:
            self._excess_since.pop(((name, client), tag), None)
            return
        monotonic = ledger.clock.monotonic()
        if monotonic - self._excess_since.setdefault(((name, client), tag), monotonic) < grace:
            return

        why = "beyond the request" if is_open else "its entry is disabled, deleted or closed to the client"
        idle_pilots = list(ledger.pilots.of(name, client, State.IDLE, tag=tag))
        waiting = [
            pilot
            for pilot in self._waiting(idle_pilots)
            if not ledger.is_probe(pilot) and not (removal is Removal.UNSENT and pilot.at_site)
        ]
        # Those that have joined their pool are not idle, whatever the queue says.
        excess -= sum(ledger.demand.has_joined(pilot.batch, pilot.job_id) for pilot in idle_pilots)
        chosen = upkeep.first_to_go(excess, waiting, stalled)
        chores.remove[why] += [pilot for pilot in chosen if pilot.place.backend == backend]
        chosen = upkeep.first_to_go(running, ledger.pilots.of(name, client, State.RUNNING, tag=tag), ())
        chores.remove_started[why] += [pilot for pilot in chosen if pilot.place.backend == backend]
