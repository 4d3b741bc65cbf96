"""Finds the tables of overlays that lie over nothing: their name is misspelt, or an import has dropped it.

They are warnings, not errors, so that one entry that has gone does not keep the daemon from starting.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from difflib import get_close_matches

from broker.config.document import Raw
from broker.config.errors import Problem
from broker.config.files import Files, RawTable
from broker.config.merging import has, leaves
from broker.config.validation import Origin, names_in, tables_in

_MOST_HINTS = 10  # Finding the nearest of hundreds of names is slow.


def take_out_strays(files: Files) -> list[Problem]:
    """Only `backend` adds an entry or a sub-entry. Else `[defaults]` could make one of a stray limit."""
    entries, found = files.named["entries"], list[Problem]()
    laid = {name: table for name, table in entries.items() if table.origin.file in files.overlays}
    strays = {name: entries.pop(name) for name, table in laid.items() if not _definitions(table, files)}
    for number, (name, table) in enumerate(strays.items()):
        found += _ignored(table.origin, "entry", name, entries if number < _MOST_HINTS else ())
    for name in (name for name in laid if name not in strays):
        raw, origin = table = entries[name]
        layers = [*_definitions(table, files), *(below.raw for below in files.layers_below(raw).values())]
        known = {sub for layer in layers for sub in tables_in(layer, "sub_entries")} or {"default"}
        for sub, own in tables_in(raw, "sub_entries").items():
            if sub not in known and "backend" not in own:
                found += _ignored(origin.at("sub_entries", sub), "sub-entry", sub, known)
                raw = raw | {"sub_entries": {key: v for key, v in raw["sub_entries"].items() if key != sub}}
        entries[name] = RawTable(raw, origin)
    return [*found, *_unused(files, "templates", "use"), *_unused(files, "groups", "groups"), *_masked(files)]


def _definitions(table: RawTable, files: Files) -> list[Raw]:
    """The first part of an entry's table that would make the entry, if any does."""
    for file, raw in table.origin.parts:
        layers = [raw, *(below.raw for name, below in files.layers_below(raw).items() if name != "defaults")]
        layers += [sub for layer in layers for sub in tables_in(layer, "sub_entries").values()]
        if file not in files.overlays or any("backend" in layer for layer in layers):
            return [raw]
    return []


def _ignored(origin: Origin, word: str, name: str, known: Collection[str]) -> list[Problem]:
    text = f"is ignored, as no file defines this {word}{_similar(name, known)}"
    fix = f"Correct or delete the table; to add the {word}, give its backend in it"
    return [Problem(file, origin.key, f"{text}. {fix}") for file, _ in origin.parts]


def _unused(files: Files, kind: str, key: str) -> Iterator[Problem]:
    tables = files.named[kind]
    if added := {name: t.origin for name, t in tables.items() if t.origin.parts[0][0] in files.overlays}:
        every = (*files.single.values(), *files.named["templates"].values(), *files.named["entries"].values())
        layers = [layer for raw, _ in every for layer in (raw, *tables_in(raw, "sub_entries").values())]
        used = {name for layer in layers for name in names_in(layer, key)}
        for name, origin in added.items():
            if name not in used:
                yield origin.problem(f"has no effect, as no entry has it in `{key}`{_similar(name, used)}")


def _masked(files: Files) -> Iterator[Problem]:
    """An import gives each entry its own limits, so one in `[defaults]` or a template may well reach none."""
    laid: dict[str, RawTable] = {}
    above: dict[str, list[list[Raw]]] = defaultdict(list)  # For each entry that has the layer.
    for own, _ in files.named["entries"].values():
        layers = files.layers_below(own)
        raws = [*(table.raw for table in layers.values()), own]
        for position, (name, table) in enumerate(layers.items(), start=1):
            if table.origin.file in files.overlays:
                laid[name] = table
                above[name].append(raws[position:])
    for name, (raw, origin) in laid.items():
        for key, _ in leaves(raw):
            is_masked = all(any(has(each, key) for each in raws) for raws in above[name])
            if is_masked and origin.at(*key).file in files.overlays:
                text = "has no effect, as every entry has a value of its own or from a later template"
                yield origin.at(*key).problem(text)


def _similar(name: str, known: Collection[str]) -> str:
    names = {each.lower(): each for each in known}
    return "".join(
        f' (the nearest is "{names[each]}")' for each in get_close_matches(name[:128].lower(), names, 1)
    )
