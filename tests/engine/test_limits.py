"""Selections, rates, budgets, overrides and closures, through the whole engine."""

from decimal import Decimal
from itertools import pairwise

import pytest

from broker.config.errors import ConfigError
from broker.engine import actions
from broker.model.controls import Closure, ClosureKind, Override
from broker.model.pilots import Outcome, Place, State
from broker.model.scopes import Scope
from broker.simulator.standins import ModelBackend
from tests.engine.rig import SECOND_BACKEND, simulated


def entry(sub_entries=0, text=""):
    return f"[entries.e]\n{text}\n" + "".join(f"[entries.e.sub_entries.s{n}]\n" for n in range(sub_entries))


SCOPES = {
    "entries/e": "[entries.e]\nlimits.{}",
    "entries/e/sub_entries/s": "[entries.e.sub_entries.s]\nlimits.{}",
    "entries/e/clients/c": "[entries.e]\nclient_limits.{}",
    "clients/c": "[entries.e]\n[clients.c]\nlimits.{}",
    "groups/g": '[entries.e]\ngroups = ["g"]\n[groups.g]\nlimits.{}',
    "backends/one": "[entries.e]\n[backends.one.limits]\n{}",
}


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("key", ["max_idle", "max_total", "max_per_minute", "max_per_hour"])
@pytest.mark.parametrize("limit", [0, 3])
@simulated
async def test_each_limit_binds_at_each_scope_and_is_named(rig, scope, key, limit):
    await rig.start(SCOPES[scope].format(f"{key} = {limit}"))
    await rig.ask(10)
    await rig.wait(30)
    assert (len(rig.jobs()), rig.reason().code, rig.reason().scope) == (limit, key, scope)


@pytest.mark.parametrize("scope", SCOPES)
@simulated
async def test_reaching_max_held_stops_submission(rig, scope):
    await rig.start(SCOPES[scope].format("max_held = 2"))
    await rig.ask(10)
    rig.hold(rig.jobs()[:1])
    await rig.wait(11)
    assert len(rig.jobs()) == 11
    rig.hold(rig.jobs(State.IDLE)[:1])
    await rig.wait(11)
    assert (len(rig.jobs()), rig.reason().code, rig.reason().scope) == (11, "max_held", scope)


@pytest.mark.parametrize(
    ("sub_entries", "selection", "placed"),
    [(4, "glideinwms", 8), (4, "depth-fill", 10), (12, "glideinwms", 0), (12, "depth-fill", 10)],
)
@simulated
async def test_max_idle_of_ten_over_sub_entries(rig, sub_entries, selection, placed):
    await rig.start(entry(sub_entries, f'selection = "{selection}"\nlimits.max_idle = 10'))
    await rig.ask(50)
    await rig.wait(300)
    assert len(rig.jobs()) == placed


@simulated
async def test_sub_entries_share_what_those_with_a_limit_leave(rig):
    await rig.start(entry(3, "limits.max_idle = 12") + "limits.max_idle = 2")
    for _ in range(5):
        rig.world.arrive(Place("one", "e", "s0", "other"), "", None)
    await rig.wait(11)
    await rig.ask(50)
    assert rig.spread() == {"s0": 5, "s1": 5, "s2": 2}


@simulated
async def test_a_pool_of_back_ends_is_filled_evenly_under_one_limit(rig):
    await rig.start(SECOND_BACKEND + entry(text='backend = ["one", "two"]\nlimits.max_total = 25'))
    await rig.ask(10)
    await rig.ask(20)
    assert rig.spread("backend") == {"one": 10, "two": 10}
    rig.world.queues["one"].down = 1
    await rig.wait(11)
    await rig.ask(40)
    assert rig.spread("backend") == {"one": 10, "two": 15}


@simulated
async def test_a_rate_of_one_recovers_and_survives_restarts_and_clock_jumps(rig):
    arrivals = []

    class Timed(ModelBackend):
        async def submit(self, batch):
            arrivals.extend([rig.clock.monotonic()] * batch.count)
            return await super().submit(batch)

    rig.backend_type = Timed
    await rig.start(entry(text="limits.max_per_minute = 1"))
    await rig.ask(50)
    assert "the next pilot is due at" in rig.reason().text
    for _ in range(10):
        await rig.wait(23)
        await rig.restart()
    rig.clock.offset += 3600
    await rig.wait(130)
    gaps = [later - earlier for earlier, later in pairwise(arrivals)]
    assert len(gaps) == 6
    assert all(60 <= gap < 61 for gap in gaps)


@simulated
async def test_an_override_acts_at_once_survives_a_restart_and_runs_out(rig):
    await rig.start(entry(text="limits.max_idle = 2"))
    await rig.ask(10)
    now = rig.clock.time()
    await rig.control(
        Override(Scope.parse("entries/e"), "max_idle", Decimal(5), "ops", now, now + 100, "a test")
    )
    assert len(rig.jobs()) == 5
    await rig.restart()
    assert "override by ops until" in rig.reason().text
    await rig.wait(100)
    assert (len(rig.jobs()), list(rig.ledger.controls)) == (5, [])
    assert "is 2" in rig.reason().text


@simulated
async def test_a_paused_sub_entry_leaves_its_share_to_the_others(rig):
    await rig.start(entry(2, "limits.max_idle = 10"))
    await rig.control(
        Closure(Scope.parse("entries/e/sub_entries/s0"), ClosureKind.PAUSE, "ops", rig.clock.time())
    )
    await rig.ask(10)
    assert rig.spread() == {"s1": 10}


