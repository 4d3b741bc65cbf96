"""Reads the main file, those it includes and the overlays, and gathers their tables."""

import glob
import io
import os
import tomllib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_origin

from broker.config.document import Document, Raw
from broker.config.errors import ConfigError, Problem
from broker.config.fields import IncludedText
from broker.config.merging import merged
from broker.config.syntax import explained, line_of_long_key
from broker.config.validation import Origin, Validator, names_in, tables_in

LARGEST_FILE = 32 * 1024**2
DEEPEST_TABLE = 20
FILE_LISTS = ("include", "overlay")
_NAMED = ("templates", "backends", "entries", "clients", "groups")

# What is read in place of these files, which need not exist yet: a text, or a document parsed before.
Unsaved = Mapping[Path, str | Raw]


class RawTable(NamedTuple):
    raw: Raw
    origin: Origin


class Listed(NamedTuple):
    """How the main file names another."""

    key: str  # One of FILE_LISTS.
    pattern: str


class Files:
    """A table is defined in one file only, and overlays change it. Lists such as `[[demand]]` add up."""

    def __init__(self, path: Path, validator: Validator, unsaved: Unsaved | None = None) -> None:
        """An unreadable file stops all other validation, since it might define any name."""
        self.single: dict[str, RawTable] = {}
        self.named: dict[str, dict[str, RawTable]] = {key: {} for key in _NAMED}
        self.listed: dict[str, list[RawTable]] = defaultdict(list)
        self._validator = validator
        main = read_toml(path, path.parent, unsaved)
        others = named_by(path, main, unsaved)
        self.documents = {path: main} | read_all(others, path.parent, unsaved)
        self.overlays = [file for file, listed in others.items() if listed.key == "overlay"]
        # As `Config.files`. A main file with only [broker] and [api] counts as empty.
        self.filled = {path: ""} if main.keys() - {"broker", "api"} else {}
        self.filled |= {file: listed.pattern for file, listed in others.items() if self.documents[file]}
        for file, document in self.documents.items():
            self._gather(document, Origin(file, (), ((file, document),)))

    def layers_below(self, entry: Raw) -> dict[str, RawTable]:
        """Those that exist of "defaults" and each "template T" that the entry uses, the lowest first."""
        templates = self.named["templates"]
        layers = {"defaults": self.single["defaults"]} if "defaults" in self.single else {}
        return layers | {f"template {n}": templates[n] for n in names_in(entry, "use") if n in templates}

    def _gather(self, document: Raw, origin: Origin) -> None:
        self._validator.validate_layer(Document, document, origin)
        for key, value in document.items():
            field = Document.model_fields.get(key)
            if key in _NAMED:
                for name, raw in tables_in(document, key).items():
                    self._add(self.named[key], name, RawTable(raw, origin.at(key, name)))
            elif field and get_origin(field.annotation) is tuple:
                items = enumerate(value if isinstance(value, list) else ())
                self.listed[key] += [RawTable(t, origin.at(key, n)) for n, t in items if isinstance(t, dict)]
            elif field and isinstance(value, dict):
                self._add(self.single, key, RawTable(value, origin.at(key)))
                if key == "broker" and origin.file in self.overlays:
                    for name in value.keys() & FILE_LISTS:
                        self._validator.report(origin.at(key, name), "can be set only in the main file")

    def _add(self, tables: dict[str, RawTable], name: str, table: RawTable) -> None:
        if (first := tables.setdefault(name, table)) is table:
            return
        if table.origin.file in self.overlays:
            tables[name] = laid_over(first, table)
        else:
            self._validator.report(table.origin, f"is also defined in {first.origin.file}; keep one")


def laid_over(lower: RawTable, upper: RawTable) -> RawTable:
    origin = Origin(upper.origin.file, upper.origin.key, lower.origin.parts + upper.origin.parts)
    return RawTable(merged(lower.raw, upper.raw), origin)


