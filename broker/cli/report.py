"""`report`: use and cost, failures and right-sizing, from the broker's history or from sacct."""

import gc
import os
import re
import sys
import time
from collections.abc import Iterable
from datetime import UTC, datetime, tzinfo
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from broker.cli import common
from broker.cli.common import DEFAULT_CONFIG, bad_usage, fail, failing_on, option, safe, say, seconds_of
from broker.config.errors import ConfigError

if TYPE_CHECKING:
    from broker.accounting.periods import Period
    from broker.config.effective import Config

app = typer.Typer()

_DAY = ["%Y-%m-%d"]


@app.command()
def report(
    by: Annotated[
        list[str] | None, option("--by KEY,...", "Group by client, entry, site, node, account, day or month.")
    ] = None,
    since: Annotated[
        datetime | None, option("--since YYYY-MM-DD", "First day to count.", formats=_DAY)
    ] = None,
    until: Annotated[
        datetime | None, option("--until YYYY-MM-DD", "Last day to count.", formats=_DAY)
    ] = None,
    within: Annotated[str | None, option("--within DURATION", "Count only this long back from now.")] = None,
    failures: Annotated[
        bool, option("--failures", "Count failures by entry, client, message and node.")
    ] = False,
    right_size: Annotated[
        bool, option("--right-size", "Find the wall time and memory that the jobs of --sacct need.")
    ] = False,
    share: Annotated[
        str | None, option("--share PERCENT", "The completed jobs for --right-size to fit. Default: 95.")
    ] = None,
    sacct: Annotated[Path | None, option("--sacct FILE", "Report on sacct's output; - is stdin.")] = None,
    delimiter: Annotated[str | None, option("--delimiter D", "For a sacct file with no header.")] = None,
    columns: Annotated[str | None, option("--columns A,B", "For a sacct file with no header.")] = None,
    cluster: Annotated[str, option("--cluster NAME", "For prices, if sacct has no Cluster.")] = "",
    as_json: common.JsonOption = False,
    as_csv: Annotated[bool, option("--csv", "Print CSV.")] = False,
    html: Annotated[Path | None, option("--html FILE", "Write one page with plots.")] = None,
    config: common.ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Show what pilots or a cluster's jobs used, cost and achieved. Hours count when they ran."""
    from broker.accounting import report as reports
    from broker.accounting.sacct.layout import SacctError
    from broker.accounting.sacct.reader import SacctFile

    if as_json + as_csv + bool(html) > 1:
        bad_usage("Choose one of --json, --csv and --html.")
    if failures and right_size:
        bad_usage("Choose one of --failures and --right-size.")
    if sacct is None and (right_size or delimiter or columns or cluster):
        bad_usage("--right-size, --delimiter, --columns and --cluster need --sacct FILE.")
    if delimiter == "":
        bad_usage("--delimiter is empty: for fixed width, give ' '.")
    if share and not right_size:
        bad_usage("--share needs --right-size.")
    if html and sacct and html.resolve() == sacct.resolve():
        bad_usage("--html would overwrite the file of --sacct.")
    options = reports.Options(
        kind="failures" if failures else "sizing" if right_size else "use",
        by=_groupings(by),
        period=_period(since, until, within, None if sacct else UTC),  # sacct writes local times.
        share=_share(share or "95"),
        plots=html is not None,
    )
    # Jobs form no cycles, and looking for some would take a fifth of the time.
    gc.set_threshold(200_000)

    if sacct is None:
        from broker.daemon import StoreError, history

        settings = _settings(config)
        source = f"The pilots of {settings.broker.name}"
        with failing_on(StoreError):
            sheet = history.report(settings, options)
    else:
        own = _settings(config) if config != DEFAULT_CONFIG or config.exists() else None
        source = "Standard input" if str(sacct) == "-" else str(sacct)
        try:
            with _open(sacct) as stream:
                file = SacctFile(
                    chain.from_iterable(_with_progress(stream)),
                    delimiter=delimiter and delimiter.replace("\\t", "\t"),
                    columns=columns.strip(", ").split(",") if columns else None,
                    pricing=own.pricing if own else None,
                    broker=own.broker.name if own else None,
                    cluster=cluster,
                    memory=right_size,
                    dated=options.dated,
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
        for index, (title, table) in enumerate(sheet.tables().items()):
            say("\n" * bool(index) + title)
            _print_table(table, len(sheet.keys) or 1)
    for note in sheet.notes:
        say(note, err=True)


def _settings(path: Path) -> "Config":
    """A report submits nothing, so it skips the slow check of every entry's submission."""
    from broker.parts import load_unchecked

    with failing_on(ConfigError, common.BAD_USAGE):
        if (draft := load_unchecked(path)).problems:
            raise ConfigError(draft.problems)
    return draft.config


def _period(
    since: datetime | None, until: datetime | None, within: str | None, zone: tzinfo | None
) -> "Period":
    from broker.accounting.periods import Period, next_day

    if within is None:
        if since and until and since > until:
            bad_usage("--since is after --until.")
        return Period(since or datetime.min, next_day(until) if until else datetime.max)
    if since or until:
        bad_usage("Choose --within, or --since and --until.")
    if not (seconds := seconds_of("--within", within)):
        bad_usage("--within must be longer than zero, such as 24h.")
    start = int(time.time() - seconds)
    return Period(datetime.fromtimestamp(start, zone).replace(tzinfo=None)) if start > 0 else Period()


def _groupings(by: list[str] | None) -> list[str]:
    from broker.accounting.totals import GROUPINGS

    names = [name.strip().lower() for name in ",".join(by or ()).split(",") if name.strip()]
    for name in names:
        if name not in GROUPINGS:
            bad_usage(f"Cannot group by {name!r}: use {', '.join(GROUPINGS)}.")
    return list(dict.fromkeys(names))


def _share(text: str) -> Decimal:
    match = re.fullmatch(r"(\d{1,3}(?:\.\d+)?) *%?", text.strip())
    # 0.95 might mean 95%, and nobody sizes pilots for under one job in a hundred.
    if match is None or not 1 < Decimal(match[1]) <= 100:
        bad_usage(f"--share is a percentage above 1 and up to 100, such as 95, not {text!r}.")
    return Decimal(match[1]) / 100


def _open(path: Path) -> TextIO:
    return open(0 if str(path) == "-" else path, encoding="utf-8-sig", errors="replace")  # noqa: PTH123


def _with_progress(file: TextIO) -> Iterable[list[str]]:
    """The file's lines, in blocks. Prints progress: often on a terminal, rarely in a log."""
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


def _print_table(table: list[list[str]], text_columns: int) -> None:
    """Not fitted to the terminal, which would break figures in two."""
    rows = [list(map(safe, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = ["<" if at < text_columns else ">" for at in range(len(widths))]
    for row in rows:
        print("  ".join(map("{:{}{}}".format, row, aligns, widths)))
