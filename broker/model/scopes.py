"""Scopes: the six kinds of thing that a limit binds."""

import re
from functools import lru_cache, partial
from typing import Any, Self

from pydantic_core import CoreSchema, core_schema

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._@:+-]*"
SHAPES = (
    "entries/E",
    "entries/E/sub_entries/S",
    "entries/E/clients/C",
    "clients/C",
    "groups/G",
    "backends/X",
)
_FIELDS = {
    "entries": "entry",
    "sub_entries": "sub_entry",
    "clients": "client",
    "groups": "group",
    "backends": "backend",
}


class Scope(str):
    """A scope with the names in it, each None where it has none. As text, it is its path in the API."""

    __slots__ = tuple(_FIELDS.values())
    entry: str | None
    sub_entry: str | None
    client: str | None
    group: str | None
    backend: str | None

    @classmethod
    def parse(cls, text: str, name_pattern: str = NAME_PATTERN) -> Self:
        if not re.fullmatch(re.sub("[A-Z]", lambda _: name_pattern, "|".join(SHAPES)), text):
            raise ValueError(f"{text!r} is not a scope: write one of {', '.join(SHAPES)}")
        parts = text.split("/")
        return cls.of(**{_FIELDS[kind]: name for kind, name in zip(parts[::2], parts[1::2], strict=True)})

    @classmethod
    def of(cls, **names: str) -> Self:
        scope = cls("/".join(f"{kind}/{names[field]}" for kind, field in _FIELDS.items() if field in names))
        for field in _FIELDS.values():
            setattr(scope, field, names.get(field))
        return scope

    @property
    def names(self) -> dict[str, str]:
        """The fields that are set, such as {"entry": "north", "client": "cms"}."""
        return {field: name for field in _FIELDS.values() if (name := getattr(self, field)) is not None}

    @property
    def table(self) -> tuple[str, str]:
        """The table of the configuration that it lies in, such as ("entries", "north")."""
        return next((kind, self.names[field]) for kind, field in _FIELDS.items() if field in self.names)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> CoreSchema:
        # A stored scope may hold any name that a pilot's tag has.
        parse = partial(cls.parse, name_pattern="[^/]*")
        return core_schema.no_info_after_validator_function(parse, core_schema.str_schema())


# Plans ask for the same scopes over and over.
_cached = lru_cache(maxsize=2**17)


@_cached
def entry(name: str) -> Scope:
    return Scope.of(entry=name)


@_cached
def sub_entry(entry_name: str, name: str) -> Scope:
    return Scope.of(entry=entry_name, sub_entry=name)


@_cached
def entry_client(entry_name: str, name: str) -> Scope:
    return Scope.of(entry=entry_name, client=name)


@_cached
def client(name: str) -> Scope:
    return Scope.of(client=name)


@_cached
def group(name: str) -> Scope:
    return Scope.of(group=name)


@_cached
def backend(name: str) -> Scope:
    return Scope.of(backend=name)
