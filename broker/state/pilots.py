"""The live pilots, and their counts in every scope. Counts change by differences."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from broker.config.effective import Config
from broker.model.pilots import Counts, Place, State
from broker.model.records import Pilot
from broker.model.scopes import Scope

_NONE = Counts()
_WEIGHT = {
    State.IN_DOUBT: Counts(idle=1, in_doubt=1, total=1),
    State.IDLE: Counts(idle=1, total=1),
    State.RUNNING: Counts(running=1, total=1),
    State.HELD: Counts(held=1, total=1),
    State.LEAVING: Counts(total=1),
    State.UNKNOWN: Counts(total=1),
}


class LivePilots:
    def __init__(self, config: Config, pilots: Iterable[Pilot]) -> None:
        self.by_id: dict[int, Pilot] = {}
        self._config = config
        self._by_place: dict[Place, dict[State, dict[int, Pilot]]] = {}  # Longest in their state first.
        self._places: dict[str, dict[str, dict[Place, None]]] = {}  # By entry and client.
        self._counts: dict[str | Place, Counts] = {}
        self._cores: Counter[Scope] = Counter()
        self._by_client: dict[Scope, dict[str, int]] = defaultdict(dict)
        # Differences are gathered by place, and reach the scopes when a count is read.
        self._differences: dict[tuple[Place, State, int | None], int] = defaultdict(int)
        for pilot in pilots:
            self.add(pilot)

    def reconfigure(self, config: Config, entries: Iterable[str]) -> None:
        """Count the pilots of these entries anew, under their present names and groups."""
        places = [place for entry in entries for place in self.places(entry)]
        pilots = [pilot for place in places for state in State for pilot in self.at(place, state)]
        for pilot in pilots:
            self.discard(pilot)
        if pilots:
            self._add_up()
        self._config = config
        for pilot in sorted(pilots, key=lambda pilot: pilot.since):
            pilot.place = config.renamed(pilot.place)
            self.add(pilot)

    def add(self, pilot: Pilot) -> None:
        place = pilot.place
        self.by_id[pilot.id] = pilot
        if (states := self._by_place.get(place)) is None:
            states = self._by_place[place] = {}
            self._places.setdefault(place.entry, {}).setdefault(place.client, {})[place] = None
        states.setdefault(pilot.state, {})[pilot.id] = pilot
        self._differences[place, pilot.state, pilot.terms.cpus] += 1

    def discard(self, pilot: Pilot) -> None:
        place, states = pilot.place, self._by_place[pilot.place]
        del self.by_id[pilot.id], states[pilot.state][pilot.id]
        self._differences[place, pilot.state, pilot.terms.cpus] -= 1
        if not states[pilot.state]:
            del states[pilot.state]
        if not states:
            clients = self._places[place.entry]
            del self._by_place[place], clients[place.client][place]
            if not clients[place.client]:
                del clients[place.client]
            if not clients:
                del self._places[place.entry]

    def move(self, pilot: Pilot, state: State) -> None:
        self.discard(pilot)
        pilot.state = state
        self.add(pilot)

    def entries(self) -> Collection[str]:
        """Those with live pilots, whether or not the file still has them."""
        return self._places.keys()

    def clients(self, entry: str) -> Mapping[str, Collection[Place]]:
        """Those with live pilots at the entry, each with its places."""
        return self._places.get(entry, {})

    def places(self, entry: str) -> list[Place]:
        return [place for places in self.clients(entry).values() for place in places]

    def at(self, place: Place, state: State) -> Collection[Pilot]:
        return self._by_place.get(place, {}).get(state, {}).values()

    def of(self, entry: str, client: str, *states: State) -> Iterator[Pilot]:
        for place in self.clients(entry).get(client, ()):
            for state in states:
                yield from self.at(place, state)

    def counts(self, where: str | Place) -> Counts:
        """In a scope, or at a place."""
        if self._differences:
            self._add_up()
        return self._counts.get(where, _NONE)

    def used(self, scope: Scope, measure: str) -> int:
        """What counts toward a limit on live pilots."""
        counts = self.counts(scope)
        return self._cores[scope] if measure == "cores" else getattr(counts, measure)

    def by_client(self, scope: Scope) -> dict[str, int]:
        """A copy of each client's number of pilots in the scope."""
        return dict(self._by_client[scope]) if self.counts(scope).total else {}

    def _add_up(self) -> None:
        by_place: dict[Place, tuple[Counts, int]] = {}
        for (place, state, cpus), number in self._differences.items():
            if number:
                change, cores = by_place.get(place, (_NONE, 0))
                # An adopted pilot has no known shape if the file has none for its place.
                by_place[place] = _plus(change, _WEIGHT[state], number), cores + number * (cpus or 1)
        self._differences.clear()
        for place, (change, cores) in by_place.items():
            self._counts[place] = _plus(self._counts.get(place, _NONE), change, 1)
            for scope in self._config.scopes_of(place):
                self._counts[scope] = _plus(self._counts.get(scope, _NONE), change, 1)
                if change.total or cores:
                    self._cores[scope] += cores
                    by_client = self._by_client[scope]
                    by_client[place.client] = by_client.get(place.client, 0) + change.total


def _plus(a: Counts, b: Counts, n: int) -> Counts:
    return Counts(a[0] + b[0] * n, a[1] + b[1] * n, a[2] + b[2] * n, a[3] + b[3] * n, a[4] + b[4] * n)
