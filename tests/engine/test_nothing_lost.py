"""What operators set, and what was spent, outlasts timed changes, a lost database and a wrong clock."""

from decimal import Decimal

import pytest

from broker.backends.protocol import BackendError
from broker.model.controls import Closure, ClosureKind, Override
from broker.model.pilots import Outcome
from broker.model.scopes import Scope
from broker.simulator.standins import ModelBackend
from broker.state.clock import FOLLOW_AFTER
from broker.store import tables
from tests.engine.rig import SECOND_BACKEND, InlineStore, simulated
from tests.engine.test_limits import entry

HOUR, DAY, YEAR = 3600, 86400, 365 * 86400
BUDGET = 'budget = { core_hours = 30, period = "month" }'


def as_set(rig):
    return [getattr(each, "closure", each) for each in rig.ledger.controls]


def closed(rig, kind=ClosureKind.PAUSE, seconds=None, **more):
    now = rig.clock.time()
    return Closure(Scope.parse("entries/e"), kind, "ops", now, seconds and now + seconds, **more)


def max_idle(rig, value, seconds=None):
    now = rig.clock.time()
    return Override(
        Scope.parse("entries/e"), "max_idle", Decimal(value), "ops", now, seconds and now + seconds
    )


def spent(rig):
    return rig.ledger.budgets.use("entries/e", Decimal(30), rig.clock.time()).spent


@pytest.mark.parametrize("kind", [ClosureKind.PAUSE, ClosureKind.DRAIN])
@pytest.mark.parametrize("first", [None, DAY], ids=["standing", "longer"])
@simulated
async def test_a_closure_is_back_when_a_timed_one_over_it_ends(rig, kind, first):
    await rig.start(entry())
    await rig.control(standing := closed(rig, kind, first))
    await rig.control(closed(rig, kind, 30))
    await rig.restart()
    await rig.ask(5)
    await rig.wait(60)
    assert (rig.jobs(), as_set(rig)) == ([], [standing])


@simulated
async def test_a_limit_is_back_when_a_timed_one_over_it_ends(rig):
    await rig.start(entry())
    await rig.control(max_idle(rig, 2))
    await rig.control(max_idle(rig, 0, 30))
    await rig.restart()
    await rig.ask(5)
    assert (rig.jobs(), "; then 2, by ops" in rig.reason().text) == ([], True)
    await rig.wait(30)
    assert len(rig.jobs()) == 2


@simulated
async def test_a_new_limit_replaces_those_that_it_outlasts(rig):
    await rig.start(entry())
    for value, seconds in (1, None), (0, HOUR), (3, None):
        await rig.control(max_idle(rig, value, seconds))
    await rig.restart()
    await rig.ask(5)
    assert (len(rig.jobs()), len(as_set(rig))) == (3, 1)


@simulated
async def test_a_timed_drain_of_running_pilots_ends_and_leaves_the_standing_one(rig):
    await rig.start(entry())
    rig.site(slots=1)
    await rig.ask(1, total=1)
    await rig.control(standing := closed(rig, ClosureKind.DRAIN))
    await rig.control(closed(rig, ClosureKind.DRAIN, 30, remove_running=True))
    await rig.wait(60)
    assert (rig.jobs(), as_set(rig)) == ([], [standing])


@pytest.mark.parametrize("limit", [BUDGET, "limits.max_per_hour = 3"], ids=["budget", "rate"])
@simulated
async def test_adopted_pilots_are_charged_so_a_lost_database_spends_nothing_twice(rig, limit):
    await rig.start(entry(text=limit))
    await rig.ask(10)
    await rig.wait(600)
    rig.store = InlineStore()
    for _ in range(2):
        await rig.restart()
        await rig.ask(10)
        assert len(rig.jobs()) == 3
    rig.world.end(rig.jobs()[0], Outcome.REMOVED)
    await rig.wait(3000)
    assert len(rig.jobs()) == {BUDGET: 3}.get(limit, 5)


@simulated
async def test_pilots_that_a_renamed_back_end_takes_over_are_not_charged_again(rig):
    await rig.start(SECOND_BACKEND + entry(text=f'backend = "two"\n{BUDGET}'))
    await rig.ask(2)
    await rig.wait(11)
    queue = rig.world.queues["three"] = rig.world.queues["two"]
    for job in queue.live.values():
        job.seen = job.seen._replace(place=job.seen.place._replace(backend="three"))
    await rig.restart(SECOND_BACKEND.replace("backends.two", "backends.three") + entry(text=BUDGET))
    assert (rig.counts("backends/three").total, rig.counts().total, spent(rig)) == (2, 2, 20)


