"""Texts that come from a site."""

import hashlib
from collections.abc import Iterable

LONGEST_TEXT = 1000


def brief(text: str) -> str:
    """The beginning and the end of a long text: the cause may stand in either."""
    if len(text) <= LONGEST_TEXT:
        return text
    half = LONGEST_TEXT // 2
    return f"{text[: half - 5]} ... {text[-half:]}"


def digest(texts: Iterable[str]) -> str:
    """A short name that changes with the texts."""
    return hashlib.sha256("\n".join(texts).encode(errors="replace")).hexdigest()[:16]
