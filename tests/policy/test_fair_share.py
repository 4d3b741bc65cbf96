import copy
import random
from collections import Counter
from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from broker.config.effective import Client, Config
from broker.model.decisions import Reason
from broker.model.pilots import Counts, Place
from broker.model.scopes import Scope
from broker.policy.candidates import Candidate
from broker.policy.fair_share import Need, apportion
from broker.policy.fill import depth_fill, fill
from broker.policy.quota import Headroom, Quota
from broker.policy.shortfall import Shortfall
from broker.policy.snapshot import PlaceState

seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)
vessels = st.dictionaries(
    st.sampled_from("abcdefg"),
    st.tuples(st.integers(-2, 40), st.integers(0, 40), st.sampled_from([1, 1, 2, 0.5, 7])),
)


def one_by_one(count, room, depth, weight):
    """The definition: the depths at which the pilots land."""
    given, depths = Counter(), []
    for _ in range(count):
        open_names = [name for name in room if given[name] < room[name]]
        if open_names:
            name = min(open_names, key=lambda name: (depth[name] + given[name]) / weight[name])
            depths.append((depth[name] + given[name]) / weight[name])
            given[name] += 1
    return sorted(depths)


@seeded
@given(st.integers(0, 150), vessels, st.integers())
def test_the_water_level_equals_dealing_pilots_one_by_one(count, vessels, seed):
    room, depth, weight = ({name: vessel[n] for name, vessel in vessels.items()} for n in range(3))
    before = copy.deepcopy((room, depth))
    placed = fill(count, room, depth, weight, random.Random(seed))
    depths = sorted((depth[name] + n) / weight[name] for name in placed for n in range(placed[name]))
    assert depths == one_by_one(count, room, depth, weight)
    assert (placed.keys(), (room, depth)) == (room.keys(), before)


def test_depth_fill_does_not_loop_over_pilots():
    placed = depth_fill(10**12, {"a": 10**12, "b": 10**12, "c": 7}, {"a": 1})
    assert placed == {"a": 499_999_999_996, "b": 499_999_999_997, "c": 7}


def test_a_negative_count_is_refused():
    with pytest.raises(ValueError, match="-1"):
        depth_fill(-1, {"a": 1})


def need(client="c", entry="e", shortfall=10, quotas=(), subs=("s",), own=None, **more):
    candidates = [
        Candidate(Place("b", entry, sub, client), headroom=[*(own or {}).get(sub, ()), *quotas])
        for sub in subs
    ]
    return Need(entry, client, Shortfall(shortfall), candidates, **more)


def headroom(key, scope, limit, used, measure="total", live=()):
    return Headroom(Quota(key, scope, limit, used, measure, live=dict(live)))


def shared_by(scope, limit, **live):
    return [headroom("max_total", Scope.parse(scope), limit, 0, live=live)]


def alive(client, entry, count):
    return [PlaceState(Place("b", entry, "s", client), Counts(total=count), None)]


def decide(needs, rng, weights=()):
    clients = {name: Client(weight=weight) for name, weight in dict(weights).items()}
    return apportion(needs, Config(Path(), None, clients=clients), 0, rng)


def submitted(needs, weights=()):
    return {(each.client, each.entry): each.submit for each in decide(needs, random.Random(0), weights)}


def random_needs(rng):
    def quotas(scope):
        found = [headroom("max_idle", scope, rng.randint(0, 40), rng.randint(0, 10))] * (rng.random() < 0.5)
        if rng.random() < 0.15:
            found.append(headroom("budget", scope, Decimal(rng.randint(0, 90)), Decimal(1), "amount"))
        return found

    by_scope, needs = {}, []
    for entry in "efg"[: rng.randint(1, 3)]:
        groups = {sub: rng.sample("xyz", rng.randint(0, 2)) for sub in "stuv"[: rng.randint(1, 4)]}
        pool = rng.choice(["1", "1", "12"])
        for client in "abc"[: rng.randint(1, 3)]:
            candidates = []
            for sub in groups:
                idle, costs = rng.randint(0, 6), {"amount": Decimal(rng.randint(0, 70)) / 10}
                for backend in pool:
                    scopes = [entry + client, entry + sub, entry, *groups[sub], client, backend]
                    bound = [each for scope in scopes for each in by_scope.setdefault(scope, quotas(scope))]
                    closed = Reason("paused", entry, "paused") if rng.random() < 0.15 else None
                    place = Place(backend, entry, sub, client)
                    candidates.append(Candidate(place, idle, [] if closed else bound, costs, closed))
            shortfall = Shortfall(rng.randint(0, 30))
            needs.append(Need(entry, client, shortfall, candidates, round_robin=rng.random() < 0.2))
    return needs


