"""Lays settings out as TOML for people: short tables inline, long tables with one key a line."""

import re
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

import tomlkit
from tomlkit.items import Item, Table

from broker.config.merging import nested
from broker.glideinwms.importer.entries import Settings

_WIDTH = 110


def comment(texts: Iterable[str]) -> str:
    lines = [line for text in texts for line in textwrap.dedent(text).strip("\n").rstrip().splitlines()]
    return "".join(re.sub(r"[\x00-\x1f\x7f]", " ", f"# {line}").rstrip() + "\n" for line in lines)


def table(path: tuple[str, ...], settings: Settings, comments: Iterable[str] = ()) -> str:
    document: Any = _table(nested(settings), header=True)
    for key in reversed(path):
        document = {key: document}
    return f"\n{comment(comments)}{tomlkit.dumps(document)}"


def _table(tree: Mapping[str, Any], header: bool = False) -> Table:
    table = tomlkit.table(is_super_table=False if header else None)
    for key, value in tree.items():
        too_long = len(f"{key} = {value}") > _WIDTH  # Python's spelling is about as long as TOML's.
        if isinstance(value, dict) and (too_long or key == "sub_entries"):
            table.append(key, _table(value))
        else:
            table.append(key, _inline(value, multiline=too_long))
    return table


def _inline(value: object, multiline: bool = False) -> Item:
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update({key: _inline(each) for key, each in value.items()})
        return table
    if isinstance(value, list):
        return tomlkit.item(list(map(_inline, value))).multiline(multiline)
    if isinstance(value, str):
        has_double_quotes = '"' in value and "'" not in value and value.isprintable()
        return tomlkit.string(value, literal=has_double_quotes)
    return tomlkit.item(value)
