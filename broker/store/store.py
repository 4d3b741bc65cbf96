"""Runs transactions in threads, off the event loop. Writes run one at a time."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Self, TypeVar

from sqlalchemy import Connection, Engine, Table, bindparam, delete, select, tuple_, update

from broker.store import database, rows, tables
from broker.store.changes import Changes, Saved

T = TypeVar("T")


class Store:
    """Every method raises StoreError when the database fails."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._writer = ThreadPoolExecutor(1, "store-writer")
        self._readers = ThreadPoolExecutor(2, "store-reader")
        self._revision = 0
        self._last_locked: dict[ThreadPoolExecutor, tuple[float, str]] = {}

    @classmethod
    def open(cls, location: database.Location) -> Self:
        return cls(database.open_engine(location))

    def load(self, now: float) -> Saved:
        with database.store_errors(), self.engine.connect() as connection:
            if connection.dialect.name == "postgresql":  # One snapshot, while a leader goes on writing.
                connection.execution_options(isolation_level="REPEATABLE READ")
            saved = rows.load(connection, now)
        self._revision = saved.notes.get("counter", {}).get("revision", 0)
        return saved

    async def commit(self, changes: Changes) -> None:
        """The changes are synced to disk when this returns."""
        await self.write(self.transaction(changes))

    def transaction(self, changes: Changes) -> Callable[[Connection], None]:
        """A function that writes the changes as they are now."""
        if any(pilot.ending for pilot in changes.pilots.values()):
            self._revision += 1
            changes.notes["counter", "revision"] = self._revision
        return partial(_write, changes=changes, upserts=rows.to_rows(changes, self._revision))

    async def write(self, work: Callable[[Connection], T]) -> T:
        return await self._run(self._writer, work)

    async def read(self, work: Callable[[Connection], T]) -> T:
        return await self._run(self._readers, work)

    async def _run(self, threads: ThreadPoolExecutor, work: Callable[[Connection], T]) -> T:
        queued = time.monotonic()

        def attempt() -> T:
            # If a lock timed out while this work was queued, fail at once, so that waits do not add up.
            at, message = self._last_locked.get(threads, (queued, ""))
            if at > queued:
                raise database.Locked(message)
            try:
                return self._transact_write(work) if threads is self._writer else self.transact(work)
            except database.Locked as error:
                self._last_locked[threads] = time.monotonic(), str(error)
                raise

        return await asyncio.get_running_loop().run_in_executor(threads, attempt)

    def _transact_write(self, work: Callable[[Connection], T]) -> T:
        return self.transact(work)

    def transact(self, work: Callable[[Connection], T]) -> T:
        """Run one transaction in the calling thread."""
        with database.store_errors(), self.engine.begin() as connection:
            return work(connection)

    def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)
        self._writer.shutdown(wait=self.engine.dialect.name == "sqlite")  # A server may never answer.
        self.engine.dispose()


def _delete(connection: Connection, table: Table, keys: list[tuple[object, ...]]) -> None:
    if keys:
        names = [column.name for column in table.primary_key]
        statement = delete(table).where(*(table.c[name] == bindparam(name) for name in names))
        connection.execute(statement, [dict(zip(names, key, strict=True)) for key in keys])


def _write(connection: Connection, changes: Changes, upserts: list[rows.Upsert]) -> None:
    for upsert in (*upserts, rows.note_rows(changes.notes)):
        upsert.write(connection)
    _delete(connection, tables.pilots, [(number,) for number in changes.cancelled])
    _delete(connection, tables.spending, [key for key, spend in changes.spending.items() if spend is None])
    _delete(connection, tables.notes, [key for key, value in changes.notes.items() if value is None])
    for old, new in changes.renames.items():
        # Where both names have a sample for the same time, keep the old name's.
        samples = tables.samples.c
        moments = select(samples.step, samples.at).where(samples.entry == old)
        duplicate = (samples.entry == new) & tuple_(samples.step, samples.at).in_(moments)
        connection.execute(delete(tables.samples).where(duplicate))
        for table in (tables.batches, tables.pilots, tables.samples):
            connection.execute(update(table).where(table.c.entry == old).values(entry=new))
