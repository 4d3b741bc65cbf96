"""What all commands share: the audit, and waiting for the database."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from sqlalchemy import Connection

from broker.engine.commands.audit import Audit
from broker.engine.commands.errors import Unavailable, needing_store
from broker.engine.commands.tokens import Caller, Role
from broker.engine.engine import Engine
from broker.model.records import AuditRecord
from broker.store.database import StoreError

T = TypeVar("T")

# Seconds that a command waits for the database to be written.
_READ_TIMEOUT = 1
_WRITE_TIMEOUT = 12  # Longer than the wait for a lock, and shorter than the dashboard's timeout.
_TIME_SLICE = 0.005


async def cooperatively(items: Iterable[T]) -> AsyncIterator[T]:
    """Lets other tasks run during a long loop. They may change the ledger, so loop over a copy."""
    due = time.perf_counter() + _TIME_SLICE
    for item in items:
        yield item
        if time.perf_counter() > due:
            await asyncio.sleep(0)
            due = time.perf_counter() + _TIME_SLICE


class Commands:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine  # For `status` and `daemon`, never for `web`.
        self._ledger = engine.ledger
        self._audit = Audit(engine.ledger)

    @property
    def now(self) -> float:
        return self._ledger.clock.time()

    async def read(self, query: Callable[[Connection], T]) -> T:
        """Sees all changes so far, unless the database cannot be written."""
        await self._try_to_store()
        with needing_store():
            return await self._ledger.journal.store.read(query)

    def _record(self, caller: Caller, action: str, target: str, detail: Mapping[str, object]) -> None:
        record = AuditRecord(self.now, caller.name, action, target, dict(detail))
        self._audit.add(record, limited=not caller.has(Role.OPERATOR))

    async def _record_first(
        self, caller: Caller, action: str, details: Mapping[str, dict[str, object]]
    ) -> None:
        """For an action that is done only once its audit records, one for each target, are stored."""
        records = [AuditRecord(self.now, caller.name, action, *each) for each in details.items()]
        for record in records:
            self._audit.add(record, limited=False)
        if failure := await self._failure_to_store():
            text = f"nothing was done, because it could not be stored: {failure}"
            for record in records:  # They will be written once the database is back, so contradict them.
                self._audit.add(replace(record, detail={"error": text}, allowed=False), limited=False)
            raise Unavailable(text)

    async def _store(self) -> None:
        if failure := await self._failure_to_store():
            raise Unavailable(
                f"the change acts, but is not yet stored, so a restart would lose it: {failure}"
            )

    async def _try_to_store(self) -> None:
        if not self._ledger.journal.error:
            with suppress(StoreError, TimeoutError):
                await asyncio.wait_for(self._ledger.journal.flush(), _READ_TIMEOUT)

    async def _failure_to_store(self) -> str | None:
        try:
            await asyncio.wait_for(self._ledger.journal.flush(), _WRITE_TIMEOUT)
        except StoreError as error:
            return str(error)
        except TimeoutError:
            return self._ledger.journal.error or f"the database has not answered in {_WRITE_TIMEOUT} s"
        return None
