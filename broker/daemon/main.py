"""Starts, reloads and stops the daemon."""

import asyncio
import itertools
import os
import random
import signal
import threading
import time
from typing import Any

import structlog

from broker import parts
from broker.config.describe import changes, lost_files
from broker.config.effective import Config
from broker.config.errors import ConfigError
from broker.daemon.retention import keep_pruning
from broker.daemon.sampler import keep_sampling
from broker.daemon.services import SERVICES
from broker.daemon.standby import LeaderElection
from broker.daemon.state import keep_watching, own_store, scratch_store
from broker.daemon.systemd import Systemd
from broker.daemon.tasks import race, running
from broker.engine import Broker
from broker.engine.engine import Engine, ReloadError
from broker.engine.parts import Parts
from broker.model.records import AuditRecord
from broker.orders.sender import CollectorSender
from broker.state.clock import Clock
from broker.status.views import last_plan
from broker.store.changes import Saved
from broker.store.lease import SharedStore
from broker.store.store import Store
from broker.web.server import serve

log = structlog.get_logger()

PARTS = Parts(
    parts.make_backend,
    parts.make_sources,
    parts.make_batch,
    read_output=parts.read_output,
    read_ending=parts.read_ending,
    make_sender=CollectorSender,
    services=SERVICES,
)
_SECONDS_TO_STOP = 4


def make_engine(config: Config, store: Store, saved: Saved, *, shadow: bool) -> Engine:
    return Engine(config, PARTS, store, saved, Clock(), random.Random(), shadow=shadow)


async def plan_once(config: Config) -> dict[str, Any]:
    """Lists every back end and plans, and changes nothing."""
    with scratch_store(config) as store:
        engine = make_engine(config, store, store.load(time.time()), shadow=True)
        try:
            await engine.run_once()
        finally:
            await engine.close()
    return last_plan(engine)


class Daemon:
    """With SQLite it keeps one engine. With PostgreSQL, each takeover and each refresh makes a new one."""

    def __init__(self, config: Config, systemd: Systemd) -> None:
        self.config = config
        self.broker: Broker
        self._systemd = systemd
        self._reloads = itertools.count(1)
        self._applied_reload = 0
        self._configuring = asyncio.Lock()

    @property
    def engine(self) -> Engine:
        return self.broker.engine

    async def start(self, store: Store, *, shadow: bool, standby: bool) -> None:
        engine = make_engine(self.config, store, store.load(time.time()), shadow=shadow or standby)
        engine.standby = standby
        self.broker = await Broker.open(engine, self.reload)

    async def act(self) -> None:
        """Until cancelled, or until the engine fails."""
        engine = self.engine
        work = [keep_sampling(engine)]
        if not engine.shadow:
            work.append(keep_pruning(engine))
        async with running(*work):
            await engine.run()

    async def take_over(self, store: Store, holder: str) -> None:
        """Act as the leader. Raises StoreError."""
        await self.engine.close()
        saved = await asyncio.to_thread(store.load, time.time())
        async with self._configuring:  # A reload meanwhile would reach only the standby's engine.
            engine = make_engine(self.config, store, saved, shadow=False)
            engine.leader = holder
            self.broker = await Broker.open(engine, self.reload)
        await self.act()

    async def refresh(self, store: Store) -> None:
        """As a standby, read the state and the queues again. Raises StoreError."""
        saved = await asyncio.to_thread(store.load, time.time())
        engine = unused = make_engine(self.config, store, saved, shadow=True)
        engine.standby = True
        try:
            await engine.run_once()
            broker = await Broker.open(engine, self.reload)
            engine.leader, unused, self.broker = self.engine.leader, self.engine, broker
        finally:
            await unused.close()

    async def reload(self, *, dry_run: bool, force: bool) -> tuple[Config, dict[str, list[str]]]:
        """Read the file again, and return it with what differs, by scope. Raises ReloadError."""
        number = next(self._reloads)
        try:
            new = await asyncio.to_thread(parts.load_config, self.config.path)
            async with self._configuring:
                old = self.config
                if number < self._applied_reload:  # A later reload has read a newer file.
                    return old, {}
                _check_new_config(old, new, force=force, shadow=self.engine.shadow)
                differences = await asyncio.to_thread(changes, old, new)
                if new.warnings:
                    differences["warnings"] = list(map(str, new.warnings))
                if dry_run or self.engine.standby:
                    self.engine.check_reload(new)
                else:
                    await self.engine.reload(new)
                if dry_run:
                    return new, differences
                self.config, self._applied_reload = new, number
        except (ConfigError, ReloadError) as error:
            if not dry_run:
                log.error("reload refused; the old configuration stays", error=str(error))
            raise ReloadError(str(error)) from None
        log_warnings(new)
        log.info("reloaded", changed=list(differences))
        return new, differences

    async def reload_on_hangup(self, hung_up: asyncio.Event) -> None:
        while await hung_up.wait():
            hung_up.clear()
            self._systemd.tell("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
            try:
                detail: dict[str, object] = {"changes": (await self.reload(dry_run=False, force=False))[1]}
                status = "running"
            except ReloadError as error:
                detail, status = {"error": str(error)}, f"reload refused: {error}"
            record = AuditRecord(time.time(), "SIGHUP", "reload", "", detail, allowed="changes" in detail)
            self.engine.ledger.journal.changes.audit.append(record)
            self._systemd.tell("READY=1", f"STATUS={status}")


def log_warnings(config: Config) -> None:
    for warning in config.warnings:
        log.warning("an overlay's table has no effect", detail=str(warning))


def _check_new_config(old: Config, new: Config, *, force: bool, shadow: bool) -> None:
    if not force and (lost := lost_files(old, new)):
        fix = "restart this daemon" if shadow else "run `pilot-broker reload --force`"
        raise ReloadError(
            f"emptied or gone: {', '.join(map(str, lost))}. What was defined there would be dropped. "
            f"Put it back, or if that is meant, {fix}"
        )
    if new.api != old.api:
        raise ReloadError("[api] cannot change while the daemon runs; restart it")


def _stop(stop: asyncio.Event) -> None:
    """Exits soon even if the database hangs. That is safe, as any crash is."""
    stop.set()
    timer = threading.Timer(_SECONDS_TO_STOP, os._exit, [0])
    timer.daemon = True
    timer.start()


async def run(config: Config, *, shadow: bool) -> None:
    """Until SIGTERM or SIGINT. Pilots are left alone."""
    systemd, loop, stop = Systemd(), asyncio.get_running_loop(), asyncio.Event()
    hung_up = asyncio.Event()  # Kept until there is an engine to reload.
    loop.add_signal_handler(signal.SIGHUP, hung_up.set)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, _stop, stop)

    with scratch_store(config) if shadow else own_store(config) as store:
        daemon = Daemon(config, systemd)
        election = LeaderElection(daemon, store) if isinstance(store, SharedStore) and not shadow else None
        await daemon.start(store, shadow=shadow, standby=election is not None)
        async with serve(config.api, lambda: daemon.broker) as url:
            log.info("started", name=config.broker.name, api=url, shadow=shadow, entries=len(config.entries))
            systemd.tell("READY=1", "STATUS=running")
            work = election.run() if election else daemon.act()
            watch = [] if shadow else [keep_watching(config.broker.state_dir, store)]
            await race(stop.wait(), work, daemon.reload_on_hangup(hung_up), systemd.feed_watchdog(), *watch)
            systemd.tell("STOPPING=1")
        await daemon.engine.close()  # For what the last calls to the API have left unwritten.
    log.info("stopped; pilots stay in their queues")
