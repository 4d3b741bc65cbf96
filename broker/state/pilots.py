"""The live pilots, and their counts in every scope. Counts change by differences."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from broker.config.effective import Config
from broker.model.health import HealthKey
from broker.model.pilots import Counts, Place, State
from broker.model.records import Pilot
from broker.model.scopes import entry_client

_NONE = Counts()
_WEIGHT = {
    State.IN_DOUBT: Counts(idle=1, in_doubt=1, total=1),
    State.IDLE: Counts(idle=1, total=1),
    State.RUNNING: Counts(running=1, total=1),
    State.HELD: Counts(held=1, total=1),
    State.LEAVING: Counts(total=1),
    State.UNKNOWN: Counts(total=1),
}


def health_key(place: Place) -> HealthKey:
    return HealthKey(place.entry, place.sub_entry, place.client)


class LivePilots:
    def __init__(self, config: Config, pilots: Iterable[Pilot]) -> None:
        self.config = config
        self.by_id: dict[int, Pilot] = {}
        # By entry, place, state and id; those longest in their state come first.
        self._filed: dict[str, dict[Place, dict[State, dict[int, Pilot]]]] = {}
        self._counts: dict[str | HealthKey, Counts] = {}
        self._live: dict[str, dict[str, dict[str, int]]] = {}
        # Differences are gathered by place, and reach the scopes when a count is read.
        self._differences: dict[tuple[Place, State], int] = defaultdict(int)
        self._memos: dict[str, dict[str, Any]] = defaultdict(dict)
        for pilot in pilots:
            self.add(pilot)

    def add(self, pilot: Pilot) -> None:
        place = pilot.place
        self.by_id[pilot.id] = pilot
        states = self._filed.setdefault(place.entry, {}).setdefault(place, {})
        states.setdefault(pilot.state, {})[pilot.id] = pilot
        self._differences[place, pilot.state] += 1

    def discard(self, pilot: Pilot) -> None:
        place = pilot.place
        del self.by_id[pilot.id]
        places = self._filed[place.entry]
        states = places[place]
        del states[pilot.state][pilot.id]
        if not states[pilot.state]:
            del states[pilot.state]
        if not states:
            del places[place]
        if not places:
            del self._filed[place.entry]
        self._differences[place, pilot.state] -= 1

    def move(self, pilot: Pilot, state: State) -> None:
        self.discard(pilot)
        pilot.state = state
        self.add(pilot)

    def entries(self) -> Collection[str]:
        """Those with live pilots, whether or not the file still has them."""
        return self._filed.keys()

    def places(self, entry: str) -> Collection[Place]:
        return self._filed.get(entry, {}).keys()

    def at(self, place: Place, state: State) -> Collection[Pilot]:
        return self._filed.get(place.entry, {}).get(place, {}).get(state, {}).values()

    def of(self, entry: str, client: str, *states: State, tag: str | None = None) -> Iterator[Pilot]:
        for place in self.places(entry):
            if place.client == client and tag in (None, place.request):
                for state in states:
                    yield from self.at(place, state)

    def tagged(self, entry: str, client: str, tag: str) -> Counts:
        """The pilots that carry one `Request.tag`."""
        counts = _NONE
        for place, states in self._filed.get(entry, {}).items():
            if (place.client, place.request) == (client, tag):
                for state, pilots in states.items():
                    counts = _plus(counts, _WEIGHT[state], len(pilots))
        return counts

    def counts(self, scope: str | HealthKey) -> Counts:
        """For a scope, or for one client at one sub-entry."""
        if self._differences:
            self._add_up()
        return self._counts.get(scope, _NONE)

    def has_pilots(self, pair: tuple[str, str]) -> bool:
        """Whether the client, which comes second, has any at the entry."""
        return self.counts(entry_client(*pair)).total > 0

    def memo(self, entry: str) -> dict[str, Any]:
        """For what was worked out from the entry's pilots. It is emptied when one of them changes state."""
        if self._differences:
            self._add_up()
        return self._memos[entry]

    def live(self) -> Mapping[str, Mapping[str, Mapping[str, int]]]:
        """Pilots by scope, client and entry."""
        self._add_up()
        return self._live

    def _add_up(self) -> None:
        by_place: dict[Place, Counts] = {}
        for (place, state), number in self._differences.items():
            self._memos.pop(place.entry, None)
            if number:
                by_place[place] = _plus(by_place.get(place, _NONE), _WEIGHT[state], number)
        self._differences.clear()
        for place, change in by_place.items():
            scopes = self.config.scopes_of(place)
            keys: tuple[str | HealthKey, ...] = (health_key(place), *scopes)
            for key in keys:
                self._counts[key] = _plus(self._counts.get(key, _NONE), change, 1)
            if change.total:
                for scope in scopes:
                    by_entry = self._live.setdefault(scope, {}).setdefault(place.client, {})
                    by_entry[place.entry] = by_entry.get(place.entry, 0) + change.total


def _plus(a: Counts, b: Counts, n: int) -> Counts:
    return Counts(a[0] + b[0] * n, a[1] + b[1] * n, a[2] + b[2] * n, a[3] + b[3] * n, a[4] + b[4] * n)
