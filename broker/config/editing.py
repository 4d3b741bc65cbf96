"""Changes single settings in the files, and keeps their comments and layout."""

import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from broker.config.errors import ConfigError, Problem
from broker.config.files import FILE_LISTS, Files, named_by, patterns_in
from broker.config.merging import has, leaves, nested

Key = tuple[str, ...]

_PART = r"""\s*(?:"([^"]*)"|'([^']*)'|([\w@:+-]+))\s*"""
KEY_PATTERN = rf"{_PART}(?:\.{_PART})*"


def parse_key(text: str) -> Key:
    """A dotted key. Only a name with a dot needs quotes. Raises ValueError."""
    if not re.fullmatch(KEY_PATTERN, text):
        raise ValueError(f"{text!r} is not a key such as entries.north.limits.max_idle")
    return tuple(map("".join, re.findall(_PART, text)))


def parse_setting(text: str) -> dict[Key, Any]:
    """KEY=VALUE, where a value that is not TOML is text. Raises ValueError."""
    if not (match := re.match(rf"({KEY_PATTERN})=", text)):
        raise ValueError("write KEY=VALUE, as in entries.north.limits.max_idle=50")
    value: Any = text[match.end() :].strip()
    with suppress(ValueError, RecursionError):
        # TOML would read a wall time such as 12:00:00 as a time of day.
        if "\n" not in value and not re.match(r"\d\d:", value):
            value = tomllib.loads(f"value = {value}")["value"]
    return dict(leaves(nested({parse_key(match[1]): value})))


def edited(files: Files, main: Path, values: Mapping[Key, Any]) -> dict[Path, str]:
    """The new text of each file that is to hold one of the values. Raises ConfigError."""
    texts: dict[Path, str] = {}
    for key, value in values.items():
        path = home_of(files, main, key)
        if path not in texts:
            texts[path] = path.read_bytes().decode("utf-8-sig") if path in files.documents else ""
        texts[path] = with_value(path, texts[path], key, value)
    return texts


def home_of(files: Files, main: Path, key: Key) -> Path:
    """The overlay that sets the key, else an overlay for `set`, else the file that defines its table."""
    if key in [("broker", name) for name in FILE_LISTS]:
        return main
    if setting := [path for path in files.overlays if has(files.documents[path], key)]:
        return setting[-1]
    for pattern in reversed(patterns_in(files.documents[main], "overlay")):
        own: Path = main.parent / pattern.replace("**/", "").replace("*", "set")
        if own in named_by(main, files.documents[main], {own: ""}):
            return own
    table = key[: 2 if key[0] in files.named else 1]
    defining = (path for path, document in files.documents.items() if has(document, table))
    return files.overlays[-1] if files.overlays else next(defining, main)


def with_value(path: Path, text: str, key: Key, value: Any) -> str:
    """A file's text, with one value set. Raises ConfigError."""
    branch = expected = tomllib.loads(text)
    for step in key[:-1]:
        if not isinstance(branch := branch.setdefault(step, {}), dict):
            raise ConfigError([Problem(path, key, f"cannot be set: {step} is not a table")])
    branch[key[-1]] = value
    # A new header reads best, but among dotted keys it would capture those after it.
    for inline in (False, True):
        with suppress(TOMLKitError, ValueError):
            table: Any = (document := tomlkit.parse(text))
            first, *rest = key
            while rest and first in table:
                table, (first, *rest) = table[first], rest
            table[first] = _item(nested({tuple(rest): value}) if rest else value, inline)
            if tomllib.loads(result := document.as_string()) == expected:
                return result
    raise ConfigError([Problem(path, key, "cannot be set without harm to this file: edit it yourself")])


def _item(value: Any, inline: bool) -> Any:
    if not (inline and isinstance(value, dict)):
        return value
    table = tomlkit.inline_table()
    table.update({key: _item(each, inline) for key, each in value.items()})
    return table
