"""How the engine grows with entries and pilots, and how fast it simulates. It needs no schedd.

Each measurement is a process of its own. Times are CPU time.
"""

import argparse
import asyncio
import gc
import logging
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from broker import parts
from broker.cli import GC_THRESHOLDS
from broker.daemon.logs import configure_logs
from broker.engine.engine import Engine
from broker.engine.parts import Parts
from broker.model.pilots import Place, Seen, State
from broker.model.replies import Listing
from broker.model.requests import REST, Request
from broker.simulator.run import simulate
from broker.simulator.scenario import Scenario
from broker.simulator.standins import ModelBackend, model_batch
from broker.simulator.world import World
from broker.state.clock import Clock
from broker.store.store import Store

MOST_RATIO, MOST_SECONDS = 12, 20
SUB_ENTRIES = "abcd"


def configuration(folder, entries):
    text = f"""
        broker = {{ name = "benchmark", state_dir = "." }}
        backends.one.type = "htcondor"
        backends.one.limits = {{ max_total = {entries * 4000}, max_idle = {entries * 50} }}
        [defaults]
        backend = "one"
        pilot = {{ executable = "/bin/true", walltime = "24h" }}
        limits = {{ max_idle = 100, max_total = 4000 }}
    """
    ways = ", ".join(f"{name} = {{}}" for name in SUB_ENTRIES)
    text += "".join(f"[entries.e{n}]\nsub_entries = {{ {ways} }}\n" for n in range(entries))
    (folder / "broker.toml").write_text(text)
    return parts.load_config(folder / "broker.toml")


class Told(ModelBackend):
    listing = Listing([])

    async def list(self, *, everything):
        return self.listing


def engine_on(folder, entries, clients):
    store, clock = Store.open(folder / "broker.db"), Clock()
    world = World(Scenario().behaviour, clock, random.Random(1))
    standins = Parts(lambda config, name: Told(config, name, world), lambda _: [], model_batch)
    engine = Engine(configuration(folder, entries), standins, store, store.load(0), clock, random.Random(1))
    for entry in engine.config.entries:
        for client in (f"c{n}" for n in range(clients)):
            engine.ledger.demand.put(Request(REST, f"{client}/{entry}", client, entry, 20))
    return engine


async def planning(folder, entries):
    """Every request is short, and the entries' limits and the back end's all bind."""
    engine, times = engine_on(folder, entries, clients=10), []
    await engine.run_once()
    for _ in range(3):
        began = time.process_time()
        engine.ledger.marks.mark_everything()
        await engine.planner.update()
        times.append(time.process_time() - began)
    assert sum(each.submit for own in engine.decisions.values() for each in own) == entries * 50
    return {"one plan, s": min(times)}


async def pilots(folder, count):
    engine = engine_on(folder, 500, clients=1)
    runner = engine.runners["one"]
    places = [Place("one", entry, sub, "c0") for entry in engine.config.entries for sub in SUB_ENTRIES]

    def seen(number, state=State.RUNNING):
        return Seen(f"{number}.0", places[number % len(places)], f"{number % len(places):016x}", state)

    async def cycle(listing):
        runner.backend.listing, began = listing, time.process_time()
        await runner.cycle()
        assert runner.error is None
        assert engine.ledger.pilots.counts("backends/one").total == count
        return time.process_time() - began

    # A queue lists batch by batch. The later changes are spread over all batches.
    by_batch = (n for batch in range(len(places)) for n in range(batch, count, len(places)))
    first, steady, third = await cycle(Listing([seen(n) for n in by_batch])), [], count // 300
    for start in range(0, 6 * third, 2 * third):
        held = [seen(n, State.HELD) for n in range(start, start + third)]
        gone = range(start + third, start + 2 * third)
        steady.append(await cycle(Listing(held + [seen(count + n) for n in gone], [f"{n}.0" for n in gone])))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"adopting and storing them, s": first, "a cycle with 1% changed, s": min(steady), "peak MB": peak}


def day(folder, entries):
    scenario = Scenario.model_validate(
        {
            "duration": "1d",
            "sites": [{"slots": 25, "wait": "5m", "runtime": "6h", "failures": 0.02}],
            "demand": [{"client": "astro", "idle": 20}, {"at": "8h", "client": "bio", "idle": 10}],
        }
    )
    config, began = configuration(folder, entries), time.process_time()
    started = simulate(config, scenario, seed=1).started
    return time.process_time() - began, started


def in_folder(work, size):
    configure_logs(logging.CRITICAL)
    gc.set_threshold(*GC_THRESHOLDS)
    with tempfile.TemporaryDirectory() as folder:
        result = work(Path(folder), size)
        return asyncio.run(result) if asyncio.iscoroutine(result) else result


def alone(work, size):
    with ProcessPoolExecutor(1) as process:
        return process.submit(in_folder, work, size).result()


def tenfold(work, size):
    small, large = alone(work, size), alone(work, size * 10)
    for name, figure in large.items():
        sizes = f"{small[name]:.3f} at {size:,}, {figure:.3f} at {size * 10:,}"
        print(f"{work.__name__}: {name}: {sizes}; ratio {figure / small[name]:.1f} (at most {MOST_RATIO})")
    return all(figure <= MOST_RATIO * small[name] for name, figure in large.items())


def a_day():
    seconds, started = alone(day, 50)
    print(f"a day of 50 entries: {seconds:.1f} s (under {MOST_SECONDS}); {started:,} pilots started")
    return seconds < MOST_SECONDS


if __name__ == "__main__":
    runs = {
        "planning": lambda: tenfold(planning, 500),
        "pilots": lambda: tenfold(pilots, 100_000),
        "day": a_day,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=runs)
    only = parser.parse_args().only
    met = [run() for name, run in runs.items() if only in (None, name)]
    sys.exit(not all(met))
