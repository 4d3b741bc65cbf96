"""Planning only what has changed gives the full plan, and costs only what has changed."""

import pickle
import random
from collections import Counter
from dataclasses import replace
from decimal import Decimal
from functools import partial

import pytest
import structlog

from broker.engine import planning
from broker.model import scopes
from broker.model.controls import Override
from broker.model.pilots import Outcome, State
from broker.policy import candidates
from broker.policy.planner import plan
from broker.state.snapshot import SnapshotBuilder
from tests.engine import seeded
from tests.engine.rig import SECOND_BACKEND, Rig, simulated
from tests.engine.test_upkeep import token

SEEDS, GROUP, STEPS = 40, 20, 25
CHANGES = (
    "ask ask ask ask end end start start withdraw control control lift adopt hold site queue reload wait"
)


configuration = partial(seeded.configuration, highest=seeded.HIGHEST | {"max_cores": 90})


def full_snapshot(rig):
    builder, planner = SnapshotBuilder(rig.ledger), rig.engine.planner
    for name in sorted(planner.entries_in(None)):
        builder.add(name, planner.plans[name].excess_since if name in planner.plans else {})
    return builder.build()


def gist(plans):
    """A rate's text counts down, so it is worded anew only once an interval."""

    def worded(reason):
        return replace(reason, text="") if reason.code.startswith("max_per") else reason

    return {
        name: (
            {
                each.client: (
                    each.wanted,
                    each.placements,
                    worded(each.reason),
                    {sub: worded(why) for sub, why in each.blocked.items()},
                )
                for each in own.decisions
            },
            own.upkeep_due,
            {client: stalls.idle for client, stalls in own.stalls.items()},
        )
        for name, own in plans.items()
        if own.stalls
    }


async def change_something(rig, rng):
    config, world, jobs = rig.engine.config, rig.world, rig.jobs()
    place = seeded.place(rng, config)
    some = rng.sample(jobs, min(len(jobs), rng.randint(1, 4)))
    match rng.choice(CHANGES.split()):
        case "ask":
            request = seeded.request(rng, place.entry, place.client)
            rig.ledger.demand.put(replace(request, expires=rng.choice([None, rig.clock.time() + 77])))
        case "end":
            for job in some:
                world.end(job, rng.choice([Outcome.COMPLETED, Outcome.FAILED]))
        case "start":
            for job in (each for each in some if each.seen.state is State.IDLE):
                world.start(job)
        case "withdraw":
            rig.ledger.demand.delete(place.entry, place.client)
        case "control":
            rig.ledger.controls.put(seeded.control(rng, config, rig.clock.time()))
        case "lift":
            for control in list(rig.ledger.controls)[:1]:
                rig.ledger.controls.drop(control)
        case "adopt":
            seeded.add_pilots(rng, config, world)
        case "hold":
            rig.hold([each for each in some if each.seen.state is State.IDLE], passing=rng.random() < 0.5)
        case "site":
            world.site(place.entry, place.sub_entry).down ^= 1
        case "queue":
            world.queues[place.backend].down = rng.random() < 0.3
        case "reload":
            await rig.engine.reload(rig.load(configuration(rng)))
        case "wait":
            await rig.wait(100)


@pytest.mark.parametrize("shadow", [False, True], ids=["carried out", "only planned"])
@pytest.mark.parametrize("first", range(0, SEEDS, GROUP))
@simulated
async def test_the_plan_in_force_is_the_full_plan(tmp_path, monkeypatch, first, shadow):
    # The pool's choice among back ends with room follows their load, which is no reason to plan again.
    monkeypatch.setattr(candidates, "rank", lambda candidate, *_: (candidate.place.backend == "one",))
    monkeypatch.setattr(planning, "_SLICE", 5)
    with structlog.testing.capture_logs():
        for seed in range(first, first + GROUP):
            rng, rig = random.Random(seed), Rig(tmp_path, seeded.FixedTies(1))
            rig.shadow = shadow
            await rig.start(configuration(rng))
            for entry in rig.engine.config.entries:
                for client in rng.sample(seeded.CLIENTS, 2):
                    rig.ledger.demand.put(seeded.request(rng, entry, client))
            for step in range(STEPS):
                await change_something(rig, rng)
                rig.engine.list_soon()
                await rig.wait(rng.uniform(0.5, 1.5))
                # The plan takes in its own submissions when a listing shows them, so they pause for one.
                one, two = rig.engine.runners.values()
                async with one.submitting, two.submitting:
                    await rig.engine.run_once()
                    full = plan(full_snapshot(rig), seeded.FixedTies(1))
                    assert gist(rig.engine.planner.plans) == gist(full), f"seed {seed}, step {step}"
            await rig.stop()


@simulated
async def test_a_stored_snapshot_gives_the_same_plan_and_planning_leaves_it_alone(rig):
    rng = random.Random(3)
    rig.shadow = True
    await rig.start(configuration(rng))
    for _ in range(40):
        await change_something(rig, rng)
    await rig.wait(11)
    snapshot = replace(full_snapshot(rig), config=None)
    stored = pickle.loads(pickle.dumps(snapshot))
    plans = [plan(replace(each, config=rig.engine.config), random.Random(1)) for each in (snapshot, stored)]
    assert any(decision.submit for each in plans[0].values() for decision in each.decisions)
    assert (plans[0], snapshot) == (plans[1], stored)


