"""Converts records to table rows, and back."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from operator import attrgetter
from typing import Any, NamedTuple

from sqlalchemy import Connection, Table, false, select

from broker.model.limits import LONGEST_WINDOW
from broker.model.pilots import Ending, Place
from broker.model.records import BatchRecord, Event, Pilot, Spend, SpendKey, Terms
from broker.store import notes, tables
from broker.store.changes import Changes, Saved
from broker.store.checks import checked

Rows = list[dict[str, Any]]

_BATCH_FIELDS = ("id", "count", "created", "probe", "result", "reason", "landed", "epoch")
# The columns for `Pilot`'s fields after `state`, in the order of those fields.
_PILOT_FIELDS = (
    *("since", "job_id", "listed", "native_state", "started", "on_node", "reason", "passing", "at_site"),
    *("site_job_id", "node", "billing", "releases", "removal"),
)
_AUDIT_FIELDS = ("at", "who", "action", "target", "allowed")
_PLAIN_FIELDS = ("id", "batch", "submitted", *(name for name in _PILOT_FIELDS if name != "billing"))
_LIVE_COLUMNS = (*Place._fields, *_PLAIN_FIELDS, "state", "billing", "work")
ENDING_FIELDS = ("outcome", "ended", "exit_code", "message", "cpu_time", "provisional")
_ENDED_COLUMNS = (*_LIVE_COLUMNS, *ENDING_FIELDS, "revision")
_plain_values = attrgetter(*("hold_is_transient" if name == "passing" else name for name in _PLAIN_FIELDS))


class Upsert(NamedTuple):
    """Rows to insert or update. They go straight to the driver, since SQLAlchemy's conversions are slow."""

    table: Table
    columns: tuple[str, ...]
    rows: Sequence[tuple[object, ...]]
    constant: tuple[str, ...] = ()  # Columns that an update leaves alone, which spares their indexes.
    new_value: str = "excluded.{column}"  # SQL for what an update sets each other column to.

    def write(self, connection: Connection) -> None:
        if not self.rows:
            return
        marks = ["?" if connection.dialect.paramstyle == "qmark" else "%s"] * len(self.columns)
        statement = f"INSERT INTO {self.table.name} ({', '.join(self.columns)}) VALUES ({', '.join(marks)})"
        key = self.table.primary_key.columns.keys()
        if key[0] in self.columns:  # Otherwise the database numbers the rows, so all are new.
            updated = (name for name in self.columns if name not in (*key, *self.constant))
            assignments = (f"{name} = {self.new_value.format(column=name)}" for name in updated)
            statement += f" ON CONFLICT ({', '.join(key)}) DO UPDATE SET {', '.join(assignments)}"
        connection.exec_driver_sql(statement, list(self.rows))


def to_rows(changes: Changes, revision: int) -> list[Upsert]:
    """Copy the values of all but the notes. Call this on the event loop, which changes the records."""
    batches = [
        (*attrgetter(*_BATCH_FIELDS)(batch), *batch.place, *map(_decimal_as_text, batch.terms))
        for batch in changes.batches.values()
    ]
    spending = [(*key, *map(str, spend)) for key, spend in changes.spending.items() if spend]
    audit = [(*attrgetter(*_AUDIT_FIELDS)(record), json.dumps(record.detail)) for record in changes.audit]
    live, ended = [], []
    for pilot in changes.pilots.values():
        work = pilot.work and json.dumps(pilot.work._asdict())
        row = (*pilot.place, *_plain_values(pilot), str(pilot.state), _decimal_as_text(pilot.billing), work)
        if end := pilot.ending:
            ending = (str(end.outcome), end.ended or pilot.since, end.exit_code, end.message, end.cpu_time)
            ended.append((*row, *ending, end.provisional or None, revision))
        else:
            live.append(row)
    constant = ("batch", *Place._fields)  # Renaming an entry has a statement of its own.
    return [
        Upsert(tables.batches, (*_BATCH_FIELDS, *Place._fields, *Terms._fields), batches),
        Upsert(tables.spending, (*SpendKey._fields, *Spend._fields), spending),
        Upsert(tables.pilots, _LIVE_COLUMNS, live, constant),
        Upsert(tables.pilots, _ENDED_COLUMNS, ended, constant),
        Upsert(tables.events, Event._fields, changes.events),
        Upsert(tables.audit, (*_AUDIT_FIELDS, "detail"), audit),
    ]


