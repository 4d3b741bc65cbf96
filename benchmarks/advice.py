"""How long advice takes on a large history, beside one plain read of its rows.

Usage: python -m benchmarks.advice [PILOTS]. They ended within a week, at 500 entries with 3 clients each, and
all have a report.
"""

import asyncio
import gc
import logging
import random
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.routes import longest_gap
from broker.advice.replies import Period, advice
from broker.cli import GC_THRESHOLDS
from broker.daemon.logs import configure_logs
from broker.engine import Broker
from broker.model.pilots import Ending, Outcome, Place, State
from broker.model.records import Pilot, Terms
from broker.model.work import Work
from broker.store.changes import Changes
from broker.store.store import Store
from tests.engine.rig import Rig

ENTRIES = [f"entry{n}" for n in range(500)]


def history(count, now):
    rng, work = random.Random(1), Work(3600, True, 3, 0, 3000, 0, 60, 500, 40, 1, idle=20)
    for number in range(count):
        place = Place("one", rng.choice(ENTRIES), "default", rng.choice("abc"))
        end = now - 6 * 86400 * (1 - number / count)
        ending, start = Ending(Outcome.COMPLETED, end - 3600, end), end - 3600
        times = {"submitted": start - rng.expovariate(1 / 300), "started": start, "since": end}
        yield Pilot(number + 1, place, "", Terms(), state=State.RUNNING, ending=ending, work=work, **times)


async def main(folder, count):
    rig = Rig(folder)
    rig.store = Store.open(folder / "broker.db")
    (folder / "state").mkdir()
    await rig.store.commit(Changes(pilots={each.id: each for each in history(count, rig.clock.time())}))
    rig.make_engine(rig.load("".join(f"[entries.{name}]\nlimits.max_total = 5\n" for name in ENTRIES)))
    broker = await Broker.open(rig.engine, None)

    began = time.perf_counter()
    rig.rows()
    baseline, began = time.perf_counter() - began, time.perf_counter()
    answered = asyncio.create_task(advice(broker, Period()))
    gap = await longest_gap(answered)
    seconds = time.perf_counter() - began
    print(f"{answered.result().judged} entries in {seconds:.2f} s, {seconds / baseline:.2f} of a plain read")
    print(f"longest stretch of the event loop: {gap * 1000:.0f} ms")


if __name__ == "__main__":
    gc.set_threshold(*GC_THRESHOLDS)
    configure_logs(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 100_000))
