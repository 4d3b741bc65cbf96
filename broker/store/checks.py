"""Validates rows as they are read, and names a damaged one. SQLite allows any value in any column."""

from collections import deque
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any, Literal

from pydantic import FiniteFloat, Json, StrictInt, StrictStr, TypeAdapter, ValidationError
from sqlalchemy import JSON, Column, ColumnElement, Connection, Select, Text, cast, null, type_coerce
from sqlalchemy.exc import OperationalError
from sqlalchemy.types import NullType

from broker.model.pilots import Outcome, State
from broker.model.work import Work
from broker.store import tables
from broker.store.database import StoreError

_EXPECTED_BY_TYPE: dict[str, Any] = {
    "Text": StrictStr,
    "Double": FiniteFloat,
    "Integer": StrictInt,
    "BigInteger": StrictInt,
    "Boolean": bool,
    "Exact": Decimal,
    "JSON": Json,
}
_EXPECTED_BY_COLUMN: dict[Column[Any], Any] = {
    tables.pilots.c.state: State,
    tables.pilots.c.outcome: Outcome,
    tables.pilots.c.work: Json[Work],
    tables.batches.c.result: Literal["in_doubt", "accepted", "refused", "lost", "released"],
}


class DamagedRow(StoreError):
    def __init__(self, table: str, key: Mapping[str, object], fault: str) -> None:
        row = " AND ".join(_equals(name, value) for name, value in key.items())
        super().__init__(
            f"the database has a damaged row, in the table {table} where {row}: {fault}. Restore a backup; "
            f"or, in sqlite3 or psql, correct the row or give it up: DELETE FROM {table} WHERE {row}"
        )


def _equals(name: str, value: object) -> str:
    if isinstance(value, bytes):
        return f"CAST({name} AS BLOB) = x'{value.hex()}'"
    return (
        "{} = '{}'".format(name, value.replace("'", "''")) if isinstance(value, str) else f"{name} = {value}"
    )


def checked(connection: Connection, query: Select[Any]) -> Iterator[tuple[Any, ...]]:
    """Run a query that selects plain columns, among them each table's primary key. Raises DamagedRow.

    A column that the database's format lacks is read as null.
    """
    try:
        yield from _validated(connection, query)
    except OperationalError as error:
        if "decode to UTF-8" not in str(error.orig):
            raise
        # The driver does not name the row, so read again with a decoder that lets bad text through.
        driver: Any = connection.connection.driver_connection
        driver.text_factory = _text_or_bytes
        try:
            deque(_validated(connection, query), maxlen=0)
        finally:
            driver.text_factory = str
        raise


def _text_or_bytes(raw: bytes) -> str | bytes:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw


def _raw(column: Column[Any]) -> ColumnElement[Any]:
    return cast(column, Text) if isinstance(column.type, JSON) else type_coerce(column, NullType())


def _validated(connection: Connection, query: Select[Any]) -> Iterator[tuple[Any, ...]]:
    columns: list[Any] = list(query.selected_columns)
    types = []
    for column in columns:
        kind = _EXPECTED_BY_COLUMN.get(column) or _EXPECTED_BY_TYPE[type(column.type).__name__]
        # An outer join may leave any column of a second table empty.
        types.append(kind | None if column.nullable or column.table is not columns[0].table else kind)
    validate = TypeAdapter(tuple[*types]).validator.validate_python  # type: ignore[valid-type]
    # Select raw values: SQLAlchemy's own conversions would fail without naming the row.
    missing = tables.missing_columns(connection)
    raw = (null() if column in missing else _raw(column) for column in columns)
    for row in connection.execute(query.with_only_columns(*(each.label(None) for each in raw))):
        try:
            yield validate(tuple(row))
        except ValidationError as error:
            fault = error.errors()[0]
            column, values = columns[int(fault["loc"][0])], dict(zip(columns, row, strict=True))
            key = {each.name: values[each] for each in column.table.primary_key}
            detail = f"{column.name} is {values[column]!r:.80} ({fault['msg']})"
            raise DamagedRow(column.table.name, key, detail) from None
