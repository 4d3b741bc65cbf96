"""Takes each entry's counts at a steady pace, and serves them."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Literal

from broker.engine.engine import Engine
from broker.model import scopes
from broker.store import samples
from broker.store.database import StoreError
from broker.store.samples import SERIES, Sample
from broker.web.models import Query, Reply, Time
from broker.web.routes import Call
from broker.web.selection import entry_names, known_entry

_PACE = min(series.step for series in SERIES.values())


class Span(Query):
    span: Literal["hour", "day", "week"] = "hour"


class Samples(Reply):
    """The highest count in each `step` seconds from `start` to now; null where the daemon did not run."""

    start: Time
    step: int
    requested: list[int | None]
    idle: list[int | None]
    running: list[int | None]
    held: list[int | None]


async def keep_sampling(engine: Engine) -> None:
    clock, store = engine.ledger.clock, engine.ledger.journal.store
    while not engine.ready:
        await asyncio.sleep(1)
    while True:
        taken = {name: _sample(engine, name) for name in entry_names(engine)}
        with suppress(StoreError):  # It leaves a gap; the journal reports a database that fails.
            await store.write(partial(samples.record, now=clock.time(), samples=taken, proven=clock.proven()))
        # A second into the next step, so that waking early cannot skip one.
        await asyncio.sleep(_PACE - clock.time() % _PACE + 1)


async def get_samples(call: Call, query: Span) -> Samples:
    """An entry's requested, idle, running and held pilots over the last hour, day or week."""
    name, series = known_entry(call.engine, call.path["entry"]), SERIES[query.span]
    found = await call.read(partial(samples.read, entry=name, series=series, now=call.now))
    moments, present = series.moments(call.now), _sample(call.engine, name)
    found[moments[-1]] = Sample(*map(max, present, found.get(moments[-1], present)))
    columns = {
        field: [getattr(found[at], field) if at in found else None for at in moments]
        for field in Sample._fields
    }
    return Samples(start=moments[0], step=series.step, **columns)


def _sample(engine: Engine, name: str) -> Sample:
    counts = engine.ledger.pilots.counts(scopes.entry(name))
    requests = engine.ledger.demand.by_entry().get(name, {})
    requested = sum(each.idle for own in requests.values() for each in own)
    return Sample(requested, counts.idle, counts.running, counts.held)
