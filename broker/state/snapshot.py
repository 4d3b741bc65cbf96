"""Copies the ledger's facts into a snapshot for the planner. It decides nothing and changes nothing."""

from collections.abc import Collection, Iterable, Mapping

from broker.config.effective import SubEntry
from broker.model import scopes
from broker.model.controls import ClosureKind, Occurrence
from broker.model.health import HealthKey
from broker.model.pilots import Place, State
from broker.model.records import Pilot
from broker.model.scopes import Scope
from broker.policy import backoff, upkeep
from broker.policy.pool_tokens import FixedToken
from broker.policy.quota import Quota
from broker.policy.snapshot import (
    BackendState,
    ClientState,
    EntryState,
    ExcessSince,
    PilotState,
    PlaceState,
    Snapshot,
)
from broker.policy.spending import spent_before_hold
from broker.state.controls import Controls
from broker.state.ledger import Ledger
from broker.state.pool_tokens import fixed_tokens
from broker.state.quotas import Quotas


class SnapshotBuilder:
    """Entries are added one by one, so that a large snapshot need not hold up the event loop."""

    def __init__(self, ledger: Ledger, controls: Controls | None = None) -> None:
        self._ledger = ledger
        self._config = ledger.config
        self._controls = controls or ledger.controls
        self._now = ledger.clock.time()
        self._reader = Quotas(ledger, controls)
        self._entries: list[EntryState] = []
        self._scopes: set[Scope] = set()
        self._quotas: dict[Scope, list[Quota]] = {}
        self._closures: dict[Scope, list[Occurrence]] = {}
        self._fixed_tokens: dict[Place, FixedToken] = {}

    def add(self, name: str, excess_since: ExcessSince) -> EntryState:
        """The whole entry, with the pilots that upkeep has to review."""
        ledger = self._ledger
        entry = self._entry(name, ledger.clients_at(name))
        clients_with_pilots = []
        for client in entry.clients:
            states = sorted(upkeep.states_to_review(self._config, self._closures, name, client, self._now))
            pilots = [pilot_state(ledger, pilot) for pilot in ledger.pilots.of(name, client.name, *states)]
            clients_with_pilots.append(client._replace(pilots=pilots) if pilots else client)
        self._entries.append(entry._replace(clients=clients_with_pilots, excess_since=excess_since))
        return self._entries[-1]

    def add_counts(self, name: str, clients: Collection[str], for_jobs: bool = False) -> "SnapshotBuilder":
        """Only these clients of the entry, and no single pilots. `for_jobs`: as if their jobs asked here."""
        self._entries.append(self._entry(name, clients, for_jobs))
        return self

    def build(self) -> Snapshot:
        ledger = self._ledger
        backends = {
            name: BackendState(
                ledger.pilots.counts(scopes.backend(name)).total,
                ledger.trackers[name].queue is not None,
                ledger.trackers[name].unlisted,
                ledger.trackers[name].busy,
            )
            for name in self._config.backends
        }
        return Snapshot(
            ledger.clock.time(),
            ledger.clock.monotonic(),
            self._config,
            self._entries,
            backends,
            self._quotas,
            self._closures,
            self._reader.releasing,
            ledger.health.avoided(self._now),
            ledger.budgets.billing(),
            dict(ledger.credentials.problems),
            self._fixed_tokens,
            ledger.journal.error,
            ledger.staging.reasons,
            ledger.announcements.awaited,
        )

    def _entry(self, name: str, clients: Collection[str], for_jobs: bool = False) -> EntryState:
        entry, pilots = self._config.entries.get(name), self._ledger.pilots
        subs = entry.sub_entries if entry else {}
        states = [self._client(name, client, subs, for_jobs) for client in clients]
        for state in states:
            self._fixed_tokens.update(fixed_tokens(self._ledger, name, state))
        within = set(self._ledger.scopes_at(name, clients))
        for scope in within - self._scopes:
            if quotas := self._reader.for_planning(scope):
                self._quotas[scope] = quotas
            if closures := self._controls.closures(scope):
                self._closures[scope] = closures
        self._scopes |= within
        if any(scope in self._closures for scope in within):
            states = [each._replace(in_downtime=self._in_downtime(name, subs, each.name)) for each in states]
        counts = {sub: pilots.counts(scopes.sub_entry(name, sub)) for sub in subs}
        return EntryState(
            name, states, counts, frozenset(scope for scope in within if scope.entry is None), {}
        )

    def _in_downtime(self, entry: str, subs: Mapping[str, SubEntry], client: str) -> set[str]:
        def is_down(place: Place) -> bool:
            found = (each for at in self._config.scopes_of(place) for each in self._closures.get(at, ()))
            return any(each.active and each.kind is ClosureKind.DOWNTIME for each in found)

        return {
            name
            for name, sub in subs.items()
            if all(is_down(Place(backend, entry, name, client)) for backend in sub.backends)
        }

    def _client(self, entry: str, client: str, sub_entries: Iterable[str], for_jobs: bool) -> ClientState:
        ledger, pilots, places = self._ledger, self._ledger.pilots, []
        for place in pilots.clients(entry).get(client, ()):
            oldest = next(iter(pilots.at(place, State.IDLE)), None)
            places.append(PlaceState(place, pilots.counts(place), oldest.since if oldest else None))
        names = (*sub_entries, *(each.place.sub_entry for each in places))
        health = {sub: ledger.health[HealthKey(entry, sub, client)] for sub in names}
        requests, known = ledger.demand.of(entry, client), ledger.demand.is_known(entry, client)
        if for_jobs or any(each.idle and each.follows_jobs for each in requests):
            health = {sub: backoff.reopened(own) if own.empty else own for sub, own in health.items()}
        probes = {
            sub: sum(
                pilot.place.sub_entry == sub and backoff.is_probe(pilot, own)
                for pilot in pilots.of(entry, client, State.IN_DOUBT, State.IDLE, State.RUNNING)
            )
            for sub, own in health.items()
            if own.until is not None
        }
        counts = pilots.counts(scopes.entry_client(entry, client))
        return ClientState(client, requests, known, counts, places, health, probes)


def client_snapshot(ledger: Ledger, entry: str, client: str) -> Snapshot:
    return SnapshotBuilder(ledger).add_counts(entry, [client]).build()


def pilot_state(ledger: Ledger, pilot: Pilot) -> PilotState:
    return PilotState(
        *(pilot.id, pilot.place, pilot.state, pilot.since, pilot.submitted, pilot.job_id, pilot.listed),
        *(pilot.on_node, pilot.at_site, pilot.ended_at_site, pilot.hold_is_transient, pilot.releases),
        ledger.is_probe(pilot),
        ledger.demand.has_joined(pilot.batch, pilot.job_id),
        spent_before_hold(pilot) if pilot.state is State.HELD and ledger.config.budgets else None,
    )
