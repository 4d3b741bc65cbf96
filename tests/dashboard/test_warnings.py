import pytest

from broker.model.controls import Closure, ClosureKind
from broker.model.pilots import State
from broker.model.scopes import Scope
from broker.status import views
from tests.dashboard.trouble import broker_of, make_trouble, scrape, values
from tests.engine.rig import HEAD, simulated


async def warnings(rig):
    return (await views.warnings(broker_of(rig))).warnings


@simulated
async def test_each_fault_is_named_with_its_entries_and_the_worst_come_first(rig):
    await make_trouble(rig)
    found = await warnings(rig)
    assert [(each.level, each.code, each.entries) for each in found] == [
        ("error", "backend", ["cut-off"]),
        ("error", "budget", ["spent"]),
        ("error", "source", []),
        ("error", "credential", ["expired"]),
        ("error", "backoff", ["refusing"]),
        ("warning", "notice", []),
        ("warning", "held", ["held"]),
        ("warning", "stall", ["stalled"]),
        ("forecast", "budget", ["spending"]),
        ("forecast", "credential", ["expiring"]),
    ]
    texts = {each.where: each.text for each in found}
    assert texts["entries/held"] == "2 held: no proxy"
    assert "the site is down" in texts["entries/refusing/sub_entries/default"]
    assert "runs out on 2026-01-11: 40.00 of 100 core hours" in texts["entries/spending"]


@simulated
async def test_a_limit_that_binds_is_no_warning_unless_it_is_max_held(rig):
    await rig.start("[entries.e]\nlimits = { max_idle = 3, max_held = 2 }")
    await rig.ask(10)
    assert await warnings(rig) == []
    rig.hold(rig.jobs(State.IDLE)[:2])
    await rig.wait(15)
    assert ("error", "2 held, and max_held is reached: no proxy") in [
        (each.level, each.text) for each in await warnings(rig)
    ]


@simulated
async def test_a_database_that_fails_comes_first(rig):
    await make_trouble(rig)
    rig.ledger.journal.error = "disk is full"
    assert (await warnings(rig))[0].text == "nothing is submitted: disk is full"
    assert values(await scrape(rig), "database_up") == {(): 0}


@pytest.mark.parametrize("way_out", ["withdraw", "pause", "disable"])
@simulated
async def test_a_back_off_is_not_shown_where_no_pilot_is_to_be_sent(rig, way_out):
    async def in_status_and_why():
        codes = [each.code for each in (await views.why(broker_of(rig), "e")).findings]
        return bool((await views.status(broker_of(rig), views.StatusQuery())).backed_off), "backoff" in codes

    await rig.start("[entries.e]")
    rig.site().down = 1
    await rig.ask(1)
    assert [each.code for each in await warnings(rig)] == ["backoff"]
    assert await in_status_and_why() == (True, True)
    if way_out == "withdraw":
        await rig.ask(0)
    elif way_out == "pause":
        await rig.control(Closure(Scope.parse("backends/one"), ClosureKind.PAUSE, "ops", rig.clock.time()))
    else:
        await rig.engine.reload(rig.load("[entries.e]\nenabled = false"))
    assert await warnings(rig) == []
    assert values(await scrape(rig), "backed_off_clients") == {}
    await rig.wait(1)
    assert await in_status_and_why() == (False, False)


@simulated
async def test_the_derived_limits_shown_are_those_that_bind(rig):
    await rig.start("[entries.e]\nlimits = { max_idle = 12 }\nsub_entries = { a = {}, b = {}, c = {} }")
    await rig.control(
        Closure(Scope.parse("entries/e/sub_entries/c"), ClosureKind.PAUSE, "ops", rig.clock.time())
    )
    await rig.ask(50)
    assert rig.spread() == {"a": 6, "b": 6}
    derived = (await views.entry_detail(broker_of(rig), "e")).derived_limits
    assert [(each.limit, each.used) for each in derived] == [(6, 6), (6, 6), (6, 0)]


@simulated
async def test_tables_of_an_overlay_that_have_no_effect_are_one_problem(rig):
    (rig.path.parent / "local.toml").write_text("entries.old.limits.max_idle = 1\nentries.older.priority = 1")
    rig.path.write_text(HEAD.replace("[broker]", '[broker]\noverlay = ["local.toml"]') + "[entries.e]")
    await rig.start()
    [problem] = (await views.status(broker_of(rig), views.StatusQuery())).problems
    assert (problem.level, problem.where) == ("warning", str(rig.path.parent / "local.toml"))
    assert problem.text.startswith("2 tables: e.g. entries.old is ignored, as no file defines this entry")
