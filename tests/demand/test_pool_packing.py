from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from broker.demand.pool.packing import Availability, Jobs, Site, Slots, Supply, pack
from broker.model.slots import Shape

SMALL = Shape(1, 1000, 0, 0)
FOUR_CORES = Shape(4, 8000, 10**6, 0)
WIDE = Supply(room=10**9)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def pilots(number, need=SMALL, spaces=(), **supplies):
    sites = [Site(name, 0, FOUR_CORES, supply) for name, supply in supplies.items()]
    return dict(pack([Jobs(number, {0: need})], spaces, sites).pilots)


@pytest.mark.parametrize(
    ("number", "need", "expected"),
    [
        pytest.param(8, SMALL, {"a": 2}, id="eight in two"),
        pytest.param(9, SMALL, {"a": 3}, id="one over"),
        pytest.param(8, Shape(1, 4000, 0, 0), {"a": 4}, id="memory binds"),
        pytest.param(8, Shape(3, 1, 0, 0), {"a": 8}, id="three cores"),
        pytest.param(8, Shape(1, 8001, 0, 0), {}, id="too much memory"),
        pytest.param(8, Shape(1, 1, 0, 1), {}, id="no GPU"),
        pytest.param(10**9, SMALL, {"a": 250_000_000}, id="no loop over jobs"),
    ],
)
def test_jobs_are_packed_by_their_tightest_resource(number, need, expected):
    assert pilots(number, need, a=WIDE) == expected


@pytest.mark.parametrize(
    ("number", "supplies", "expected"),
    [
        pytest.param(16, {"a": WIDE, "b": WIDE}, {"a": 2, "b": 2}, id="evenly"),
        pytest.param(8, dict.fromkeys("abc", WIDE), {"a": 1, "b": 1}, id="no rounding up at each"),
        pytest.param(1, {"a": Supply(9, started=3), "b": Supply(9)}, {"b": 1}, id="fewest live first"),
        pytest.param(16, {"a": Supply(0), "b": WIDE}, {"b": 4}, id="a full entry takes none"),
        pytest.param(16, {"a": Supply(1), "b": WIDE}, {"a": 1, "b": 3}, id="a nearly full one"),
        pytest.param(16, {"a": Supply(0), "b": Supply(0)}, {"a": 2, "b": 2}, id="all full: still asked"),
        pytest.param(8, {"a": Supply(9, is_open=False), "b": Supply(0)}, {"b": 2}, id="closed takes none"),
        pytest.param(8, {"a": Supply(9, is_open=False)}, {"a": 2}, id="all closed: still asked"),
        pytest.param(8, {"a": WIDE, "b": Supply(9, queued=2)}, {"b": 2}, id="queued pilots keep their jobs"),
        pytest.param(4, {"a": WIDE, "b": Supply(9, 1, overdue=1)}, {"a": 1, "b": 1}, id="overdue: made up"),
        pytest.param(4, {"a": Supply(9, 1), "b": Supply(9, 1, 1)}, {"a": 1, "b": 1}, id="and both stay"),
        pytest.param(4, {"b": Supply(9, 1, overdue=1)}, {"b": 1}, id="overdue with nowhere else"),
    ],
)
def test_jobs_that_match_several_entries_are_split(number, supplies, expected):
    assert pilots(number, **supplies) == expected


def best(room=0, **keys):
    return Supply(room, rank=(0,), **keys)


WORSE = Supply(99, rank=(1,), shared={"clients/c": 99})


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        pytest.param(best(99), {"b": 4}, id="it has room for all"),
        pytest.param(best(1, later=99), {"b": 4}, id="only max_idle binds"),
        pytest.param(best(1, shared={"clients/c": 99}), {"b": 1, "a": 3}, id="full"),
        pytest.param(best(1, shared={"clients/c": 1}), {"b": 4}, id="a limit of both is full"),
        pytest.param(best(99, is_open=False), {"a": 4}, id="closed"),
        pytest.param(best(99, queued=4, overdue=1), {"b": 4, "a": 1}, id="slow"),
    ],
)
def test_jobs_overflow_to_a_worse_entry_only_when_that_helps(first, expected):
    assert pilots(16, a=WORSE, b=first) == expected


def test_jobs_wait_for_slots_that_are_about_to_be_free_unless_that_has_failed():
    soon, site = [Slots(0, SMALL, 4, availability=Availability.SOON_FREE)], [Site("a", 0, FOUR_CORES, WIDE)]
    assert pack([Jobs(8, {0: SMALL})], soon, site).pilots == {"a": 1}
    assert pack([Jobs(8, {0: SMALL}, ignores=(Availability.SOON_FREE,))], soon, site).pilots == {"a": 2}


def test_jobs_that_can_follow_others_keep_idle_pilots_but_crowd_nobody_out():
    jobs, sites = (
        [Jobs(9, {0: Shape(4, 1, 0, 0)}, followers=8), Jobs(4, {0: SMALL})],
        [Site("a", 0, FOUR_CORES, WIDE)],
    )
    idle = [Slots(0, FOUR_CORES, 1, "a", ("site", job_id)) for job_id in "123"]
    pilots, (large, small) = pack(jobs, idle, sites)
    assert (pilots, len(large.pilots), len(small.pilots)) == ({}, 2, 1)


