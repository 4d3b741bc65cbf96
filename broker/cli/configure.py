"""`check`, `set`, `render` and `init`: the commands that work on the file, with no daemon."""

import json
import os
import shlex
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from broker.cli import common
from broker.cli.common import DEFAULT_CONFIG, ConfigOption, JsonOption, argument, bad_usage, fail, option, say
from broker.cli.service import DEPLOY
from broker.config.errors import ConfigError, Key, dotted, nearest

if TYPE_CHECKING:
    from broker.config.loader import Draft
    from broker.config.origins import Setting

app = typer.Typer()

_NEED_RESTART = [("broker", key) for key in ("name", "state_dir", "database")]
_STARTER_PILOT = """#!/bin/sh
# A harmless pilot to begin with: put the real one here.
echo "pilot $PILOT_JOB_ID is on $(uname -n)"
sleep 20
"""


@app.command()
def init(
    backend_type: Annotated[str, argument("TYPE", "The type of back end, such as htcondor or slurm.")],
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Write a first configuration, with a harmless pilot beside it. No file of yours is overwritten."""
    from importlib import resources

    from jinja2 import Template

    from broker.config.layers import Unavailable
    from broker.config.tables import BrokerSettings
    from broker.parts import backend_types

    name = common.chosen("type of back end", backend_type.lower(), backend_types())
    with common.failing_on(Unavailable, common.BAD_USAGE):
        backend = backend_types()[name]()
    installed = config.absolute().parent == DEFAULT_CONFIG.parent
    state_dir = BrokerSettings.model_fields["state_dir"].default if installed else "state"
    template = resources.files("broker.config").joinpath("starter.toml.jinja").read_text(encoding="utf-8")
    text = Template(template, trim_blocks=True).render(type=name, backend=backend, state_dir=state_dir)
    if installed:
        os.umask(0o022)  # The service's account reads what root writes here.
    try:
        config.parent.mkdir(parents=True, exist_ok=True)
        with config.open("w" if _is_as_packaged(config) else "x", encoding="utf-8") as file:
            file.write(text + "\n")
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}. Name another file with --config.")
    pilot = config.with_name("pilot.sh")
    with suppress(FileExistsError), pilot.open("x") as file:
        file.write(_STARTER_PILOT)
        pilot.chmod(0o755)
    say(f"Wrote {config}. Edit it, then run: pilot-broker check --live{common.config_option(config)}")


@app.command()
def check(
    keys: Annotated[
        list[str] | None, argument("KEY...", "An entry or a key whose values to show, with their origins.")
    ] = None,
    config: ConfigOption = DEFAULT_CONFIG,
    live: Annotated[bool, option("--live", "Also try files, credentials and back ends.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Validate the configuration. With --json, print it with every layer applied."""
    from broker.config.describe import effective
    from broker.config.origins import set_by_overlays
    from broker.parts import load_checked

    with common.failing_on(ConfigError, common.BAD_USAGE):
        draft = load_checked(config)
    settings = draft.config
    shown = [each for key in keys for each in _settings_at(draft, key)] if keys else set_by_overlays(draft)
    found = []
    if live:
        import asyncio

        from broker.daemon import silence_logs
        from broker.daemon.findings import findings

        silence_logs()
        found = asyncio.run(findings(settings))
    if as_json:
        origins = [each._asdict() | {"key": dotted(each.key)} for each in shown]
        more = {"origins": origins, "warnings": list(map(str, draft.config.warnings))}
        tried = {"findings": [asdict(each) for each in found]} if live else {}
        common.print_json(effective(settings) | more | tried)
    else:
        for setting in shown:
            say(f"{dotted(setting.key)} = {_text(setting.value)}  # {_source(setting, settings.path.parent)}")
        sub_entries = sum(len(entry.sub_entries) for entry in settings.entries.values())
        say(
            f"{settings.path} is valid. Back ends: {len(settings.backends)}, "
            f"entries: {len(settings.entries)}, sub-entries: {sub_entries}, "
            f"sources of demand: {len(settings.demand)}."
        )
        for warning in draft.config.warnings:
            say(f"WARNING {warning}")
        # Failures come last, where they stay on the screen.
        for each in sorted(found, key=lambda each: bool(each.problem)):
            say(f"FAILED  {each.subject}: {each.problem}" if each.problem else f"ok      {each.subject}")
            if each.fix:
                say(f"        {'fix' if each.problem else 'note'}: {each.fix}")
    if failed := sum(bool(each.problem) for each in found):
        sys.stdout.flush()
        fail(f"{failed} of {len(found)} tries failed.")


@app.command("set")
def set_values(
    settings: Annotated[list[str], argument("KEY=VALUE...", "Such as entries.north.limits.max_idle=50.")],
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Change settings in the configuration's files. The daemon takes them at its next reload."""
    from broker.config.editing import edited, home_of, parse_setting
    from broker.config.origins import settings_under
    from broker.config.saving import locked, save
    from broker.parts import load_checked, load_unchecked

    with common.failing_on(ValueError, common.BAD_USAGE):
        values = {key: value for text in settings for key, value in parse_setting(text).items()}
    main = config.absolute()
    with locked(main.parent):
        try:
            old = load_unchecked(main)  # The new value may be what mends it.
            texts = edited(old.files, main, values)
            new = load_checked(main, {**old.files.documents, **texts})
            touched = {key[:depth] for key in values for depth in range(1, len(key) + 1)}
            if in_vain := [warning for warning in new.config.warnings if warning.key in touched]:
                raise ConfigError(in_vain)
        except ConfigError as error:
            bad_usage(f"{error}\nNothing was changed.")
        save(texts, main)
    for key in values:
        before, after = (
            next((_text(each.value) for each in settings_under(draft, key)), "unset") for draft in (old, new)
        )
        say(f"{home_of(old.files, main, key)}: {dotted(key)}: {before} -> {after}")
    if not old.problems and any(key[0] in ("defaults", "templates") for key in values):
        changed = sum(entry != old.config.entries.get(name) for name, entry in new.config.entries.items())
        say(f"Entries that this changes: {changed} of {len(new.config.entries)}.")
    if not old.problems and old.config == new.config:
        say("That makes no difference: the value was in force already, or a later layer wins.")
    elif any(key[0] == "api" or key in _NEED_RESTART for key in values):
        say("Restart the daemon to apply it.")
    else:
        say(f"To apply it, run: pilot-broker reload{common.config_option(config)}")


@app.command()
def render(
    entry: Annotated[str, argument("ENTRY", "An entry's name.")],
    sub_entry: Annotated[str | None, option("--sub-entry S", "Default: the entry's first.")] = None,
    client: Annotated[str | None, option("--client C", "Default: any that the entry allows.")] = None,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """Print the submit description or command for one pilot."""
    from broker import parts
    from broker.config.effective import ANY_CLIENT
    from broker.model.pilots import Place

    settings = common.load(config)
    found = settings.entries[common.chosen("entry", settings.renames.get(entry, entry), settings.entries)]
    sub = found.sub_entries[common.chosen(f"sub-entry of {found.name}", sub_entry, found.sub_entries)]
    served = [name for name in found.allowed_clients or sub.launches if sub.launch(name)]
    if found.allowed_clients or ANY_CLIENT not in served:
        client = common.chosen(f"client with a pilot at {found.name}", client, served)
    place = Place(sub.backends[0], found.name, sub.name, client or parts.SAMPLE_CLIENT)
    backend = parts.make_backend(settings, place.backend)
    try:
        batch = parts.make_batch(settings, place, 1, parts.SAMPLE_BATCH_ID)
        if problems := backend.problems(batch):
            raise ValueError("; ".join(problems))
        rendered = backend.render(batch)
    except ValueError as error:
        bad_usage(f"This pilot cannot be sent: {error}")
    if as_json:
        common.print_json(rendered)
        return
    say(f"# {place.entry}/{place.sub_entry} for {place.client}, through {place.backend}")
    for part in rendered.values():
        if isinstance(part, Mapping) and any(isinstance(value, Mapping) for value in part.values()):
            common.print_json(part)
        elif isinstance(part, Mapping):
            say("\n".join(f"{key} = {value}" for key, value in part.items()))
        else:
            say(shlex.join(map(str, part)) if isinstance(part, list | tuple) else str(part))


def _is_as_packaged(config: Path) -> bool:
    return config.is_file() and config.read_bytes() == (DEPLOY / "broker.toml").read_bytes()


def _settings_at(draft: "Draft", text: str) -> list["Setting"]:
    from broker.config.editing import parse_key
    from broker.config.origins import settings_under

    with common.failing_on(ValueError, common.BAD_USAGE):
        key: Key = ("entries", text) if text in draft.config.entries else parse_key(text)
    for depth in range(len(key), -1, -1):
        if found := settings_under(draft, key[:depth]):
            break
    if depth < len(key):
        names = {str(each.key[depth]) for each in found if len(each.key) > depth}
        hint = nearest(str(key[depth]), names.union(() if depth else draft.config.entries))
        bad_usage(f"{dotted(key[: depth + 1])} is not set; {hint}")
    return found


def _text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _source(setting: "Setting", folder: Path) -> str:
    file = str(setting.file or "").removeprefix(f"{folder}/")
    return ", ".join(filter(None, (file, setting.layer)))
