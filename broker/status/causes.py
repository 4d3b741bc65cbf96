"""Tells whether two texts give the same cause."""

import re
from collections.abc import Iterable
from functools import lru_cache

_ANY = "*"
_PARTICULARS = re.compile(
    r"""
    (?P<kept>  # These tell causes apart.
        \b(?:exit\ status|(?:sub)?code|errno|signal|http)\W{1,3}\d{1,3}\b | \bvalidation\ failed\ in\ \S+
    )
    | \b(?:mon|tue|wed|thu|fri|sat|sun)\b(?=,?\ (?:\d|[a-z]{3}\ +\d))
    | \b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)\b(?=\ +\d)
    | (?:(?<=://)|(?<=@)) [\w.-]+
    | (?<![\w./-]) [a-z0-9-]+ (?:\.[a-z0-9-]+)+ \.[a-z]{2,}\b (?<!\.gz)  # A host, but no part of a path.
    | \b [0-9a-f]{8} (?:-[0-9a-f]{4}){3} -[0-9a-f]{12} \b
    | \b (?=[a-z]*\d) (?:[0-9a-f]{6,}|[a-z0-9]{16,}) \b  # An id.
    | \d+ (?:[dhms](?:\ ?\d+[hms])*\b)?
    """,
    re.VERBOSE | re.IGNORECASE,
)
_SEVERAL = re.compile(r"\*(?:[-.,: ]*\*)+")


def without_names(text: str, names: Iterable[str]) -> str:
    for name in sorted(names, key=len, reverse=True):
        if name and name in text:
            text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", _ANY, text)
    return text


def gist(text: str, names: Iterable[str] = ()) -> str:
    """Equal for texts that differ only in those names, and in hosts, job ids, times and numbers."""
    return _gist(without_names(text, names))


@lru_cache(maxsize=2**14)
def _gist(text: str) -> str:
    return _SEVERAL.sub(_ANY, _PARTICULARS.sub(lambda match: match["kept"] or _ANY, text))
