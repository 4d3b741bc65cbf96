"""Pilots' reports, on their way from a pool or from output to the ledger, the database and the replies."""

import pytest

from broker.accounting import report
from broker.accounting.jobs import as_job
from broker.accounting.periods import ALL_TIME
from broker.backends.protocol import BackendError, Logs
from broker.config.tables import SourceSettings
from broker.demand.protocol import Source
from broker.engine.commands.selection import Selection
from broker.model.pilots import Outcome, State
from broker.model.requests import Reading
from broker.model.work import Work
from broker.simulator.standins import ModelBackend
from broker.status.usage import usage
from broker.store import history
from tests.dashboard.trouble import broker_of, scrape, values
from tests.engine.rig import SECOND_BACKEND, simulated

ENTRY = "[entries.e]\npilot = { cpus = 4 }"


def work(age, final=False, jobs=1):
    """Half busy, half waiting."""
    return Work(age, final, jobs, 0, 2 * age, 0, 0, 2 * age, 0, 4, node="wn7")


class Pool(Source):
    def __init__(self):
        super().__init__("pool", SourceSettings(type="pool"))
        self.slots, self.output = {}, {}

    def speaks_for(self, client):
        return client == "c"

    async def read(self, view):
        return Reading((), work={("one", job_id): each for job_id, each in self.slots.items()})


@pytest.fixture
def pool(rig):
    pool = Pool()

    class Backend(ModelBackend):
        async def logs(self, pilot):
            pool.outputs_read += 1
            if (last := pool.output.get(pilot.job_id)) == "unreadable":
                raise BackendError("no answer")
            fields = [f"{key}={value:f}" for key, value in zip(Work._fields[:10], last or (), strict=False)]
            return Logs(f"pilot work: {' '.join(fields)}\n")

        async def outcomes(self, pilots):
            if pool.records_down:
                raise BackendError("no accounting")
            return {} if pool.records_lag else await super().outcomes(pilots)

    pool.records_lag, pool.records_down, pool.outputs_read = False, False, 0
    rig.backend_type, rig.sources = Backend, lambda _: [pool]
    return pool


async def run_pilots(rig, count, client="c"):
    rig.site(slots=10, runtime=10**6)
    await rig.ask(count, client=client, total=count)
    await rig.ask(0, client=client)
    await rig.wait(20)
    return rig.jobs(State.RUNNING, client=client)


def stored(rig):
    pilots = rig.store.transact(lambda db: history.with_work(db, range(100)))
    return {pilot.job_id: pilot.work for pilot in pilots}


@simulated
async def test_the_final_or_later_report_wins_and_every_view_gives_the_same_sums(rig, pool):
    await rig.start(ENTRY)
    jobs = await run_pilots(rig, 5)
    ends, killed, forged, silent, lives = ids = [job.seen.job_id for job in jobs]
    [stranger] = await run_pilots(rig, 1, client="other")
    await rig.wait(3600)
    pool.slots = {ends: work(60), killed: work(1800), forged: work(10**9, True), lives: work(3600)}
    pool.slots |= {stranger.seen.job_id: work(60), "no such job": work(60)}
    pool.output = {ends: work(3600, True, 4), killed: work(30), forged: work(3600, True, 0)}
    await rig.wait(20)
    for job in jobs[:4]:
        rig.world.end(job, Outcome.COMPLETED)
    await rig.wait(20)

    assert {key: (each.age, each.jobs) for key, each in stored(rig).items()} == {
        ends: (3600, 4),
        killed: (1800, 1),
        forged: (3600, 0),
        lives: (3600, 1),
    }
    assert [row.node for row in rig.rows()] == ["wn7" * (key != silent) for key in ids] + [""]
    metrics = await scrape(rig)
    assert values(metrics, "core_seconds_total")["e", "busy"] == 2 * (3600 + 1800 + 3600)
    counters = ("payload_jobs", "empty_pilots", "unmeasured_pilots")
    assert [values(metrics, f"{name}_total")["e",] for name in counters] == [5, 1, 1]

    await rig.restart(ENTRY.replace("[entries.e]", '[entries.f]\nformer_names = ["e"]'))
    shown = (await usage(broker_of(rig), Selection())).entries["f"].model_dump()
    assert (shown["payload_jobs"], shown["busy_core_hours"], shown["unmeasured_pilots"]) == (6, 7, 2)
    assert shown["efficiency"] == pytest.approx(0.5, abs=0.01)
    ended, _ = rig.store.transact(lambda db: history.ended_after(db, history.Cursor(), 10))
    pilots = [as_job(pilot, rig.clock.time()) for pilot in (*ended, *rig.ledger.pilots.by_id.values())]
    sheet = report.of_pilots(pilots, report.Options("use", [], ALL_TIME, 1, plots=True), lambda: None)
    assert shown.items() <= sheet.total.items()
    hours = sum(value for name, value in shown.items() if name.endswith("_core_hours"))
    assert hours == pytest.approx(sheet.total["core_hours"], abs=0.005)
    assert "<caption>Work and waste" in sheet.page("")

    rig.ledger.work.forget_old_days(rig.clock.time() + 2 * 86400)
    assert (await usage(broker_of(rig), Selection())).payload_jobs == 1


