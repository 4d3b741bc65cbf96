"""What an operator does to single pilots."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence

from broker.backends.protocol import BackendError
from broker.config.effective import Entry
from broker.engine.credentials import files_of_entries
from broker.engine.engine import Engine
from broker.engine.runner import Runner
from broker.model.decisions import Decision
from broker.model.pilots import Place
from broker.model.records import Pilot
from broker.policy.planner import plan_probe
from broker.policy.upkeep import may_be_running
from broker.state.snapshot import client_snapshot, pilot_state


def removable(engine: Engine, pilots: Iterable[Pilot], *, running: bool, force: bool) -> list[Pilot]:
    """Those that `remove` acts on. With `force` the operator says that their site is dead."""
    ledger = engine.ledger

    def waits(pilot: Pilot) -> bool:
        state = pilot_state(ledger, pilot)._replace(at_site=pilot.at_site and not force)
        return not may_be_running(state, ledger.config.upkeep_of(pilot.place.entry))

    return [
        pilot
        for pilot in pilots
        if pilot.ending is None
        and ((force and _beyond_reach(engine, pilot)) or (pilot.job_id and (running or waits(pilot))))
    ]


def _beyond_reach(engine: Engine, pilot: Pilot) -> bool:
    backend = pilot.place.backend
    return backend not in engine.runners or engine.ledger.tracker(backend).awaits_leader(pilot)


async def remove(
    engine: Engine, pilots: Iterable[Pilot], why: str, *, running: bool, force: bool
) -> dict[str, str]:
    """Pilots that have started go only with `running`. Returns the error of each back end that failed."""
    chosen = []
    for pilot in removable(engine, pilots, running=running, force=force):
        if force and _beyond_reach(engine, pilot):
            engine.ledger.tracker(pilot.place.backend).forget(pilot, why)
        else:
            chosen.append(pilot)
    return await _by_backend(
        engine,
        chosen,
        lambda runner, own: runner.upkeep.remove(own, why, spare_started=not running, force=force),
    )


async def release(engine: Engine, pilots: Iterable[Pilot], why: str) -> dict[str, str]:
    """Returns the error of each back end that failed."""
    return await _by_backend(engine, pilots, lambda runner, own: runner.upkeep.release(own, why))


async def probe(engine: Engine, entry: Entry, client: str) -> dict[str, Pilot | str]:
    """Send one pilot to each sub-entry, within the limits. Returns it, or why there is none."""
    await engine.credentials.read(files_of_entries([entry], disabled_too=True))
    return {name: await _probe(engine, Place("", entry.name, name, client)) for name in entry.sub_entries}


async def _probe(engine: Engine, place: Place) -> Pilot | str:
    def decide(backend: str | None) -> Decision:
        engine.ledger.expire()
        return plan_probe(client_snapshot(engine.ledger, place.entry, place.client), place.sub_entry, backend)

    if not (decision := decide(None)).submit:
        return decision.reason.text
    runner = engine.runners[next(iter(decision.placements)).backend]
    async with runner.submitting:
        # Room may have gone while the back end was busy.
        if not (decision := decide(runner.name)).submit:
            return decision.reason.text
        sent = await runner.send(next(iter(decision.placements)), 1, probe=True)
    runner.list_soon()
    return sent if isinstance(sent, str) else sent[0]


async def _by_backend(
    engine: Engine, pilots: Iterable[Pilot], act: Callable[[Runner, Sequence[Pilot]], Awaitable[None]]
) -> dict[str, str]:
    by_backend: dict[str, list[Pilot]] = defaultdict(list)
    for pilot in pilots:
        by_backend[pilot.place.backend].append(pilot)
    errors = {}

    async def attempt(name: str) -> None:
        if name not in engine.runners:
            errors[name] = "it is no longer in the file; only `remove --force` can forget its pilots"
            return
        try:
            await act(engine.runners[name], by_backend[name])
        except BackendError as error:
            errors[name] = str(error)

    await asyncio.gather(*map(attempt, by_backend))
    return errors
