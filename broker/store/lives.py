"""When each recent pilot was submitted, started and ended. Few columns make many rows quick to read."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Connection, select, true

from broker.store.tables import pilots

_pilots = pilots.c


class Life(NamedTuple):
    id: int
    backend: str
    entry: str
    sub_entry: str
    client: str
    state: str  # The last one seen.
    submitted: float
    started: float | None
    ended: float | None


def read_lives(
    connection: Connection, entries: Collection[str] | None, since: float, most: int
) -> tuple[list[Life], float]:
    """Every pilot that was alive at some time from `since` on, and that time.

    It is moved forward if more than `most` have ended since. Taking the newest pilots instead would
    favour those that end early.
    """
    selected = true() if entries is None else _pilots.entry.in_(entries)
    recent = select(_pilots.ended).where(selected, _pilots.ended > since).order_by(_pilots.ended.desc())
    since = connection.scalar(recent.offset(most).limit(1)) or since
    query = select(*_pilots[Life._fields]).where(selected)
    parts = query.where(_pilots.ended > since), query.where(_pilots.ended.is_(None))
    return list(map(Life._make, connection.execute(parts[0].union_all(parts[1])))), since
