"""Plays one scenario against one configuration, and measures what the sites got."""

import asyncio
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import cache, partial

from broker import parts
from broker.config.effective import Config
from broker.engine.engine import Engine
from broker.engine.parts import Parts
from broker.model import scopes
from broker.model.pilots import Outcome, State
from broker.model.records import Pilot
from broker.model.requests import REST, Request, Supply, added_up
from broker.policy import usage
from broker.policy.spending import spend
from broker.simulator.pools import Pools
from broker.simulator.scenario import Outage, Scenario, Step
from broker.simulator.standins import ModelBackend, NoStore, model_batch, stage_nothing, trust_credential
from broker.simulator.virtual import VirtualClock, run_virtually
from broker.simulator.world import World
from broker.store.changes import Saved

_SAMPLES = 240


@dataclass(frozen=True, slots=True)
class JobsResult:
    finished: int
    running: int
    waiting: int
    restarted: int  # They were evicted at least once, and started again.
    mean_wait_seconds: float | None  # Until the first start, of those that started.
    p95_wait_seconds: float | None


@dataclass(slots=True)
class Result:
    started: int = 0
    failed: int = 0
    started_by_client: dict[str, int] = field(default_factory=dict)
    median_wait_seconds: float | None = None
    p90_wait_seconds: float | None = None
    unmet_pilot_hours: float = 0  # Requested, but not queued.
    core_hours: float = 0
    cost: Decimal | None = None  # None if a pilot that ran was unpriced.
    currency: str = ""
    # These two are None in a scenario without jobs.
    work: dict[str, float | None] | None = None  # Under the names that `report` uses.
    jobs: JobsResult | None = None
    # Samples of `hours` since the start, of `running`, `idle` and `unmet` pilots, and of any jobs.
    series: dict[str, list[float]] = field(default_factory=dict)


def simulate(
    config: Config, scenario: Scenario, seed: int, progress: Callable[[float], object] = bool
) -> Result:
    """`progress` is told each further share of the scenario that has been played."""
    return run_virtually(_play(config, scenario, seed, progress))


async def _play(config: Config, scenario: Scenario, seed: int, progress: Callable[[float], object]) -> Result:
    loop, clock, result = asyncio.get_running_loop(), VirtualClock(), Result()
    world = World(scenario.behaviour, clock, random.Random(f"sites {seed}"))
    pools = Pools(world, (jobs.client for jobs in scenario.jobs), scenario.negotiation_interval, seed)
    # The scenario's requests replace the file's static ones.
    static = [each for each in parts.make_sources(config) if each.settings.type == "static"]
    standins = Parts(
        partial(ModelBackend, world=world),
        lambda _: [*([] if scenario.demand else static), *pools.make_sources(config)],
        model_batch,
        stage_nothing,
        read_credential=trust_credential,
        make_sender=pools.make_sender,
    )
    engine = Engine(config, standins, NoStore(), Saved(), clock, random.Random(seed))
    for step in scenario.demand:
        loop.call_later(step.at, _ask, engine, step)
    for jobs in scenario.jobs:
        pools.by_client[jobs.client].submit(jobs)
    for outage in scenario.outages:
        loop.call_later(outage.start, _switch, config, world, outage, 1)
        loop.call_later(outage.end, _switch, config, world, outage, -1)

    stretch, moments = scenario.duration / _SAMPLES, random.Random(f"samples {seed}")
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(engine.run())
        for number in range(_SAMPLES):
            # At a random moment of each stretch: fixed ones would keep step with the cycles.
            await asyncio.sleep((number + moments.random()) * stretch - loop.time())
            sample = {"hours": round((number + 0.5) * stretch / 3600, 3), **_sample(engine, world)}
            for name, value in (sample | _sample_jobs(pools) if scenario.jobs else sample).items():
                result.series.setdefault(name, []).append(value)
            progress(1 / _SAMPLES)
        await asyncio.sleep(scenario.duration - loop.time())
        running.cancel()
    result.unmet_pilot_hours = round(sum(result.series["unmet"]) * stretch / 3600, 3)
    _add_up(result, engine, world)
    if scenario.jobs:
        result.work, result.jobs = _work(engine, world, pools), _jobs(pools)
    return result