@pytest.fixture
def planned(monkeypatch):
    """How often each entry has been planned."""
    counts = Counter()

    def counting(snapshot, rng):
        counts.update(entry.name for entry in snapshot.entries)
        return plan(snapshot, rng)

    monkeypatch.setattr(planning, "plan", counting)
    return counts


async def all_short(rig, planned, text=""):
    """Three entries whose clients get 4 of the 10 that each wants, and an entry at another back end."""
    entries = "".join(f"[entries.{name}]\nlimits.max_idle = 8\n" for name in "efg")
    await rig.start(f'{SECOND_BACKEND}{text}\n{entries}[entries.far]\nbackend = "two"')
    for name in "efg":
        for client in "cd":
            await rig.ask(4, name, client)
    for name in "efg":
        for client in "cd":
            await rig.ask(10, name, client, expires=rig.clock.time() + 9999)
    await rig.wait(20)
    planned.clear()


@pytest.mark.parametrize("shared", ["", "max_total = 24", "max_total = 999", "max_per_hour = 999"])
@simulated
async def test_a_changed_request_costs_its_entry_alone(rig, planned, shared):
    await all_short(rig, planned, f"[backends.one.limits]\n{shared}")
    far = rig.engine.runners["two"].cycles
    await rig.ask(11, "f")
    assert (planned, rig.engine.decisions["f"][0].wanted) == ({"f": 1}, 7)
    assert rig.engine.runners["two"].cycles == far


@simulated
async def test_a_steady_broker_and_a_renewal_plan_nothing(rig, planned):
    await all_short(rig, planned)
    [request] = rig.ledger.demand.of("e", "c")
    rig.ledger.demand.put(replace(request, expires=rig.clock.time() + 300))
    await rig.wait(299)
    assert not planned
    await rig.wait(2)
    assert [each.client for each in rig.engine.decisions["e"]] == ["d"]


@simulated
async def test_refusals_and_the_end_of_their_back_offs_cost_their_entry_alone(rig, planned):
    await all_short(rig, planned, "[backends.one.limits]\nmax_total = 999\n[entries.sick]")
    rig.site(entry="sick").down = 1
    await rig.ask(50, "sick")
    await rig.wait(600)
    assert rig.ledger.event_counts["sick", "refused"] > 100
    assert planned.keys() == {"sick"}


@simulated
async def test_room_in_a_shared_limit_goes_to_an_entry_that_has_not_changed(rig):
    await rig.start("[backends.one.limits]\nmax_total = 3\n[entries.e]\n[entries.f]")
    await rig.ask(3, total=3)
    await rig.ask(2, "f")
    await rig.ask(0)
    rig.world.end(rig.jobs()[0], Outcome.COMPLETED)
    await rig.wait(11)
    assert rig.spread("entry") == {"e": 2, "f": 1}


@pytest.mark.parametrize("change", ["limit", "request", "credential"])
@simulated
async def test_a_batch_is_checked_when_it_is_sent_even_if_the_plan_is_behind(rig, tmp_path, change):
    (tmp_path / "token").write_text(token(rig.clock.time() + 100))
    await rig.start('[entries.e]\ncredentials.scitoken_file = "token"')
    async with rig.engine.runners["one"].submitting:
        await rig.ask(9)
        await rig.engine.planner._updating.acquire()  # As during a long plan.
        if change == "limit":
            rig.ledger.controls.put(Override(scopes.backend("one"), "max_idle", Decimal(2), "ann", 0))
        elif change == "request":
            await rig.ask(2)
        else:
            await rig.wait(100)
    await rig.wait(1)
    assert len(rig.jobs()) == (0 if change == "credential" else 2)


@simulated
async def test_a_pool_uses_all_its_back_ends_in_one_plan(rig):
    rig.shadow = True
    await rig.start(
        SECOND_BACKEND + '[backends.one.limits]\nmax_total = 1\n[entries.e]\nbackend = ["one", "two"]'
    )
    await rig.ask(50)
    [decision] = rig.engine.decisions["e"]
    placed = {place.backend: count for place, count in decision.placements.items()}
    assert (placed, decision.reason.code) == ({"one": 1, "two": 49}, "met")


@pytest.mark.parametrize("seed", range(8))
@simulated
async def test_the_glideinwms_selection_deals_again_until_it_meets_a_sub_entry_with_room(tmp_path, seed):
    rig, full = (
        Rig(tmp_path, random.Random(seed)),
        "".join(f"sub_entries.{n}.limits.max_idle = 1\n" for n in "abc"),
    )
    await rig.start(f'[entries.e]\nselection = "glideinwms"\n{full}sub_entries.d = {{}}')
    await rig.ask(12)
    await rig.wait(900)
    assert len(rig.jobs()) == 12
    await rig.stop()
