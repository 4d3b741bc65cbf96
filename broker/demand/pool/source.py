"""`[[demand]] type = "pool"`: turns the idle jobs of an HTCondor pool into requests."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from broker.backends.htcondor.worker import Worker
from broker.config.effective import Config
from broker.config.errors import nearest
from broker.config.fields import Items, Name, Period
from broker.config.tables import SourceSettings
from broker.demand.pool import entries
from broker.demand.pool.entries import LivePilots
from broker.demand.pool.messages import JobGroup, Offer, PoolDemand, PoolState
from broker.demand.protocol import Source, SourceError, View
from broker.model.pilots import PilotRef
from broker.model.requests import Notice, Reading, Request
from broker.process.worker import WorkerError

JOINS_WITHIN = 600.0  # Seconds for which a running pilot counts as free room before it joins the pool.
REMEMBERED_FOR = 3600.0  # Seconds for which the last demand stays in force while a query fails.


class PoolSettings(SourceSettings):
    client: Name
    collector: Annotated[str, Field(min_length=1)] | None = None
    schedds: Annotated[Items[str], Field(min_length=1)] | None = None
    constraint: str = "true"
    entries: Annotated[Items[Name], Field(min_length=1)] | None = None
    timeout: Period = 20.0


class _Queue(NamedTuple):
    """A schedd's last answer."""

    location: str
    groups: Sequence[JobGroup]
    at: float


class PoolSource(Source[PoolSettings]):
    Settings = PoolSettings

    def __init__(self, name: str, settings: PoolSettings) -> None:
        super().__init__(name, settings)
        self._worker = Worker("broker.demand.pool.reader:Reader", settings.collector, settings.constraint)
        self._queues: dict[str, _Queue] = {}
        self._due: dict[PilotRef, float] = {}  # Until when each running pilot is expected to join.
        self._last, self._last_at = Reading(()), 0.0

    def problems(self, config: Config) -> Sequence[tuple[str, str]]:
        client, found = self.settings.client, []
        for name in self.settings.entries or ():
            if name not in config.entries:
                found.append(("entries", f'there is no entry "{name}"; {nearest(name, config.entries)}'))
            elif not any(entries.offers(config, client, [name], 0)):
                text = f'the entry "{name}" has no pilot for "{client}", or does not allow it'
                found.append(("entries", text))
        used = [name for name in self.settings.entries or config.entries if name in config.entries]
        for name in entries.of_unknown_size(config, client, used):
            text = f'the entry "{name}" takes whole nodes, whose size is needed to pack jobs into them'
            found.append(("client", f"{text}: give it the pilot.cpus and pilot.memory of its smallest node"))
        return found

    def speaks_for(self, client: str) -> bool:
        return client == self.settings.client

    async def read(self, view: View) -> Reading:
        now, config = time.time(), view.config
        names = dict.fromkeys(self.settings.entries or config.entries)
        offers = list(entries.offers(config, self.settings.client, names, now))
        try:
            if problem := await self._call("constraint_problem"):
                raise SourceError(problem)
            # Slots first: a job that starts between the two queries then lowers demand, never raises it.
            state: PoolState = await self._call("state", config.broker.name, self.settings.client, offers)
        except WorkerError as error:
            last = self._last if now - self._last_at < REMEMBERED_FOR else Reading(())
            notice = self._notice(f"cannot read the collector, so the last demand stands: {error}")
            return replace(last, notices=[notice], partial=True)
        failures = await self._read_schedds(state, now)
        reading = await self._demand(view, config, offers, state, now)
        self._last = replace(reading, notices=[*failures, *reading.notices], partial=bool(failures))
        self._last_at = now
        return self._last

    async def close(self) -> None:
        await self._worker.close()

    async def _read_schedds(self, state: PoolState, now: float) -> list[Notice]:
        """A schedd that the collector has forgotten, as after its restart, is queried at its last address."""
        self._queues = {name: q for name, q in self._queues.items() if now - q.at < REMEMBERED_FOR}
        locations = {name: queue.location for name, queue in self._queues.items()} | dict(state.schedds)
        if not locations and not self.settings.schedds:
            return [self._notice("the collector knows no schedd")]
        failures = []
        for name in dict.fromkeys(self.settings.schedds or locations):
            try:
                if name not in locations:
                    raise WorkerError("the collector does not know it")
                groups = await self._call("idle_jobs", name, locations[name], state.job_attributes)
                self._queues[name] = _Queue(locations[name], groups, now)
            except WorkerError as error:
                kept = ", so its last demand stands" if name in self._queues else ""
                failures.append(self._notice(f"cannot read the schedd {name}{kept}: {error}"))
        return failures

    async def _demand(
        self, view: View, config: Config, offers: Sequence[Offer], state: PoolState, now: float
    ) -> Reading:
        if view.config is not config:
            raise SourceError("the configuration changed during the reading")
        client = self.settings.client
        pilots = {name: entries.live_pilots(view, client, name, state.joined, now) for name in config.entries}
        supplies = {o.entry: entries.supply(view, client, o.entry, pilots[o.entry]) for o in offers}
        live = {key: pilot for each in pilots.values() for key, pilot in each.live.items()}
        # The collector goes on listing the slot of a pilot that was killed.
        free = [slot for slot in state.free if slot.pilot is None or slot.pilot in live]
        groups = [group for name in sorted(self._queues) for group in self._queues[name].groups]
        starting = self._starting(pilots, state, now)
        try:
            wanted: PoolDemand = await self._call("wanted", groups, free, offers, supplies, starting)
        except WorkerError as error:
            raise SourceError(f"cannot match {len(groups)} groups of jobs: {error}") from None
        requests = []
        for entry, supply in supplies.items():
            idle = wanted.pilots.get(entry, 0)
            if idle or pilots[entry].lagging:
                # Without `total`, a pilot that starts before the next reading would be replaced.
                total = idle + supply.started + min(supply.overdue, idle)
                requests.append(Request(self.name, entry, client, entry, idle + pilots[entry].lagging, total))
        joined = frozenset((live[key].batch, live[key].job_id) for key in state.joined if key in live)
        return Reading(requests, [self._notice(text) for text in wanted.unmatched], joined)

    def _starting(self, pilots: Mapping[str, LivePilots], state: PoolState, now: float) -> dict[str, int]:
        """By entry, the running pilots that may yet join the pool."""
        due: dict[PilotRef, float] = {}
        for each in pilots.values():
            due |= {pilot: self._due.get(pilot, now + JOINS_WITHIN) for pilot in each.absent}
            # A pilot that joins and then vanishes from the pool is not starting any more.
            due |= {pilot: now for key, pilot in each.live.items() if key in state.joined}
        self._due = due
        return {entry: sum(now < due[pilot] for pilot in each.absent) for entry, each in pilots.items()}

    async def _call(self, method: str, *arguments: object) -> Any:
        return await self._worker.call(method, *arguments, timeout=self.settings.timeout)

    def _notice(self, text: str) -> Notice:
        return Notice(text, self.settings.client)
