"""Checks each layer where it was written, and lays one over another."""

from collections.abc import Collection, Mapping
from typing import Protocol

from broker.config.document import EntryClientTable, Raw, SubEntryTable
from broker.config.errors import nearest
from broker.config.fields import Table
from broker.config.files import Files
from broker.config.tables import BackendSettings
from broker.config.validation import Origin, Validator, tables_in

PROGRAMS = ("executable", "glidein")  # A pilot runs one of these; the later layer chooses.
_NAMES = {
    "backend": ("backends", "back end"),
    "use": ("templates", "template"),
    "groups": ("groups", "group"),
}


class BackendType(Protocol):
    """The part of a back end's class that the configuration needs."""

    @property
    def Settings(self) -> type[BackendSettings]: ...

    @property
    def Options(self) -> type[Table]: ...


class Unavailable(Exception):
    """A type of back end is installed, but cannot be loaded."""


def merged(lower: Raw, upper: Raw) -> Raw:
    """Tables merge key by key; anything else is replaced. Neither argument is changed."""
    result = dict(lower)
    for key, value in upper.items():
        below = result.get(key)
        if isinstance(value, dict) and isinstance(below, dict):
            if key == "pilot" and any(program in value for program in PROGRAMS):
                below = {name: each for name, each in below.items() if name in value or name not in PROGRAMS}
            value = merged(below, value)
        result[key] = value
    return result


class LayerChecker:
    def __init__(self, files: Files, types: Mapping[str, BackendType], validator: Validator) -> None:
        self._files = files
        self._types = types
        self._type_names = frozenset(types)
        self._validator = validator

    def faults(self, schema: type[Table], raw: Raw, origin: Origin) -> set[str]:
        """Reports all that is wrong in one layer, and returns the keys under which it lies."""
        types: Collection[str] = self._type_names if issubclass(schema, SubEntryTable) else ()
        own = {key: value for key, value in raw.items() if key not in types}
        faults = {str(key[0]) if key else "" for key in self._validator.part(schema, own, origin, types)}
        for key in raw:
            if key in types and not self._options_are_sound(key, raw[key], origin.at(key)):
                faults.add(key)
            if key in _NAMES and key not in faults and not self._names_exist(key, raw[key], origin.at(key)):
                faults.add(key)
        if isinstance(pilot := raw.get("pilot"), dict) and all(program in pilot for program in PROGRAMS):
            self._validator.report(origin.at("pilot"), "give executable or glidein, not both")
            faults.add("pilot")
        for key, inner in (("sub_entries", SubEntryTable), ("clients", EntryClientTable)):
            if key in schema.model_fields and isinstance(raw.get(key), dict):
                tables = tables_in(raw, key)
                for name in raw[key]:
                    if name not in tables:
                        self._validator.report(origin.at(key, name), "must be a table")
                    if name not in tables or self.faults(inner, tables[name], origin.at(key, name)):
                        faults.add(key)
        return faults

    def _options_are_sound(self, type_name: str, raw: object, origin: Origin) -> bool:
        try:
            return not self._validator.part(self._types[type_name].Options, raw, origin)
        except Unavailable as error:
            self._validator.report(origin, str(error))
            return False

    def _names_exist(self, key: str, value: str | list[str], origin: Origin) -> bool:
        table, word = _NAMES[key]
        known = self._files.named[table]
        dangling = [name for name in ([value] if isinstance(value, str) else value) if name not in known]
        for name in dangling:
            hint = nearest(name, known) if known else f"declare it as [{table}.{name}]"
            self._validator.report(origin, f'there is no {word} "{name}"; {hint}')
        return not dangling
