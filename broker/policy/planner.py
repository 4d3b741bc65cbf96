"""The one place that decides what to submit, remove and release, and why."""

import random
from collections import defaultdict
from collections.abc import Sequence
from math import inf

from broker.config.effective import SubEntry
from broker.model.decisions import Decision
from broker.model.pilots import Place
from broker.policy.candidates import Candidates
from broker.policy.fair_share import Need, apportion
from broker.policy.plan import Claim, EntryPlan, Plan
from broker.policy.quota import Amount, Headroom
from broker.policy.selection import derived_quotas
from broker.policy.shortfall import Shortfall, effective_requests, find_shortfall
from broker.policy.snapshot import EntryState, Snapshot
from broker.policy.stalls import find_stalls
from broker.policy.upkeep import EntryUpkeep


def plan(snapshot: Snapshot, rng: random.Random) -> Plan:
    """A plan for each entry of the snapshot. Together they pass no limit."""
    plans = {entry.name: EntryPlan() for entry in snapshot.entries}
    candidates = Candidates(snapshot)
    needs = []
    for entry in snapshot.entries:
        needs += _needs(snapshot, entry, candidates, plans[entry.name])
        EntryUpkeep(snapshot, entry, plans[entry.name]).review()
    for need, decision in zip(needs, apportion(needs, snapshot.config, snapshot.now, rng), strict=True):
        plans[need.entry].decisions.append(decision)
        plans[need.entry].expire_at(_reopens(snapshot, need))
    return plans


def admit(snapshot: Snapshot, place: Place, count: int) -> int:
    """How many pilots of a planned batch are still wanted and allowed. The snapshot has only their client."""
    [client], sub_entry = snapshot.entries[0].clients, snapshot.config.sub_entry(place)
    if sub_entry is None or place.backend not in sub_entry.backends:
        return 0
    requests = effective_requests(snapshot, client)
    stalls = find_stalls(snapshot.config.entries[place.entry], client, snapshot.now)
    shortfall = find_shortfall(requests, client, stalls)
    wanted = min(shortfall.wanted, (shortfall.by_request or {"": count}).get(place.request, 0))
    candidate = Candidates(snapshot).at(place._replace(request=""), client, requests)
    return 0 if candidate.closed else min(count, wanted, candidate.fits())


def plan_probe(snapshot: Snapshot, sub_entry: SubEntry) -> Decision:
    """One pilot that an operator asks for: limits bind it, but closures and back-off do not."""
    [entry] = snapshot.entries
    [client] = entry.clients
    candidates = Candidates(snapshot).of_sub_entry(
        entry.name, sub_entry, client, client.requests, 1, probe=True
    )
    # It goes with the credentials and parameters that the client's pilots would have.
    shortfall = Shortfall(1, by_request={each.tag: 1 for each in client.requests if each.parameters})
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
    candidates.gates.until = inf
    for client in state.clients:
        stalls = find_stalls(entry, client, snapshot.now)
        plan.expire_at(stalls.until)
        if stalls.idle:
            plan.stalled[client.name] = stalls.idle
        if client.requests:
            requests = effective_requests(snapshot, client)
            shortfall = find_shortfall(requests, client, stalls)
            own = (
                candidates.of_entry(state.name, client, requests, shortfall.wanted)
                if shortfall.wanted or not entry
                else ()
            )
            needs.append(Need(state.name, client.name, shortfall, own, client.places, round_robin))
    plan.expire_at(candidates.gates.until)

    if everyones := [candidate for need in needs for candidate in need.candidates]:
        derived = defaultdict(list)
        for quota in derived_quotas(snapshot, state, everyones):
            derived[quota.scope.sub_entry].append(Headroom(quota))
        for candidate in everyones:
            if not candidate.closed:
                candidate.headroom[:0] = derived[candidate.place.sub_entry]
        plan.claims = {headroom.quota.id: claim for headroom, claim in _claims(needs).items()}
    return needs


def _claims(needs: Sequence[Need]) -> dict[Headroom, Claim]:
    """The most that one entry's needs could take of each quota that other entries share."""
    claims: dict[Headroom, Claim] = {}
    for need in needs:
        fitting: dict[Headroom, int] = defaultdict(int)
        dearest: dict[Headroom, Amount] = defaultdict(int)
        for candidate in need.candidates:
            shared = [each for each in candidate.headroom if each.quota.scope.entry is None]
            fits = candidate.fits() if shared else 0
            for each in shared:
                fitting[each] += fits
                dearest[each] = max(dearest[each], each.price(candidate.costs))
        for each, price in dearest.items():
            most, highest = claims.get(each, (0, 0))
            claims[each] = Claim(
                most + min(fitting[each], need.shortfall.wanted) * price, max(highest, price)
            )
    return claims


def _reopens(snapshot: Snapshot, need: Need) -> float:
    """When time alone makes room in a quota that is full for the need."""
    soonest = inf
    for candidate in need.candidates:
        for each in candidate.headroom:
            if (reopens := each.quota.reopens) is not None and not each.fits(candidate.costs):
                # A rate's reason says how long the wait is, so it is worded anew each interval.
                refresh = (
                    snapshot.now + snapshot.config.broker.interval if each.measure == "submitted" else inf
                )
                soonest = min(soonest, reopens, refresh)
    return soonest
