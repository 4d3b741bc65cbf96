"""Copies a SQLite state into PostgreSQL."""

from contextlib import closing
from pathlib import Path

from sqlalchemy import Connection, func, insert, select

from broker.store import database, tables
from broker.store.database import StoreError
from broker.store.rows import check_all
from broker.store.store import Store

_ROWS_AT_ONCE = 5000


def transfer(path: Path, url: str) -> int:
    """Copy all or nothing, and only into an empty database. Returns the number of pilots."""
    database.verify(path)
    with closing(Store.open(path)) as source, closing(Store.open(url)) as target:
        return source.transact(lambda old: target.transact(lambda new: _copy(old, new)))


def _copy(old: Connection, new: Connection) -> int:
    check_all(old)
    every_table = tables.metadata.sorted_tables
    new.exec_driver_sql(f"LOCK {', '.join(table.name for table in every_table)}")
    if any(new.execute(select(table).limit(1)).first() for table in every_table):
        raise StoreError("the PostgreSQL database is not empty, so nothing was copied; name a new one")
    for table in every_table:
        for rows in old.execute(select(table)).mappings().partitions(_ROWS_AT_ONCE):
            new.execute(insert(table), [dict(row) for row in rows])
        if (column := table.autoincrement_column) is not None:
            sequence = func.pg_get_serial_sequence(table.name, column.name)
            new.execute(select(func.setval(sequence, func.max(column))))
    return new.execute(select(func.count()).select_from(tables.pilots)).scalar_one()
