"""What every command shares: options, errors, and output that is safe for a terminal."""

import json
import re
import shlex
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from broker.config.errors import ConfigError, nearest
from broker.model.units import parse_duration

if TYPE_CHECKING:
    from broker.config.effective import Config

FAILED = 1
BAD_USAGE = 2
_MOST_WRAPPED = 200
DEFAULT_CONFIG = Path("/etc/pilot-broker/broker.toml")


def option(usage: str, text: str, **more: Any) -> Any:
    """`usage` is as in "--dry-run", "--for DURATION" or "--end/--until TIME"."""
    names, _, value = usage.partition(" ")
    return typer.Option(*names.split("/"), metavar=value or None, help=text, **more)


def argument(name: str, text: str, **more: Any) -> Any:
    return typer.Argument(metavar=name, help=text, show_default=False, **more)


ConfigOption = Annotated[
    Path, option("--config FILE", "The configuration file.", envvar="PILOT_BROKER_CONFIG", readable=False)
]
JsonOption = Annotated[bool, option("--json", "Print JSON.")]

# Control characters, those that reorder text, and bytes that were not UTF-8.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(value: object) -> str:
    """One line, with control characters escaped."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(value))


def say(text: str = "", *, err: bool = False) -> None:
    """Print text that may hold a site's or a user's words. Line breaks and tabs stay."""
    lines = ("\t".join(map(safe, line.split("\t"))) for line in text.split("\n"))
    print("\n".join(lines), file=sys.stderr if err else sys.stdout)


def fail(message: str, code: int = FAILED) -> NoReturn:
    say(message, err=True)
    raise typer.Exit(code)


def bad_usage(message: str) -> NoReturn:
    fail(message, BAD_USAGE)


@contextmanager
def failing_on(kind: type[Exception], code: int = FAILED, prefix: str = "") -> Iterator[None]:
    try:
        yield
    except kind as error:
        fail(f"{prefix}{error}", code)


def config_option(config: Path) -> str:
    """For the end of a command that is printed for the operator to run."""
    return "" if config == DEFAULT_CONFIG else f" --config {shlex.quote(str(config))}"


def seconds_of(name: str, duration: str) -> float:
    with failing_on(ValueError, BAD_USAGE, f"{name}: "):
        return parse_duration(duration)


def chosen(what: str, name: str | None, names: Collection[str]) -> str:
    """The name, or the first one if none is given. Ends the command if there is no such name."""
    if name is None and names:
        return next(iter(names))
    if name is None or name not in names:
        bad_usage(f'There is no {what} called "{name}"; {nearest(name or "", names)}')
    return name


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2, default=str))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Numbers are aligned to the right. Nothing is cut off, and in a pipe nothing is wrapped."""
    from rich.cells import cell_len

    rows = list(rows)
    right = [all(isinstance(row[n], int | float | None) for row in rows) for n in range(len(headers))]
    lines = [["-" if cell is None else safe(cell) for cell in row] for row in (headers, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    room = shutil.get_terminal_size().columns
    # rich takes a second for a thousand rows, so the terminal itself wraps a long table.
    if sys.stdout.isatty() and sum(widths) + 2 * (len(widths) - 1) > room and len(rows) <= _MOST_WRAPPED:
        _print_wrapped(lines, right, room)
        return
    for line in lines:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        cells = (gap + cell if end else cell + gap for cell, gap, end in zip(line, gaps, right, strict=True))
        print("  ".join(cells).rstrip())


def _print_wrapped(lines: Sequence[Sequence[str]], right: Sequence[bool], width: int) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for header, numeric in zip(lines[0], right, strict=True):
        table.add_column(Text(header), justify="right" if numeric else "left", overflow="fold")
    for line in lines[1:]:
        table.add_row(*map(Text, line))
    console = Console(width=width)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def load(path: Path) -> "Config":
    """Ends the command if the configuration has errors."""
    from broker.parts import load_config

    with failing_on(ConfigError, BAD_USAGE):
        return load_config(path)
