"""Runs the planner, each back end and each source of demand around one ledger."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Callable, Container, Coroutine, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import structlog

from broker.backends.protocol import Backend, Batch, Logs
from broker.config.effective import Config
from broker.config.tables import BackendSettings
from broker.demand.protocol import Source
from broker.engine.chores import Caretaker
from broker.engine.runner import Runner, queue_of, stage_files
from broker.engine.snapshot import SnapshotBuilder
from broker.engine.sources import SourceReader
from broker.model import scopes
from broker.model.decisions import Decision
from broker.model.pilots import Place
from broker.model.requests import Request
from broker.policy.planner import plan
from broker.state.clock import Clock, wait_for
from broker.state.controls import Controls
from broker.state.ledger import Ledger
from broker.store.changes import Saved
from broker.store.database import StoreError
from broker.store.store import Store

log = structlog.get_logger()


class ReloadError(Exception):
    """The new configuration is valid, but cannot replace the running one."""


@dataclass(frozen=True, slots=True)
class Parts:
    """How the engine gets what a configuration names."""

    make_backend: Callable[[Config, str], Backend[Any, Any]]
    make_sources: Callable[[Config], Sequence[Source[Any]]]
    make_batch: Callable[[Config, Place, int, str, Request | None], Batch[Any]]
    stage: Callable[[Backend[Any, Any], Batch[Any]], None] = stage_files
    read_output: Callable[[Config, Place, Logs], Logs] = lambda config, place, logs: logs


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
        self.caretaker = Caretaker(self.ledger)
        self.stage = parts.stage
        self.read_output = parts.read_output
        self.decisions: dict[str, list[Decision]] = {}  # The last plan, by entry.
        self.runners = {name: Runner(parts.make_backend(config, name), self) for name in config.backends}
        self.readers = {source.name: SourceReader(source, self) for source in parts.make_sources(config)}
        self._parts = parts
        self._rng = rng
        self._good_until = float("-inf")
        self._changed = asyncio.Event()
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

    async def run(self) -> None:
        """Until cancelled. A fault of the broker's own ends it: a restart is safer than going on."""
        self._spawn(self, self._keep_planning())
        for runner in self.runners.values():
            self._start(runner)
        for reader in self.readers.values():
            self._start(reader)
        try:
            await self._broken
        finally:
            await self.close()

    async def run_once(self) -> None:
        """List everything once, and plan."""
        await asyncio.gather(*(runner.cycle() for runner in self.runners.values()))
        await asyncio.gather(*(reader.read() for reader in self.readers.values()))
        self.outdate()
        self.plan()

    async def close(self) -> None:
        await self._stop([self, *self.runners.values(), *self.readers.values()])
        with suppress(StoreError):
            await self.ledger.journal.flush()

    def outdate(self) -> None:
        """Something has changed, so nothing more is submitted by the last plan."""
        self._good_until = float("-inf")
        self._changed.set()

    async def commit(self) -> None:
        """Act on a change of requests or controls at once, and store it. Raises StoreError."""
        self.hurry()
        await self.ledger.journal.flush()

    def hurry(self) -> None:
        self.outdate()
        for runner in self.runners.values():
            runner.hurry()

    def set_unstopped_leaders(self, unstopped: Container[int]) -> None:
        """Take the news of which deposed leaders have yet to report."""
        if [tracker for tracker in self.ledger.trackers.values() if tracker.set_unstopped_leaders(unstopped)]:
            self.hurry()

    def plan(self) -> None:
        """Plan anew if the last plan is out of date."""
        if self.ledger.clock.time() < self._good_until:
            return
        outlook = SnapshotBuilder(self.ledger)
        decisions = plan(outlook.snapshot(), self._rng)
        self._good_until = outlook.next_change or float("inf")
        self._changed.set()
        before, self.decisions = self.decisions, {}
        placements: dict[str, list[tuple[Place, int]]] = defaultdict(list)
        for decision in decisions:
            self.decisions.setdefault(decision.entry, []).append(decision)
            for place, count in decision.placements.items():
                placements[place.backend].append((place, count))
        _log_news(before, decisions, self.shadow)
        for name, runner in self.runners.items():
            # A plan can be replaced before it is carried out, so no entry may always come last.
            self._rng.shuffle(placements[name])
            runner.assign(placements[name])

    def preview(self, controls: Controls) -> list[Decision]:
        """What a plan would decide under these controls. Equal inputs give equal previews."""
        return plan(SnapshotBuilder(self.ledger, controls).snapshot(), random.Random(0))

    def make_batch(self, place: Place, count: int) -> Batch[Any]:
        requests = self.ledger.demand.of(place.entry, place.client)
        request = next((each for each in requests if each.tag == place.request), None)
        return self._parts.make_batch(self.config, place, count, self.new_batch_id(), request)

    def new_batch_id(self) -> str:
        return f"{self._rng.getrandbits(64):016x}"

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
                        self.ledger.tracker(part.name).queue = None
                        self.ledger.journal.note("listed", part.name, None)
                else:
                    del self.readers[part.source.name], self.ledger.demand.sources[part.source.name]
            self.ledger.reconfigure(config)
            for name, backend in backends.items():
                self.runners[name] = Runner(backend, self)
                self._start(self.runners[name])
            for source in sources:
                if source.name not in self.readers:
                    self.readers[source.name] = SourceReader(source, self)
                    self._start(self.readers[source.name])
            self.hurry()

    async def _keep_planning(self) -> None:
        while True:
            if self.ledger.follow_clock():
                self.outdate()
            self.plan()
            self._changed.clear()
            with suppress(StoreError):
                failing = self.ledger.journal.error
                await self.ledger.journal.flush()
                if failing:
                    self.outdate()
            pause = min(self._good_until - self.ledger.clock.time(), self.config.broker.interval)
            await wait_for(self._changed, max(pause, 0.001))

    def _start(self, part: Runner | SourceReader) -> None:
        if isinstance(part, SourceReader):
            self._spawn(part, part.keep_reading())
            return
        self._spawn(part, part.keep_listing())
        if not self.shadow:
            self._spawn(part, part.keep_submitting())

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


def _log_news(before: dict[str, list[Decision]], decisions: Iterable[Decision], shadow: bool) -> None:
    """Only what differs from the last plan, so that a steady broker is quiet."""
    for decision in decisions:
        if not decision.wanted:
            continue
        last = next((each for each in before.get(decision.entry, ()) if each.client == decision.client), None)
        about, reason = {"entry": decision.entry, "client": decision.client}, decision.reason
        if shadow and decision.submit and not (last and last.submit == decision.submit):
            log.info("would submit", **about, count=decision.submit)
        if reason.code not in ("met", "unlisted", "backoff") and not (
            last and last.reason.code == reason.code
        ):
            log.info("request is held back", **about, wanted=decision.wanted, reason=reason.text)
