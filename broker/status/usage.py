"""What each entry's recent pilots have achieved, and where the rest of their time went."""

from pydantic import Field

from broker.engine import Broker, Reply
from broker.engine.commands.base import cooperatively
from broker.engine.commands.models import Time
from broker.engine.commands.selection import Selection, entries_in, select
from broker.model.pilots import State
from broker.policy.usage import total, usage_of
from broker.state.work import recent_from


class Figures(Reply):
    """The core hours add up to the allocated time. Null means that pilots ran, and none reported."""

    payload_jobs: int | None
    payload_failed: int | None
    empty_pilots: int | None
    efficiency: float | None = Field(description="Busy core time over all that was measured.")
    busy_core_hours: float | None
    startup_core_hours: float | None
    waiting_core_hours: float | None
    draining_core_hours: float | None
    failed_core_hours: float | None
    unmeasured_core_hours: float
    unmeasured_pilots: int


class Usage(Figures):
    """Of the live pilots, and those that have ended since `since`: the start of yesterday, in UTC."""

    since: Time
    entries: dict[str, Figures]


async def usage(broker: Broker, where: Selection) -> Usage:
    """Efficiency, and waste by cause, of whole entries: in total and for each."""
    engine, now = broker.engine, broker.now
    ledger, by_entry = engine.ledger, {}
    names = await entries_in(engine, await select(engine, where) if where.selects else None)
    async for name in cooperatively(names):
        ended, places = ledger.work.recent(name, now), ledger.pilots.places(name)
        live = [pilot for place in places for state in State for pilot in ledger.pilots.at(place, state)]
        started = (pilot for pilot in live if pilot.started or pilot.work)
        by_entry[name] = total([ended, *[usage_of(pilot, now) async for pilot in cooperatively(started)]])
    entries = {name: Figures.model_validate(by_entry[name].figures()) async for name in cooperatively(names)}
    whole = {"since": recent_from(now), "entries": entries}
    return Usage.model_validate(total(by_entry.values()).figures() | whole)
