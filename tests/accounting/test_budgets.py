"""Budgets in the real engine, against modelled sites. A pilot may run ten hours at 0.5 a billing hour."""

from decimal import Decimal

import pytest

from broker import parts
from broker.config.errors import ConfigError
from broker.model.pilots import State
from broker.simulator.standins import ModelBackend
from tests.engine.rig import Rig, simulated

PRICED = "[pricing.tiers.U0]\none = 0.5\n[entries.e]\n"


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


class RequestsOneUnit(ModelBackend):
    async def submit(self, batch):
        accepted = await super().submit(batch)
        for job in self.world.jobs():
            if job.seen.state is State.IDLE:
                self.world.change(job, billing=Decimal(1))
        return accepted


def spent(rig, scope="entries/e"):
    return rig.ledger.budgets.use(scope, Decimal(0), rig.clock.time()).spent


@simulated
async def test_whole_nodes_are_reserved_by_what_is_allocated_not_by_what_is_requested(rig):
    rig.backend_type = RequestsOneUnit
    await rig.start(PRICED + 'pilot.whole_node = true\nbudget = { amount = 100, period = "total" }')
    await rig.ask(30)
    await rig.wait(60)
    (first,) = rig.jobs()
    assert "until its billing is known" in rig.reason().text
    rig.site(slots=1)
    rig.world.change(first, billing=Decimal(4))
    await rig.wait(60)
    assert (len(rig.jobs()), spent(rig)) == (5, 100)


@simulated
async def test_a_waiting_pilot_keeps_its_reservation_and_gives_back_what_is_not_allocated(rig):
    rig.backend_type = RequestsOneUnit
    await rig.start(PRICED + 'pilot.billing = 4\nbudget = { amount = 40, period = "total" }')
    await rig.ask(30)
    await rig.wait(60)
    assert (len(rig.jobs()), spent(rig)) == (2, 40)
    rig.site(slots=1)
    await rig.wait(60)
    assert (len(rig.jobs()), spent(rig)) == (2, 25)


@simulated
async def test_a_new_price_applies_to_new_pilots_only(rig):
    text = PRICED + 'pilot.billing = 1\nbudget = { amount = 30, period = "month" }'
    await rig.start(text)
    await rig.ask(2)
    await rig.restart(text.replace("0.5", "1"))
    await rig.ask(30)
    await rig.wait(60)
    assert (len(rig.jobs()), spent(rig)) == (4, 30)


@simulated
async def test_a_group_shares_its_gpu_hours_among_its_entries_with_no_prices(rig):
    member = 'groups = ["g"]\npilot.gpus = 2\n'
    budget = '[groups.g]\nbudget = { gpu_hours = 130, period = "week" }'
    await rig.start(f"[entries.e]\n{member}[entries.f]\n{member}{budget}")
    await rig.ask(4)
    await rig.ask(4, entry="f")
    await rig.wait(60)
    assert (rig.spread("entry"), spent(rig, "groups/g")) == ({"e": 4, "f": 2}, 120)
    assert (rig.reason("f").code, rig.reason("f").scope) == ("budget", "groups/g")


@simulated
async def test_a_total_outlives_the_folding_of_old_days_and_tells_when_it_will_run_out(rig):
    await rig.start('[entries.e]\nbudget = { core_hours = 100, period = "total" }')
    first_day = rig.clock.time() // 86400 * 86400
    await rig.ask(1)
    await rig.stop()
    await rig.wait(86400)
    await rig.start()
    await rig.ask(2)
    rig.ledger.budgets.fold_old_days(later := first_day + 100 * 86400)
    await rig.ledger.journal.flush()
    await rig.restart()
    standing = rig.ledger.budgets.use("entries/e", Decimal(100), later)
    assert (standing.spent, standing.runs_out) == (20, later + 400 * 86400)


def test_a_budget_over_an_unpriced_cluster_is_refused(rig):
    with pytest.raises(ConfigError, match=r'"far" is unpriced.*pricing.tiers.U0'):
        rig.load(PRICED + 'cluster = "far"\nbudget = { amount = 1, period = "day" }')


def test_a_budget_over_a_pilot_without_walltime_is_refused(prices):
    entry = 'backend = "b"\npilot.executable = "/bin/true"\nlimits = { max_idle = 1, max_total = 1 }'
    budget = '[clients.c]\nbudget = { core_hours = 1, period = "day" }'
    prices.write_text(f'{prices.read_text()}[backends.b]\ntype = "local"\n[entries.e]\n{entry}\n{budget}')
    with pytest.raises(ConfigError, match=r"clients.c.budget.*needs pilot.walltime"):
        parts.load_config(prices)
