"""The `pilot-broker` command. Each group of commands is a module with an `app` of its own."""

import gc
import io
import sys
from typing import Annotated

import typer

from broker.cli import (
    admin,
    advise,
    backup,
    bench,
    configure,
    controls,
    importer,
    pilots,
    report,
    run,
    service,
    simulate,
    status,
)
from broker.cli.common import FAILED, option, say

# A full collection walks every module and pilot, and finds few cycles; so let the collector run rarely.
GC_THRESHOLDS = (50_000, 20, 100)

app = typer.Typer(
    name="pilot-broker",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_DAILY = (run, configure, status, advise, controls, pilots, admin, report)
for module in (*_DAILY, backup, simulate, bench, importer, service):
    app.add_typer(module.app)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        say(f"pilot-broker {version('pilot-broker')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, option("--version", "Print the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Keep pilots queued at compute sites in step with demand, within limits."""


def main() -> None:
    gc.set_threshold(*GC_THRESHOLDS)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A site's words may not fit the locale.
    try:
        app(prog_name="pilot-broker")
    except OSError as error:
        say(f"{error.filename}: {error.strerror}." if error.filename else str(error), err=True)
        raise SystemExit(FAILED) from None
    finally:
        gc.freeze()  # The exit need not search every module and pilot for cycles.
