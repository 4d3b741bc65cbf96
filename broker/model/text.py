"""Keeps texts short."""

import hashlib
from collections.abc import Iterable

LONGEST_TEXT = 1000


def brief(text: str) -> str:
    """The beginning and the end of a long text: the cause may stand in either."""
    if len(text) <= LONGEST_TEXT:
        return text
    half = LONGEST_TEXT // 2
    return f"{text[: half - 5]} ... {text[-half:]}"


def listed(names: Iterable[str], most: int = 3) -> str:
    """As in "a, b, c and 97 more"."""
    unique = list(dict.fromkeys(names))
    return ", ".join(unique[:most]) + (f" and {len(unique) - most} more" if len(unique) > most else "")


def digest(texts: Iterable[str]) -> str:
    """A short name that changes with the texts."""
    return hashlib.sha256("\n".join(texts).encode(errors="replace")).hexdigest()[:16]
