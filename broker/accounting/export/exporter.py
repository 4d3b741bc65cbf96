"""Exports from the database, not from the engine, so that a slow destination cannot delay a submission."""

import asyncio
import time
from functools import partial

import structlog

from broker.accounting.export.apel import Apel
from broker.accounting.export.auditor import Auditor
from broker.accounting.export.destination import Destination, ExportError
from broker.accounting.export.opensearch import OpenSearch
from broker.accounting.export.runs import Omissions
from broker.config.exports import ApelSettings, AuditorSettings, DestinationSettings
from broker.model.records import Pilot
from broker.state.faults import Faults
from broker.store import history
from broker.store.database import StoreError
from broker.store.store import Store

log = structlog.get_logger()

BULK = 500
# With this many refused pilots the destination is at fault, so the export waits until they are accepted.
MOST_REFUSED = 1000
LONGEST_PAUSE = 300.0


def make_destination(settings: DestinationSettings, broker: str) -> Destination:
    if isinstance(settings, ApelSettings):
        return Apel(settings, broker)
    if isinstance(settings, AuditorSettings):
        return Auditor(settings, broker)
    return OpenSearch(settings, broker)


class Exporter:
    """Serves one destination. Its cursor moves only after that has answered for each pilot before it."""

    def __init__(self, store: Store, settings: DestinationSettings, broker: str) -> None:
        self._store = store
        self._settings = settings
        self._destination = make_destination(settings, broker)
        self.subject = self._destination.subject
        self._is_open = False
        self._refusal = ""  # The latest.
        self._retry_pause = 0.0
        self._retry_at = 0.0

    async def run(self, faults: Faults) -> None:
        """Until cancelled."""
        failures = 0
        while True:
            try:
                refused, failures = await self.catch_up(), 0
                fault = refused and f"{refused} of the pilots are refused, and kept; {self._refusal}"
            except Exception as error:  # Nothing may end the export while the daemon runs.
                if not failures and not isinstance(error, ExportError | StoreError):
                    log.exception("export failed unexpectedly", subject=self.subject)
                fault, failures, self._is_open = str(error) or repr(error), failures + 1, False
            if fault:
                faults.report("export", self.subject, fault)
            else:
                faults.clear("export", self.subject)
            await asyncio.sleep(self._settings.interval * 2 ** min(failures, 3))

    async def catch_up(self) -> int:
        """Send all that is due, and return how many are refused. Raises ExportError or StoreError."""
        cursor = await self._store.read(partial(history.read_cursor, destination=self._settings.destination))
        if not self._is_open:
            await self._destination.open()
            self._is_open = True
        if cursor.refused and time.monotonic() >= self._retry_at:
            pilots = await self._store.read(partial(history.ended_among, ids=cursor.refused))
            cursor = await self._send(pilots, cursor._replace(refused=()))
            doubled = min(max(self._retry_pause * 2, self._settings.interval), LONGEST_PAUSE)
            self._retry_pause = doubled if cursor.refused else 0
            self._retry_at = time.monotonic() + self._retry_pause
        omissions = Omissions()
        try:
            while len(cursor.refused) < MOST_REFUSED:
                pilots, moved = await self._store.read(
                    partial(history.ended_after, cursor=cursor, count=BULK)
                )
                if not pilots:
                    break
                cursor = await self._send(pilots, moved)
                if not isinstance(self._destination, OpenSearch):  # It gets every pilot.
                    omissions.add(pilots)
        finally:
            omissions.log(self.subject)
        return len(cursor.refused)

    async def _send(self, pilots: list[Pilot], cursor: history.Cursor) -> history.Cursor:
        refused = await self._destination.send(pilots) if pilots else {}
        earlier = set(cursor.refused) - {pilot.id for pilot in pilots}
        cursor = cursor._replace(refused=tuple(sorted(earlier | refused.keys())))
        destination = self._settings.destination
        await self._store.write(partial(history.write_cursor, destination=destination, cursor=cursor))
        if refused:
            self._refusal = "pilot {}: {}".format(*min(refused.items()))
        return cursor
