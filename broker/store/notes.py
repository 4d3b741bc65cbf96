"""Reads and validates notes: small JSON records, such as overrides and requests, by kind and key."""

import json
from decimal import Decimal
from functools import cache
from typing import Any, TypeVar

import structlog
from pydantic import ConfigDict, NonNegativeInt, TypeAdapter, ValidationError
from sqlalchemy import Connection, select

from broker.model.controls import Announcement, Closure, Override
from broker.model.health import Health, HealthKey
from broker.model.limits import OVERRIDE_KEYS
from broker.model.orders import Destination
from broker.model.requests import Request
from broker.model.slots import Learnt
from broker.policy.usage import Usage
from broker.store import tables
from broker.store.checks import DamagedRow, checked

log = structlog.get_logger()
T = TypeVar("T")

_TYPE_OF_KIND: dict[str, Any] = {
    "billing": Decimal,
    "clock": float,
    "closure": Closure,
    "counter": NonNegativeInt,
    "export": tuple[int, int, list[int]],
    "feed": list[Announcement],
    "health": Health,
    "history": float,
    "learnt": Learnt,
    "listed": str,
    "oauth": Any,  # As "token".
    "orders": Destination,
    "override": Override,
    "request": Request,
    "request_seen": float,
    "spent": str,
    "token": Any,  # Its type is defined outside the store, and checked there with `parse`.
    "usage": Usage,
}


def read(connection: Connection, kind: str | None = None) -> dict[str, dict[str, Any]]:
    """JSON by kind and key. Raises DamagedRow."""
    query = select(tables.notes).where(tables.notes.c.kind == kind) if kind else select(tables.notes)
    found: dict[str, dict[str, Any]] = {}
    for its_kind, key, value in checked(connection, query):
        if its_kind in _TYPE_OF_KIND:
            parse(its_kind, key, _TYPE_OF_KIND[its_kind], value)
        else:
            log.warning("the table notes has a row of an unknown kind; it is ignored", kind=its_kind, key=key)
        found.setdefault(its_kind, {})[key] = value
    return found


def parse(kind: str, key: str, expected: type[T], value: object) -> T:
    """Convert a note's JSON to the expected type. Raises DamagedRow."""
    try:
        record: T = _adapter(expected).validate_json(json.dumps([value]), strict=True)[0]  # type: ignore[arg-type]
        fault = _contradiction(key, record)
    except ValidationError as error:
        first = error.errors()[0]
        fault = f"{'.'.join(map(str, ['value', *first['loc'][1:]]))} is wrong ({first['msg']})"
    if fault:
        raise DamagedRow("notes", {"kind": kind, "key": key}, fault)
    return record


@cache
def _adapter(expected: Any) -> TypeAdapter[Any]:
    """Rejects unknown fields. pydantic takes a config for a dataclass only through an enclosing type."""
    return TypeAdapter(tuple[expected], config=ConfigDict(extra="forbid", allow_inf_nan=False))


def _contradiction(key: str, record: object) -> str | None:
    """How a note disagrees with its key. Unnoticed, such a limit or pause would have no effect."""
    match record:
        case Override() if record.key not in OVERRIDE_KEYS:
            return f"there is no limit {record.key}"
        case Override() if key.split(" ")[:2] != [record.scope, record.key]:
            return f"its value is about {record.key} of {record.scope}"
        case Closure() if key.split(" ")[:2] != [record.scope, record.kind]:
            return f"its value is about a {record.kind} of {record.scope}"
        case Request() if key != f"{record.entry}/{record.client}":
            return f"its value is about {record.entry}/{record.client}"
        case Health() if key.count("/") < len(HealthKey._fields) - 1:
            return "its key is not ENTRY/SUB_ENTRY/CLIENT"
        case Usage() if not key.partition("/")[0].isdecimal():
            return "its key is not DAY/ENTRY"
    return None
