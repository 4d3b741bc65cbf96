"""Leader election among daemons that share a PostgreSQL database."""

import asyncio
import socket
import time
from contextlib import closing, suppress
from typing import TYPE_CHECKING

import structlog

from broker.daemon.logs import MUTED
from broker.daemon.tasks import race
from broker.store.database import StoreError
from broker.store.lease import LEASE_SECONDS, Deposed, LeaderStore, SharedStore

if TYPE_CHECKING:
    from broker.daemon.main import Daemon

log = structlog.get_logger()

_PAUSE = 1  # Seconds between attempts to renew or take the lease.


class LeaderElection:
    def __init__(self, daemon: "Daemon", store: SharedStore) -> None:
        self._daemon = daemon
        self._store = store
        settings = daemon.config.broker
        self._broker = settings.name
        # The folder's lock proves that earlier daemons with this name are dead.
        self._holder = f"{socket.gethostname()}:{settings.state_dir.resolve()}"
        self._epoch = 0

    async def run(self) -> None:
        """Until cancelled."""
        try:
            while True:
                await race(self._campaign(), self._follow())
                await self._term()
        finally:
            await self._daemon.engine.close()
            with suppress(StoreError, TimeoutError):
                async with asyncio.timeout(1):
                    await asyncio.to_thread(self._store.report_stopped, self._holder)

    async def _term(self) -> None:
        log.info("leading", epoch=self._epoch)
        try:
            with closing(LeaderStore(self._store.engine, self._epoch)) as store, suppress(StoreError):
                await race(self._lead(store), self._keep_lease(store))
        finally:
            # The former leader's engine answers the API until a refresh.
            self._daemon.engine.standby, self._daemon.engine.ledger.journal.store = True, self._store

    async def _campaign(self) -> None:
        logged: object = None
        while True:
            try:
                await asyncio.to_thread(self._store.report_stopped, self._holder)
                leader, epoch = await asyncio.to_thread(self._store.campaign, self._broker, self._holder)
                if epoch is not None:
                    self._epoch = epoch
                    return
                if leader and logged != leader:
                    log.info("standing by", leader=(logged := leader))
                self._daemon.engine.leader = leader
            except StoreError as error:
                if logged != str(error):
                    log.error("the lease cannot be read", error=(logged := str(error)))
                self._daemon.engine.leader, self._daemon.engine.ledger.journal.error = None, str(error)
            await asyncio.sleep(_PAUSE)

    async def _follow(self) -> None:
        """A standby serves what `plan` would see, refreshed each interval."""
        MUTED.set(True)  # The leader's log has it all.
        await asyncio.sleep(_PAUSE / 2)  # The campaign may be won at once.
        while True:
            began = time.monotonic()
            try:
                await self._daemon.refresh(self._store)
            except StoreError as error:
                self._report_stale(str(error))
            await asyncio.sleep(max(self._daemon.config.broker.interval, 4 * (time.monotonic() - began)))

    def _report_stale(self, error: str) -> None:
        journal = self._daemon.engine.ledger.journal
        if journal.error != error:
            muted = MUTED.set(False)
            log.error("the standby cannot read the state, and shows an old one", error=error)
            MUTED.reset(muted)
        journal.error = error

    async def _lead(self, store: LeaderStore) -> None:
        try:
            await self._daemon.take_over(store, self._holder)
        except StoreError as error:
            log.error("cannot lead", error=str(error))
            self._daemon.engine.ledger.journal.error = str(error)
            await asyncio.sleep(_PAUSE)

    async def _keep_lease(self, store: LeaderStore) -> None:
        """Returns when another daemon leads, or may have begun to."""
        with suppress(TimeoutError):
            async with asyncio.timeout(LEASE_SECONDS) as deadline:
                while True:
                    with suppress(StoreError):
                        try:
                            unstopped = await store.renew()
                        except Deposed:
                            break
                        deadline.reschedule(asyncio.get_running_loop().time() + LEASE_SECONDS)
                        self._daemon.engine.set_unstopped_leaders(unstopped)
                    await asyncio.sleep(_PAUSE)
        log.warning("the lease is lost; standing down", epoch=self._epoch)
