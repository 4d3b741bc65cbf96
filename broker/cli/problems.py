"""Prints the problems of a status."""

import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Sequence

from broker.cli.common import safe, say
from broker.cli.remote import Json

_FAULTS = ("error", "warning")
_INDENT = "    "
_MOST_LINES = 4  # For one problem on a terminal's first screen.
_LONGEST_LINE = 400  # In a pipe, where each problem is one line.
_ROOM_FOR_NAMES = 40


def print_all(reply: Json) -> None:
    for each in reply["problems"]:
        say("\n".join(_lines(each, reply)))


def print_worst(reply: Json, room: int) -> None:
    """In at most `room` lines. Each kind of problem gets its turn before any gets a second."""
    problems, seen = reply["problems"], Counter[tuple[str, str]]()
    firsts, others = [], []
    for index, each in enumerate(problems):
        if turn := seen[kind := (each["level"], each["code"])]:
            others.append((each["level"] not in _FAULTS, turn, index))
        else:
            firsts.append(index)
        seen[kind] += 1
    room -= bool(others) or len(firsts) > room  # For the count of the rest.
    shown: dict[int, list[str]] = {}
    # The first of each kind grow together, a line at a time. The others get what is left.
    wishes = [(index, height) for height in range(1, _MOST_LINES + 1) for index in firsts]
    for index, height in [*wishes, *((index, _MOST_LINES) for *_, index in sorted(others))]:
        lines = _lines(problems[index], reply, height)
        if (room := room - len(lines) + len(shown.get(index, ()))) < 0:
            break
        shown[index] = lines
    for index in sorted(shown):
        say("\n".join(shown[index]))
    if rest := Counter(each["level"] for index, each in enumerate(problems) if index not in shown):
        levels = ", ".join(f"{count} {level}" for level, count in rest.items())
        say(f"{rest.total()} more ({levels}): see --problems")


def first_few(names: Sequence[str]) -> str:
    count = next((n for n in (3, 2) if len(", ".join(names[:n])) <= _ROOM_FOR_NAMES), 1)
    return ", ".join([*names[:count], *["..."] * (len(names) > count)])


def wrapped(line: str, indent: str = "") -> list[str]:
    """As on the screen. In a pipe nothing is wrapped."""
    if not sys.stdout.isatty():
        return [line]
    width = max(shutil.get_terminal_size().columns, 2 * len(indent) + 10)
    return textwrap.wrap(line, width, subsequent_indent=indent, break_on_hyphens=False)


def _lines(problem: Json, reply: Json, height: int | None = None) -> list[str]:
    """To fit a height, the text loses its middle: the cause may stand at either end."""
    head = (
        f"{problem['level']:8} {'!' if problem['level'] in _FAULTS else ' '} {safe(_where(problem, reply))}: "
    )
    text = safe(problem["text"])
    if height is None:
        return wrapped(head + text, _INDENT)
    for length in range(min(len(text), _LONGEST_LINE), 0, -10):
        shown = text if length == len(text) else f"{text[: length // 3]} ... {text[-2 * length // 3 :]}"
        if len(lines := wrapped(head + shown, _INDENT)) <= height:
            return lines
    return wrapped(head + text, _INDENT)[:height]


def _where(problem: Json, reply: Json) -> str:
    """With the entries, host and client, as far as the problem's own words do not give them."""
    where, entries, more = problem["where"], problem["entries"], []
    if where == f"{len(entries)} entries" or (len(entries) == 1 and entries[0] not in where.split("/")):
        more.append(first_few(entries))
    elif len(entries) > 1:
        more.append(f"{len(entries)} entries: {first_few(entries)}")
    for word, names in (("via", problem["hosts"]), ("for", problem["clients"] * (len(reply["clients"]) > 1))):
        if len(names) == 1 and names[0] not in where + problem["text"]:
            more.append(f"{word} {names[0]}")
    return f"{where} ({'; '.join(more)})" if more else str(where)
