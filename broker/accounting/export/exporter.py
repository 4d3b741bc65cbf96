"""Exports from the database, not from the engine, so that a slow server cannot delay a submission."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

import structlog

from broker.accounting.export import server
from broker.config.effective import Config
from broker.config.tables import ExportSettings
from broker.model.records import Pilot
from broker.store import history
from broker.store.database import StoreError
from broker.store.store import Store

log = structlog.get_logger()

BULK = 500
# With this many refused pilots the index is at fault, so the export waits until they are accepted.
MOST_REFUSED = 1000
LONGEST_PAUSE = 300.0


async def export(store: Store, config: Callable[[], Config]) -> None:
    """Until cancelled. A reload that changes `[export]` ends even a call that hangs."""
    while True:
        settings, broker = config().export, config().broker.name
        async with asyncio.TaskGroup() as group:
            task = group.create_task(Exporter(store, settings, broker).run()) if settings else None
            while config().export == settings:
                await asyncio.sleep(1)
            if task:
                task.cancel()


class Exporter:
    """The cursor moves only after the server has answered for each pilot before it."""

    def __init__(self, store: Store, settings: ExportSettings, broker: str) -> None:
        self._store = store
        self._settings = settings
        self._broker = broker
        self._has_template = False
        self._retry_pause = 0.0
        self._retry_at = 0.0

    async def run(self) -> None:
        failures, logged = 0, ""
        while True:
            try:
                await self.catch_up()
            except Exception as error:  # Nothing may end the export while the daemon runs.
                # The server may come back empty, so it is given the template again.
                failures, self._has_template = failures + 1, False
                if str(error) != logged:
                    expected = isinstance(error, server.ExportError | StoreError)
                    text = "export failed; it will be tried again"
                    log.warning(text, error=str(error), exc_info=not expected)
                logged = str(error)
            else:
                if failures:
                    log.info("export works again")
                failures, logged = 0, ""
            await asyncio.sleep(self._settings.interval * 2 ** min(failures, 3))

    async def catch_up(self) -> None:
        """Send all that is due. Raises ExportError or StoreError."""
        cursor = await self._store.read(partial(history.read_cursor, destination=self._settings.destination))
        if not self._has_template:
            await server.install_template(self._settings)
            self._has_template = True
        if cursor.refused and time.monotonic() >= self._retry_at:
            pilots = await self._store.read(partial(history.ended_among, ids=cursor.refused))
            cursor = await self._send(pilots, cursor._replace(refused=()))
            doubled = min(max(self._retry_pause * 2, self._settings.interval), LONGEST_PAUSE)
            self._retry_pause = doubled if cursor.refused else 0
            self._retry_at = time.monotonic() + self._retry_pause
        while len(cursor.refused) < MOST_REFUSED:
            pilots, moved = await self._store.read(partial(history.ended_after, cursor=cursor, count=BULK))
            if not pilots:
                break
            cursor = await self._send(pilots, moved)

    async def _send(self, pilots: list[Pilot], cursor: history.Cursor) -> history.Cursor:
        refused = await server.send(self._settings, self._broker, pilots) if pilots else {}
        earlier = set(cursor.refused) - {pilot.id for pilot in pilots}
        cursor = cursor._replace(refused=tuple(sorted(earlier | refused.keys())))
        destination = self._settings.destination
        await self._store.write(partial(history.write_cursor, destination=destination, cursor=cursor))
        if refused:
            pilot, reason = next(iter(refused.items()))
            text = "export refused pilots; they will be sent again"
            log.warning(text, count=len(refused), pilot=pilot, reason=reason)
        return cursor
