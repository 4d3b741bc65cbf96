"""Reads the ledger at one moment into the planner's snapshot."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from broker.config.effective import Entry, SubEntry
from broker.engine.gates import Gates
from broker.engine.stalls import stalls
from broker.model import scopes
from broker.model.decisions import Reason
from broker.model.pilots import Place, State
from broker.model.requests import Request
from broker.policy.quota import Quota
from broker.policy.snapshot import Candidate, Need, Snapshot
from broker.state.controls import Controls
from broker.state.credentials import Kind, files_of
from broker.state.demand import added_up
from broker.state.ledger import Ledger
from broker.state.pilots import health_key
from broker.state.quotas import Quotas


class SnapshotBuilder:
    """Good until the ledger changes, or until `next_change`. With other `controls`, a what-if."""

    def __init__(self, ledger: Ledger, controls: Controls | None = None) -> None:
        self._ledger = ledger
        self._config = ledger.config
        self.now = ledger.clock.time()
        controls = controls or ledger.controls
        proven = ledger.clock.proven()
        self._changes = [*controls.expire(self.now, proven), *ledger.demand.expire(self.now, proven)]
        self.rooms = Quotas(ledger, controls, self.now, self._changes)
        self.gates = Gates(ledger, controls, self.rooms, self.now, self._changes)
        self._steered: Counter[str] = Counter()  # Pilots that this plan may send to each back end.
        self._watched: set[int] = set()  # Equal launches are one object.

    @property
    def next_change(self) -> float | None:
        """When the passing of time alone next changes what was read."""
        return min(self._changes, default=None)

    def snapshot(self) -> Snapshot:
        needs = [
            need
            for entry, clients in self._ledger.demand.by_entry().items()
            for need in self.needs(entry, clients)
        ]
        weights = {name: client.weight for name, client in self._config.clients.items()}
        return Snapshot(needs, weights, self._ledger.pilots.live())

    def needs(self, name: str, clients: Mapping[str, Sequence[Request]]) -> list[Need]:
        entry = self._config.entries.get(name)
        needs = [self._need(name, entry, client, requests) for client, requests in clients.items()]
        return needs if entry is None else self._with_derived_limits(entry, needs)

    def probe(self, entry: Entry, sub_entry: SubEntry, client: str) -> Snapshot:
        """One pilot that an operator asks for: limits bind it, but closures and back-off do not."""
        requests = self._ledger.demand.of(entry.name, client)
        way = self._way(entry, sub_entry, client, requests, 1, probe=True)
        # It goes with the credentials and parameters that the client's pilots would have.
        by_request = {each.tag: 1 for each in requests if each.parameters}
        return Snapshot([Need(entry.name, client, 1, [way], by_request=by_request)])

    def ways(
        self, entry: Entry, client: str, requests: Sequence[Request] = (), wanted: int = 0
    ) -> list[Candidate]:
        share = -(-wanted // len(entry.sub_entries))
        return [self._way(entry, sub, client, requests, share) for sub in entry.sub_entries.values()]

    def _need(self, name: str, entry: Entry | None, client: str, requests: Sequence[Request]) -> Need:
        scope = scopes.entry_client(name, client)
        counts = self._ledger.pilots.counts(scope)
        if len(requests) > 1:
            # An expired credential stops only the request that brought it.
            if any(each.idle and not self._own_problem(each) for each in requests):
                requests = [_silenced(each) if self._own_problem(each) else each for each in requests]
            requests = [self._apart(name, each) if each.tag else each for each in requests]
        idle, total = added_up(requests)
        shortfall = max(idle - counts.idle, 0)
        allowed = shortfall + idle if total is None else max(total - counts.total, 0)
        met = f"{counts.idle} of the {idle} idle pilots requested are queued"
        if counts.in_doubt:
            met = f"of the {idle} idle pilots requested, {counts.idle - counts.in_doubt} are queued"
            met += f" and {counts.in_doubt} await their queue's word"
        if allowed < shortfall:
            shortfall, met = (
                allowed,
                f"the request allows {total} pilots in all, and {counts.total} are alive",
            )
        elif shortfall:
            met = f"these pilots meet the request for {idle} idle"
        if entry is None:
            gone = Reason("disabled", scopes.entry(name), f"the configuration has no entry {name}")
            return Need(
                name, client, shortfall, [Candidate(Place("", name, "", client), closed=gone)], met=met
            )

        stalled, starting = stalls(self._ledger, entry, client, self.now)
        made_up = min(sum(stalled.values()), idle) if starting else 0
        make_up = max(min(idle - counts.idle + made_up, allowed) - shortfall, 0)
        if not shortfall and not make_up:
            self._watch_credentials(entry, client)
            return Need(name, client, 0, (), met=met)
        ways = self.ways(entry, client, requests, shortfall + make_up)
        if make_up:
            ways = [replace(way, starting=way.place.sub_entry in starting) for way in ways]
        by_request = self._by_request(name, client, requests, shortfall + make_up)
        return Need(name, client, shortfall, ways, make_up, entry.selection == "glideinwms", by_request, met)

    def _apart(self, entry: str, request: Request) -> Request:
        """Its pilots serve no other request, so neither its surplus nor its unused total may add up."""
        own = self._ledger.pilots.tagged(entry, request.client, request.tag)
        total = None if request.total is None else max(request.total, own.total)
        idle = request.idle if total is None else min(request.idle, own.idle + total - own.total)
        return replace(request, idle=max(idle, own.idle), total=total)

    def _by_request(
        self, entry: str, client: str, requests: Sequence[Request], wanted: int
    ) -> dict[str, int]:
        if not any(request.tag for request in requests):
            return {}
        census = self._ledger.pilots
        short: Counter[str] = Counter()
        for request in requests:
            short[request.tag] += request.idle
        for place in census.places(entry):
            if place.client == client and place.request in short:
                short[place.request] -= len(census.at(place, State.IDLE)) + len(
                    census.at(place, State.IN_DOUBT)
                )
        shortfalls = +short
        # Pilots that make up for stalled ones are short in no request; the largest with room takes them.
        roomy = [
            r for r in requests if r.total is None or r.total > census.tagged(entry, client, r.tag).total
        ]
        largest = max(roomy or requests, key=lambda request: request.idle).tag
        shortfalls[largest] += max(wanted - shortfalls.total(), 0)
        return shortfalls

    def _way(
        self,
        entry: Entry,
        sub: SubEntry,
        client: str,
        requests: Sequence[Request],
        share: int,
        probe: bool = False,
    ) -> Candidate:
        ways = []
        for backend in sub.backends:
            place = Place(backend, entry.name, sub.name, client)
            closed = self.gates.closed(entry, sub, place, probe) or self._credential_gate(
                sub, place, requests
            )
            idle = self._ledger.pilots.counts(health_key(place)).idle
            ways.append(Candidate(place, idle, () if closed else self.rooms.at(place, probe), closed))
        way = ways[0] if len(ways) == 1 else min(ways, key=self._load)
        self._steered[way.place.backend] += 0 if way.closed else share
        return way

    def _load(self, way: Candidate) -> tuple[bool, bool, float, int]:
        """Of a pool's back ends, the healthy one with room and the fewest pilots comes first."""
        backend = way.place.backend
        full = any(not room.fits(way.place, 0) for room in way.rooms)
        pilots = self._ledger.pilots.counts(scopes.backend(backend)).total
        avoided = self._ledger.health.avoided_until(way.place, self.now)
        return way.closed is not None, full, avoided, pilots + self._steered[backend]

    def _own_problem(self, request: Request) -> str | None:
        if not request.scitoken_file and not request.proxy_file:
            return None
        kinds: tuple[Kind, Kind] = ("scitoken", "proxy")
        files = zip((request.scitoken_file, request.proxy_file), kinds, strict=True)
        return self._ledger.credentials.problem([(path, kind) for path, kind in files if path], self.now)

    def _credential_gate(self, sub: SubEntry, place: Place, requests: Sequence[Request]) -> Reason | None:
        launch = sub.launch(place.client)
        problem = next(filter(None, map(self._own_problem, requests)), None)
        if launch and not (requests and all(each.scitoken_file or each.proxy_file for each in requests)):
            problem = problem or self._ledger.credentials.problem(files_of(launch), self.now)
        return (
            Reason("credential", scopes.entry_client(place.entry, place.client), problem) if problem else None
        )

    def _watch_credentials(self, entry: Entry, client: str) -> None:
        """The warning must come ahead of time, also while nothing is being submitted."""
        for sub in entry.sub_entries.values():
            if (launch := sub.launch(client)) and id(launch) not in self._watched:
                self._watched.add(id(launch))
                self._ledger.credentials.problem(files_of(launch), self.now)

    def derived(self, entry: Entry, ways: Sequence[Candidate]) -> Mapping[str, list[Quota]]:
        # A sub-entry that any client cannot use fully leaves its share to the others.
        shut = {way.place.sub_entry for way in ways if way.closed or self.rooms.is_probing(way.place)}
        return self.rooms.derived(entry, shut)

    def _with_derived_limits(self, entry: Entry, needs: list[Need]) -> list[Need]:
        ways = [way for need in needs for way in need.ways]
        if len(entry.sub_entries) == 1 or not ways:
            return needs
        derived = self.derived(entry, ways)
        return [
            replace(need, ways=[_bound(way, derived.get(way.place.sub_entry, ())) for way in need.ways])
            for need in needs
        ]


def _silenced(request: Request) -> Request:
    """It asks for nothing, but its pilots are still its own."""
    return replace(request, idle=0, total=0, scitoken_file=None, proxy_file=None)


def _bound(way: Candidate, rooms: Sequence[Quota]) -> Candidate:
    return Candidate(way.place, way.idle, [*rooms, *way.rooms], way.closed, way.starting) if rooms else way
