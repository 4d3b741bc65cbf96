"""Records each entry's counts at a steady pace, for the dashboard's charts."""

import asyncio
from contextlib import suppress
from functools import partial

from broker.engine.commands.base import cooperatively
from broker.engine.commands.selection import entry_names
from broker.engine.engine import Engine
from broker.status.samples import take_sample
from broker.store import samples
from broker.store.database import StoreError

_PACE = min(series.step for series in samples.SERIES.values())


async def keep_sampling(engine: Engine) -> None:
    clock, store = engine.ledger.clock, engine.ledger.journal.store
    while not engine.ready:
        await asyncio.sleep(1)
    while True:
        taken = {name: take_sample(engine, name) async for name in cooperatively(entry_names(engine))}
        with suppress(StoreError):  # The chart gets a gap; the journal reports the failing database.
            await store.write(partial(samples.record, now=clock.time(), samples=taken, proven=clock.proven()))
        # A second into the next step, so that waking early cannot skip a step.
        await asyncio.sleep(_PACE - clock.time() % _PACE + 1)
