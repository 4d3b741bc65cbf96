"""Which pilots to remove or release: those that are held, old, drained, or beyond their request."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from heapq import nsmallest

from broker.config.effective import Config
from broker.config.tables import Upkeep
from broker.model.controls import Closure, ClosureKind, signature
from broker.model.pilots import Counts, Place, State
from broker.model.requests import Removal, Request, added_up
from broker.model.scopes import Scope
from broker.model.units import format_duration
from broker.policy import releases
from broker.policy.plan import EntryPlan, PlannedRemoval
from broker.policy.snapshot import ClientState, EntryState, PilotState, Snapshot
from broker.policy.stalls import find_stalls

Closures = Mapping[Scope, Sequence[Closure]]


def may_be_running(pilot: PilotState, settings: Upkeep) -> bool:
    """A grid job's state lags its site: one that shows as idle may be at work."""
    return (
        pilot.on_node
        or pilot.joined
        or (pilot.at_site and not (pilot.ended_at_site or settings.remove_at_site))
    )


def is_drained(pilot: PilotState, drain: Closure, settings: Upkeep, now: float) -> bool:
    """Whether the drain removes the pilot, once its queue has shown it."""
    if drain.removes_running(now):
        return pilot.state is not State.LEAVING
    return (
        pilot.state in (State.IDLE, State.IN_DOUBT)
        and not pilot.probe
        and not may_be_running(pilot, settings)
    )


def states_to_review(
    config: Config, closures: Closures, entry: str, client: ClientState, now: float
) -> set[State]:
    """A snapshot copies only the pilots that upkeep could act on, since most of the time there are none."""
    states, lifetime = {State.HELD}, config.upkeep_of(entry).idle_lifetime
    for each in client.places:
        if lifetime is not None and each.idle_since is not None and now - each.idle_since >= lifetime:
            states.add(State.IDLE)
        for drain in drains_at(config, closures, each.place) if closures else ():
            states.update(State if drain.removes_running(now) else [State.IDLE])
    for _, _, requests in _beyond_request(config, entry, client):
        states.update([State.IDLE, State.RUNNING] if _removal(requests) is Removal.RUNNING else [State.IDLE])
    return states


class EntryUpkeep:
    """Begins one entry's plan, with its stalls, removals and releases."""

    def __init__(self, snapshot: Snapshot, entry: EntryState) -> None:
        self._snapshot = snapshot
        self._entry = entry
        self._plan = EntryPlan(avoided=snapshot.avoided)
        self._settings = snapshot.config.upkeep_of(entry.name)

    def plan(self) -> EntryPlan:
        clients = self._entry.clients
        self._held([pilot for client in clients for pilot in client.pilots if pilot.state is State.HELD])
        for client in clients:
            stalls = find_stalls(
                self._snapshot.config.entries.get(self._entry.name), client, self._snapshot.now
            )
            self._plan.expire_at(stalls.until)
            self._plan.stalls[client.name] = stalls
            self._old(client)
            self._drained(client)
            for tag, counts, requests in _beyond_request(self._snapshot.config, self._entry.name, client):
                self._excess(client, tag, counts, requests)
        return self._plan

    def _held(self, pilots: Iterable[PilotState]) -> None:
        settings, due, stuck = self._settings.held, [], []
        for pilot in pilots:
            if pilot.ended_at_site:
                self._remove([pilot], "it has ended at its site")
            elif not releases.is_curable(pilot, settings):
                stuck.append(pilot)
            elif self._is_due(pilot.since, settings.release_after * (pilot.releases + 1)):
                due.append(pilot)
        withheld = releases.withheld(self._snapshot, due) if due else {}
        self._plan.releases = [pilot.id for pilot in due if pilot.id not in withheld]
        # A pilot whose release is withheld may never get one, as its replacement can keep the room.
        stuck += [pilot for pilot in due if pilot.id in withheld]
        overdue = [
            pilot for pilot in self._waiting(stuck) if self._is_due(pilot.since, settings.remove_after)
        ]
        self._remove(overdue, "held for too long")

    def _old(self, client: ClientState) -> None:
        if (lifetime := self._settings.idle_lifetime) is None:
            return
        if [each for each in client.places if self._is_due(each.idle_since, lifetime)]:
            idle = self._waiting(pilot for pilot in client.pilots if pilot.state is State.IDLE)
            old = [pilot for pilot in idle if self._is_due(pilot.since, lifetime)]
            self._remove(old, f"idle for more than {format_duration(lifetime)}")

    def _drained(self, client: ClientState) -> None:
        for each in client.places if client.pilots and self._snapshot.closures else ():
            for drain in drains_at(self._snapshot.config, self._snapshot.closures, each.place):
                self._plan.upkeep_due = True
                running = drain.removes_running(self._snapshot.now)
                pilots = [
                    pilot
                    for pilot in client.pilots
                    if pilot.place == each.place
                    and (pilot.job_id if running else pilot.listed)
                    and is_drained(pilot, drain, self._settings, self._snapshot.now)
                ]
                self._remove(pilots, f"{drain.scope} was drained {signature(drain)}", running)

    def _excess(
        self, client: ClientState, tag: str | None, counts: Counts, requests: Sequence[Request]
    ) -> None:
        is_open = _is_open(self._snapshot.config, self._entry.name, client.name)
        removal, stalled = _removal(requests), self._plan.stalls[client.name].idle
        (idle, total), margin = added_up(requests), sum(request.margin for request in requests)
        idle, total = idle + margin, None if total is None else total + margin
        excess = _idle_excess(counts, idle, total, sum(stalled.values()) if counts.idle > idle else 0)
        running = counts.running - total if total is not None and removal is Removal.RUNNING else 0
        if (not excess and running <= 0) or removal is Removal.NONE:
            return
        key, monotonic = (client.name, tag), self._snapshot.monotonic
        since = self._plan.excess_since[key] = self._entry.excess_since.get(key, monotonic)
        if not self._is_due(self._snapshot.now - (monotonic - since), _grace(self._settings, requests)):
            return

        why = "beyond the request" if is_open else "its entry is disabled, deleted or closed to the client"
        own = [pilot for pilot in client.pilots if tag in (None, pilot.place.request)]
        queued = [pilot for pilot in own if pilot.state is State.IDLE]
        unwanted = [
            p for p in self._waiting(queued) if not p.probe and not (removal is Removal.UNSENT and p.at_site)
        ]
        # Pilots that have joined their pool are not idle, whatever the queue says.
        self._remove(_first_to_go(excess - sum(pilot.joined for pilot in queued), unwanted, stalled), why)
        self._remove(
            _first_to_go(running, (p for p in own if p.state is State.RUNNING), ()), why, running=True
        )

    def _is_due(self, since: float | None, wait: float | None) -> bool:
        """Whether a wait is over. If it is not, the plan holds until it is."""
        if since is None or wait is None:
            return False
        if since + wait > self._snapshot.now:
            self._plan.expire_at(since + wait)
            return False
        self._plan.upkeep_due = True
        return True

    def _waiting(self, pilots: Iterable[PilotState]) -> list[PilotState]:
        return [pilot for pilot in pilots if pilot.listed and not may_be_running(pilot, self._settings)]

    def _remove(self, pilots: Iterable[PilotState], why: str, running: bool = False) -> None:
        for pilot in pilots:
            self._plan.upkeep_due = True
            if running or pilot.id not in self._plan.removals:
                self._plan.removals[pilot.id] = PlannedRemoval(why, spare_started=not running)


