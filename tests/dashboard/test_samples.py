import asyncio
from collections import Counter

from broker.daemon.sampler import keep_sampling
from broker.status.samples import Span
from broker.status.samples import samples as get_samples
from broker.store import samples, tables
from broker.store.database import StoreError
from broker.store.samples import SERIES, Sample
from tests.dashboard.trouble import broker_of
from tests.engine.rig import simulated


async def sampled(rig, text):
    await rig.start(text)
    return asyncio.create_task(keep_sampling(rig.engine))


async def read(rig, span, entry="e"):
    return await get_samples(broker_of(rig), entry, Span(span=span))


@simulated
async def test_every_step_is_sampled_and_a_burst_shows_in_every_span(rig):
    await sampled(rig, "[entries.e]")
    rig.site(slots=2)
    await rig.ask(3)
    await rig.wait(1000)
    await rig.ask(50)
    await rig.wait(40)
    await rig.ask(3)
    await rig.wait(2700)
    hour, day, week = [await read(rig, span) for span in SERIES]
    assert hour.running == [2] * 121
    assert Counter(hour.requested) == {3: 120, 50: 1}
    assert day.requested[-8:] == [None, 3, 50, 3, 3, 3, 3, 3]
    assert week.idle[-3:] == [None, 50, 3]
    assert rig.clock.time() - (week.start + 168 * week.step) < week.step


@simulated
async def test_a_restart_and_a_new_name_keep_the_samples_and_leave_a_gap(rig):
    sampler = await sampled(rig, "[entries.e]")
    await rig.ask(3)
    await rig.wait(70)
    sampler.cancel()
    await rig.stop()
    await rig.wait(90)
    await sampled(rig, '[entries.new]\nformer_names = ["e"]')
    assert (await read(rig, "hour", "new")).idle[-5:] == [3, 3, None, None, 3]


@simulated
async def test_sampling_goes_on_after_the_database_has_failed(rig):
    await sampled(rig, "[entries.e]")
    await rig.wait(10)

    async def fail(work):
        raise StoreError("disk is full")

    rig.store.write = fail
    await rig.wait(30)
    del rig.store.write
    await rig.wait(60)
    assert (await read(rig, "hour")).idle[-4:] == [0, None, 0, 0]


def test_the_table_stays_bounded_and_forgets_an_entry_that_has_gone(rig):
    def fill(connection):
        samples.record(connection, 0, {"gone": Sample(1, 1, 1, 1)}, proven=0)
        for now in range(0, 8 * 86400, 600):
            samples.record(connection, now, {"e": Sample(1, 1, 1, 1)}, proven=now)

    rig.store.transact(fill)
    rows = Counter((row.entry, row.step) for row in rig.rows(tables.samples))
    assert rows == {("e", 30): 7, ("e", 600): 145, ("e", 3600): 169}
