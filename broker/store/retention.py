"""Finds and deletes rows that are older than `broker.retention`. Spending is never deleted."""

from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, and_, delete, exists, select

from broker.model.limits import LONGEST_WINDOW
from broker.store import history
from broker.store.tables import audit, batches, events, pilots


class Expiry:
    """A batch is deleted only after its pilots, since its row holds their shape and price."""

    TABLES = (pilots, batches, audit)

    def __init__(self, now: float, retention: float, destinations: Sequence[str]) -> None:
        self.cutoff = now - retention
        self._rates_cutoff = now - LONGEST_WINDOW
        self._destinations = destinations

    def find(self, connection: Connection, table: Table, most: int) -> Sequence[Any]:
        """The ids of expired rows. The search can be slow, so it is not part of the write transaction."""
        return connection.scalars(
            select(table.c.id).where(self._expired(connection, table)).limit(most)
        ).all()

    def delete(self, connection: Connection, table: Table, ids: Sequence[Any]) -> Sequence[Any]:
        """Delete those of the rows that are still expired, and return their ids."""
        statement = delete(table).where(table.c.id.in_(ids), self._expired(connection, table))
        if table is not pilots:
            return connection.scalars(statement.returning(table.c.id)).all()
        ends = dict(connection.execute(statement.returning(pilots.c.id, pilots.c.ended)).all())
        if ends:
            connection.execute(delete(events).where(events.c.pilot.in_(ends)))
            history.note_deleted(connection, max(ends.values()))
        return list(ends)

    def _expired(self, connection: Connection, table: Table) -> ColumnElement[bool]:
        if table is pilots:
            sent = (history.exported(connection, each) for each in self._destinations)
            return and_(pilots.c.ended < self.cutoff, pilots.c.provisional.is_(None), *sent)
        if table is batches:
            empty = ~exists().where(pilots.c.batch == batches.c.id)
            return (batches.c.created < self.cutoff) & (batches.c.landed < self._rates_cutoff) & empty
        return audit.c.at < self.cutoff


def unknown_batches(connection: Connection, ids: Collection[str]) -> set[str]:
    """The batch ids that no stored batch or pilot has."""
    columns = batches.c.id, pilots.c.batch
    return set(ids).difference(
        *(connection.scalars(select(column).where(column.in_(ids)).distinct()) for column in columns)
    )