def named_by(path: Path, main: Raw, unsaved: Unsaved | None = None) -> dict[Path, Listed]:
    """The files that the main file names, in order, each once. As an overlay, its last place counts."""
    found: dict[str, tuple[Path, Listed]] = {}
    for key in FILE_LISTS:
        for pattern in patterns_in(main, key):
            for file in _matches(path.parent, pattern, unsaved or {}):
                real = pattern if "\0" in pattern else os.path.realpath(file)
                if key == "overlay":
                    found.pop(real, None)
                found.setdefault(real, (file, Listed(key, pattern)))
    found.pop(os.path.realpath(path), None)
    return dict(found.values())


def patterns_in(main: Raw, key: str) -> list[str]:
    """Of one of FILE_LISTS. What has the wrong type is reported with the other problems."""
    return names_in(main["broker"], key) if isinstance(main.get("broker"), dict) else []


def read_all(files: Mapping[Path, Listed], folder: Path, unsaved: Unsaved | None = None) -> dict[Path, Raw]:
    documents, problems = {}, list[Problem]()
    for path, listed in files.items():
        try:
            documents[path] = read_toml(path, folder, unsaved)
        except ConfigError as error:
            there = os.path.lexists(path) or path in (unsaved or ())
            fix = "" if there else f"; put it back, or take it out of broker.{listed.key}"
            problems += [each._replace(text=each.text + fix) for each in error.problems]
    if problems:
        raise ConfigError(problems)
    return documents


def _matches(folder: Path, pattern: str, unsaved: Unsaved) -> Iterator[Path]:
    """A pattern may match nothing. A plain name must exist, and a folder that exists must be readable."""
    parent = (folder / pattern).parent
    if not glob.has_magic(pattern) or "\0" in pattern:
        yield folder / pattern
    elif parent.is_dir() and not os.access(parent, os.R_OK | os.X_OK):
        yield parent
    else:
        # Unlike Path.glob, this passes over the hidden files that editors leave.
        names = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207
        whole = str(Path(glob.escape(str(folder)), pattern.replace("**/", "")))
        new = {path for path in unsaved if path.match(whole)}
        yield from sorted(new.union(folder / name for name in names), key=str)


def read_toml(path: Path, main_folder: Path, unsaved: Unsaved | None = None) -> Raw:
    if isinstance(given := (unsaved or {}).get(path), dict):
        return given
    try:
        with path.open("rb") if given is None else io.BytesIO(given.encode()) as file:
            content = file.read(LARGEST_FILE + 1)
        if len(content) > LARGEST_FILE:
            raise ValueError(f"it is larger than {LARGEST_FILE >> 20} MB")
        folder = None if path.parent == main_folder else path.parent
        written = content.decode("utf-8-sig")
        if line := line_of_long_key(written, DEEPEST_TABLE):
            text = f"nests more than {DEEPEST_TABLE} deep (line {line}): shorten that key"
            raise ConfigError([Problem(path, (), text)])
        document: Raw = _checked(tomllib.loads(written), folder, DEEPEST_TABLE)
        return document
    except OSError as error:
        text = f"cannot be read: {error.strerror}"
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        text = f"is not UTF-8 (line {line}): save it in that encoding"
    except tomllib.TOMLDecodeError as error:
        text = f"is not valid TOML: {explained(str(error), written)}"
    except RecursionError:
        text = f"nests more than {DEEPEST_TABLE} deep"
    except ValueError as error:
        text = f"cannot be read: {error}"
    raise ConfigError([Problem(path, (), text)])


def _checked(value: Any, folder: Path | None, depth: int) -> Any:
    """Bound the depth and the numbers, and attach an included file's folder to its strings."""
    if depth < 0:
        raise RecursionError
    if isinstance(value, dict):
        return {key: _checked(each, folder, depth - 1) for key, each in value.items()}
    if isinstance(value, list):
        return [_checked(each, folder, depth - 1) for each in value]
    if isinstance(value, int) and value.bit_length() > 4096:  # tomllib bounds only decimal numbers.
        raise ValueError("a number has too many digits")
    return IncludedText.of(value, folder) if folder and isinstance(value, str) else value
