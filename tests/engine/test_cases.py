"""Failures from the field that come between the engine and its sources of demand."""

import pytest

from broker.engine.sources import LedgerView
from broker.model.pilots import Outcome, State
from broker.model.requests import Reading
from tests.engine.rig import simulated
from tests.engine.test_limits import entry
from tests.engine.test_upkeep import Scripted, wants


@pytest.fixture
def source(rig):
    scripted = Scripted("scripted", None)
    rig.sources = lambda _: [scripted]
    return scripted


@simulated
async def test_pilots_that_their_collector_forgets_go_on_running_and_counting(rig, source):
    source.reading = Reading([wants(2, total=6)])
    await rig.start(entry())
    rig.site(slots=4)
    await rig.wait(60)
    joined = frozenset((job.seen.batch, job.seen.job_id) for job in rig.jobs(State.RUNNING))
    source.reading = Reading([wants(2, total=6)], joined=joined)
    await rig.wait(60)
    source.reading = Reading([wants(2, total=6)])
    await rig.wait(3600)
    assert (rig.counts().running, rig.counts().total, len(rig.jobs()), rig.world.ended) == (4, 6, 6, [])


@pytest.mark.parametrize(
    ("text", "room"),
    [
        (entry(), 98),
        (entry(2, "limits.max_total = 7"), 5),
        (entry(text="limits.max_per_hour = 3"), 1),
        (entry(text='budget = { core_hours = 55, period = "total" }'), 3),
        (entry(text="limits.max_held = 0"), 0),
        (entry(text="enabled = false"), 0),
        (entry(1) + "limits.max_idle = 4\n[entries.e.sub_entries.t]\nlimits.max_idle = 3", 5),
    ],
)
@simulated
async def test_a_source_sees_the_room_that_every_kind_of_limit_leaves(rig, source, text, room):
    await rig.start(text)
    await rig.ask(2)
    assert LedgerView(rig.ledger, shadow=False).room("e", "c").now == room


@simulated
async def test_a_source_sees_room_for_one_probe_at_a_sick_entry(rig, source):
    await rig.start(entry())
    await rig.ask(5)
    await rig.ask(0)
    for job in rig.jobs():
        rig.world.end(job, Outcome.FAILED)
    await rig.wait(60)
    assert LedgerView(rig.ledger, shadow=False).room("e", "c").now == 1