@pytest.mark.parametrize(("drain_ahead", "submitted_before"), [(False, 1), (True, 0)])
@simulated
async def test_a_downtime_closes_between_its_start_and_its_end(rig, drain_ahead, submitted_before):
    await rig.start(entry())
    now = rig.clock.time()
    downtime = Closure(
        Scope.parse("backends/one"), ClosureKind.DOWNTIME, "ops", now + 60, now + 600, drain_ahead=drain_ahead
    )
    await rig.control(downtime)
    await rig.ask(1)
    await rig.wait(60)
    await rig.ask(2)
    assert (len(rig.jobs()), rig.reason().code) == (submitted_before, "downtime")
    await rig.wait(540)
    assert len(rig.jobs()) == 2


@simulated
async def test_a_probe_passes_a_pause_but_not_a_limit(rig):
    await rig.start(entry(3, "enabled = false\nlimits.max_total = 2"))
    await rig.control(Closure(Scope.parse("entries/e"), ClosureKind.PAUSE, "ops", rig.clock.time()))
    sent = await actions.probe(rig.engine, rig.engine.config.entries["e"], "c")
    await rig.wait(3600)
    assert rig.spread() == {"s0": 1, "s1": 1}
    assert "max_total of entries/e" in sent["s2"]


PRICED = "[pricing.tiers.U0]\none = 0.5\n[entries.e]\n"


@simulated
async def test_a_budget_admits_more_only_as_pilots_give_back_their_rest(rig):
    await rig.start(PRICED + 'budget = { amount = 50, period = "month" }')
    await rig.ask(30)
    await rig.wait(11)
    assert (len(rig.jobs()), rig.reason().code) == (10, "budget")
    await rig.restart()
    assert len(rig.jobs()) == 10
    rig.site(slots=2, runtime=5 * 3600)
    rig.site(slots=0)
    await rig.wait(5 * 3600 + 11)
    assert (len(rig.jobs()), len(rig.world.ended)) == (9, 2)
    assert rig.ledger.budgets.use("entries/e", Decimal(50), rig.clock.time()).spent == 50


@simulated
async def test_one_pilot_is_sent_until_the_billing_is_known(rig):
    sizes = []

    class Weighted(ModelBackend):
        async def submit(self, batch):
            sizes.append(batch.count)
            accepted = await super().submit(batch)
            for job in self.world.jobs():
                self.world.change(job, billing=Decimal(2))
            return accepted

    rig.backend_type = Weighted
    await rig.start(PRICED + 'budget = { amount = 50, period = "total" }')
    await rig.ask(30)
    await rig.wait(30)
    assert sizes == [1, 4]


@simulated
async def test_a_pilot_whose_end_is_unknown_keeps_its_reservation_until_the_period_ends(rig):
    await rig.start('[entries.e]\n[clients.c]\nbudget = { core_hours = 10, period = "day" }')
    await rig.ask(5)
    await rig.wait(11)
    rig.world.end(rig.jobs()[0], Outcome.REMOVED)
    rig.world.queues["one"].history.clear()
    await rig.wait(86000)
    assert rig.jobs() == []
    await rig.wait(400)
    assert len(rig.jobs()) == 1


@simulated
async def test_old_days_are_folded_without_changing_the_total(rig):
    await rig.start('[entries.e]\nbudget = { core_hours = 100, period = "total" }')
    for idle in (1, 2, 3):
        await rig.ask(idle)
        rig.clock.offset += 30 * 86400
        await rig.restart()
    rig.ledger.budgets.fold_old_days(rig.clock.time())
    await rig.restart()
    assert len(rig.store.load(0).spending) == 2
    assert rig.ledger.budgets.use("entries/e", Decimal(100), rig.clock.time()).spent == 30


@simulated
async def test_max_cores_counts_each_pilot_as_it_was_sent_also_after_a_restart(rig):
    def text(cpus):
        return f"[backends.one.limits]\nmax_cores = 30\n[entries.e]\npilot.cpus = {cpus}\n[entries.f]"

    await rig.start(text(8))
    await rig.ask(10)
    await rig.wait(10)
    assert rig.reason().text == "max_cores of backends/one is 30, with 24 used (from the file)"
    await rig.restart(text(4))
    await rig.ask(10, "f")
    assert rig.spread("entry") == {"e": 4, "f": 2}
    await rig.ask(0)
    rig.world.end(rig.jobs()[0], Outcome.COMPLETED)
    await rig.wait(11)
    assert rig.spread("entry") == {"e": 3, "f": 10}


@pytest.mark.parametrize("table", ["entries.e", "entries.e.clients.c", "clients.c", "backends.one"])
@simulated
async def test_whole_nodes_of_unknown_size_never_pass_as_one_core(rig, table):
    nodes = "[entries.e.pilot]\nwhole_node = true\n"
    with pytest.raises(ConfigError, match=r"entries\.e: takes whole nodes under a max_cores limit"):
        rig.load(f"{nodes}[{table}.limits]\nmax_cores = 100")
    await rig.start(nodes)
    await rig.control(Override(Scope.parse(table.replace(".", "/")), "max_cores", Decimal(100), "ann", 0))
    await rig.ask(10)
    assert rig.jobs() == []
    assert "set pilot.cpus in e" in rig.reason().text
    await rig.restart(f"{nodes}cpus = 48")
    assert len(rig.jobs()) == 2