@simulated
async def test_a_clean_up_that_a_restart_came_before_is_still_made_and_only_once(rig):
    cleaned = []

    class Slow(ModelBackend):
        async def clean_up(self, batches):
            if rig.clock.monotonic() < 100:
                raise BackendError("the login node is down")
            cleaned.extend(batches)

    rig.backend_type = Slow
    await rig.start(entry(text="limits.max_per_hour = 1"))
    await rig.ask(1)
    rig.world.end(job := rig.jobs()[0], Outcome.COMPLETED)
    for _ in range(3):
        await rig.wait(60)
        await rig.restart()
    assert cleaned == [job.seen.batch]


@pytest.mark.parametrize("jump", [YEAR, -2 * HOUR])
@simulated
async def test_a_brief_jump_of_the_clock_changes_nothing(rig, jump):
    await rig.start(entry(text=BUDGET) + "[entries.f]")
    await rig.ask(5, expires=rig.clock.time() + DAY)
    await rig.control(downtime := Closure(Scope.parse("entries/f"), ClosureKind.DOWNTIME, "ops", *_week(rig)))
    await rig.ask(5, "f")
    rig.clock.offset += jump
    await rig.wait(75)
    rig.clock.offset -= jump
    await rig.restart()
    assert (rig.spread("entry"), as_set(rig)) == ({"e": 3}, [downtime])
    assert rig.reason().code == "budget"


@simulated
async def test_pilots_sent_while_a_jump_is_sat_out_count_in_the_rate_after_a_restart(rig):
    await rig.start(entry(text="limits.max_per_hour = 3"))
    rig.clock.offset += 2 * HOUR
    await rig.ask(5)
    await rig.restart()
    assert len(rig.jobs()) == 3


def _week(rig):
    return rig.clock.time(), rig.clock.time() + 7 * DAY


@simulated
async def test_a_start_under_a_clock_far_ahead_deletes_nothing_that_was_set(rig):
    await rig.start(entry())
    await rig.control(Closure(Scope.parse("entries/e"), ClosureKind.DOWNTIME, "ops", *_week(rig)))
    await rig.control(max_idle(rig, 1, DAY))
    await rig.ask(0, expires=rig.clock.time() + DAY)
    before = as_set(rig), rig.ledger.demand.of("e", "c")
    rig.clock.offset += YEAR
    await rig.restart()
    await rig.wait(75)
    rig.clock.offset -= YEAR
    await rig.wait(FOLLOW_AFTER + 30)
    assert (as_set(rig), rig.ledger.demand.of("e", "c")) == before


@simulated
async def test_what_has_run_out_is_deleted_in_the_end(rig):
    await rig.start(entry())
    await rig.control(closed(rig, seconds=30))
    await rig.ask(0, expires=rig.clock.time() + 30)
    await rig.wait(60)
    assert {row.kind for row in rig.rows(tables.notes)}.isdisjoint({"closure", "request"})


@pytest.mark.parametrize("restart", [False, True])
@simulated
async def test_a_clock_that_is_set_back_does_not_lengthen_a_back_off(rig, restart):
    rig.site().down = 1
    await rig.start(entry())
    await rig.ask(5)
    rig.site().down = 0
    rig.clock.offset -= 2 * HOUR
    if restart:
        await rig.restart()
    await rig.wait(11)
    assert len(rig.jobs()) == 5


@pytest.mark.parametrize("restart", [False, True])
@simulated
async def test_pilots_from_before_the_clock_was_set_back_do_not_pass_for_a_probe(rig, restart):
    await rig.start(entry())
    rig.site(slots=2, runtime=DAY)
    await rig.ask(2, total=2)
    await rig.wait(600)
    rig.site().down = 1
    await rig.ask(5)
    rig.clock.offset -= 2 * HOUR
    await (rig.restart() if restart else rig.wait(FOLLOW_AFTER + 30))
    rig.site().down = 0
    await rig.wait(1800)
    assert len(rig.jobs()) == 2 + 5


@simulated
async def test_a_start_under_a_clock_far_behind_does_not_put_off_deletion_for_years(rig):
    await rig.start(entry())
    for jump in -20 * YEAR, 20 * YEAR:
        rig.clock.offset += jump
        await rig.restart()
    await rig.control(closed(rig, seconds=30))
    await rig.wait(60)
    assert "closure" not in {row.kind for row in rig.rows(tables.notes)}


@pytest.mark.parametrize(("jump", "restart"), [(YEAR, False), (-2 * HOUR, False), (-2 * HOUR, True)])
@simulated
async def test_a_timed_pause_keeps_its_length_when_the_clock_is_set_for_good(rig, jump, restart):
    await rig.start(entry())
    await rig.control(closed(rig, seconds=1800))
    await rig.ask(1, expires=rig.clock.time() + 2000)
    rig.clock.offset += jump
    if restart:
        await rig.restart()
    await rig.wait(1780)
    assert (rig.jobs(), round(rig.ledger.clock.time() - rig.clock.time())) == ([], 0)
    await rig.wait(40)
    assert len(rig.jobs()) == 1