@simulated
async def test_a_report_that_only_grows_older_is_seldom_stored_and_plans_nothing(rig, pool):
    await rig.start(ENTRY)
    [job] = await run_pilots(rig, 1)
    await rig.wait(4200)
    ages, plans = set(), rig.engine.planner.plans["e"]
    for age in range(4200, 6000, 10):
        pool.slots = {job.seen.job_id: work(age)}
        await rig.wait(10)
        ages |= {each.age for each in stored(rig).values()}
    assert ages == {4200, 4800, 5400}
    assert rig.ledger.pilots.by_id[1].work.age == 5990
    pool.slots = {job.seen.job_id: work(5995, jobs=2)}
    await rig.wait(20)
    assert stored(rig)[job.seen.job_id].jobs == 2
    assert rig.engine.planner.plans["e"] is plans


@simulated
async def test_a_late_record_counts_no_pilot_twice_and_unreadable_output_costs_only_the_figures(rig, pool):
    await rig.start(ENTRY)
    late, unreadable = await run_pilots(rig, 2)
    pool.output, pool.records_lag = {late.seen.job_id: work(10, True, 3)}, True
    rig.world.end(late, Outcome.COMPLETED)
    await rig.wait(10)
    assert (rig.rows()[0].outcome, rig.ledger.work.since_start["e"].jobs) == ("unknown", 3)
    pool.records_lag = False
    await rig.wait(10)
    assert rig.ledger.work.since_start["e"].allocated == pytest.approx(
        4 * (late.ending.ended - late.ending.started), abs=0.01
    )

    pool.output = {unreadable.seen.job_id: "unreadable"}
    rig.world.end(unreadable, Outcome.TIMED_OUT)
    await rig.wait(10)
    assert [row.outcome for row in rig.rows()] == ["completed", "timed_out"]
    assert rig.ledger.work.since_start["e"][:4] == (1, 1, 0, 3)
    assert rig.engine.runners["one"].error is None


@simulated
async def test_output_is_not_read_again_in_each_cycle_while_the_sites_records_are_down(rig, pool):
    await rig.start(ENTRY)
    [job] = await run_pilots(rig, 1)
    pool.output, pool.records_down = {job.seen.job_id: work(10, True, 3)}, True
    rig.world.end(job, Outcome.COMPLETED)
    await rig.wait(300)
    assert (pool.outputs_read, rig.ledger.work.since_start["e"].jobs) == (1, 3)


@simulated
async def test_the_work_of_a_pilot_that_a_renamed_back_end_takes_over_counts_once(rig, pool):
    await rig.start(f'{SECOND_BACKEND}{ENTRY}\nbackend = "two"')
    [job] = await run_pilots(rig, 1)
    rig.ledger.work.read_from_pool({("two", job.seen.job_id): work(10)}, rig.ledger.trackers, bool)
    rig.world.queues["three"] = rig.world.queues["two"]
    job.seen = job.seen._replace(place=job.seen.place._replace(backend="three"))
    await rig.restart(SECOND_BACKEND.replace("backends.two", "backends.three") + ENTRY)
    assert (await usage(broker_of(rig), Selection())).payload_jobs == 1
    pool.output = {job.seen.job_id: work(15, True, 3)}
    rig.world.end(job, Outcome.COMPLETED)
    await rig.wait(20)
    assert (await usage(broker_of(rig), Selection())).payload_jobs == 3


@simulated
async def test_a_requeued_pilot_reports_from_zero(rig, pool):
    await rig.start(ENTRY)
    [job] = await run_pilots(rig, 1)
    pool.slots = {job.seen.job_id: work(500)}
    await rig.wait(10)
    pool.slots = {}
    rig.world.change(job, state=State.IDLE, started=None)
    await rig.wait(10)
    rig.world.change(job, state=State.RUNNING, started=rig.clock.time())
    pool.slots = {job.seen.job_id: work(5)}
    await rig.wait(30)
    assert stored(rig) == {job.seen.job_id: work(5)}
