"""The schema. A change here needs a migration in `migrations/versions`. Times are epoch seconds."""

from decimal import Decimal
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Connection,
    Dialect,
    Double,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    inspect,
    text,
)


class Exact(TypeDecorator[Decimal]):
    """A decimal, stored as text because SQLite has no such type."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Decimal | None, dialect: Dialect) -> str | None:
        return None if value is None else str(value)

    def process_result_value(self, value: str | None, dialect: Dialect) -> Decimal | None:
        return None if value is None else Decimal(value)


# SQLite numbers rows by itself only in a column that is called INTEGER.
RowId = BigInteger().with_variant(Integer, "sqlite")
metadata = MetaData()


def _required(kind: Any, *names: str, **options: Any) -> list[Column[Any]]:
    """NOT NULL columns of one type."""
    return [Column(name, kind, nullable=False, **options) for name in names]


def _optional(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind) for name in names]


_PLACE = ("backend", "entry", "sub_entry", "client", "request")

batches = Table(
    "batches",
    metadata,
    Column("id", Text, primary_key=True),
    *_required(Text, *_PLACE, "result", "reason"),
    *_required(Integer, "count"),
    *_required(Double, "created", index=True),
    *_required(Boolean, "probe", "whole_node"),
    *_required(BigInteger, "epoch"),
    *_optional(Double, "landed", "walltime", "hepscore23"),
    *_optional(Integer, "cpus", "gpus"),
    *_optional(BigInteger, "memory", "disk"),
    *_optional(Exact, "billing", "price"),
    *_optional(Text, "account", "tier", "cluster", "currency", "site", "vo"),
)

_PROVISIONAL = text("provisional IS NOT NULL")

pilots = Table(
    "pilots",
    metadata,
    Column("id", RowId, primary_key=True, autoincrement=False),
    # An adopted pilot's `batch` has no row in `batches`. An ended pilot keeps its last live `state`.
    *_required(Text, *_PLACE, "batch", "job_id", "state", "native_state", "reason"),
    *_required(Text, "site_job_id", "node", "removal"),
    *_required(Double, "submitted", "since"),
    Column("started", Double),
    *_required(Boolean, "listed", "on_node", "passing", "at_site"),  # `passing`: its hold is transient.
    Column("billing", Exact),
    *_required(Integer, "releases"),
    Column("ended", Double, index=True),  # Null while the pilot is live, as are the next three.
    Column("outcome", Text),
    Column("exit_code", Integer),
    Column("message", Text),
    # Rises with each transaction that ends a pilot or corrects its end, so that an export can follow.
    Column("revision", BigInteger, index=True),
    Column("work", JSON(none_as_null=True)),  # Its latest report: the fields of `Work`.
    Column("cpu_time", Double),
    Column("provisional", Boolean),  # True while a later record may correct its end, and otherwise null.
    Index("ix_pilots_provisional", "provisional", sqlite_where=_PROVISIONAL, postgresql_where=_PROVISIONAL),
    Index("ix_pilots_batch", "batch"),
    Index("ix_pilots_entry", "entry"),
)

events = Table(
    "events",
    metadata,
    Column("id", RowId, primary_key=True),
    *_required(BigInteger, "pilot", index=True),
    *_required(Double, "at"),
    *_required(Text, "what", "detail"),
)

spending = Table(
    "spending",
    metadata,
    Column("day", Integer, primary_key=True),
    *_required(Text, "entry", "sub_entry", "client", primary_key=True),
    *_required(Exact, "amount", "core_hours", "gpu_hours"),
)

notes = Table("notes", metadata, *_required(Text, "kind", "key", primary_key=True), *_required(JSON, "value"))

audit = Table(
    "audit",
    metadata,
    Column("id", RowId, primary_key=True),
    *_required(Double, "at", index=True),
    *_required(Text, "who", "action", "target"),
    *_required(JSON, "detail"),
    *_required(Boolean, "allowed"),
)

samples = Table(
    "samples",
    metadata,
    Column("step", Integer, primary_key=True),  # Seconds between samples of this series.
    Column("at", BigInteger, primary_key=True),
    Column("entry", Text, primary_key=True),  # Last, so that the rows of one time share a few pages.
    *_required(BigInteger, "requested", "idle", "running", "held"),
)

# One row for each term as leader. A row stays until its holder has reported that it has `stopped`.
leases = Table(
    "leases",
    metadata,
    Column("epoch", BigInteger, primary_key=True, autoincrement=False),
    *_required(Text, "broker", "holder"),
    *_required(Double, "expires"),
    *_required(Boolean, "stopped"),
)


def missing_columns(connection: Connection) -> set[Column[Any]]:
    """Those that a database of an earlier format lacks. Commands that only read must not migrate it."""
    if connection.info.get("missing_columns") != set():  # A daemon may migrate it at any time.
        found = inspect(connection)
        names = {
            table: {each["name"] for each in found.get_columns(table.name)} for table in (pilots, batches)
        }
        connection.info["missing_columns"] = {c for t, own in names.items() for c in t.c if c.name not in own}
    missing: set[Column[Any]] = connection.info["missing_columns"]
    return missing
