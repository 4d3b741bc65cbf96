"""Lays a translated factory out as files. Each entry has all its values, so that none depends on another."""

import os
import re
import tomllib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import tomlkit

from broker.config.editing import with_value
from broker.config.merging import nested
from broker.glideinwms.importer import toml
from broker.glideinwms.importer.convert import Translation, as_name
from broker.glideinwms.importer.earlier import KEPT_FILE, LOCAL_FILES, Earlier, with_header
from broker.glideinwms.importer.entries import STALE_AGE, TEMPLATE, NewEntry, Settings
from broker.glideinwms.importer.shape import exact_duration

_KEPT_HEADER = """
    Your settings from the files of an earlier import, and the values that your own entries took from its
    [defaults]. No import removes anything here. When you delete one of those entries, delete it here too.
"""


def file_of(entry: NewEntry, main: Path) -> Path:
    name = re.sub(r"[^\w.-]", "_", entry.file.stem).lstrip(".") + ".toml"
    return main.parent / "entries.d" / (f"_{name}" if name == KEPT_FILE else name)


def lay_out(factory: Translation, earlier: Earlier) -> tuple[dict[Path, str], dict[str, int]]:
    """Each file's text, the main file last; and how many entries, groups and downtimes there are."""
    main, entries = earlier.main, [factory.entries[name] for name in sorted(factory.entries)]
    groups = _group_by_gatekeeper(entries, earlier.groups_in_use())
    texts: dict[Path, str] = defaultdict(str)
    for entry in entries:
        texts[file_of(entry, main)] += toml.table(("entries", entry.name), entry.settings, entry.comments)
    kept = {path: _kept(path, settings) for path, settings in earlier.to_keep(factory.backends).items()}
    include = [*sorted(os.path.relpath(path, main.parent) for path in texts), *earlier.patterns["include"]]
    overlay = [*(os.path.relpath(path, main.parent) for path in kept), *earlier.patterns["overlay"]]
    lists: Settings = {("include",): include, ("overlay",): list(dict.fromkeys([*overlay, LOCAL_FILES]))}
    periods = factory.downtimes(factory.entries)
    parts = [
        toml.comment([f"Put your own settings in {LOCAL_FILES}, which no import touches."]),
        toml.table(("broker",), factory.broker | lists, factory.comments),
        toml.table(("glideinwms",), factory.glideinwms),
        *(toml.table(("backends", key), settings) for key, settings in factory.backends.items()),
        toml.table(("templates", TEMPLATE), {("idle_lifetime",): exact_duration(STALE_AGE)}),
        *("\n" + tomlkit.dumps({"downtimes": [period]}) for period in periods),
        *(toml.table(("groups", key), {}, [text]) for key, text in groups.items()),
    ]
    texts[main] = "".join(parts)
    enabled = sum(entry.enabled for entry in entries)
    counts = {"entries": len(entries), "enabled": enabled, "groups": len(groups), "downtimes": len(periods)}
    return kept | {path: with_header(text) for path, text in texts.items()}, counts


def _kept(path: Path, settings: Settings) -> str:
    if not path.exists():
        return f"{toml.comment([_KEPT_HEADER])}\n{tomlkit.dumps(nested(settings))}"
    text = path.read_text(encoding="utf-8-sig")
    for key, value in settings.items():
        if key == ("demand",) and isinstance(value, list):
            there = tomllib.loads(text).get("demand", ())  # From an import that was killed.
            text += "".join("\n" + tomlkit.dumps({"demand": [each]}) for each in value if each not in there)
        else:
            text = with_value(path, text, key, value)
    return text


def _group_by_gatekeeper(entries: list[NewEntry], in_use: Mapping[str, str | None]) -> dict[str, str]:
    """A group for each gatekeeper that enabled entries share, with its comment. One in use stays as it is."""
    users: dict[str, list[tuple[NewEntry, tuple[str, ...]]]] = defaultdict(list)
    for entry in entries:
        for table, gatekeeper in entry.gatekeepers.items():
            users[gatekeeper].append((entry, table))
            entry.settings.pop((*table, "groups"), None)
    groups = dict.fromkeys(in_use, "No imported entry is in this group, but a file of yours names it.")
    names = {gatekeeper: name for name, gatekeeper in in_use.items()}
    for gatekeeper, members in sorted(users.items()):
        count = len({entry.name for entry, _ in members if entry.enabled})
        if name := names.get(gatekeeper) or (count > 1 and _new_name(gatekeeper, groups)):
            groups[name] = f"The entries at {gatekeeper}. `limits` in an overlay cap their sum."
            for entry, table in members:
                entry.settings[*table, "groups"] = [name]
    return dict(sorted(groups.items()))


def _new_name(gatekeeper: str, taken: Mapping[str, str]) -> str:
    host = name = as_name(gatekeeper.partition(" ")[0].rpartition("://")[2])
    number = sum(other.startswith(host) for other in taken)
    while name in taken:
        number += 1
        name = f"{host}-{number}"
    return name
