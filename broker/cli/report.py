"""`report`: use and cost, failures and right-sizing, from the broker's history or from sacct."""

import gc
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from datetime import UTC, date, datetime
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

from broker.cli.common import (
    BAD_USAGE,
    DEFAULT_CONFIG,
    ConfigOption,
    JsonOption,
    fail,
    load,
    safe,
    say,
)

if TYPE_CHECKING:
    from broker.accounting.jobs import Job
    from broker.accounting.sheets import Sheet
    from broker.config.effective import Config

app = typer.Typer()


def _text(name: str, metavar: str, help_text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help_text)


def _day(help_text: str) -> Any:
    return typer.Option(formats=["%Y-%m-%d"], metavar="YYYY-MM-DD", help=help_text)


@app.command()
def report(
    by: Annotated[
        list[str] | None,
        _text("--by", "KEYS", "Group by client, entry, account or day; several with commas."),
    ] = None,
    since: Annotated[datetime | None, _day("The first day of submission.")] = None,
    until: Annotated[datetime | None, _day("The last day of submission.")] = None,
    failures: Annotated[
        bool, typer.Option("--failures", help="Count failures by entry, client, message and node.")
    ] = False,
    right_size: Annotated[
        bool,
        typer.Option("--right-size", help="Find the wall time and memory that the jobs of --sacct need."),
    ] = False,
    share: Annotated[
        str | None, _text("--share", "PERCENT", "Of completed jobs, for --right-size to cover. [default: 95]")
    ] = None,
    sacct: Annotated[
        Path | None, _text("--sacct", "FILE", "Read sacct's output, not the history; - is standard input.")
    ] = None,
    delimiter: Annotated[str | None, _text("--delimiter", "D", "Of a sacct file with no header.")] = None,
    columns: Annotated[str | None, _text("--columns", "A,B", "Of a sacct file with no header.")] = None,
    cluster: Annotated[
        str, _text("--cluster", "NAME", "For prices, if the file has no Cluster column.")
    ] = "",
    as_json: JsonOption = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    html: Annotated[Path | None, _text("--html", "FILE", "Write one page with plots.")] = None,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Show what pilots or a cluster's jobs used and cost."""
    from broker.accounting import report as reports
    from broker.accounting.sacct.layout import SacctError
    from broker.accounting.sacct.reader import SacctFile

    if as_json + as_csv + bool(html) > 1:
        fail("Choose one of --json, --csv and --html.", BAD_USAGE)
    if failures and right_size:
        fail("Choose one of --failures and --right-size.", BAD_USAGE)
    if sacct is None and (right_size or delimiter or columns or cluster):
        fail("--right-size, --delimiter, --columns and --cluster need --sacct FILE.", BAD_USAGE)
    if delimiter == "":
        fail("--delimiter is empty: for fixed width, give ' '.", BAD_USAGE)
    if share and not right_size:
        fail("--share needs --right-size.", BAD_USAGE)
    if since and until and since > until:
        fail("--since is after --until.", BAD_USAGE)
    if html and sacct and html.resolve() == sacct.resolve():
        fail("--html would overwrite the file of --sacct.", BAD_USAGE)
    options = reports.Options(
        kind="failures" if failures else "sizing" if right_size else "use",
        by=_groupings(by),
        since=since and since.date(),
        until=until and until.date(),
        share=_share(share or "95"),
        plots=html is not None,
    )
    # Jobs form no cycles, and looking for some would take a fifth of the time.
    gc.set_threshold(200_000)

    if sacct is None:
        settings = load(config)
        source = f"The pilots of {settings.broker.name}"
        sheet = reports.of_jobs(_history(settings, options.since, options.until), options)
    else:
        pricing = load(config).pricing if config != DEFAULT_CONFIG or config.exists() else None
        source = "Standard input" if str(sacct) == "-" else str(sacct)
        try:
            with _open(sacct) as stream:
                file = SacctFile(
                    chain.from_iterable(_with_progress(stream)),
                    delimiter=delimiter and delimiter.replace("\\t", "\t"),
                    columns=columns.strip(", ").split(",") if columns else None,
                    pricing=pricing,
                    cluster=cluster,
                    memory=right_size,
                )
                sheet = reports.of_sacct(file, options)
        except SacctError as error:
            fail(f"{source}: {error}.")

    if html:
        html.write_text(sheet.page(source), encoding="utf-8", errors="replace")
        say(f"Wrote {html}.")
    elif as_json:
        print(sheet.json())
    elif as_csv:
        sheet.write_csv(sys.stdout)
    else:
        _print_table(sheet)
    for note in sheet.notes:
        say(note, err=True)


def _groupings(by: list[str] | None) -> list[str] | None:
    from broker.accounting.totals import GROUPINGS

    names = list(
        dict.fromkeys(name.strip().lower() for name in ",".join(by or ()).split(",") if name.strip())
    )
    for name in names:
        if name not in GROUPINGS:
            fail(f"Cannot group by {name!r}: use {', '.join(GROUPINGS)}.", BAD_USAGE)
    return names or None


def _share(text: str) -> Decimal:
    match = re.fullmatch(r"(\d{1,3}(?:\.\d+)?) *%?", text.strip())
    # 0.95 might mean 95%, and nobody sizes pilots for under one job in a hundred.
    if match is None or not 1 < Decimal(match[1]) <= 100:
        fail(f"--share is a percentage above 1 and up to 100, such as 95, not {text!r}.", BAD_USAGE)
    return Decimal(match[1]) / 100


def _history(config: "Config", since: date | None, until: date | None) -> Iterator["Job"]:
    from broker.accounting.jobs import as_job
    from broker.store.database import StoreError, locate
    from broker.store.history import read_pilots

    def midnight(day: date) -> float:
        return datetime(day.year, day.month, day.day, tzinfo=UTC).timestamp()

    path, now = locate(config.broker), time.time()
    if isinstance(path, Path) and not path.exists():
        fail(f"There is no history at {path}: the daemon has not run yet. To read Slurm's, use --sacct FILE.")
    try:
        for pilot in read_pilots(path, midnight(since or date.min), midnight(until or date.max) + 86400):
            job = as_job(pilot, now)
            yield job._replace(entry=config.renames[job.entry]) if job.entry in config.renames else job
    except StoreError as error:
        fail(f"The history cannot be read: {error}.")


def _open(path: Path) -> TextIO:
    return open(0 if str(path) == "-" else path, encoding="utf-8-sig", errors="replace")  # noqa: PTH123


def _with_progress(file: TextIO) -> Iterable[list[str]]:
    """The file's lines, in blocks. A terminal is told often how far the read is, and a log rarely."""
    terminal, size, done = sys.stderr.isatty(), os.fstat(file.fileno()).st_size, 0
    pause = 0.5 if terminal else 5
    due = time.monotonic() + pause
    while lines := file.readlines(1 << 16):
        done += len(lines)
        if time.monotonic() > due:
            due = time.monotonic() + pause
            part = f" ({file.buffer.tell() / size:.0%})" if size and file.seekable() else ""
            print(f"Read {done:,} lines{part}", end="\r" if terminal else "\n", file=sys.stderr, flush=True)
        yield lines
    if terminal:
        print("\x1b[K", end="", file=sys.stderr, flush=True)


def _print_table(sheet: "Sheet") -> None:
    """Not fitted to the terminal, which would break figures in two."""
    rows = [list(map(safe, row)) for row in sheet.table()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = ["<" if at < sheet.text_columns else ">" for at in range(len(widths))]
    say(sheet.title)
    for row in rows:
        print("  ".join(map("{:{}{}}".format, row, aligns, widths)))
