"""Validates each layer by itself, so that errors name where a key was written."""

from collections.abc import Callable, Mapping
from typing import Any

from broker.config.document import EntryClientTable, Raw, SubEntryTable
from broker.config.errors import nearest
from broker.config.fields import ClientOptions, Table
from broker.config.files import Files
from broker.config.merging import ALTERNATIVES
from broker.config.validation import Origin, Validator, tables_in

_NAMES = {
    "backend": ("backends", "back end"),
    "use": ("templates", "template"),
    "groups": ("groups", "group"),
}


# By `type`, a function that imports the class. Each has `Settings`, and a back end's also `Options`.
Types = Mapping[str, Callable[[], Any]]


class Unavailable(Exception):
    """A type of back end is installed, but cannot be loaded."""


class LayerChecker:
    def __init__(self, files: Files, types: Types, validator: Validator) -> None:
        self._files = files
        self._types = types
        self._validator = validator

    def faults(self, schema: type[Table], raw: Raw, origin: Origin) -> set[str]:
        """Reports every problem of one layer, and returns the top-level keys that have one."""
        types, of_client = self._types, issubclass(schema, EntryClientTable)
        own = {key: value for key, value in raw.items() if key not in types}
        faults = {
            str(key[0]) if key else "" for key in self._validator.validate_layer(schema, own, origin, types)
        }
        for key in raw:
            if key in types and not self._options_are_valid(key, raw[key], origin.at(key), of_client):
                faults.add(key)
            if key in _NAMES and key not in faults and not self._names_exist(key, raw[key], origin.at(key)):
                faults.add(key)
        for key, choices in ALTERNATIVES.items():
            if isinstance(table := raw.get(key), dict) and all(choice in table for choice in choices):
                self._validator.report(origin.at(key), f"give {' or '.join(choices)}, not both")
                faults.add(key)
        for key, inner in (("sub_entries", SubEntryTable), ("clients", EntryClientTable)):
            if key in schema.model_fields and isinstance(raw.get(key), dict):
                tables = tables_in(raw, key)
                for name in raw[key]:
                    if name not in tables:
                        self._validator.report(origin.at(key, name), "must be a table")
                    if name not in tables or self.faults(inner, tables[name], origin.at(key, name)):
                        faults.add(key)
        return faults

    def _options_are_valid(self, type_name: str, raw: Any, origin: Origin, of_client: bool) -> bool:
        try:
            schema = self._types[type_name]().Options
        except Unavailable as error:
            self._validator.report(origin, str(error))
            return False
        if self._validator.validate_layer(schema, raw, origin):
            return False
        allowed = schema.CLIENT_KEYS if issubclass(schema, ClientOptions) else ()
        refused = [key for key in raw if key not in allowed] if of_client else []
        for key in refused:
            only = f"; a client may set only {', '.join(allowed)}" if allowed else ""
            self._validator.report(origin.at(key), f"is the same for all clients of an entry{only}")
        return not refused

    def _names_exist(self, key: str, value: str | list[str], origin: Origin) -> bool:
        table, word = _NAMES[key]
        known = self._files.named[table]
        unknown = [name for name in ([value] if isinstance(value, str) else value) if name not in known]
        for name in unknown:
            hint = nearest(name, known) if known else f"declare it as [{table}.{name}]"
            self._validator.report(origin, f'there is no {word} "{name}"; {hint}')
        return not unknown