def drains_at(config: Config, closures: Closures, place: Place) -> Iterator[Closure]:
    """The drain in force in each of the place's scopes."""
    for scope in config.scopes_of(place):
        yield from [each for each in closures.get(scope, ()) if each.kind is ClosureKind.DRAIN][-1:]


def _is_open(config: Config, name: str, client: str) -> bool:
    entry = config.entries.get(name)
    return entry is not None and entry.enabled and entry.allows(client)


def _beyond_request(
    config: Config, entry: str, client: ClientState
) -> Iterator[tuple[str | None, Counts, Sequence[Request]]]:
    """Where there are more pilots than requested. Requests with tags each answer for their own pilots."""
    is_open = _is_open(config, entry, client.name)
    if is_open and not client.demand_known:  # The request of adopted pilots may be on its way.
        return
    tags = dict.fromkeys(request.tag for request in client.requests)
    in_force = client.requests if is_open else ()
    # Pilots without a tag may outlive their request.
    for tag in list(tags | {"": None}) if any(tags) else [None]:
        counts = client.counts if tag is None else client.tagged(tag)
        requests = [request for request in in_force if tag in (None, request.tag)]
        idle, total = added_up(requests)
        if counts.idle > idle or (total is not None and counts.total > total):
            yield tag, counts, requests


def _removal(requests: Iterable[Request]) -> Removal:
    return min((request.removal for request in requests), default=Removal.IDLE)


def _grace(settings: Upkeep, requests: Sequence[Request]) -> float | None:
    """A source that sees the jobs knows sooner than the default that they have gone."""
    asked = [request.grace for request in requests if request.grace is not None]
    if "excess_grace" in settings.model_fields_set or not asked or len(asked) < len(requests):
        return settings.excess_grace
    return min(max(asked), settings.excess_grace or 0)


def _idle_excess(counts: Counts, idle: int, total: int | None, stalled: int) -> int:
    """Idle pilots beyond a request. Those that make up for stalled ones are not."""
    beyond_idle = counts.idle - idle - min(stalled, idle)
    beyond_total = 0 if total is None else counts.idle + counts.running - total
    return min(max(beyond_idle, beyond_total, 0), counts.idle)


def _first_to_go(count: int, pilots: Iterable[PilotState], stalled: Collection[str]) -> list[PilotState]:
    """Those at stalled sub-entries; then those that have not reached their site; the newest first."""
    return nsmallest(
        count, pilots, key=lambda p: (p.place.sub_entry not in stalled, p.at_site, -p.submitted, -p.id)
    )