def test_plans_pass_no_limit_stop_only_when_full_and_are_level():
    for seed in range(1500):
        needs = random_needs(random.Random(seed))
        decisions = decide(needs, random.Random(seed), {"a": 2})
        taken = Counter()
        for each, decision in zip(needs, decisions, strict=True):
            assert sum(decision.placements.values()) == decision.submit <= each.shortfall.pilots, seed
            for candidate in each.candidates:
                assert not (candidate.closed and candidate.place in decision.placements), seed
                for bound in candidate.headroom:
                    taken[bound] += decision.placements.get(candidate.place, 0) * bound.price(candidate.costs)
        assert all(h.quota.used + amount <= h.quota.limit for h, amount in taken.items() if amount), seed

        for each, decision in zip(needs, decisions, strict=True):
            assert (decision.reason.code == "met") == (decision.submit == each.shortfall.pilots), seed
            if each.round_robin:
                continue
            depth = {candidate.place.sub_entry: candidate.idle for candidate in each.candidates}
            for place, count in decision.placements.items():
                depth[place.sub_entry] += count
            has_room = [candidate.place.sub_entry for candidate in each.open() if candidate.fits()]
            assert decision.submit == each.shortfall.pilots or not has_room, seed
            got = [place.sub_entry for place in decision.placements]
            assert all(depth[sub] <= depth[other] + 1 for sub in got for other in has_room), seed


@pytest.mark.parametrize("contenders", ["sub-entries", "entries", "clients"])
def test_ties_are_even_over_seeds(contenders):
    def needs():
        shared = shared_by("backends/b", 1)
        return {
            "sub-entries": [need(quotas=shared, subs="wxyz")],
            "entries": [need(entry=name, quotas=shared) for name in "wxyz"],
            "clients": [need(client=name, quotas=shared) for name in "wxyz"],
        }[contenders]

    plans = (decide(needs(), random.Random(seed)) for seed in range(2000))
    winners = Counter(place for decisions in plans for each in decisions for place in each.placements)
    assert len(winners) == 4
    assert all(430 < wins < 570 for wins in winners.values())


@pytest.mark.parametrize(
    ("weights", "live", "wanted", "expected"),
    [
        pytest.param({}, {}, (50, 50), (6, 6), id="equal"),
        pytest.param({"a": 2}, {}, (50, 50), (8, 4), id="by weight"),
        pytest.param({}, {"a": 8}, (50, 50), (2, 10), id="on live pilots"),
        pytest.param({}, {}, (2, 50), (2, 10), id="what one leaves goes to the other"),
    ],
)
def test_clients_share_short_room(weights, live, wanted, expected):
    shared = shared_by("entries/e", 12, **live)
    needs = [need(client, shortfall=count, quotas=shared) for client, count in zip("ab", wanted, strict=True)]
    assert tuple(submitted(needs, weights).values()) == expected


def test_a_client_gains_nothing_by_asking_at_more_entries_and_the_emptiest_entry_goes_first():
    shared = shared_by("backends/b", 12, a=4, b=4)
    needs = [
        need("a", "e", 50, shared, places=alive("a", "e", 4)),
        need("a", "f", 50, shared),
        need("b", "e", 50, shared, places=alive("b", "e", 4)),
    ]
    assert submitted(needs) == {("a", "e"): 1, ("a", "f"): 5, ("b", "e"): 6}


@pytest.mark.parametrize(("round_robin", "placed"), [(True, 75), (False, 100)])
def test_one_of_four_sub_entries_is_full(round_robin, placed):
    full = {"w": [headroom("max_idle", "entries/e/sub_entries/w", 5, 5)]}
    [decision] = decide(
        [need(shortfall=100, subs="wxyz", own=full, round_robin=round_robin)], random.Random(0)
    )
    assert decision.submit == placed
    assert decision.reason.code == ("max_idle" if round_robin else "met")


@pytest.mark.parametrize(("round_robin", "fewest", "most"), [(True, 45, 75), (False, 3600, 3600)])
def test_one_of_four_gateways_starts_nothing(round_robin, fewest, most):
    totals = []
    for seed in range(10):
        rng, idle, started = random.Random(seed), dict.fromkeys("wxyz", 0), 0
        for _ in range(240):
            candidates = [Candidate(Place("b", "e", sub, "c"), count) for sub, count in idle.items()]
            shortfall = Shortfall(20 - sum(idle.values()))
            [decision] = decide([Need("e", "c", shortfall, candidates, round_robin=round_robin)], rng)
            for place, count in decision.placements.items():
                idle[place.sub_entry] += count
            for sub in "xyz":
                started += min(idle[sub], 5)
                idle[sub] -= min(idle[sub], 5)
        totals.append(started)
    assert fewest <= sum(totals) / len(totals) <= most
