"""Each setting in force, with the file and the layer that it comes from."""

from collections.abc import Iterator, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple, get_args

from pydantic import BeforeValidator

from broker.config.document import ClientTable, Document, EntryTable, GroupTable, Raw
from broker.config.errors import Key
from broker.config.fields import Table
from broker.config.files import Files, RawTable
from broker.config.launches import LAUNCH_KEYS
from broker.config.loader import Draft
from broker.config.merging import leaves, merged, nested, only
from broker.model.units import format_duration

_SCHEMAS: dict[str, type[Table]] = {"entries": EntryTable, "clients": ClientTable, "groups": GroupTable}
_SECRET = ("broker", "database")


class Setting(NamedTuple):
    key: Key
    value: Any  # As written.
    layer: str  # "built-in", "defaults", "template T" or "client C"; empty in the key's own table.
    file: Path | None


class _Layer(NamedTuple):
    name: str
    table: RawTable
    at: tuple[str, ...] = ()  # Where in the entry it applies.


def settings_under(draft: Draft, prefix: Key) -> list[Setting]:
    """An entry's settings have every layer applied. A sub-entry's and a client's are only what they add."""
    found = []
    for key, layers, schema in _tables(draft):
        if key[: len(prefix)] == prefix[: len(key)]:
            found += [each for each in _settings(key, layers, schema) if each.key[: len(prefix)] == prefix]
    return found


def set_by_overlays(draft: Draft) -> list[Setting]:
    return [
        each
        for key, layers, _ in _tables(draft)
        if layers and layers[-1].table.origin.file in draft.files.overlays
        for each in _settings(key, layers[-1:], None)
        if each.file in draft.files.overlays
    ]


def _tables(draft: Draft) -> Iterator[tuple[Key, list[_Layer], type[Table] | None]]:
    files = draft.files
    for key in dict.fromkeys(("broker", "api", *files.single)):
        layers = [_Layer("", files.single[key])] if key in files.single else []
        yield (key,), layers, _schema_in(Document.model_fields[key].annotation)
    for key, tables in files.named.items():
        for name, table in tables.items():
            below = _below_entry(files, table.raw) if key == "entries" else []
            backend = draft.config.backends.get(name) if key == "backends" else None
            yield (key, name), [*below, _Layer("", table)], type(backend) if backend else _SCHEMAS.get(key)
    for key, items in files.listed.items():
        for number, table in enumerate(items):
            yield (key, number), [_Layer("", table)], None


def _below_entry(files: Files, own: Raw) -> list[_Layer]:
    layers = [
        _Layer(f"client {name}", RawTable(launch, origin), ("clients", name))
        for name, (raw, origin) in files.named["clients"].items()
        if (launch := only(raw, *LAUNCH_KEYS))
    ]
    return layers + [_Layer(name, table) for name, table in files.layers_below(own).items()]


def _settings(table: Key, layers: Sequence[_Layer], schema: type[Table] | None) -> Iterator[Setting]:
    raws = [nested({each.at: each.table.raw}) if each.at else each.table.raw for each in layers]
    winners = {key: layer for layer, raw in zip(layers, raws, strict=True) for key, _ in leaves(raw)}
    whole: Raw = reduce(merged, raws, {})
    for key, value in leaves(whole):
        layer = winners[key]
        file = layer.table.origin.at(*key[len(layer.at) :]).file
        yield Setting((*table, *key), "**********" if (*table, *key) == _SECRET else value, layer.name, file)
    if schema:
        yield from _built_in(table, whole, schema)


def _built_in(table: Key, written: Raw, schema: type[Table]) -> Iterator[Setting]:
    for name, field in schema.model_fields.items():
        key, default = field.alias or name, field.default
        if inner := _schema_in(field.annotation):
            if isinstance(own := written.get(key, {} if isinstance(default, Table) else None), dict):
                yield from _built_in((*table, key), own, inner)
        elif key not in written and isinstance(default, str | int | float | Path):
            if isinstance(default, float) and any(isinstance(m, BeforeValidator) for m in field.metadata):
                default = format_duration(default)
            yield Setting(
                (*table, key), str(default) if isinstance(default, Path) else default, "built-in", None
            )


def _schema_in(annotation: Any) -> type[Table] | None:
    """Of a field that is a table, or an optional one."""
    members = (annotation, *get_args(annotation))
    return next((each for each in members if isinstance(each, type) and issubclass(each, Table)), None)
