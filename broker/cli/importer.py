"""`import glideinwms`: a factory's XML as the broker's configuration."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from broker.cli.common import JsonOption, argument, bad_usage, fail, option, print_json, safe, say
from broker.config.errors import ConfigError

_NAMED = 3  # Of the entries that a note is about; --json has them all.

app = typer.Typer()
_group = typer.Typer(no_args_is_help=True, help="Translate another factory's configuration.")
app.add_typer(_group, name="import")


@_group.command()
def glideinwms(
    files: Annotated[
        list[Path], argument("FILE...", "XML files or folders; a main file brings its config.d.")
    ],
    output: Annotated[Path, option("--output DIR", "Where to write broker.toml and entries.d.")],
    force: Annotated[bool, option("--force", "Replace the files of an earlier import.")] = False,
    schedd: Annotated[str | None, option("--schedd NAME", "Use this schedd for every entry.")] = None,
    name: Annotated[str | None, option("--name NAME", "The broker's name. Default: factory_name.")] = None,
    work_dir: Annotated[Path | None, option("--work-dir DIR", "The factory's work directory.")] = None,
    downtimes: Annotated[Path | None, option("--downtimes FILE", "Default: the work directory's.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Write a GlideinWMS Factory's configuration as TOML, and say what was not carried over."""
    from broker.config.saving import save
    from broker.glideinwms.importer.convert import MAIN_FILE, convert
    from broker.glideinwms.importer.xml import BadInput
    from broker.parts import load_config

    try:
        imported = convert(files, name, schedd, work_dir, downtimes)
    except BadInput as error:
        bad_usage(f"{safe(error)}.")
    if not force and (taken := [output / name for name in imported.files if (output / name).exists()]):
        fail(f"{taken[-1]} exists, so nothing was written. Give --force to replace it.")
    # So that a run from cron never replaces a configuration that loads by one that does not.
    with tempfile.TemporaryDirectory() as folder:
        save({Path(folder, k): v for k, v in imported.files.items()}, Path(folder, MAIN_FILE))
        try:
            load_config(Path(folder, MAIN_FILE))
        except ConfigError as error:
            problems = str(error).replace(f"{folder}/", "")
            bad_usage(f"The XML has values that the broker cannot use, so nothing was written.\n{problems}")
    save({output / k: v for k, v in imported.files.items()}, output / MAIN_FILE)
    if as_json:
        notes = [{"text": text, "about": about} for text, about in imported.notes.items()]
        print_json({"config": output / MAIN_FILE, **imported.counts, "notes": notes})
    else:
        _summarize(output / MAIN_FILE, imported.counts, imported.notes)


def _summarize(path: Path, counts: Mapping[str, int], notes: Mapping[str, list[str]]) -> None:
    summary = "Entries: {entries} ({enabled} enabled). Groups: {groups}. Downtimes: {downtimes}."
    say(f"Wrote {path}. {summary.format_map(counts)}")
    if notes:
        say("\nNot carried over, or to check:")
    for text, about in notes.items():
        more = f" and {len(about) - _NAMED} more" if len(about) > _NAMED else ""
        say(safe(f"- {text}" + (f" ({', '.join(about[:_NAMED])}{more})." if about else ".")))
