"""The one place that decides what to submit, remove and release, and why."""

import random
from collections import defaultdict
from collections.abc import Sequence
from math import inf

from broker.model import scopes
from broker.model.decisions import Decision, Reason
from broker.model.pilots import Place
from broker.model.requests import Request
from broker.policy.candidates import Candidate, Candidates
from broker.policy.fair_share import Need, apportion
from broker.policy.plan import Claim, EntryPlan, Plan
from broker.policy.quota import Amount, Headroom
from broker.policy.selection import derived_quotas, find_impaired
from broker.policy.shortfall import Shortfall, effective_requests, find_shortfall
from broker.policy.snapshot import EntryState, Snapshot
from broker.policy.stalls import find_stalls
from broker.policy.upkeep import EntryUpkeep


def plan(snapshot: Snapshot, rng: random.Random) -> Plan:
    """A plan for each entry of the snapshot. Together they pass no limit."""
    plans = {entry.name: EntryUpkeep(snapshot, entry).plan() for entry in snapshot.entries}
    candidates = Candidates(snapshot)
    needs = [
        need for entry in snapshot.entries for need in _needs(snapshot, entry, candidates, plans[entry.name])
    ]
    for need, decision in zip(needs, apportion(needs, snapshot.config, snapshot.now, rng), strict=True):
        plans[need.entry].decisions.append(decision)
        plans[need.entry].expire_at(_reopens(snapshot, need, decision))
    return plans


def admit(snapshot: Snapshot, plan: EntryPlan, place: Place, count: int) -> int:
    """How many pilots of a planned batch are still wanted and allowed. The snapshot has only their client."""
    [entry], sub_entry, untagged = (
        snapshot.entries,
        snapshot.config.sub_entry(place),
        place._replace(request=""),
    )
    [client] = entry.clients
    newly_avoided = untagged in snapshot.avoided and untagged not in plan.avoided
    if sub_entry is None or place.backend not in sub_entry.backends or newly_avoided:
        return 0
    requests = effective_requests(snapshot, client)
    stalls = find_stalls(snapshot.config.entries[place.entry], client, snapshot.now)
    shortfall = find_shortfall(requests, client, stalls)
    wanted = min(shortfall.wanted, (shortfall.by_request or {"": count}).get(place.request, 0))
    candidate = Candidates(snapshot).at(untagged, client, requests)
    _add_derived_limits(snapshot, entry, plan, [candidate])
    return 0 if candidate.closed else min(count, wanted, candidate.fits())


def plan_probe(
    snapshot: Snapshot, sub_entry: str, backend: str | None, lender: Request | None = None
) -> Decision:
    """One pilot that an operator asks for: limits bind it, but closures and back-off do not.

    It goes with the credentials and parameters of `lender`, or else with the entry's own.
    """
    [entry] = snapshot.entries
    [client] = entry.clients
    found = Candidates(snapshot).of_entry(entry.name, client, [lender] if lender else [], probe=True)
    candidates = [
        each for each in found if each.place.sub_entry == sub_entry and backend in (None, each.place.backend)
    ]
    if not candidates:
        gone = Reason("disabled", scopes.entry(entry.name), "a reload has changed the entry; try again")
        return Decision(entry.name, client.name, 1, 0, gone)
    shortfall = Shortfall(1, by_request={lender.tag: 1} if lender else {})
    need = Need(entry.name, client.name, shortfall, candidates)
    return apportion([need], snapshot.config, snapshot.now, random.Random(0))[0]


def plan_unlimited(snapshot: Snapshot) -> Decision:
    """What the snapshot's one client would get at its one entry, if it asked for any number of pilots."""
    [entry] = snapshot.entries
    [client] = entry.clients
    need = Need(
        entry.name, client.name, Shortfall(10**9), Candidates(snapshot).of_entry(entry.name, client, ())
    )
    return apportion([need], snapshot.config, snapshot.now, random.Random(0))[0]


def _needs(snapshot: Snapshot, state: EntryState, candidates: Candidates, plan: EntryPlan) -> list[Need]:
    entry, needs = snapshot.config.entries.get(state.name), []
    round_robin = entry is not None and entry.selection == "glideinwms"
    for client in state.clients:
        if client.requests:
            requests = effective_requests(snapshot, client)
            shortfall = find_shortfall(requests, client, plan.stalls[client.name])
            own = (
                candidates.of_entry(state.name, client, requests, shortfall.wanted)
                if shortfall.wanted or not entry
                else ()
            )
            needs.append(Need(state.name, client.name, shortfall, own, client.places, round_robin))
            plan.expire_at(min((each.until for each in own), default=inf))

    if of_all_clients := [candidate for need in needs for candidate in need.candidates]:
        plan.impaired = find_impaired(of_all_clients)
        _add_derived_limits(snapshot, state, plan, of_all_clients)
        plan.claims = {headroom.quota.id: claim for headroom, claim in _claims(needs).items()}
    return needs


def _add_derived_limits(
    snapshot: Snapshot, entry: EntryState, plan: EntryPlan, candidates: Sequence[Candidate]
) -> None:
    derived = defaultdict(list)
    for quota in derived_quotas(snapshot, entry, plan.impaired):
        derived[quota.scope.sub_entry].append(Headroom(quota))
    for candidate in candidates:
        if not candidate.closed:
            candidate.headroom[:0] = derived[candidate.place.sub_entry]


def _claims(needs: Sequence[Need]) -> dict[Headroom, Claim]:
    """The most that one entry's needs could take of each quota that other entries share."""
    claims: dict[Headroom, Claim] = {}
    for need in needs:
        fitting: dict[Headroom, int] = defaultdict(int)
        highest_cost: dict[Headroom, Amount] = defaultdict(int)
        for candidate in need.candidates:
            shared = [each for each in candidate.headroom if each.quota.scope.entry is None]
            fits = candidate.fits() if shared else 0
            for each in shared:
                fitting[each] += fits
                highest_cost[each] = max(highest_cost[each], each.price(candidate.costs))
        for each, price in highest_cost.items():
            most, highest = claims.get(each, (0, 0))
            claims[each] = Claim(
                most + min(fitting[each], need.shortfall.wanted) * price, max(highest, price)
            )
    return claims


def _reopens(snapshot: Snapshot, need: Need, decision: Decision) -> float:
    """When the need may get more although nothing has changed."""
    soonest, next_cycle = inf, snapshot.now + snapshot.config.broker.interval
    for candidate in need.open():
        if need.round_robin and decision.submit < decision.wanted and candidate.fits():
            soonest = min(soonest, next_cycle)  # The next deal may fall on a sub-entry with room.
        for each in candidate.headroom:
            if (reopens := each.quota.reopens) is not None and not each.fits(candidate.costs):
                # A rate's reason says how long the wait is, so it is worded anew each interval.
                soonest = min(soonest, reopens, next_cycle if each.measure == "submitted" else inf)
    return soonest
