"""Which held pilots may be released. To its site a release is a submission, so it obeys the same rules."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal

from broker.engine.snapshot import SnapshotBuilder
from broker.model.pilots import State
from broker.model.records import Pilot
from broker.model.scopes import Scope
from broker.policy.quota import Quota
from broker.policy.spending import spent_before_hold
from broker.state.ledger import Ledger
from broker.state.rates import WINDOWS

_ALREADY_COUNTED = ("max_total", "max_held")


@dataclass(slots=True)
class Verdict:
    admitted: list[Pilot] = field(default_factory=list)
    withheld: dict[Pilot, str] = field(default_factory=dict)  # With the reason.


def releasable(ledger: Ledger, pilots: Iterable[Pilot]) -> Verdict:
    """Good until the ledger changes. Back-off does not bind: holds cause it, and a release may cure them."""
    verdict = Verdict()
    held = [pilot for pilot in pilots if pilot.state is State.HELD and not pilot.ending]
    if held:
        admission = _Admission(ledger)
        for pilot in held:
            if obstacle := admission.admit(pilot):
                verdict.withheld[pilot] = obstacle
            else:
                verdict.admitted.append(pilot)
    return verdict


class _Admission:
    def __init__(self, ledger: Ledger) -> None:
        self._config = ledger.config
        self._outlook = SnapshotBuilder(ledger)
        self._rooms: dict[str, list[Quota]] = {}
        self._taken: dict[Quota, int | Decimal] = defaultdict(int)

    def admit(self, pilot: Pilot) -> str | None:
        """Take room for the pilot, or say what is in the way."""
        place, sub = pilot.place, self._config.sub_entry(pilot.place)
        if pilot.ended_at_site:
            return "it has ended at its site"
        if sub is None:
            return f"{place.entry}/{place.sub_entry} is no longer in the file"
        if closed := self._outlook.gates.closed_apart_from_health(
            self._config.entries[place.entry], sub, place
        ):
            return closed.text
        if pilot.on_node:  # It is suspended, and only goes on running.
            return None
        rooms = [room for scope in self._config.scopes_of(place) for room in self._rooms_of(scope)]
        if pilot.at_site:  # The release looks for it there, and submits only if the site has dropped it.
            rooms = [room for room in rooms if room.key in WINDOWS]
        costs = {room: self._cost(room, pilot) for room in rooms}
        for room, cost in costs.items():
            if room.used + self._taken[room] + cost > room.limit:
                return room.reason(self._taken[room]).text
        for room, cost in costs.items():
            self._taken[room] += cost
        return None

    def _rooms_of(self, scope: Scope) -> list[Quota]:
        if scope not in self._rooms:
            rooms = self._outlook.rooms.of(scope)
            self._rooms[scope] = [room for room in rooms if room.key not in _ALREADY_COUNTED]
        return self._rooms[scope]

    def _cost(self, room: Quota, pilot: Pilot) -> int | Decimal:
        if room.key != "budget":
            return 1
        # Its reservation stands for the next run; what is new is the cost of the last one.
        cost: Decimal = getattr(spent_before_hold(pilot), self._config.budgets[room.scope].measure)
        return cost
