"""The simulator's pool does what its page says. Glideins come by request here, not by the pool source."""

from pathlib import Path

import pytest

from broker.model.orders import Destination, Order
from broker.model.pilots import Outcome
from tests.engine.rig import POOL, simulated

ENTRY = '[entries.e]\npilot = { cpus = 4, walltime = "100m" }\n'  # It retires after 80, and evicts after 95.


async def glideins(rig, count=1):
    """They have just started, and join after a minute."""
    pool = rig.use_pool(negotiation=10)
    await rig.start(ENTRY + POOL + 'min_age = "1d"')
    await rig.ask(count, total=count)
    rig.site(slots=count)
    await rig.ask(0)
    await rig.ask(1, total=0)  # While a request stands, the pool source sends no idle glidein away.
    return list(pool.glideins.values())


async def order(rig, glidein, **terms):
    sender = rig.make_sender(None, Destination("other", Path()))
    await sender.publish({("one", glidein.job.seen.job_id): Order(**terms)})


@simulated
async def test_a_glidein_accounts_for_its_life_and_its_evicted_job_waits_again(rig):
    [glidein] = await glideins(rig)
    rig.submit(runtime=600)
    rig.submit(cpus=2, runtime=10**4)
    rig.submit(stated_runtime=5700)
    rig.submit(never_starts=True)
    rig.submit(at=4900)
    await rig.wait(5800)
    work = glidein.job.work
    assert (work.final, work.jobs, work.failed) == (True, 2, 1)
    times = work.age, work.startup, work.busy, work.lost, work.draining
    assert times == pytest.approx((5700, 4 * 60, 600, 2 * 5635, 2 * 900), abs=12)
    assert work.busy + work.lost + work.startup + work.waiting + work.draining == pytest.approx(4 * work.age)
    assert rig.pool.queue.count_waiting() == 4
    [recorded] = rig.ledger.latest_ended
    assert recorded.work[:10] == pytest.approx(work[:10], abs=0.001)


@simulated
async def test_jobs_fill_one_glidein_and_reuse_its_claims_while_the_other_gives_up(rig):
    full, spare = await glideins(rig, 2)
    rig.submit(4, runtime=1000)
    rig.submit(at=1300, runtime=10)
    await rig.wait(1100)
    rig.submit(8, at=180, runtime=1000)
    await rig.wait(1500)
    assert (spare.job.work.jobs, spare.job.work.age) == (0, pytest.approx(60 + 1200))
    starts = sorted(job.submitted + job.wait for job in rig.pool.queue.all[4:12])
    assert starts[4:] == pytest.approx([starts[0] + 1000] * 4, abs=0.01)
    assert full.report().jobs == 12


@simulated
async def test_a_glidein_obeys_orders_while_they_stand(rig):
    [glidein] = await glideins(rig)
    await order(rig, glidein, min_cpus=2)
    rig.submit()
    rig.submit(cpus=2)
    await rig.wait(100)
    assert glidein.free.cpus == 2
    await order(rig, glidein, retire_at=rig.clock.time())
    await rig.wait(100)
    assert glidein.free.cpus == 2
    await order(rig, glidein, leave_if_idle=True)
    await rig.wait(100)
    assert glidein.free.cpus == 1
    await order(rig, glidein, end_by=rig.clock.time() + 50)
    await rig.wait(51)
    assert (glidein.job.ending.outcome, glidein.job.work.failed) == (Outcome.COMPLETED, 2)


@simulated
async def test_the_pool_source_serves_stated_run_times_in_virtual_time_and_its_orders_arrive(rig):
    rig.use_pool()
    await rig.start(ENTRY + POOL)
    rig.site(slots=10)
    rig.submit(4, runtime=600, stated_runtime=3600)
    rig.submit(4, stated_runtime=7200)
    await rig.wait(1200)
    [pilot] = rig.world.ended
    assert (pilot.work.jobs, rig.pool.queue.count_waiting(), rig.jobs()) == (4, 4, [])
