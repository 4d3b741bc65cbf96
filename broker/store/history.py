"""Reads pilots for reports and the export, and stores the export's progress."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, select, tuple_, union_all

from broker.model.pilots import Place
from broker.model.records import Pilot, Terms
from broker.store import database
from broker.store.checks import checked
from broker.store.notes import read as read_notes
from broker.store.rows import ENDING_FIELDS, ending_of, note_rows
from broker.store.tables import batches, missing_columns, notes, pilots

_PILOT_FIELDS = (
    "id",
    "batch",
    "submitted",
    "since",
    "job_id",
    "started",
    "node",
    "billing",
    "reason",
    "removal",
)
_PILOTS = select(
    *pilots.c[Place._fields],
    *batches.c[Terms._fields],
    *pilots.c[_PILOT_FIELDS + ENDING_FIELDS],
    batches.c.id,
    pilots.c.revision,
    pilots.c.work,
).outerjoin_from(pilots, batches, pilots.c.batch == batches.c.id)
_MOST_IDS = 10_000  # A statement takes only so many parameters.


class Cursor(NamedTuple):
    """Ended pilots up to this revision and id are exported, except those that the destination refused."""

    revision: int = 0
    pilot: int = 0
    refused: tuple[int, ...] = ()


def read_pilots(location: database.Location, since: float, until: float) -> Iterator[Pilot]:
    """The pilots that were alive in a period. Safe while the daemon runs."""
    ended = pilots.c.ended
    # A site's clock may put a start or an end before the submission.
    query = _PILOTS.where((pilots.c.submitted < until) | (pilots.c.started < until) | (ended < until))
    if since > 0:
        # As a subquery, both halves use the index.
        alive = union_all(*(select(pilots.c.id).where(half) for half in (ended.is_(None), ended >= since)))
        query = query.where(pilots.c.id.in_(alive))
    with database.reading(location) as engine, engine.begin() as connection:
        yield from map(_pilot, checked(connection, query.execution_options(yield_per=5000)))


def deleted_until(connection: Connection) -> float | None:
    """The latest end of a pilot that retention has deleted."""
    until: float | None = read_notes(connection, "history").get("history", {}).get("deleted_until")
    return until


def note_deleted(connection: Connection, ended: float) -> None:
    note_rows({("history", "deleted_until"): max(ended, deleted_until(connection) or 0)}).write(connection)


def ended_after(connection: Connection, cursor: Cursor, count: int) -> tuple[list[Pilot], Cursor]:
    """The next pilots whose end was recorded or corrected, and the cursor after them."""
    query = _PILOTS.where(_after(cursor)).order_by(pilots.c.revision, pilots.c.id).limit(count)
    rows = list(checked(connection, query))
    ended = list(map(_pilot, rows))
    if rows:
        cursor = cursor._replace(revision=rows[-1][-2], pilot=ended[-1].id)
    return ended, cursor


def with_work(connection: Connection, ids: Iterable[int]) -> list[Pilot]:
    """Those of the pilots that have a report."""
    query = _PILOTS.where(pilots.c.id.in_(ids), pilots.c.work.is_not(None))
    return (
        [] if pilots.c.work in missing_columns(connection) else list(map(_pilot, checked(connection, query)))
    )


def among(connection: Connection, ids: Sequence[int]) -> Iterator[Pilot]:
    for start in range(0, len(ids), _MOST_IDS):
        query = _PILOTS.where(pilots.c.id.in_(ids[start : start + _MOST_IDS]))
        yield from map(_pilot, checked(connection, query))


def ended_among(connection: Connection, ids: Iterable[int]) -> list[Pilot]:
    query = _PILOTS.where(pilots.c.id.in_(ids), pilots.c.ended.is_not(None))
    return list(map(_pilot, checked(connection, query)))


def read_cursor(connection: Connection, destination: str) -> Cursor:
    value = connection.scalar(
        select(notes.c.value).where(notes.c.kind == "export", notes.c.key == destination)
    )
    return Cursor(value[0], value[1], tuple(value[2])) if value else Cursor()


def write_cursor(connection: Connection, destination: str, cursor: Cursor) -> None:
    note_rows({("export", destination): list(cursor)}).write(connection)


def exported(connection: Connection, destination: str) -> ColumnElement[bool]:
    """The SQL condition that an ended pilot has reached the destination."""
    cursor = read_cursor(connection, destination)
    return ~_after(cursor) & pilots.c.id.not_in(cursor.refused)


def _after(cursor: Cursor) -> ColumnElement[bool]:
    return tuple_(pilots.c.revision, pilots.c.id) > (cursor.revision, cursor.pilot)


def _pilot(row: Any) -> Pilot:
    terms_at, pilot_at = len(Place._fields), len(Place._fields) + len(Terms._fields)
    fields = dict(zip(_PILOT_FIELDS, row[pilot_at:], strict=False))
    pilot = Pilot(place=Place(*row[:terms_at]), terms=Terms(*row[terms_at:pilot_at]), **fields)
    *ending, _, _, pilot.work = row[pilot_at + len(_PILOT_FIELDS) :]
    pilot.ending = ending_of(pilot.started, ending)
    return pilot
