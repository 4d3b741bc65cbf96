"""Leader election and fencing for daemons that share a PostgreSQL database.

Each term as leader is a row with a number, its epoch. Every write takes an advisory lock in shared mode and
checks that its epoch is the latest. A new term begins under the same lock in exclusive mode, so the new
leader sees every batch that the old one will ever commit. Only the server's clock is used.
"""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import Connection, Double, Engine, Row, cast, delete, func, insert, select, text, update

from broker.store.changes import Changes, Saved
from broker.store.database import StoreError
from broker.store.store import Store
from broker.store.tables import leases

T = TypeVar("T")

LEASE_SECONDS = 8
_LOCK = 8618
_NOW = cast(func.extract("epoch", func.clock_timestamp()), Double)
_END_LOCK_HOLDERS = text(
    "SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory' AND objid = :lock"
    " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
).bindparams(lock=_LOCK)


class Deposed(StoreError):
    def __init__(self) -> None:
        super().__init__("this daemon no longer leads")


class Campaign(NamedTuple):
    leader: str | None  # None between two terms.
    epoch: int | None = None  # Set if this daemon has just become the leader.


def _latest(connection: Connection) -> Row[Any] | None:
    valid = (~leases.c.stopped & (leases.c.expires > _NOW)).label("valid")
    return connection.execute(select(leases, valid).order_by(leases.c.epoch.desc()).limit(1)).first()


def _unstopped(connection: Connection) -> set[int]:
    return set(connection.scalars(select(leases.c.epoch).where(~leases.c.stopped)))


class SharedStore(Store):
    """The store of a daemon that does not lead. It reads, drops commits, and refuses other writes."""

    def load(self, now: float) -> Saved:
        # In this order, a leader that stops in between still counts as running, which is safe.
        unstopped = self.transact(_unstopped)
        saved = super().load(now)
        saved.unstopped = unstopped
        return saved

    async def commit(self, changes: Changes) -> None:
        return

    async def write(self, work: Callable[[Connection], T]) -> T:
        raise Deposed

    def check_name(self, broker: str) -> None:
        if (latest := self.transact(_latest)) and latest.broker != broker:
            raise StoreError(f"the database belongs to the broker {latest.broker}; give {broker} its own")

    def report_stopped(self, holder: str) -> None:
        """Record that the holder has ended every submission of its past terms."""
        own = update(leases).where(leases.c.holder == holder, ~leases.c.stopped).values(stopped=True)
        self.transact(lambda connection: connection.execute(own))

    def campaign(self, broker: str, holder: str) -> Campaign:
        """Become the leader, unless a lease is still valid."""

        def attempt(connection: Connection) -> Campaign:
            if (latest := _latest(connection)) and latest.valid:
                return Campaign(latest.holder)
            if not connection.scalar(select(func.pg_try_advisory_xact_lock(_LOCK))):
                # A leader that froze within a transaction would hold its locks for ever.
                connection.execute(_END_LOCK_HOLDERS)
                return Campaign(None)
            if (latest := _latest(connection)) and latest.valid:
                return Campaign(latest.holder)
            epoch = latest.epoch + 1 if latest else 1
            connection.execute(delete(leases).where(leases.c.stopped))
            term = {"epoch": epoch, "broker": broker, "holder": holder, "expires": _NOW + LEASE_SECONDS}
            connection.execute(insert(leases).values(**term, stopped=False))
            return Campaign(holder, epoch)

        return self.transact(attempt)


class LeaderStore(Store):
    """The store of a leader. Once its term is over, every write raises Deposed."""

    def __init__(self, engine: Engine, epoch: int) -> None:
        super().__init__(engine)
        self._epoch = epoch

    def load(self, now: float) -> Saved:
        saved = super().load(now)
        saved.epoch, saved.unstopped = self._epoch, self.transact(_unstopped)
        return saved

    async def write(self, work: Callable[[Connection], T]) -> T:
        return await super().write(lambda connection: work(self._fenced(connection)))

    async def renew(self) -> set[int]:
        """Extend the lease, and return the epochs whose leaders may still submit."""

        def extend(connection: Connection) -> set[int]:
            own = update(leases).where(leases.c.epoch == self._epoch)
            self._fenced(connection).execute(own.values(expires=_NOW + LEASE_SECONDS))
            return _unstopped(connection)

        # Not in the writer's thread, whose transactions can be long.
        return await asyncio.to_thread(self.transact, extend)

    def _fenced(self, connection: Connection) -> Connection:
        connection.execute(select(func.pg_advisory_xact_lock_shared(_LOCK)))
        latest = _latest(connection)
        if latest is None or latest.epoch != self._epoch or latest.stopped:
            raise Deposed
        return connection
