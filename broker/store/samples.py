"""Each entry's counts over time, for the dashboard. Old samples are deleted, so the table is bounded."""

from collections.abc import Mapping
from typing import NamedTuple

from sqlalchemy import Connection, delete, select

from broker.store import tables
from broker.store.rows import Upsert

_table = tables.samples
_HIGHER = "CASE WHEN excluded.{column} > samples.{column} THEN excluded.{column} ELSE samples.{column} END"


class Sample(NamedTuple):
    requested: int
    idle: int
    running: int
    held: int


class Series(NamedTuple):
    """Both fields are seconds. A step keeps its highest counts, so a coarse series hides no burst."""

    step: int
    span: int

    def moments(self, now: float) -> range:
        """The start of each step in the span, up to the current step."""
        last = int(now // self.step) * self.step
        return range(last - self.span, last + 1, self.step)


SERIES = {"hour": Series(30, 3600), "day": Series(600, 86400), "week": Series(3600, 7 * 86400)}


def record(connection: Connection, now: float, samples: Mapping[str, Sample], proven: float) -> None:
    """Store a sample for each entry, and delete samples that have left their span.

    `proven` is a time that has certainly passed. A clock that jumps far beyond it deletes no earlier sample.
    """
    for series in SERIES.values():
        moments = series.moments(now)
        surely_old = _table.c.at < series.moments(proven)[0]
        just_old = _table.c.at.between(moments[0] - series.span, moments[0] - 1)
        for expired in (surely_old, just_old):
            connection.execute(delete(_table).where(_table.c.step == series.step, expired))
        rows = [(series.step, moments[-1], entry, *sample) for entry, sample in samples.items()]
        Upsert(_table, ("step", "at", "entry", *Sample._fields), rows, new_value=_HIGHER).write(connection)


def read(connection: Connection, entry: str, series: Series, now: float) -> dict[int, Sample]:
    """An entry's samples by time. Listing the times lets the primary key find each row."""
    query = select(_table.c.at, *_table.c[Sample._fields]).where(
        _table.c.step == series.step, _table.c.at.in_(series.moments(now)), _table.c.entry == entry
    )
    return {at: Sample(*counts) for at, *counts in connection.execute(query)}
