"""Lays one table over another."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from broker.config.credentials import TOKEN_SOURCES
from broker.config.document import Raw
from broker.model.recurrence import Recurrence

PROGRAMS = ("executable", "glidein")  # A pilot runs one of these; the last layer that names one decides.
ALTERNATIVES = {"pilot": PROGRAMS, "credentials": TOKEN_SOURCES}


def only(raw: Raw, *keys: str) -> Raw:
    return {key: raw[key] for key in keys if key in raw}


def merged(lower: Raw, upper: Raw) -> Raw:
    """Tables merge key by key; anything else is replaced. Neither argument is changed."""
    result = dict(lower)
    for key, value in upper.items():
        below = result.get(key)
        if isinstance(value, dict) and isinstance(below, dict):
            choices = ALTERNATIVES.get(key, ())
            if any(choice in value for choice in choices):
                below = {name: each for name, each in below.items() if name in value or name not in choices}
            elif key == "every":
                below = {window: _not_set_again(window, each, value) for window, each in below.items()}
            value = merged(below, value)
        result[key] = value
    return result


def _not_set_again(window: str, limits: Any, upper: Raw) -> Any:
    """A window's limits without those that the upper layer sets under another spelling of it."""
    for other, own in upper.items():
        with suppress(ValueError, TypeError, AttributeError):  # Validation reports what is malformed.
            if other != window and Recurrence.parse(other) == Recurrence.parse(window):
                limits = {key: each for key, each in limits.items() if key not in own}
    return limits


def has(raw: Any, key: tuple[str, ...]) -> bool:
    return not key or (isinstance(raw, dict) and key[0] in raw and has(raw[key[0]], key[1:]))


def leaves(raw: Raw) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each value that is not a table, with its key."""
    for key, value in raw.items():
        if isinstance(value, dict):
            yield from (((key, *inner), each) for inner, each in leaves(value))
        else:
            yield (key,), value


def nested(values: Mapping[tuple[str, ...], Any]) -> Raw:
    """The reverse of `leaves`."""
    tree: Raw = {}
    for (*parents, last), value in values.items():
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[last] = value
    return tree