def test_free_slots_of_a_matching_kind_come_first():
    assert pilots(8, spaces=[Slots(0, Shape(2, 8000, 1, 0), 2)], a=WIDE) == {"a": 1}
    assert pilots(8, spaces=[Slots(1, FOUR_CORES, 2)], a=WIDE) == {"a": 2}


def test_small_jobs_fill_what_large_ones_leave():
    jobs = [Jobs(2, {0: SMALL}), Jobs(2, {0: Shape(3, 1000, 0, 0)})]
    assert pack(jobs, [], [Site("a", 0, FOUR_CORES, WIDE)]).pilots == {"a": 2}


def test_a_lone_job_gets_the_smaller_pilot():
    sites = [Site("a", 0, Shape(64, 10**6, 1, 0), WIDE), Site("b", 0, FOUR_CORES, WIDE)]
    assert pack([Jobs(1, {0: SMALL})], [], sites).pilots == {"b": 1}


def test_an_entry_with_little_room_goes_to_the_jobs_that_have_no_other():
    sites = [Site("a", 0, FOUR_CORES, Supply(1)), Site("b", 1, FOUR_CORES, WIDE)]
    jobs = [Jobs(4, {0: SMALL, 1: SMALL}), Jobs(4, {0: SMALL})]
    assert pack(jobs, [], sites).pilots == {"a": 1, "b": 1}


kinds = st.integers(0, 2)
shapes = st.builds(Shape, st.integers(1, 8), st.integers(1, 16), st.integers(0, 8), st.integers(0, 2))
needs = st.builds(Shape, st.integers(1, 3), st.integers(1, 6), st.integers(0, 1), st.sampled_from([0, 0, 1]))
groups = st.builds(
    lambda n, need, fit: Jobs(n, dict.fromkeys(fit, need)), st.integers(1, 40), needs, st.sets(kinds)
)
queues = st.lists(groups, max_size=5)
free_slots = st.lists(st.tuples(kinds, shapes, st.integers(1, 3)).map(lambda row: Slots(*row)), max_size=3)
supplies = st.tuples(st.integers(0, 12), st.just(0), st.just(0), st.integers(0, 3), st.booleans()).map(
    lambda row: Supply(*row)
)
grids = st.lists(st.tuples(kinds, shapes, supplies), max_size=4).map(
    lambda rows: [Site(f"e{index}", *row) for index, row in enumerate(rows)]
)


def each(site, group):
    return site.shape.holds(group.needs[site.kind]) if site.kind in group.needs else 0


@seeded
@given(queues, grids)
def test_jobs_are_left_over_exactly_when_no_entry_fits_them(jobs, sites):
    expected = [0 if any(each(site, group) for site in sites) else group.number for group in jobs]
    assert [each.unplaced for each in pack(jobs, [], sites).placements] == expected


@seeded
@given(queues, grids)
def test_the_pilots_have_enough_of_every_resource_and_none_is_without_a_job(jobs, sites):
    wanted, placements = pack(jobs, [], sites)
    placed = [group for group, each in zip(jobs, placements, strict=True) if not each.unplaced]
    for resource in range(len(SMALL)):
        needed = sum(group.number * min(group.needs.values())[resource] for group in placed)
        assert sum(wanted[site.entry] * site.shape[resource] for site in sites) >= needed
    for site in sites:
        assert wanted[site.entry] <= sum(-(-g.number // each(site, g)) for g in jobs if each(site, g))


@seeded
@given(groups, shapes, st.lists(supplies, min_size=1, max_size=5), free_slots)
def test_no_job_is_provisioned_twice_however_many_entries_match(group, shape, offered, spaces):
    sites = [Site(f"e{index}", 0, shape, supply) for index, supply in enumerate(offered)]
    room = sum(s.number * s.room.holds(group.needs[s.kind]) for s in spaces if s.kind in group.needs)
    fit = each(sites[0], group)
    assert pack([group], spaces, sites).pilots.total() == (fit and -(-max(group.number - room, 0) // fit))


@seeded
@given(groups, grids)
def test_no_entry_is_asked_past_its_room_while_an_open_one_has_some(group, sites):
    wanted = pack([group], [], sites).pilots
    if any(s.supply.is_open and each(s, group) and wanted[s.entry] < s.supply.room for s in sites):
        assert all(wanted[s.entry] <= (s.supply.room if s.supply.is_open else 0) for s in sites)


@seeded
@given(queues, free_slots, grids, st.randoms())
def test_once_the_requests_are_met_the_next_reading_asks_for_no_more(jobs, spaces, sites, random):
    first = pack(jobs, spaces, sites).pilots
    met = [replace(site, supply=site.supply._replace(queued=first[site.entry])) for site in sites]
    random.shuffle(met)
    assert pack(jobs, spaces, met).pilots - first == Counter()
