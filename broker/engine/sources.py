"""Reads one source of demand, once an interval."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import structlog

from broker.config.effective import ANY_CLIENT, Config
from broker.config.tables import Limits
from broker.demand.protocol import Source, SourceError
from broker.engine.snapshot import SnapshotBuilder
from broker.model.pilots import Counts, PilotRef, Place, State
from broker.model.scopes import Scope
from broker.policy.quota import ANY_NUMBER
from broker.policy.snapshot import Candidate
from broker.state.demand import SourceState

if TYPE_CHECKING:
    from broker.engine.engine import Engine

log = structlog.get_logger()

_BY_OPERATORS = ("disabled", "paused", "downtime")


class SourceReader:
    """Also the source's View of the broker."""

    def __init__(self, source: Source[Any], engine: "Engine") -> None:
        self.source = source
        self._engine = engine
        self._ledger = engine.ledger
        self._state = self._ledger.demand.sources[source.name] = SourceState(source.speaks_for)
        self._outlook: SnapshotBuilder | None = None

    async def keep_reading(self) -> None:
        while True:
            await self.read()
            await asyncio.sleep(self.config.broker.interval)

    async def read(self) -> None:
        state, name = self._state, self.source.name
        try:
            reading = await self.source.read(self)
        except Exception as error:
            expected = isinstance(error, SourceError)
            text = str(error) if expected else f"{type(error).__name__}: {error}"
            if text != state.error:
                log.error("demand cannot be read", source=name, error=text, exc_info=not expected)
            state.error = text
            return
        finally:
            self._outlook = None
        if state.error:
            log.info("demand can be read again", source=name)
        for notice in set(reading.notices) - set(state.reading.notices):
            log.warning("demand is not served", source=name, client=notice.client, reason=notice.text)
        if self._ledger.demand.read(name, reading):
            self._engine.outdate()

    @property
    def config(self) -> Config:
        return self._ledger.config

    @property
    def shadow(self) -> bool:
        return self._engine.shadow

    def counts(self, scope: Scope) -> Counts:
        return self._ledger.pilots.counts(scope)

    def limits(self, scope: Scope) -> Limits:
        limits = self._ledger.controls.limits(self.config, scope)
        return Limits(**{key: each.value for key, each in limits.items() if key != "budget"})

    def places(self, entry: str) -> Iterable[Place]:
        return list(self._ledger.pilots.places(entry))

    def pilots(self, place: Place, state: State) -> Sequence[PilotRef]:
        return [pilot.ref for pilot in self._ledger.pilots.at(place, state)]

    def unsent(self, place: Place) -> int:
        return sum(not pilot.at_site for pilot in self._ledger.pilots.at(place, State.IDLE))

    def downtime(self, entry: str) -> str | None:
        self._outlook = self._outlook or SnapshotBuilder(self._ledger)
        ways = self._outlook.ways(replace(self.config.entries[entry], allowed_clients=None), ANY_CLIENT)
        closed = [way.closed for way in ways if way.closed and way.closed.code in _BY_OPERATORS]
        return closed[0].text if len(closed) == len(ways) else None

    def is_open(self, entry: str, client: str) -> bool:
        return bool(self._open_ways(entry, client))

    def room(self, entry: str, client: str) -> int:
        ways = self._open_ways(entry, client)
        fits = [{room: room.fits(way.place, 0) for room in way.rooms} for way in ways]
        if not fits:
            return 0
        shared = [max(each[room] for each in fits) for room in fits[0] if all(room in each for each in fits)]
        return min([sum(min(each.values(), default=ANY_NUMBER) for each in fits), *shared])

    def _open_ways(self, entry: str, client: str) -> list[Candidate]:
        if entry not in self.config.entries:
            return []
        self._outlook = self._outlook or SnapshotBuilder(self._ledger)
        return [way for way in self._outlook.ways(self.config.entries[entry], client) if way.closed is None]
