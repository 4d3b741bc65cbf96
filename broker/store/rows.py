"""Records to rows, and back."""

import sys
from collections.abc import Iterable
from dataclasses import asdict
from operator import attrgetter
from typing import Any

from sqlalchemy import Connection, select

from broker.model.limits import LONGEST_WINDOW
from broker.model.pilots import Place
from broker.model.records import BatchRecord, Pilot, Spend, SpendKey, Terms
from broker.store import notes, tables
from broker.store.changes import Changes, Saved
from broker.store.checks import checked, unconverted

Rows = list[dict[str, Any]]
PilotRows = dict[tuple[str, ...], list[tuple[object, ...]]]  # By their columns.

_BATCH_FIELDS = ("id", "count", "created", "probe", "result", "reason", "landed", "epoch")
# In the order of `Pilot`'s fields, which follow its id, place, batch, terms, submission and state.
_PILOT_FIELDS = (
    *("since", "job_id", "listed", "native_state", "started", "on_node", "reason", "passing", "at_site"),
    *("site_job_id", "node", "billing", "releases", "removal"),
)
_PLAIN_FIELDS = ("id", "batch", "submitted", *(name for name in _PILOT_FIELDS if name != "billing"))
_LIVE_COLUMNS = (*Place._fields, *_PLAIN_FIELDS, "state", "billing")
_ENDED_COLUMNS = (*_LIVE_COLUMNS, "ended", "outcome", "exit_code", "message", "revision")
_plain_values = attrgetter(*("hold_is_transient" if name == "passing" else name for name in _PLAIN_FIELDS))


def to_rows(changes: Changes) -> dict[str, Rows]:
    """By table, pilots aside. Records go on changing in the event loop, so their values are taken at once."""
    return {
        "batches": [_batch_row(batch) for batch in changes.batches.values()],
        "spending": [key._asdict() | spend._asdict() for key, spend in changes.spending.items() if spend],
        "notes": [
            {"kind": kind, "key": key, "value": value}
            for (kind, key), value in changes.notes.items()
            if value is not None
        ],
        "events": [event._asdict() for event in changes.events],
        "audit": [asdict(record) for record in changes.audit],
    }


def _batch_row(batch: BatchRecord) -> dict[str, Any]:
    return (
        {name: getattr(batch, name) for name in _BATCH_FIELDS} | batch.place._asdict() | batch.terms._asdict()
    )


def pilot_rows(pilots: Iterable[Pilot], revision: int) -> PilotRows:
    """Tuples that the driver takes as they are: SQLAlchemy's conversions would cost more than the write."""
    live, ended = [], []
    for pilot in pilots:
        billing = None if pilot.billing is None else str(pilot.billing)
        row = (*pilot.place, *_plain_values(pilot), str(pilot.state), billing)
        if end := pilot.ending:
            ended.append(
                (*row, end.ended or pilot.since, str(end.outcome), end.exit_code, end.message, revision)
            )
        else:
            live.append(row)
    return {_LIVE_COLUMNS: live, _ENDED_COLUMNS: ended}


def load(connection: Connection, now: float) -> Saved:
    batches, pilots = tables.batches, tables.pilots
    saved = Saved()
    wanted = (
        batches.c.id.in_(select(pilots.c.batch).where(pilots.c.ended.is_(None)))
        | batches.c.landed.is_(None)
        | (batches.c.landed > now - LONGEST_WINDOW)
    )
    columns = list(batches.c)
    query = unconverted(columns).where(wanted).order_by(batches.c.created)
    for values in checked(connection, columns, query):
        row = dict(zip(batches.c.keys(), values, strict=True))
        place, terms = Place(*map(row.get, Place._fields)), Terms(*map(row.get, Terms._fields))  # type: ignore[arg-type]
        own = {name: row[name] for name in _BATCH_FIELDS}
        saved.batches[row["id"]] = BatchRecord(place=place, terms=terms, **own)

    names = (*Place._fields, "id", "batch", "submitted", "state", *_PILOT_FIELDS)
    columns = [pilots.c[name] for name in names]
    live = unconverted(columns).where(pilots.c.ended.is_(None)).order_by(pilots.c.id)
    saved.pilots = _pilots(checked(connection, columns, live), saved.batches)

    columns = list(tables.spending.c)
    for day, entry, sub_entry, client, *spend in checked(connection, columns, unconverted(columns)):
        saved.spending[SpendKey(day, entry, sub_entry, client)] = Spend(*spend)
    saved.notes = notes.read(connection)
    return saved


def check_all(connection: Connection) -> None:
    """Raises DamagedRow."""
    for table in tables.metadata.sorted_tables:
        for _ in checked(connection, list(table.c), unconverted(list(table.c))):
            pass
    notes.read(connection)


def _pilots(rows: Iterable[Any], batches: dict[str, BatchRecord]) -> list[Pilot]:
    """Equal places, terms and words are shared: there may be a million pilots."""
    places: dict[tuple[str, ...], Place] = {}
    no_terms = Terms()
    pilots = []
    for row in rows:
        where = row[:5]
        place = places.get(where) or places.setdefault(where, Place(*where))
        number, batch, submitted, state = row[5:9]
        terms = batches[batch].terms if batch in batches else no_terms
        pilot = Pilot(number, place, sys.intern(batch), terms, submitted, state, *row[9:])
        pilot.native_state, pilot.reason = sys.intern(pilot.native_state), sys.intern(pilot.reason)
        pilots.append(pilot)
    return pilots
