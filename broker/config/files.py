"""Reads the main file and those it includes, and gathers their tables."""

import glob
import os
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, get_origin

from broker.config.document import Document, Raw
from broker.config.errors import ConfigError, Problem
from broker.config.fields import IncludedText
from broker.config.syntax import explained, line_of_long_key
from broker.config.validation import Origin, Validator, tables_in

LARGEST_FILE = 32 * 1024**2
DEEPEST_TABLE = 20
_NAMED = ("templates", "backends", "entries", "clients", "groups")


class RawTable(NamedTuple):
    raw: Raw
    origin: Origin


class Files:
    """Each table may be defined in one file only; lists such as `[[demand]]` add up."""

    def __init__(self, path: Path, validator: Validator) -> None:
        self.single: dict[str, RawTable] = {}
        self.named: dict[str, dict[str, RawTable]] = {key: {} for key in _NAMED}
        self.listed: dict[str, list[RawTable]] = defaultdict(list)
        self.filled: dict[Path, str] = {}  # As `Config.files`.
        self._validator = validator
        for file, (pattern, document) in _read_all(path).items():
            self._gather(document, Origin(file))
            # A main file with only [broker] and [api] counts as empty.
            if document.keys() - (set() if pattern else {"broker", "api"}):
                self.filled[file] = pattern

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

    def _add(self, tables: dict[str, RawTable], name: str, table: RawTable) -> None:
        if (first := tables.setdefault(name, table)) is not table:
            self._validator.report(table.origin, f"is also defined in {first.origin.file}; keep one")


def _read_all(main: Path) -> dict[Path, tuple[str, Raw]]:
    """Each file, with the pattern that names it.

    An unreadable file stops all other validation, since it might define any name.
    """
    document = read_toml(main, main.parent)
    documents, broker = {main: ("", document)}, document.get("broker")
    patterns = broker.get("include") if isinstance(broker, dict) else None
    seen, problems = {main.resolve()}, list[Problem]()
    for pattern in patterns if isinstance(patterns, list) else ():
        for path in _matches(main.parent, pattern) if isinstance(pattern, str) else ():
            try:
                document = read_toml(path, main.parent)
            except ConfigError as error:
                fix = "" if os.path.lexists(path) else "; put it back, or take it out of broker.include"
                problems += [each._replace(text=each.text + fix) for each in error.problems]
                continue
            if path.resolve() not in seen:
                seen.add(path.resolve())
                documents[path] = pattern, document
    if problems:
        raise ConfigError(problems)
    return documents


def _matches(folder: Path, pattern: str) -> Iterator[Path]:
    """A pattern may match nothing. A plain name must exist, and a folder that exists must be readable."""
    parent = (folder / pattern).parent
    if not glob.has_magic(pattern) or "\0" in pattern:
        yield folder / pattern
    elif parent.is_dir() and not os.access(parent, os.R_OK | os.X_OK):
        yield parent
    else:
        # Unlike Path.glob, this passes over the hidden files that editors leave.
        names = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207
        yield from (folder / name for name in sorted(names))


def read_toml(path: Path, main_folder: Path) -> Raw:
    try:
        with path.open("rb") as file:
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
