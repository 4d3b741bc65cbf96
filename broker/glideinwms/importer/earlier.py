"""What the output folder holds already: the files of an earlier import, and the operator's own."""

import glob
import hashlib
import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any

from broker.config.document import Raw
from broker.config.errors import ConfigError
from broker.config.files import FILE_LISTS, Listed, named_by, patterns_in, read_all, read_toml
from broker.config.merging import PROGRAMS, leaves, merged
from broker.config.validation import tables_in
from broker.glideinwms.importer.entries import TEMPLATE, NewEntry, Settings

LOCAL_FILES = "local.d/*.toml"
KEPT_FILE = "kept.toml"
_WRITTEN_BY = "# Written by `pilot-broker import glideinwms`."
# What the importer can write. Any other key in its files is an operator's.
_ENTRY_KEYS = re.compile(
    r"backend|selection|idle_lifetime|allowed_clients|(attributes|htcondor)/.*|limits/max_per_minute"
    r"|(client_|clients/.*/)?limits/max_(idle|total|held)"
    r"|pilot/(request|cpus|gpus|memory|walltime|whole_node|glideinwms/.*)"
    r"|(sub_entries/.*/)?(enabled|groups|htcondor/grid_resource)",
    re.DOTALL,
)
_MAIN_KEYS = re.compile(
    rf"broker/(name|interval|include|overlay)|glideinwms/.*|downtimes|templates/{TEMPLATE}/idle_lifetime"
)


def with_header(text: str) -> str:
    """The checksum tells the next import whether the file was edited."""
    checksum = hashlib.sha256(text.encode()).hexdigest()[:12]
    return f"{_WRITTEN_BY} The next import replaces this file. ({checksum})\n{text}"


def is_unedited(path: Path) -> bool:
    text = path.read_bytes().decode(errors="replace")
    return text == with_header(text.partition("\n")[2])


