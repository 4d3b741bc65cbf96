"""A configuration that changes under live pilots."""

from dataclasses import replace

import pytest

from broker.engine import actions
from broker.engine.engine import ReloadError
from broker.model.controls import Closure, ClosureKind
from broker.model.pilots import Outcome
from broker.model.scopes import Scope
from broker.simulator.standins import ModelBackend
from tests.engine.rig import SECOND_BACKEND, simulated

ON_TWO = SECOND_BACKEND + '[entries.e]\nbackend = "two"\n'


@pytest.mark.parametrize("by", ["reload", "restart"])
@simulated
async def test_a_renamed_entry_keeps_its_pilots_history_rates_and_closures(rig, by):
    limits = "limits.max_per_hour = 4\n"
    await rig.start("[entries.e]\n" + limits)
    await rig.ask(4)
    rig.world.end(rig.jobs()[0], Outcome.COMPLETED)
    await rig.control(Closure(Scope.parse("entries/e/clients/other"), ClosureKind.PAUSE, "ops", 0))
    text = '[entries.new]\nformer_names = ["e"]\n' + limits
    await (rig.engine.reload(rig.load(text)) if by == "reload" else rig.restart(text))
    await rig.wait(30)
    assert (rig.counts("entries/new").total, rig.counts().total) == (3, 0)
    assert rig.reason("new").code == "max_per_hour"
    assert {row.entry for row in rig.rows()} == {"new"}
    assert [closure.scope for closure in rig.ledger.controls] == ["entries/new/clients/other"]


@simulated
async def test_a_new_group_counts_the_pilots_that_are_already_there(rig):
    await rig.start("[entries.e]")
    await rig.ask(4)
    await rig.engine.reload(rig.load('[entries.e]\ngroups = ["g"]\n[groups.g]\nlimits.max_total = 5'))
    await rig.ask(10)
    assert len(rig.jobs()) == 5


@pytest.mark.parametrize("text", ["[entries.e]", ON_TWO.replace('"htcondor"\nschedd = "two"', '"local"')])
@simulated
async def test_a_back_end_with_live_pilots_cannot_be_dropped_or_replaced(rig, text):
    await rig.start(ON_TWO)
    await rig.ask(2)
    before = rig.engine.config
    with pytest.raises(ReloadError, match="two still has 2 live pilots"):
        await rig.engine.reload(rig.load(text))
    assert rig.engine.config is before


@pytest.mark.parametrize("key", ["name", "state_dir"])
@simulated
async def test_the_name_and_the_state_cannot_change(rig, key):
    await rig.start("[entries.e]")
    config = rig.engine.config
    with pytest.raises(ReloadError, match=f"broker.{key}"):
        await rig.engine.reload(replace(config, broker=config.broker.model_copy(update={key: "other"})))


@simulated
async def test_a_back_end_with_new_settings_goes_on_with_its_pilots(rig):
    await rig.start(ON_TWO)
    await rig.ask(2)
    await rig.engine.reload(rig.load(ON_TWO.replace('schedd = "two"', 'schedd = "two"\ntimeout = "5s"')))
    await rig.ask(3)
    assert (len(rig.jobs()), len(rig.rows()), rig.engine.runners["two"].backend.settings.timeout) == (3, 3, 5)


@simulated
async def test_pilots_of_a_back_end_dropped_across_a_restart_count_until_they_are_forgotten(rig):
    await rig.start(ON_TWO)
    await rig.ask(2)
    await rig.restart("[entries.e]")
    assert rig.spread("backend") == {"two": 2}
    assert (
        await actions.remove(rig.engine, rig.ledger.pilots.by_id.values(), "dead", running=False, force=True)
        == {}
    )
    await rig.wait(1)
    assert rig.spread("backend") == {"two": 2, "one": 2}


@pytest.mark.parametrize("queue", ["the same", "the same, and its pilots have ended", "another"])
@simulated
async def test_a_back_end_that_is_reached_in_a_new_way_after_a_restart_must_know_its_pilots(rig, queue):
    class Named(ModelBackend):
        queue = property(lambda self: self.settings.schedd)

    rig.backend_type = Named
    await rig.start(ON_TWO)
    await rig.ask(2)
    await rig.stop()
    for job in rig.jobs() if "ended" in queue else ():
        rig.world.end(job, Outcome.COMPLETED)
    if queue == "another":
        rig.world.queues["old"] = rig.world.queues.pop("two")
    await rig.start(ON_TWO.replace('schedd = "two"', 'schedd = "new"'))
    await rig.wait(60)
    assert (len(rig.jobs()), rig.counts().total) == (2, 2)
    assert ("now names another queue" in str(rig.engine.runners["two"].error)) == (queue == "another")


@pytest.mark.parametrize("key", ["max_total", "max_per_hour"])
@simulated
async def test_an_entry_takes_its_pilots_along_into_a_group_and_out_again(rig, key):
    def text(groups):
        return f'[groups.g]\nlimits.{key} = 5\n[entries.f]\ngroups = ["g"]\n[entries.e]\ngroups = {groups}'

    await rig.start(text([]))
    await rig.ask(4)
    for groups, allowed in (["g"], 1), ([], 5):
        await rig.engine.reload(rig.load(text(groups)))
        await rig.ask(9, "f")
        assert rig.spread("entry") == {"e": 4, "f": allowed}
