"""Works out how a file's lines divide into cells."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import methodcaller

from broker.accounting.sacct.values import FREE_TEXT, JOB_ID, PARSERS

LINES_ABOVE_HEADER = 200
_SPELLING = {name.lower(): name for name in (*PARSERS, *FREE_TEXT)}
_NAME = re.compile(r"[A-Za-z]\w*", re.ASCII)
_FIRST_GAP = re.compile(r'\s*"?[A-Za-z]\w*"?(\W+?)"?(?:[A-Za-z]|$)', re.ASCII)
_DASHES = re.compile(r"-+(?: -+)*\s*")
WHOLE_OR_CUT_ID = re.compile(rf"{JOB_ID}|\d\S*\+", re.ASCII).fullmatch


class SacctError(Exception):
    """The file cannot be read as it is. The message names the cause."""


@dataclass(frozen=True, slots=True)
class Layout:
    columns: list[str]  # A delimiter at the end of each row makes a last one with no name.
    split: Callable[[str], list[str]]
    delimiter: str | None = None  # None where blanks divide the cells.
    heading: Sequence[str] = ()  # The header's lines, which repeat in concatenated outputs.


def find_layout(
    lines: Iterator[str], delimiter: str | None, columns: Sequence[str] | None
) -> tuple[Layout, int, list[str]]:
    """The layout, the number of lines above the first row, and the lines that were read ahead."""
    top = list(islice(lines, LINES_ABOVE_HEADER))
    if not any(map(str.strip, top)):
        raise SacctError("the file is empty")
    if any("\0" in line for line in top):
        raise SacctError("the file is not UTF-8 text: unpack it, or save it as UTF-8")
    for number, line in enumerate(top):
        layout = header_layout(line, top[number + 1] if number + 1 < len(top) else "", delimiter)
        if layout is None:
            continue
        if columns and _canonical(columns) != [name for name in layout.columns if name]:
            raise SacctError(f"line {number + 1} is a header that differs from --columns: leave that out")
        if any(_is_row(layout, earlier) for earlier in top[:number]):
            break  # The header is out of place, and the rows above it must not be lost.
        above = number + len(layout.heading)
        return layout, above, top[above:]
    else:
        layout = _from_options(top, delimiter, columns)
    return layout, 0, top


def header_layout(line: str, below: str, delimiter: str | None) -> Layout | None:
    """The layout that `line` announces, if it is a header."""
    if _DASHES.fullmatch(below) and _are_names(line.split()) and len(line.split()) == len(below.split()):
        widths = [len(dashes) for dashes in below.split()]
        names = [_completed(name, width) for name, width in zip(line.split(), widths, strict=True)]
        return Layout(_canonical(names), _fixed_width(widths), None, (line.strip(), below.strip()))
    if delimiter is None:
        gap = _FIRST_GAP.match(line)
        delimiter = (gap[1].strip(" ") or " ") if gap else "|"
    split = _delimited(delimiter, quoted=line.lstrip().startswith('"'))
    names = [cell.strip() for cell in split(line)]
    if not _are_names([name for name in names if name]):
        return None
    return Layout(_canonical(names), split, delimiter.strip(" ") or None, (line.strip(),))


def split_quoted(line: str, delimiter: str) -> list[str]:
    """For a file that has been through a spreadsheet; sacct itself never quotes."""
    try:
        return next(csv.reader([line], delimiter=delimiter), [])
    except csv.Error:
        return [line]


def _from_options(top: list[str], delimiter: str | None, columns: Sequence[str] | None) -> Layout:
    if not columns:
        with_delimiter = f" with the delimiter {delimiter!r}" if delimiter else ""
        raise SacctError(
            f"no header was found{with_delimiter}: a header has only sacct's own names, such as JobID; "
            "if the file has none, give --columns JobID,Elapsed,... and, unless it is |, its --delimiter"
        )
    names = _canonical(columns)
    delimiter = delimiter or "|"
    split = _delimited(delimiter, quoted=all(line.startswith('"') for line in top if line.strip()))
    rows = [split(line) for line in top if line.strip()]
    plain = sum(len(row) == len(names) for row in rows)
    trailing = sum(len(row) == len(names) + 1 and not row[-1].strip() for row in rows)
    if not plain and not trailing:
        raise SacctError(
            f"--columns names {len(names)} columns, but the delimiter {delimiter!r} divides the lines into "
            f"{max(map(len, rows))}: check --columns and --delimiter, which is ' ' for fixed width"
        )
    return Layout([*names, ""] if trailing > plain else names, split, delimiter.strip(" ") or None)


def _is_row(layout: Layout, line: str) -> bool:
    cells = dict(zip(layout.columns, layout.split(line), strict=False))
    # A prompt can start with a digit too, if it shows the time.
    return len(cells) > 1 and bool(WHOLE_OR_CUT_ID(cells.get("JobID", cells.get("JobIDRaw", ""))))


def _are_names(cells: list[str]) -> bool:
    known = sum(cell.lower() in _SPELLING for cell in cells)
    # One known word among others may as well be a title, such as "Cluster usage".
    enough = known > 1 or any(cell.lower() == "jobid" for cell in cells)
    return enough and all(map(_NAME.fullmatch, cells))


def _canonical(names: Sequence[str]) -> list[str]:
    """Canonical column names, from names as `sacct --format` takes them: in any case, with a %width."""
    bare = [name.partition("%")[0].strip() for name in names]
    return [_SPELLING.get(name.lower(), name) for name in bare]


def _completed(name: str, width: int) -> str:
    """A heading that fills its column may be the start of a longer one: TimelimitR."""
    longer = [full for full in _SPELLING if full.startswith(name.lower())]
    return longer[0] if len(name) == width and len(longer) == 1 else name


def _delimited(delimiter: str, quoted: bool) -> Callable[[str], list[str]]:
    if delimiter == " ":
        return str.split
    if quoted and len(delimiter) == 1:
        return lambda line: split_quoted(line, delimiter)
    return methodcaller("split", delimiter)


def _fixed_width(widths: list[int]) -> Callable[[str], list[str]]:
    # Numbers and durations are never cut: a long one pushes the rest of its row to the right.
    match = re.compile("".join(rf"(.{{{width}}}[^ ]*+) " for width in widths) + " *").fullmatch
    padding = " " * (sum(widths) + len(widths))

    def split(line: str) -> list[str]:
        plain = line.isascii()
        found = match((line if plain else line.encode().decode("latin-1")) + padding)  # Widths count bytes.
        if found is None or (len(line) < len(padding) and _stops_inside_a_value(found.groups())):
            return [line]
        if plain:
            return list(map(str.strip, found.groups()))
        return [cell.encode("latin-1").decode(errors="replace").strip() for cell in found.groups()]

    return split


def _stops_inside_a_value(cells: Sequence[str]) -> bool:
    """A complete value touches one edge of its column. A cut 12:30:00 would be misread as minutes."""
    last = next(filter(str.strip, reversed(cells)), "")
    return last.startswith(" ") and last.endswith(" ")
