"""The engine's door to the database. Work is done off the event loop, and writes one at a time."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Self, TypeVar

from sqlalchemy import Connection, Engine, Insert, Table, bindparam, delete, insert, select, tuple_, update
from sqlalchemy.dialects import postgresql, sqlite

from broker.model.pilots import Place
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
            if connection.dialect.name == "postgresql":  # One moment's state, though a leader writes on.
                connection.execution_options(isolation_level="REPEATABLE READ")
            saved = rows.load(connection, now)
        self._revision = saved.notes.get("counter", {}).get("revision", 0)
        return saved

    async def commit(self, changes: Changes) -> None:
        """Synced to disk when this returns."""
        await self.write(self.transaction(changes))

    def transaction(self, changes: Changes) -> Callable[[Connection], None]:
        if any(pilot.ending for pilot in changes.pilots.values()):
            self._revision += 1
            changes.notes["counter", "revision"] = self._revision
        new_rows, pilots = rows.to_rows(changes), rows.pilot_rows(changes.pilots.values(), self._revision)
        return partial(_write, changes=changes, new_rows=new_rows, pilots=pilots)

    async def write(self, work: Callable[[Connection], T]) -> T:
        return await self._run(self._writer, work)

    async def read(self, work: Callable[[Connection], T]) -> T:
        return await self._run(self._readers, work)

    async def _run(self, threads: ThreadPoolExecutor, work: Callable[[Connection], T]) -> T:
        queued = time.monotonic()

        def attempt() -> T:
            # Work that was queued behind a wait for a lock has waited as long, and need not wait again.
            at, words = self._last_locked.get(threads, (queued, ""))
            if at > queued:
                raise database.Locked(words)
            try:
                return self._transact_write(work) if threads is self._writer else self.transact(work)
            except database.Locked as error:
                self._last_locked[threads] = time.monotonic(), str(error)
                raise

        return await asyncio.get_running_loop().run_in_executor(threads, attempt)

    def _transact_write(self, work: Callable[[Connection], T]) -> T:
        return self.transact(work)

    def transact(self, work: Callable[[Connection], T]) -> T:
        with database.store_errors(), self.engine.begin() as connection:
            return work(connection)

    def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)
        self._writer.shutdown(wait=self.engine.dialect.name == "sqlite")  # A server may never answer.
        self.engine.dispose()


def upsert(connection: Connection, table: Table, new_rows: rows.Rows) -> None:
    if new_rows:
        connection.execute(_upsert(connection.dialect.name, table), new_rows)


def insertion(dialect: str, table: Table) -> sqlite.Insert | postgresql.Insert:
    """One that can say what happens on a conflict."""
    return sqlite.insert(table) if dialect == "sqlite" else postgresql.insert(table)


@cache
def _upsert(dialect: str, table: Table) -> Insert:
    statement = insertion(dialect, table)
    values = {column.name: statement.excluded[column.name] for column in table.c if not column.primary_key}
    return statement.on_conflict_do_update(index_elements=table.primary_key, set_=values)


@cache
def _pilots_upsert(columns: tuple[str, ...], paramstyle: str) -> str:
    """What never changes is not set again, which spares its index. A rename has its own statement."""
    marks = ", ".join(["?" if paramstyle == "qmark" else "%s"] * len(columns))
    fixed = ("id", "batch", *Place._fields)
    changing = ", ".join(f"{name} = excluded.{name}" for name in columns if name not in fixed)
    statement = f"INSERT INTO pilots ({', '.join(columns)}) VALUES ({marks})"
    return f"{statement} ON CONFLICT (id) DO UPDATE SET {changing}"


def _delete(connection: Connection, table: Table, keys: list[tuple[object, ...]]) -> None:
    if keys:
        names = [column.name for column in table.primary_key]
        statement = delete(table).where(*(table.c[name] == bindparam(name) for name in names))
        connection.execute(statement, [dict(zip(names, key, strict=True)) for key in keys])


def _write(
    connection: Connection, changes: Changes, new_rows: dict[str, rows.Rows], pilots: rows.PilotRows
) -> None:
    for table in (tables.batches, tables.spending, tables.notes):
        upsert(connection, table, new_rows[table.name])
    for columns, values in pilots.items():
        if values:
            connection.exec_driver_sql(_pilots_upsert(columns, connection.dialect.paramstyle), values)
    for table in (tables.events, tables.audit):
        if new_rows[table.name]:
            connection.execute(insert(table), new_rows[table.name])
    _delete(connection, tables.pilots, [(number,) for number in changes.cancelled])
    _delete(connection, tables.spending, [key for key, spend in changes.spending.items() if spend is None])
    _delete(connection, tables.notes, [key for key, value in changes.notes.items() if value is None])
    for old, new in changes.renames.items():
        # Both names may have a sample of one moment.
        samples = tables.samples.c
        moments = select(samples.step, samples.at).where(samples.entry == old)
        doubled = (samples.entry == new) & tuple_(samples.step, samples.at).in_(moments)
        connection.execute(delete(tables.samples).where(doubled))
        for table in (tables.batches, tables.pilots, tables.samples):
            connection.execute(update(table).where(table.c.entry == old).values(entry=new))
