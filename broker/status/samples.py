"""An entry's counts over time."""

from functools import partial
from typing import Literal

from broker.engine import Broker, Query, Reply
from broker.engine.commands.models import Time
from broker.engine.commands.selection import known_entry
from broker.engine.engine import Engine
from broker.model import scopes
from broker.store.samples import SERIES, Sample, read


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


async def samples(broker: Broker, entry: str, over: Span) -> Samples:
    """An entry's requested, idle, running and held pilots over the last hour, day or week."""
    series, now = SERIES[over.span], broker.now
    found = await broker.read(partial(read, entry=known_entry(broker.engine, entry), series=series, now=now))
    moments, present = series.moments(now), take_sample(broker.engine, entry)
    found[moments[-1]] = Sample(*map(max, present, found.get(moments[-1], present)))
    columns = {
        field: [getattr(found[at], field) if at in found else None for at in moments]
        for field in Sample._fields
    }
    return Samples(start=moments[0], step=series.step, **columns)


def take_sample(engine: Engine, entry: str) -> Sample:
    counts = engine.ledger.pilots.counts(scopes.entry(entry))
    requests = engine.ledger.demand.by_entry().get(entry, {})
    requested = sum(each.idle for own in requests.values() for each in own)
    return Sample(requested, counts.idle, counts.running, counts.held)