class Earlier:
    def __init__(self, main: Path, to_write: Collection[Path]) -> None:
        """Raises ConfigError if one of the operator's files cannot be read."""
        self.main = main
        self.imported = {main: self._read(main)}
        own: dict[Path, Listed] = {}
        # These will count even if the main file is missing or broken.
        files = named_by(main, {"broker": {"overlay": [LOCAL_FILES]}})
        files |= {path: Listed("include", "") for path in sorted(to_write) if path.exists()}
        for path, listed in (files | named_by(main, self.imported[main])).items():
            is_overlay = listed.key == "overlay" or listed.pattern == LOCAL_FILES
            if not is_overlay and (path in to_write or _has_header(path)):
                self.imported[path] = self._read(path)
            elif path.exists():
                own[path] = listed
        ours = {LOCAL_FILES, *(os.path.relpath(path, main.parent) for path in self.imported)}
        self.patterns = {  # Those that the main file has besides.
            key: [
                each
                for each in patterns_in(self.imported[main], key)
                if each not in ours and (glob.has_magic(each) or (main.parent / each).exists())
            ]
            for key in FILE_LISTS
        }
        self._local = read_all(own, main.parent)
        # No import puts an entry into the main file.
        self._in_main = {"entries": self.imported[main].pop("entries", {})}
        self._included = [self._in_main, *(self._local[path] for path in own if own[path].key == "include")]
        self._whole: Raw = reduce(merged, self.imported.values(), {})
        local: Raw = reduce(merged, self._local.values(), self._in_main)
        self._local_entries = tables_in(local, "entries")
        self._templates = tables_in(merged(self._whole, local), "templates")
        # Imports by release 0.1.0 put the commonest values there.
        self._defaults = _imported_keys(self._whole.get("defaults", {}))
        self.entries = {
            name: self._entry(name, raw, path)
            for path, document in self.imported.items()
            for name, raw in tables_in(document, "entries").items()
        }

    def _read(self, path: Path) -> Raw:
        """A broken file is replaced like any other that was edited."""
        with suppress(ConfigError):
            return read_toml(path, self.main.parent)
        return {}

    def _entry(self, name: str, raw: Raw, path: Path) -> NewEntry:
        settings = self._defaults | _imported_keys(raw)
        entry = NewEntry(name, path, raw.get("enabled") is not False, settings)
        for key, value in settings.items():
            if key[-2:] == ("htcondor", "grid_resource"):
                entry.gatekeepers[key[:-2]] = str(value).partition(" ")[2]
        return entry

    def handwritten(self) -> set[str]:
        """The entries that the operator's files define, rather than tune."""
        included = {name for document in self._included for name in tables_in(document, "entries")}
        return (included | self._giving("backend") - self._only_moved()) - self.entries.keys()

    def needed(self) -> set[str]:
        """The entries without which the operator's files would be invalid, or would make half an entry."""
        lists = [document.get(key) for document in self._local.values() for key in ("demand", "downtimes")]
        return set(_words(lists)) | self._only_moved()

    def _only_moved(self) -> set[str]:
        """The entries that get a back end from the operator, but neither a site nor a pilot."""
        return self._giving("backend") - self._giving("grid_resource", *PROGRAMS)

    def _giving(self, *words: str) -> set[str]:
        return {name for name in self._local_entries if set(words) & set().union(*self._local_keys(name))}

    def _local_keys(self, entry: str) -> set[tuple[str, ...]]:
        """What the operator's files set for an entry, in its table or its templates."""
        own = self._local_entries.get(entry, {})
        layers = [own, *(self._templates.get(name, {}) for name in _words(own.get("use")))]
        return {key for layer in layers for key, _ in leaves(layer)}

    def groups_in_use(self) -> dict[str, str | None]:
        """The imported groups that the operator has named or given a setting, each with its gatekeeper."""
        words = set(_words([self._in_main, *self._local.values()]))
        groups = tables_in(self._whole, "groups")
        found: dict[str, str | None] = {name: None for name, raw in groups.items() if raw or name in words}
        for entry in self.entries.values():
            for table, gatekeeper in entry.gatekeepers.items():
                for name in found.keys() & set(_words(entry.settings.get((*table, "groups")))):
                    found[name] = gatekeeper
        return found

    def to_keep(self, backends: Collection[str]) -> dict[Path, Settings]:
        """What is the operator's and would go with the earlier files, by the file that is to keep it.

        That file is in the same folder, so that relative paths hold. One that exists is always among them,
        since an import that was killed may not have named it in the main file yet.
        """
        beside_main = dict(leaves(self._in_main))
        for name in sorted(self.handwritten()):
            written = self._local_keys(name)
            # An entry on another kind of back end may not have a table for HTCondor.
            is_condor = ("backend",) not in written or any("htcondor" in key for key in written)
            for key, value in self._defaults.items():
                if key not in written and (is_condor or key[0] != "htcondor"):
                    beside_main["entries", name, *key] = value
        kept = {self.main.with_name(KEPT_FILE): beside_main}
        for path, document in self.imported.items():
            settings = kept.setdefault(path.with_name(KEPT_FILE), {})
            if document and not is_unedited(path):
                settings |= {key: v for key, v in leaves(document) if not _is_imported(key, v, backends)}
        return {path: settings for path, settings in kept.items() if settings or path.exists()}


def _has_header(path: Path) -> bool:
    with suppress(OSError, ValueError), path.open("rb") as file:
        return _WRITTEN_BY.encode() in file.read(1000)
    return False


def _imported_keys(entry: Raw) -> Settings:
    return {key: value for key, value in leaves(entry) if _is_imported(("defaults", *key), value, ())}


def _is_imported(key: tuple[str, ...], value: object, backends: Collection[str]) -> bool:
    match key:
        case ("defaults", *inner) | ("entries", _, *inner):
            return value == [TEMPLATE] if inner == ["use"] else bool(_ENTRY_KEYS.fullmatch("/".join(inner)))
        case ("backends", name, "type" | "schedd"):
            return name in backends
    return bool(_MAIN_KEYS.fullmatch("/".join(key)))


def _words(value: Any) -> Iterator[str]:
    """Every key and text, and each name in a scope."""
    if isinstance(value, str):
        yield from value.split("/")
    elif isinstance(value, dict):
        yield from _words([*value, *value.values()])
    elif isinstance(value, list):
        for each in value:
            yield from _words(each)