def _ask(engine: Engine, step: Step) -> None:
    for entry in engine.config.entries:
        if fnmatchcase(entry, step.entry):
            key = f"{step.client}/{entry}"
            # A step may stand for a Frontend, which brings all that its pilots need.
            request = Request(
                REST, key, step.client, entry, step.idle, step.total, supplies=frozenset(Supply)
            )
            engine.ledger.demand.put(request)
    engine.list_soon()


def _switch(config: Config, world: World, outage: Outage, change: int) -> None:
    if outage.match.startswith("backends/"):
        for name in config.backends:
            world.queues[name].down += change * fnmatchcase(scopes.backend(name), outage.match)
        return
    for entry in config.entries.values():
        for sub_entry in entry.sub_entries:
            if fnmatchcase(f"{entry.name}/{sub_entry}", outage.match):
                site = world.site(entry.name, sub_entry)
                site.down += change
                world.fill_slots(site)


def _sample(engine: Engine, world: World) -> dict[str, int]:
    alive: Counter[tuple[str, str]] = Counter()
    idle: Counter[tuple[str, str]] = Counter()
    for (place, state), count in world.tally.items():
        alive[place.entry, place.client] += count
        idle[place.entry, place.client] += count * (state is State.IDLE)
    unmet = 0
    for entry, clients in engine.ledger.demand.by_entry().items():
        for client, requests in clients.items():
            wanted, total = added_up(requests)
            short = wanted - idle[entry, client]
            unmet += max(short if total is None else min(short, total - alive[entry, client]), 0)
    return {"running": alive.total() - idle.total(), "idle": idle.total(), "unmet": unmet}


def _sample_jobs(pools: Pools) -> dict[str, int]:
    each = pools.by_client.values()
    return {
        "running_jobs": sum(len(glidein.running) for pool in each for glidein in pool.glideins.values()),
        "waiting_jobs": sum(pool.queue.count_waiting() for pool in each),
    }


def _jobs(pools: Pools) -> JobsResult:
    jobs, now = [job for pool in pools.by_client.values() for job in pool.queue.all], _sample_jobs(pools)
    waits = sorted(job.wait for job in jobs if job.wait is not None)
    return JobsResult(
        finished=sum(job.finished for job in jobs),
        running=now["running_jobs"],
        waiting=now["waiting_jobs"],
        restarted=sum(job.starts > 1 for job in jobs),
        mean_wait_seconds=round(sum(waits) / len(waits), 1) if waits else None,
        p95_wait_seconds=round(waits[len(waits) * 95 // 100], 1) if waits else None,
    )


def _work(engine: Engine, world: World, pools: Pools) -> dict[str, float | None]:
    """Of every pilot that started, up to the end of the scenario."""
    usages, terms_in_file = [], cache(engine.ledger.budgets.terms_in_file)
    for job in (*world.ended, *world.jobs()):
        place, started = job.seen.place, job.seen.started
        if started is not None:
            work = pools.by_client[place.client].report_of(job) if place.client in pools.by_client else None
            pilot = Pilot(
                0, place, "", terms_in_file(place), started, started=started, ending=job.ending, work=work
            )
            usages.append(usage.usage_of(pilot, world.clock.time()))
    return usage.total(usages).figures()


def _add_up(result: Result, engine: Engine, world: World) -> None:
    ran = [job for job in (*world.ended, *world.jobs()) if job.seen.started is not None]
    result.started = len(ran)
    result.failed = sum(job.ending is not None and job.ending.outcome is Outcome.FAILED for job in ran)
    result.started_by_client = dict(sorted(Counter(job.seen.place.client for job in ran).items()))
    if waits := sorted(world.waits):
        result.median_wait_seconds, result.p90_wait_seconds = (
            waits[len(waits) // 2],
            waits[len(waits) * 9 // 10],
        )
    terms = {
        place: engine.ledger.budgets.terms(place, model_batch(engine.config, place, 1, "", None).pilot)
        for place in {job.seen.place for job in ran}
    }
    cost = Decimal(0)
    for job in ran:
        seconds = ((job.ending and job.ending.ended) or world.clock.time()) - (job.seen.started or 0)
        used = spend(terms[job.seen.place], seconds, terms[job.seen.place].billing)
        cost, result.core_hours = cost + used.amount, result.core_hours + float(used.core_hours)
    result.currency = engine.config.pricing.currency
    result.cost = cost if all(each.price is not None for each in terms.values()) else None
