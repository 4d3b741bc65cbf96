import copy
import random
from collections import Counter
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from broker.model.decisions import Reason
from broker.model.pilots import Place
from broker.policy.fill import depth_fill, fill
from broker.policy.planner import plan
from broker.policy.quota import Quota
from broker.policy.snapshot import Candidate, Need, Snapshot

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


def need(client="c", entry="e", shortfall=10, rooms=(), subs=("s",), own=None, **more):
    ways = [
        Candidate(Place("b", entry, sub, client), rooms=[*(own or {}).get(sub, ()), *rooms]) for sub in subs
    ]
    return Need(entry, client, shortfall, ways, **more)


def submitted(snapshot, seed=0):
    return {(each.client, each.entry): each.submit for each in plan(snapshot, random.Random(seed))}


def random_snapshot(rng):
    def rooms(scope):
        found = [Quota("max_idle", scope, rng.randint(0, 40), rng.randint(0, 10))] * (rng.random() < 0.5)
        if rng.random() < 0.15:
            found.append(Quota("budget", scope, Decimal(rng.randint(0, 90)), Decimal(1), cost=costs.get))
        return found

    costs, by_scope, needs = {}, {}, []
    for entry in "efg"[: rng.randint(1, 3)]:
        groups = {sub: rng.sample("xyz", rng.randint(0, 2)) for sub in "stuv"[: rng.randint(1, 4)]}
        for client in "abc"[: rng.randint(1, 3)]:
            ways = []
            for sub in groups:
                place = Place("b", entry, sub, client)
                costs[place] = Decimal(rng.randint(0, 70)) / 10
                scopes = [entry + client, entry + sub, entry, *groups[sub], client, "backend"]
                bound = [room for scope in scopes for room in by_scope.setdefault(scope, rooms(scope))]
                closed = Reason("paused", entry, "paused") if rng.random() < 0.15 else None
                ways.append(Candidate(place, rng.randint(0, 6), bound, closed))
            needs.append(Need(entry, client, rng.randint(0, 30), ways, round_robin=rng.random() < 0.2))
    return Snapshot(needs, {"a": 2})


def test_plans_pass_no_limit_stop_only_when_full_and_are_level():
    for seed in range(1500):
        snapshot = random_snapshot(random.Random(seed))
        before = repr(snapshot)
        decisions = plan(snapshot, random.Random(seed))
        assert repr(snapshot) == before
        taken = Counter()
        for each, decision in zip(snapshot.needs, decisions, strict=True):
            assert sum(decision.placements.values()) == decision.submit <= each.shortfall, seed
            for way in each.ways:
                assert not (way.closed and way.place in decision.placements), seed
                for room in way.rooms:
                    taken[room] += decision.placements.get(way.place, 0) * room.price(way.place)
        assert all(room.used + amount <= room.limit for room, amount in taken.items() if amount), seed

        for each, decision in zip(snapshot.needs, decisions, strict=True):
            assert (decision.reason.code == "met") == (decision.submit == each.shortfall), seed
            if each.round_robin:
                continue
            depth = {way.place: way.idle + decision.placements.get(way.place, 0) for way in each.ways}
            has_room = [
                way.place
                for way in each.ways
                if not way.closed and all(room.fits(way.place, taken[room]) for room in way.rooms)
            ]
            assert decision.submit == each.shortfall or not has_room, seed
            assert all(depth[got] <= depth[other] + 1 for got in decision.placements for other in has_room), (
                seed
            )


@pytest.mark.parametrize("contenders", ["sub-entries", "entries", "clients"])
def test_ties_are_even_over_seeds(contenders):
    shared = [Quota("max_total", "backends/b", 1, 0)]
    needs = {
        "sub-entries": [need(rooms=shared, subs="wxyz")],
        "entries": [need(entry=name, rooms=shared) for name in "wxyz"],
        "clients": [need(client=name, rooms=shared) for name in "wxyz"],
    }[contenders]
    plans = (plan(Snapshot(needs), random.Random(seed)) for seed in range(2000))
    winners = Counter(place for decisions in plans for each in decisions for place in each.placements)
    assert len(winners) == 4
    assert all(430 < wins < 570 for wins in winners.values())


@pytest.mark.parametrize(
    ("weights", "live", "wanted", "expected"),
    [
        pytest.param({}, {}, (50, 50), (6, 6), id="equal"),
        pytest.param({"a": 2}, {}, (50, 50), (8, 4), id="by weight"),
        pytest.param({}, {"a": {"e": 8}}, (50, 50), (2, 10), id="on live pilots"),
        pytest.param({}, {}, (2, 50), (2, 10), id="what one leaves goes to the other"),
    ],
)
def test_clients_share_short_room(weights, live, wanted, expected):
    shared = [Quota("max_total", "entries/e", 12, 0)]
    needs = [need(client, shortfall=count, rooms=shared) for client, count in zip("ab", wanted, strict=True)]
    assert tuple(submitted(Snapshot(needs, weights, {"entries/e": live})).values()) == expected


def test_a_client_gains_nothing_by_asking_at_more_entries_and_the_emptiest_entry_goes_first():
    shared = [Quota("max_total", "groups/g", 12, 0)]
    needs = [need("a", "e", 50, shared), need("a", "f", 50, shared), need("b", "e", 50, shared)]
    snapshot = Snapshot(needs, {}, {"groups/g": {"a": {"e": 4}, "b": {"e": 4}}})
    assert submitted(snapshot) == {("a", "e"): 1, ("a", "f"): 5, ("b", "e"): 6}


@pytest.mark.parametrize(("round_robin", "placed"), [(True, 75), (False, 100)])
def test_one_of_four_sub_entries_is_full(round_robin, placed):
    full = {"w": [Quota("max_idle", "entries/e/sub_entries/w", 5, 5)]}
    [decision] = plan(
        Snapshot([need(shortfall=100, subs="wxyz", own=full, round_robin=round_robin)]), random.Random(0)
    )
    assert decision.submit == placed
    assert decision.reason.code == ("max_idle" if round_robin else "met")


@pytest.mark.parametrize(("round_robin", "fewest", "most"), [(True, 45, 75), (False, 3600, 3600)])
def test_one_of_four_gateways_starts_nothing(round_robin, fewest, most):
    totals = []
    for seed in range(10):
        rng, idle, started = random.Random(seed), dict.fromkeys("wxyz", 0), 0
        for _ in range(240):
            ways = [Candidate(Place("b", "e", sub, "c"), count) for sub, count in idle.items()]
            [decision] = plan(
                Snapshot([Need("e", "c", 20 - sum(idle.values()), ways, round_robin=round_robin)]), rng
            )
            for place, count in decision.placements.items():
                idle[place.sub_entry] += count
            for sub in "xyz":
                started += min(idle[sub], 5)
                idle[sub] -= min(idle[sub], 5)
        totals.append(started)
    assert fewest <= sum(totals) / len(totals) <= most
