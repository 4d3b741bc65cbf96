"""A configuration as plain data, and what differs between two."""

import glob
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from broker.config.effective import Config
from broker.config.fields import Table

_KEYS = [field.name for field in fields(Config) if field.compare]
_NAMED = ("backends", "entries", "clients", "groups")


def effective(config: Config) -> dict[str, Any]:
    """Every layer applied. Durations are in seconds, sizes in MB, and what is not set is left out."""
    described = {key: _plain(getattr(config, key)) for key in _KEYS if key != "entries"}
    return described | {"entries": {name: _table(config, "entries", name) for name in config.entries}}


def changes(old: Config, new: Config) -> dict[str, list[str]]:
    """By scope or top-level table: "added", "removed", or lines such as "limits.max_idle: 40 -> 50"."""
    found: dict[str, Iterable[str]] = {}
    for key in _NAMED:
        before, after = getattr(old, key), getattr(new, key)
        for name in {**before, **after}:
            if name not in before or name not in after:
                found[f"{key}/{name}"] = ["added" if name in after else "removed"]
            elif before[name] != after[name]:
                found[f"{key}/{name}"] = _differences(_table(old, key, name), _table(new, key, name))
    for former, name in new.renames.items():
        if former in old.entries:
            found[f"entries/{former}"] = [f"renamed to {name}"]
            if name not in old.entries:
                before, after = _table(old, "entries", former), _table(new, "entries", name)
                found[f"entries/{name}"] = _differences(before, after)
    for key in _KEYS:
        if key not in (*_NAMED, "path"):
            found[key] = _differences(_plain(getattr(old, key)), _plain(getattr(new, key)))
    return {scope: lines for scope, each in found.items() if (lines := list(each))}


def lost_files(old: Config, new: Config) -> list[Path]:
    """The files that are now empty or missing, other than those deliberately taken out of the main file."""
    before, after = ({*each.broker.include, *each.broker.overlay} for each in (old, new))
    # A main file that was cut short has lost its lists too, and a new pattern may be the old one, misspelt.
    taken_out = before - after if new.files and not any(map(glob.has_magic, after - before)) else set()
    return [path for path, pattern in old.files.items() if path not in new.files and pattern not in taken_out]


def _table(config: Config, key: str, name: str) -> Any:
    """A sub-entry's options are shown under the name of their back end's type, as in the file."""
    described = _plain(getattr(config, key)[name])
    for sub_entry in described.get("sub_entries", {}).values():
        type_name = config.backends[sub_entry["backends"][0]].type
        sub_entry[type_name] = sub_entry.pop("options")
        for client, options in sub_entry.pop("options_by_client").items():
            sub_entry.setdefault("clients", {})[client] = {type_name: options}
        for launch in sub_entry["launches"].values():
            if startup := launch["pilot"].get("glideinwms"):  # Only flags that do something are shown.
                flags, attributes = startup["flags"], described["attributes"]
                startup["flags"] = {name: flags[name] for name in attributes if flags.get(name)}
    return described


def _plain(value: Any) -> Any:
    if isinstance(value, Table):
        described = value.model_dump(mode="json", by_alias=True, exclude_none=True)
        for key, field in type(value).model_fields.items():
            if getattr(value, key) is None and field.default is not None:
                described[key] = "never"
        return described
    if is_dataclass(value):
        items = ((field.name, getattr(value, field.name)) for field in fields(value))
        return {key: _plain(each) for key, each in items if each is not None}
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, tuple):
        return list(map(_plain, value))
    return str(value) if isinstance(value, Path) else value


def _differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    if old == new:
        return
    prefix = f"{path}: " if path else ""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differences(old.get(key), new.get(key), f"{path}.{key}" if path else key)
    elif isinstance(old, dict) or isinstance(new, dict):
        yield prefix + ("added" if old is None else "removed")
    elif not path and isinstance(old, list):
        yield from (f"removed {_text(item)}" for item in old if item not in new)
        yield from (f"added {_text(item)}" for item in new if item not in old)
    else:
        yield f"{prefix}{_text(old)} -> {_text(new)}"


def _text(value: Any) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False, default=str).removesuffix(".0")