def note_rows(values: Mapping[tuple[str, str], Any]) -> Upsert:
    rows = [(*key, json.dumps(value)) for key, value in values.items() if value is not None]
    return Upsert(tables.notes, ("kind", "key", "value"), rows)


def _decimal_as_text(value: object) -> object:
    return str(value) if isinstance(value, Decimal) else value


def ending_of(started: float | None, values: Sequence[Any]) -> Ending | None:
    """From the values of ENDING_FIELDS."""
    outcome, ended, exit_code, message, cpu_time, provisional = values
    if not outcome:
        return None
    return Ending(
        outcome, started, ended, exit_code, message or "", cpu_time=cpu_time, provisional=bool(provisional)
    )


def load(connection: Connection, now: float) -> Saved:
    batches, pilots = tables.batches, tables.pilots
    saved = Saved()
    is_old = pilots.c.provisional in tables.missing_columns(connection)
    provisional = false() if is_old else pilots.c.provisional.is_not(None)
    needed = (
        batches.c.id.in_(select(pilots.c.batch).where(pilots.c.ended.is_(None)))
        | batches.c.id.in_(select(pilots.c.batch).where(provisional))
        | batches.c.landed.is_(None)
        | (batches.c.landed > now - LONGEST_WINDOW)
    )
    for values in checked(connection, select(batches).where(needed).order_by(batches.c.created)):
        row = dict(zip(batches.c.keys(), values, strict=True))
        place, terms = Place._make(map(row.pop, Place._fields)), Terms._make(map(row.pop, Terms._fields))
        saved.batches[row["id"]] = BatchRecord(place=place, terms=terms, **row)

    names = (*Place._fields, "id", "batch", "submitted", "state", *_PILOT_FIELDS, "work")
    live = select(*pilots.c[names]).where(pilots.c.ended.is_(None))
    saved.pilots = _pilots(checked(connection, live.order_by(pilots.c.id)), saved.batches)
    ended = list(checked(connection, select(*pilots.c[names + ENDING_FIELDS]).where(provisional)))
    saved.provisional = _pilots(ended, saved.batches)
    for pilot, values in zip(saved.provisional, ended, strict=True):
        pilot.ending = ending_of(pilot.started, values[len(names) :])

    for day, entry, sub_entry, client, *spend in checked(connection, select(tables.spending)):
        saved.spending[SpendKey(day, entry, sub_entry, client)] = Spend(*spend)
    saved.notes = notes.read(connection)
    return saved


def check_all(connection: Connection) -> None:
    """Read every row of every table. Raises DamagedRow."""
    for table in tables.metadata.sorted_tables:
        for _ in checked(connection, select(table)):
            pass
    notes.read(connection)


def _pilots(rows: Iterable[Any], batches: dict[str, BatchRecord]) -> list[Pilot]:
    """Equal places, terms and strings share one object, since there may be a million pilots."""
    places: dict[tuple[str, ...], Place] = {}
    no_terms = Terms()
    pilots, work_at = [], 9 + len(_PILOT_FIELDS)
    for row in rows:
        where = row[:5]
        place = places.get(where) or places.setdefault(where, Place(*where))
        number, batch, submitted, state = row[5:9]
        terms = batches[batch].terms if batch in batches else no_terms
        pilot = Pilot(number, place, sys.intern(batch), terms, submitted, state, *row[9:work_at])
        pilot.work = row[work_at]
        pilot.native_state, pilot.reason = sys.intern(pilot.native_state), sys.intern(pilot.reason)
        pilots.append(pilot)
    return pilots
