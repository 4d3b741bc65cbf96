"""Splits a file into blocks of rows, and repairs rows whose free text has a delimiter or line break."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, repeat
from operator import itemgetter

from broker.accounting.sacct import values
from broker.accounting.sacct.layout import (
    WHOLE_OR_CUT_ID,
    SacctError,
    find_layout,
    header_layout,
    split_quoted,
)

BLOCK_LINES = 400  # Few enough to stay in the processor's cache.
LINES_IN_ROW = 1000
MAKE_PARSABLE = "run sacct with --parsable2"
_JOB_IDS = re.compile(rf"(?:{values.JOB_ID}\n)*+", re.ASCII).fullmatch

Row = list[str]


class Rows:
    """Yields blocks: the rows' line numbers, and the rows. Each has every column and a valid id."""

    def __init__(self, lines: Iterable[str], delimiter: str | None, columns: Sequence[str] | None) -> None:
        bare = map(str.rstrip, lines, repeat("\r\n"))
        self.layout, self._number, read_ahead = find_layout(bare, delimiter, columns)
        self._lines = chain(read_ahead, bare)
        self.columns = self.layout.columns
        self.id_column = next((name for name in ("JobID", "JobIDRaw") if name in self.columns), "")
        if not self.id_column:
            raise SacctError("the column JobID is missing, and without it steps cannot be told from jobs")
        self.id_index = self.columns.index(self.id_column)
        self.skipped = 0  # Lines that are no row: prompts, captions.
        self.first_skipped = 0

    def __iter__(self) -> Iterator[tuple[Sequence[int], list[Row]]]:
        id_of = itemgetter(self.id_index)
        while lines := list(islice(self._lines, BLOCK_LINES)):
            rows = list(map(self.layout.split, lines))
            if set(map(len, rows)) == {len(self.columns)} and _JOB_IDS("\n".join(map(id_of, rows)) + "\n"):
                yield range(self._number + 1, self._number + 1 + len(rows)), rows
                self._number += len(rows)
            else:
                repaired = dict(self._one_by_one(iter(lines)))
                yield list(repaired), list(repaired.values())

    def _one_by_one(self, lines: Iterator[str]) -> Iterator[tuple[int, Row]]:
        for line in lines:
            self._number += 1
            number, row = self._number, self.layout.split(line)
            if len(row) != len(self.columns) or not _JOB_IDS(row[self.id_index] + "\n"):
                if self._is_filler(line, row):
                    continue
                row = self._repaired(line, row, chain(lines, self._lines))
                try:
                    row[self.id_index] = values.job_id(row[self.id_index].strip())
                except ValueError as error:
                    raise bad_cell(number, self.id_column, row[self.id_index], error) from None
            yield number, row

    def _is_filler(self, line: str, row: Row) -> bool:
        if not any(map(str.strip, row)) or line.strip() in self.layout.heading or not line.strip("-=+| "):
            return True
        if other := header_layout(line, "", self.layout.delimiter):
            if other.columns == self.columns and self.layout.delimiter:
                return True
            raise SacctError(f"line {self._number} is a header with other columns: report each part alone")
        starts_as_job = _JOB_IDS(re.split(r"[^\w+.:]", line.strip())[0] + "\n")
        prose = sum(map(bool, row)) == 1 or self.layout.delimiter is None or "sacct " in line
        id_cell = row[self.id_index] if len(row) > self.id_index else ""
        if prose and not starts_as_job and not WHOLE_OR_CUT_ID(id_cell):
            self.skipped += 1
            self.first_skipped = self.first_skipped or self._number
            return True
        return False

    def _repaired(self, line: str, row: Row, following: Iterator[str]) -> Row:
        number, width, delimiter = self._number, len(self.columns), self.layout.delimiter
        if delimiter is None:
            if len(row) != width:
                raise SacctError(f"line {number} does not fit the columns of the header: {MAKE_PARSABLE}")
            return row
        if '"' in line and len(delimiter) == 1 and len(quoted := split_quoted(line, delimiter)) == width:
            return quoted
        row = self._joined(row, following)
        if len(row) < width:
            raise SacctError(f"line {number} is cut short: it has {len(row)} of {width} columns")
        if len(row) == width:
            return row
        found = self._interpretations(row, delimiter)
        if len(found) != 1:
            raise SacctError(
                f"line {number} has {len(row)} columns where {width} are expected: a value holds the "
                f"delimiter {delimiter!r}, so run sacct with another --delimiter"
            )
        return found[0]

    def _joined(self, row: Row, following: Iterator[str]) -> Row:
        """Add the lines that belong to a row which stops in or after a column of free text."""
        width = len(self.columns)
        for _ in range(LINES_IN_ROW):
            if len(row) >= width or not any(name in values.FREE_TEXT for name in self.columns[: len(row)]):
                break
            line = next(following, None)
            more = [] if line is None else self.layout.split(line)
            if not more or (len(more) == width and _JOB_IDS(more[self.id_index] + "\n")):
                break
            self._number += 1
            row = [*row[:-1], f"{row[-1]}\n{more[0]}", *more[1:]]
        return row

    def _interpretations(self, row: Row, delimiter: str) -> list[Row]:
        """The distinct valid rows that result from merging the surplus cells into one free-text column."""
        surplus = len(row) - len(self.columns)
        used = [(at, values.PARSERS[name]) for at, name in enumerate(self.columns) if name in values.PARSERS]
        found = {}
        for at, name in enumerate(self.columns):
            if name in values.FREE_TEXT:
                end = at + surplus + 1
                reading = [*row[:at], delimiter.join(row[at:end]), *row[end:]]
                try:
                    found[tuple(parse(reading[index]) for index, parse in used)] = reading
                except ValueError:
                    continue
        return list(found.values())


def bad_cell(number: int, column: str, text: str, error: ValueError) -> SacctError:
    cause = f"is truncated: {MAKE_PARSABLE}" if isinstance(error, values.Truncated) else str(error)
    return SacctError(f"line {number}: {column} {text[:60]!r} {cause}")
