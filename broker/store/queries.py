"""What operators look up: pilots, their history, and the audit. Rows come newest first."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, case, false, func, or_, select, tuple_

from broker.model.scopes import Scope
from broker.store import tables
from broker.store.notes import read as read_notes
from broker.store.rows import Rows

_pilots = tables.pilots.c
_LATER = ("work", "cpu_time", "provisional")  # A shadow may read a format that lacks these.
_PILOTS = select(*(column for column in _pilots if column.name not in _LATER))


@dataclass(frozen=True, slots=True)
class PilotFilter:
    """A pilot must pass every test that is given."""

    scopes: Collection[Scope] | None = None  # No groups: only the configuration knows them.
    ids: Collection[int] = ()
    client: str | None = None
    job: str | None = None  # The job id in the queue or at the site.
    batch: str | None = None
    states: Collection[str] = ()
    outcomes: Collection[str] = ()
    live: bool | None = True  # None selects both live and ended pilots.
    reason: str | None = None  # Part of the text that says why the pilot waits, is held or has ended.
    since_before: float | None = None  # The pilot has been in its state since this time, or longer.


def _conditions(wanted: PilotFilter) -> list[ColumnElement[bool]]:
    found: list[ColumnElement[bool]] = []
    if wanted.scopes is not None:
        names: dict[tuple[str, ...], list[tuple[str, ...]]] = defaultdict(list)
        for scope in wanted.scopes:
            names[tuple(scope.names)].append(tuple(scope.names.values()))
        tests = (tuple_(*(_pilots[field] for field in fields)).in_(each) for fields, each in names.items())
        found.append(or_(false(), *tests))
    state = case((_pilots.ended.is_(None), _pilots.state), else_="ended")  # A row keeps the last state seen.
    lists = (_pilots.id, wanted.ids), (state, wanted.states), (_pilots.outcome, wanted.outcomes)
    found += [column.in_(values) for column, values in lists if values]
    values = (_pilots.client, wanted.client), (_pilots.batch, wanted.batch)
    found += [column == value for column, value in values if value is not None]
    if wanted.job is not None:
        found.append((_pilots.job_id == wanted.job) | (_pilots.site_job_id == wanted.job))
    if wanted.live is not None:
        found.append(_pilots.ended.is_(None) if wanted.live else _pilots.ended.is_not(None))
    if wanted.reason is not None:
        texts = _pilots.reason, _pilots.message
        found.append(or_(*(text.icontains(wanted.reason, autoescape=True) for text in texts)))
    if wanted.since_before is not None:
        found.append(func.coalesce(_pilots.ended, _pilots.since) <= wanted.since_before)
    return found


def pilots(connection: Connection, wanted: PilotFilter, limit: int, before: int | None = None) -> Rows:
    query = _PILOTS.where(*_conditions(wanted)).order_by(_pilots.id.desc()).limit(limit)
    return _rows(connection, query if before is None else query.where(_pilots.id < before))


def pilot_ids(connection: Connection, wanted: PilotFilter) -> list[int]:
    return list(connection.scalars(select(_pilots.id).where(*_conditions(wanted))))


def latest_endings(connection: Connection, entry: str, limit: int) -> Rows:
    """The entry's newest ended pilots. Ordering by id lets the index on `entry` serve the query."""
    query = _PILOTS.where(_pilots.entry == entry, func.coalesce(_pilots.outcome, "") != "")
    return _rows(connection, query.order_by(_pilots.id.desc()).limit(limit))


def events(connection: Connection, pilot: int) -> Rows:
    """Oldest first."""
    table = tables.events
    return _rows(connection, select(table).where(table.c.pilot == pilot).order_by(table.c.id))


def audit(
    connection: Connection,
    limit: int,
    *,
    before: int | None,
    who: str | None,
    target: str | None,
    since: float | None,
    refused: bool,
) -> Rows:
    columns = tables.audit.c
    query = select(tables.audit).order_by(columns.id.desc()).limit(limit)
    if before is not None:
        query = query.where(columns.id < before)
    if who is not None:
        query = query.where(columns.who == who)
    if target is not None:
        query = query.where(columns.target.contains(target, autoescape=True))
    if since is not None:
        query = query.where(columns.at >= since)
    return _rows(connection, query.where(~columns.allowed) if refused else query)


def notes(connection: Connection, kind: str) -> dict[str, Any]:
    return read_notes(connection, kind).get(kind, {})


def _rows(connection: Connection, query: Any) -> Rows:
    return [dict(row) for row in connection.execute(query).mappings()]
