"""Candidates: where a client's pilots could go, with one for each back end of each sub-entry."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf

from broker.model import scopes
from broker.model.decisions import Reason
from broker.model.pilots import Place
from broker.model.requests import Request
from broker.model.scopes import Scope
from broker.policy import spending
from broker.policy.gates import Gates
from broker.policy.quota import UNLIMITED, Amount, Costs, Headroom, Quota
from broker.policy.snapshot import ClientState, Snapshot


@dataclass(slots=True, eq=False)
class Candidate:
    place: Place
    idle: int = 0  # The client's own, at the sub-entry.
    headroom: list[Headroom] = field(default_factory=list)  # Of each quota that binds here, narrowest first.
    costs: Costs = field(default_factory=dict)
    closed: Reason | None = None
    probing: bool = False  # It has been backed off, and takes one pilot at a time.
    until: float = inf  # When time alone may open or close it.

    def fits(self) -> int:
        return min([each.fits(self.costs) for each in self.headroom], default=UNLIMITED)


def rank(candidate: Candidate, snapshot: Snapshot, planned: int) -> tuple[float, ...]:
    """Orders the back ends of a pool, the best first. `planned` pilots are already meant for this one."""
    avoided = snapshot.avoided.get(candidate.place, 0)
    return avoided, snapshot.backends[candidate.place.backend].pilots + planned


class Candidates:
    """Makes the candidates of one plan. Those that a quota binds share its `Headroom`."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._gates = Gates(snapshot)
        self._snapshot = snapshot
        self._headroom = {scope: list(map(Headroom, quotas)) for scope, quotas in snapshot.quotas.items()}
        self._planned: Counter[str] = Counter()

    def of_entry(
        self,
        entry: str,
        client: ClientState,
        requests: Sequence[Request],
        wanted: int = 0,
        probe: bool = False,
    ) -> list[Candidate]:
        """Within each sub-entry, the best first."""
        if entry not in self._snapshot.config.entries:
            gone = Reason("disabled", scopes.entry(entry), f"the configuration has no entry {entry}")
            return [Candidate(Place("", entry, "", client.name), closed=gone)]
        subs, found = self._snapshot.config.entries[entry].sub_entries.values(), []
        for sub in subs:
            pool = [
                self.at(Place(name, entry, sub.name, client.name), client, requests, probe)
                for name in sub.backends
            ]
            if len(pool) > 1:
                pool.sort(key=self._order)
            if not pool[0].closed:
                self._planned[pool[0].place.backend] += -(-wanted // len(subs))
            found += pool
        return found

    def at(
        self, place: Place, client: ClientState, requests: Sequence[Request], probe: bool = False
    ) -> Candidate:
        config, sub, health = self._snapshot.config, place.sub_entry, client.health[place.sub_entry]
        until = self._gates.next_change(place, health)
        if closed := self._gates.to_new_pilots(place, health, requests, probe):
            return Candidate(place, closed=closed, until=until)
        headroom, probing = [], health.until is not None and not probe
        if probing:
            text = f"{sub} gets one probe pilot at a time, because {health.reason}"
            headroom.append(
                Headroom(
                    Quota("backoff", scopes.sub_entry(place.entry, sub), 1, client.probes[sub], text=text)
                )
            )
        within = config.scopes_of(place)
        for scope in within:
            headroom += self._headroom.get(scope, ())
        costs = self._costs(place, within)
        return Candidate(place, client.idle_at(sub), headroom, costs, probing=probing, until=until)

    def _costs(self, place: Place, within: Sequence[Scope]) -> Costs:
        config = self._snapshot.config
        costs: dict[str, Amount | None] = {"cores": config.launch(place).pilot.cpus}
        if config.budgets and any(scope in config.budgets for scope in within):
            return costs | spending.budget_costs(config, self._snapshot.billing, place)
        return costs

    def _order(self, candidate: Candidate) -> tuple[float, ...]:
        if candidate.closed:  # A reason that holds for the whole pool says more than one back end's.
            return 2, candidate.closed.scope.backend is not None
        planned = self._planned[candidate.place.backend]
        return not candidate.fits(), *rank(candidate, self._snapshot, planned)
