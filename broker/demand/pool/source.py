"""`[[demand]] type = "pool"`: turns the idle jobs of an HTCondor pool into requests."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from broker.backends.htcondor.worker import Worker
from broker.config.effective import Config, Entry
from broker.config.errors import nearest
from broker.config.fields import Duration, Items, Name, Period
from broker.config.tables import SourceSettings
from broker.demand.pool import entries
from broker.demand.pool.history import PoolHistory
from broker.demand.pool.messages import JobGroup, PoolDemand, PoolState
from broker.demand.protocol import Source, SourceError, View
from broker.model.requests import Notice, Reading
from broker.process.worker import WorkerError

REMEMBERED_FOR = 3600.0  # Seconds for which the last demand stays in force while a query fails.


class PoolSettings(SourceSettings):
    client: Name
    collector: Annotated[str, Field(min_length=1)] | None = None
    schedds: Annotated[Items[str], Field(min_length=1)] | None = None
    constraint: str = "true"
    entries: Annotated[Items[Name], Field(min_length=1)] | None = None
    min_age: Duration = 0.0
    overflow_after: Period | None = None  # None means each entry's `stall_after`.
    timeout: Period = 20.0


class _Queue(NamedTuple):
    """A schedd's last answer."""

    location: str
    groups: Sequence[JobGroup]
    at: float


class PoolSource(Source[PoolSettings]):
    Settings = PoolSettings

    def __init__(self, name: str, settings: PoolSettings, worker: Worker | None = None) -> None:
        super().__init__(name, settings)
        self._worker = worker or Worker(
            "broker.demand.pool.reader:Reader", settings.collector, settings.constraint
        )
        self._queues: dict[str, _Queue] = {}
        self._history = PoolHistory(name, settings.client, settings.overflow_after)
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

    def may_ask_at(self, entry: Entry) -> bool:
        client, names = self.settings.client, self.settings.entries
        has_pilot = any(sub.launch(client) for sub in entry.sub_entries.values())
        return has_pilot and entry.allows(client) and (not names or entry.name in names)

    async def read(self, view: View) -> Reading:
        now, config, client = view.now, view.config, self.settings.client
        names = dict.fromkeys(self.settings.entries or config.entries)
        offers = list(entries.offers(config, client, names, now))
        try:
            if problem := await self._call("constraint_problem"):
                raise SourceError(problem)
            # Slots first: a job that starts between the two queries then lowers demand, never raises it.
            unlearnt = self._history.pilots.unlearnt(view)
            state: PoolState = await self._call("state", config.broker.name, client, offers, unlearnt)
        except WorkerError as error:
            last = self._last if now - self._last_at < REMEMBERED_FOR else Reading(())
            notice = self._notice(f"cannot read the collector, so the last demand stands: {error}")
            return replace(last, notices=[notice], partial=True, orders={})
        failures = await self._read_schedds(state, now)
        if view.config is not config:
            raise SourceError("the configuration changed during the reading")
        groups = [group for name in sorted(self._queues) for group in self._queues[name].groups]
        self._last = await self._history.read(view, offers, state, groups, self._match)
        if failures:  # A schedd that did not answer may have work for an idle pilot.
            orders = {pilot: order for pilot, order in self._last.orders.items() if not order.leave_if_idle}
            notices = [*failures, *self._last.notices]
            self._last = replace(self._last, notices=notices, partial=True, orders=orders)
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
                groups = await self._call(
                    "idle_jobs", name, locations[name], state.job_attributes, self.settings.min_age
                )
                self._queues[name] = _Queue(locations[name], groups, now)
            except WorkerError as error:
                kept = ", so its last demand stands" if name in self._queues else ""
                failures.append(self._notice(f"cannot read the schedd {name}{kept}: {error}"))
        return failures

    async def _match(self, *arguments: Sequence[object]) -> PoolDemand:
        try:
            wanted: PoolDemand = await self._call("wanted", *arguments)
        except WorkerError as error:
            raise SourceError(f"cannot match {len(arguments[0])} groups of jobs: {error}") from None
        return wanted

    async def _call(self, method: str, *arguments: object) -> Any:
        return await self._worker.call(method, *arguments, timeout=self.settings.timeout)

    def _notice(self, text: str) -> Notice:
        return Notice(text, self.settings.client)
