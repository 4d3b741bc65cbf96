"""`import glideinwms`: a factory's XML as the broker's configuration."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from broker.cli.common import JsonOption, argument, bad_usage, fail, option, print_json, safe, say
from broker.config.errors import ConfigError
from broker.model.text import listed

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
    from broker.config.describe import changes
    from broker.config.saving import locked
    from broker.glideinwms.importer.convert import convert
    from broker.glideinwms.importer.earlier import KEPT_FILE
    from broker.glideinwms.importer.layout import file_of
    from broker.glideinwms.importer.update import prepare
    from broker.glideinwms.importer.xml import BadInput
    from broker.parts import load_checked, load_unchecked

    main, differences = output.absolute() / "broker.toml", {}
    try:
        factory = convert(files, name, schedd, work_dir, downtimes)
        with locked(main.parent):
            targets = (main, *(file_of(entry, main) for entry in factory.entries.values()))
            if not force and (taken := next(filter(Path.exists, targets), None)):
                fail(f"{taken} exists, so nothing was written. Give --force to replace it.")
            update = prepare(factory, main, load_checked)
            if update.edited:
                with suppress(ConfigError):
                    differences = changes(load_unchecked(main).config, update.draft.config)
            copies = update.apply()
    except BadInput as error:
        bad_usage(f"{error}.")
    except ConfigError as error:
        bad_usage(f"The configuration would not be valid, so nothing was written.\n{error}")
    report = {
        "config": main,
        **update.counts,
        "left_out": [each._asdict() for each in update.left_out],
        "removed": update.removed,
        "warnings": list(map(str, update.draft.config.warnings)),
        "copies": copies,
        "kept_in": [path for path in update.texts if path.name == KEPT_FILE],
        "changes": differences,
        "notes": [{"text": text, "about": list(about)} for text, about in factory.notes.found.items()],
    }
    (print_json if as_json else _summarize)(report)
    # Cron mails this. A failing status would keep the other entries from the `reload` that follows.
    if failed := [each.name for each in update.left_out if each.enabled]:
        sys.stdout.flush()
        say(safe(f"Enabled entries that could not be imported: {listed(failed)}."), err=True)


def _summarize(report: Mapping[str, Any]) -> None:
    """What needs the operator comes first."""
    disabled: dict[str, list[str]] = {}
    for each in report["left_out"]:
        if each["kept"]:
            state = "as it was" if each["enabled"] else "but disabled"
            say(safe(f"KEPT {each['name']} {state}: {each['reason']}."))
        elif each["enabled"]:
            say(safe(f"LEFT OUT {each['name']}: {each['reason']}."))
        else:
            disabled.setdefault(f"A disabled entry is left out: {each['reason']}", []).append(each["name"])
    for warning in report["warnings"]:
        say(f"WARNING {warning}")
    if report["removed"]:
        say(f"Removed, as the XML no longer has them: {', '.join(report['removed'])}.")
    summary = (
        "Wrote {config}. Entries: {entries} ({enabled} enabled). Groups: {groups}. Downtimes: {downtimes}."
    )
    say(summary.format_map(report))
    if report["copies"]:
        say(f"\nThe files that this replaces may have been edited. They are now in {report['copies']}.")
        for path in report["kept_in"]:
            say(f"What was yours, or what your entries took from [defaults], is now in {path}.")
    if report["changes"]:
        say("These values change. To keep one, set it in local.d:")
    for scope, lines in report["changes"].items():
        say("\n  ".join([scope, *map(safe, lines)]))
    if notes := {each["text"]: each["about"] for each in report["notes"]} | disabled:
        say("\nNot carried over, or to check:")
    for text, about in notes.items():
        say(safe(f"- {text} ({listed(about)})." if about else f"- {text}."))
