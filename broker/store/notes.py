"""The kinds of note, and what a sound one of each kind looks like."""

import json
from decimal import Decimal
from functools import cache
from typing import Any, TypeVar

import structlog
from pydantic import ConfigDict, NonNegativeInt, TypeAdapter, ValidationError
from sqlalchemy import Connection

from broker.model.controls import Closure, Override
from broker.model.health import Health, HealthKey
from broker.model.limits import OVERRIDE_KEYS
from broker.model.requests import Request
from broker.store import tables
from broker.store.checks import DamagedRow, checked, unconverted

log = structlog.get_logger()
T = TypeVar("T")

SHAPES: dict[str, Any] = {
    "billing": Decimal,
    "clock": float,
    "closure": Closure,
    "counter": NonNegativeInt,
    "export": tuple[int, int, list[int]],
    "health": Health,
    "listed": str,
    "override": Override,
    "request": Request,
    "request_seen": float,
    "spent": str,
    "token": Any,  # The API knows its shape, and calls `parse`.
}


def read(connection: Connection, kind: str | None = None) -> dict[str, dict[str, Any]]:
    """JSON by kind and key. Raises DamagedRow."""
    columns = list(tables.notes.c)
    query = unconverted(columns).where(tables.notes.c.kind == kind) if kind else unconverted(columns)
    found: dict[str, dict[str, Any]] = {}
    for its_kind, key, value in checked(connection, columns, query):
        if its_kind in SHAPES:
            parse(its_kind, key, SHAPES[its_kind], value)
        else:
            log.warning("the table notes has a row of an unknown kind; it is ignored", kind=its_kind, key=key)
        found.setdefault(its_kind, {})[key] = value
    return found


def parse(kind: str, key: str, shape: type[T], value: object) -> T:
    """Raises DamagedRow."""
    try:
        record: T = _adapter(shape).validate_json(json.dumps([value]), strict=True)[0]  # type: ignore[arg-type]
        fault = _contradiction(key, record)
    except ValidationError as error:
        first = error.errors()[0]
        fault = f"{'.'.join(map(str, ['value', *first['loc'][1:]]))} is wrong ({first['msg']})"
    if fault:
        raise DamagedRow("notes", {"kind": kind, "key": key}, fault)
    return record


@cache
def _adapter(shape: Any) -> TypeAdapter[Any]:
    """A dataclass takes these rules only from a type around it. A misspelt field must not be passed over."""
    return TypeAdapter(tuple[shape], config=ConfigDict(extra="forbid", allow_inf_nan=False))


def _contradiction(key: str, record: object) -> str | None:
    """A limit or a pause with a damaged name would bind nothing."""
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
    return None
