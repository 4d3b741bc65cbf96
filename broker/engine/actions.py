"""What an operator does to single pilots."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import cache, partial

from broker.backends.protocol import BackendError
from broker.config.effective import Entry
from broker.config.needs import is_same_site, runs_startup, unmet_needs
from broker.engine.engine import Engine
from broker.engine.runner import Runner
from broker.model.pilots import Place
from broker.model.records import Pilot
from broker.model.requests import Request, lender_among
from broker.policy.planner import plan_probe
from broker.policy.upkeep import may_be_running
from broker.state.ledger import Ledger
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


async def probe(
    engine: Engine, entry: Entry, client: str, credentials_from: str | None = None
) -> dict[str, Pilot | str]:
    """Send one pilot to each sub-entry, within the limits. Returns it, or why there is none.

    `credentials_from` is the entry whose Frontend's request the operator wants it to use.
    """
    await engine.prepare_probe(entry)
    places = (Place("", entry.name, name, client) for name in entry.sub_entries)
    return {place.sub_entry: await _probe(engine, place, credentials_from) for place in places}


async def _probe(engine: Engine, place: Place, credentials_from: str | None) -> Pilot | str:
    ledger = engine.ledger

    def decide(backend: str | None) -> tuple[Place, Request | None] | str:
        ledger.expire()
        lender = lender_among(ledger.demand.of(credentials_from or place.entry, place.client))
        if credentials_from and not lender:
            return f"no Frontend has a request of {place.client} at {credentials_from}"
        elsewhere = [] if lender else _lenders_elsewhere(ledger, place)
        lender = lender or lender_among(each for each, same_site in elsewhere if same_site)
        snapshot = client_snapshot(ledger, place.entry, place.client)
        if (decision := plan_probe(snapshot, place.sub_entry, backend, lender)).submit:
            return next(iter(decision.placements)), lender
        if elsewhere and not lender and decision.reason.code == "credential":
            return (
                f"{place.client} has requests only at other sites, with tokens that are made for those. "
                "To send this site the tokens for one of them, name it with --credentials-from ENTRY"
            )
        return decision.reason.text

    if isinstance(allowed := decide(None), str):
        return allowed
    runner = engine.runners[allowed[0].backend]
    async with runner.submitting:
        # Room may have gone while the back end was busy.
        if isinstance(allowed := decide(runner.name), str):
            return allowed
        sent = await runner.send(allowed[0], 1, probe=True, lender=allowed[1])
    runner.list_soon()
    return sent if isinstance(sent, str) else sent[0]


def _lenders_elsewhere(ledger: Ledger, place: Place) -> list[tuple[Request, bool]]:
    """The client's requests that bring what a pilot lacks, each with whether it is for this site."""
    config, sub_entry = ledger.config, ledger.config.sub_entry(place)
    if sub_entry is None or not runs_startup(sub_entry.launch(place.client)):
        return []
    lacks = cache(partial(unmet_needs, entry := config.entries[place.entry], sub_entry, place.client))
    return [
        (request, is_same_site(entry, sub_entry, other))
        for name, other in config.entries.items()
        for request in ledger.demand.of(name, place.client)
        if request.parameters and lacks(frozenset()) and not lacks(request.supplies)
    ]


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
