"""Runs the planner, each back end and each source of demand around one ledger."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Collection, Container, Coroutine, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import structlog

from broker.backends.protocol import Backend
from broker.config.effective import Config, Entry
from broker.config.tables import BackendSettings
from broker.demand.protocol import Source
from broker.engine.cpu_times import keep_reading_cpu_times
from broker.engine.credentials import CredentialReader, Users, files_of_entries
from broker.engine.orders import Dispatcher
from broker.engine.parts import Parts
from broker.engine.planning import Planner
from broker.engine.renewal import Renewer
from broker.engine.runner import Runner, queue_of
from broker.engine.sources import SourceReader
from broker.model import scopes
from broker.model.decisions import Decision
from broker.model.scopes import Scope
from broker.state.clock import Clock, wait_for
from broker.state.ledger import Ledger
from broker.store.changes import Saved
from broker.store.database import StoreError
from broker.store.store import Store

log = structlog.get_logger()


class ReloadError(Exception):
    """The new configuration is valid, but cannot replace the running one."""


class Engine:
    """Make it inside the event loop. With `shadow` it decides, but calls nothing that changes a queue."""

    def __init__(
        self,
        config: Config,
        parts: Parts,
        store: Store,
        saved: Saved,
        clock: Clock,
        rng: random.Random,
        *,
        shadow: bool = False,
    ) -> None:
        self.shadow = shadow
        self.standby = False  # It only shows the state, and another daemon acts on it.
        self.leader: str | None = None  # The daemon that acts, where several share the database.
        self.ledger = Ledger(config, store, saved, clock, rng)
        self.planner = Planner(self.ledger, rng, shadow)
        self.credentials = CredentialReader(self.ledger, parts.read_credential)
        self.orders = Dispatcher(self.ledger, saved, parts.make_sender, partial(self._spawn, self))
        self._services = [make(self.ledger, shadow) for make in parts.services]
        self.read_output = parts.read_output
        self._parts = parts
        self._rng = rng
        self.runners = {name: self._runner(parts.make_backend(config, name)) for name in config.backends}
        self.readers = {source.name: self._reader(source) for source in parts.make_sources(config)}
        self._tasks: dict[object, list[asyncio.Task[None]]] = defaultdict(list)
        self._broken: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._reloading = asyncio.Lock()
        for name in self.ledger.trackers.keys() - config.backends.keys():
            if count := self.ledger.pilots.counts(scopes.backend(name)).total:
                text = (
                    "pilots of a back end that is not in the file still count; `remove --force` forgets them"
                )
                log.warning(text, backend=name, count=count)

    @property
    def config(self) -> Config:
        return self.ledger.config

    @property
    def ready(self) -> bool:
        return all(runner.tried for runner in self.runners.values())

    @property
    def decisions(self) -> Mapping[str, Sequence[Decision]]:
        """The plan in force, by entry."""
        return self.planner.decisions

    async def run(self) -> None:
        """Until cancelled. A fault of the broker's own ends it: a restart is safer than going on."""
        try:
            await self._prepare(self.config, self.credentials.in_file)
            for work in (
                self._keep_expiring,
                self.credentials.keep_reading,
                self.credentials.keep_retrying,
                self.planner.keep_planning,
                *(service.run for service in self._services),
            ):
                self._spawn(self, work())
            if not self.shadow:
                self._spawn(self, self.orders.keep_dispatching())
            for runner in self.runners.values():
                self._start(runner)
            for reader in self.readers.values():
                self._start(reader)
            await self._broken
        finally:
            await self.close()

    async def run_once(self) -> None:
        """List everything once, and plan."""
        await self._prepare(self.config, self.credentials.in_file)
        await asyncio.gather(*(runner.cycle() for runner in self.runners.values()))
        await asyncio.gather(*(reader.read() for reader in self.readers.values()))
        await self.planner.update()

    async def close(self) -> None:
        await self._stop([self, *self.runners.values(), *self.readers.values()])
        with suppress(StoreError):
            await self.ledger.journal.flush()

    def list_soon(self, changed: Collection[Scope] | None = None) -> None:
        """After a command: have the back ends of these scopes listed, or all."""
        affected = set(changed or ())
        for entry in self.planner.entries_in(affected):
            affected.update(self.ledger.scopes_at(entry))
        for name, runner in self.runners.items():
            if changed is None or scopes.backend(name) in affected:
                runner.list_soon()

    def set_unstopped_leaders(self, unstopped: Container[int]) -> None:
        """Record which former leaders may still submit."""
        for name, tracker in self.ledger.trackers.items():
            if tracker.set_unstopped_leaders(unstopped):
                self.list_soon([scopes.backend(name)])

    def check_reload(self, config: Config) -> dict[str, Backend[Any, Any]]:
        """The back ends that the configuration adds or changes. Raises ReloadError."""
        old = self.config
        for key in ("name", "state_dir", "database"):
            if getattr(config.broker, key) != getattr(old.broker, key):
                raise ReloadError(f"broker.{key} cannot change while the daemon runs")
        new = {
            name: self._parts.make_backend(config, name)
            for name, settings in config.backends.items()
            if name not in old.backends
            or _apart_from_limits(settings) != _apart_from_limits(old.backends[name])
        }
        for name, runner in self.runners.items():
            successor = new.get(name, runner.backend) if name in config.backends else None
            live = self.ledger.pilots.counts(scopes.backend(name)).total
            if live and (successor is None or queue_of(successor) != queue_of(runner.backend)):
                raise ReloadError(
                    f"the back end {name} still has {live} live pilots, so it cannot be dropped or pointed "
                    f"at another queue: run `pilot-broker drain backends/{name}` first"
                )
        return new

    async def reload(self, config: Config) -> None:
        """Raises ReloadError, and then nothing has changed."""
        async with self._reloading:
            files = files_of_entries(config.entries.values())
            await self._prepare(config, files)
            backends = self.check_reload(config)
            sources = self._parts.make_sources(config)
            retired: list[Runner | SourceReader] = [
                runner
                for name, runner in self.runners.items()
                if name in backends or name not in config.backends
            ]
            kept = {(source.name, repr(source.settings)) for source in sources}
            retired += [
                r for r in self.readers.values() if (r.source.name, repr(r.source.settings)) not in kept
            ]
            await self._stop(retired)

            for part in retired:
                if isinstance(part, Runner):
                    del self.runners[part.name]
                    if part.name not in backends or queue_of(backends[part.name]) != queue_of(part.backend):
                        self.ledger.tracker(part.name).set_queue(None)
                else:
                    del self.readers[part.source.name]
                    self.ledger.demand.drop_source(part.source.name)
            self.ledger.reconfigure(config)
            self.credentials.in_file = files
            for service in self._services:
                service.reconfigure()
            for name, backend in backends.items():
                self.runners[name] = self._runner(backend)
                self._start(self.runners[name])
            for source in sources:
                if source.name not in self.readers:
                    self.readers[source.name] = self._reader(source)
                    self._start(self.readers[source.name])
            self.list_soon()

    async def prepare_probe(self, entry: Entry) -> None:
        """A disabled entry's credentials are not kept up."""
        await asyncio.gather(*(service.prepare_probe(entry) for service in self._services))
        await self.credentials.read(files_of_entries([entry], disabled_too=True))

    async def _prepare(self, config: Config, files: Users) -> None:
        """What the first plan with a configuration must know. A service may write some of the files."""
        services = [each for each in self._services if each.on_standby or not self.standby]
        await asyncio.gather(*(service.prepare(config) for service in services))
        await self.credentials.read(files)

    async def _keep_expiring(self) -> None:
        """Ends things on time. Once an interval it also stores what no other task has."""
        ledger = self.ledger
        while True:
            ledger.tidy()
            with suppress(StoreError):
                await ledger.journal.flush()
            end = ledger.clock.monotonic() + self.config.broker.interval
            while (left := end - ledger.clock.monotonic()) > 0:
                pause = min(left, ledger.marks.next_expiry - ledger.clock.time())
                await wait_for(ledger.marks.expiry_moved, max(pause, 0.001))
                ledger.expire()

    def _runner(self, backend: Backend[Any, Any]) -> Runner:
        self.ledger.renews[backend.name] = backend.renews
        return Runner(backend, self.ledger, self.planner, self._parts, self._rng)

    def _reader(self, source: Source[Any]) -> SourceReader:
        return SourceReader(source, self.ledger, self.credentials, self.shadow)

    def _start(self, part: Runner | SourceReader) -> None:
        if part in self._tasks:  # A reload has come before the start.
            return
        if isinstance(part, SourceReader):
            self._spawn(part, part.keep_reading())
            return
        self._spawn(part, part.keep_listing(with_upkeep=not self.shadow))
        self._spawn(part, keep_reading_cpu_times(part.backend, self.ledger))
        if not self.shadow:
            self._spawn(part, part.keep_submitting())
            self._spawn(part, Renewer(part.backend, self.ledger, self.credentials).keep_renewing())

    def _spawn(self, owner: object, work: Coroutine[Any, Any, None]) -> None:
        def report(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()) and not self._broken.done():
                self._broken.set_exception(error)

        task = asyncio.create_task(work)
        task.add_done_callback(report)
        self._tasks[owner].append(task)

    async def _stop(self, owners: Sequence[object]) -> None:
        for owner in owners:
            if isinstance(owner, Runner):
                owner.stopped = True
        tasks = [task for owner in owners for task in self._tasks.pop(owner, ())]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        closing = [part.backend.close() for part in owners if isinstance(part, Runner)]
        closing += [part.source.close() for part in owners if isinstance(part, SourceReader)]
        await asyncio.gather(*closing, return_exceptions=True)


def _apart_from_limits(settings: BackendSettings) -> dict[str, Any]:
    return settings.model_dump(exclude={"limits"})
