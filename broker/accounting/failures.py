"""Counts failures by cause. Messages that differ only in their numbers or their node have one cause."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from broker.accounting.jobs import FAILURES, Job
from broker.accounting.totals import Key, key_maker

FAILURE_KEYS = ("entry", "client", "message", "node")

_WORD = re.compile(r"(\w+(?:[.:,-]\w+)*)")
# A number after these tells causes apart, as does one at the end of a name (el9).
_BEFORE_A_CODE = ("code", "status", "signal")


def count_failures(jobs: Iterable[Job], by: Sequence[str]) -> Counter[Key]:
    """`by` includes `message`. Where the messages of one cause differ, the key has a `*`."""
    key_of, at = key_maker(by), by.index("message")
    counts = Counter((key_of(job), job.node) for job in jobs if job.outcome in FAILURES)
    causes: dict[tuple[str, ...], list[str]] = {}  # The pieces that its messages share, by the fixed ones.
    cause_of = {}
    for message, node in {(key[at], node) for key, node in counts}:
        pieces = _pieces(message, node)
        shared = causes.setdefault(tuple(pieces[::2]), pieces)
        shared[:] = [one if one == other else "*" for one, other in zip(shared, pieces, strict=True)]
        cause_of[message, node] = shared
    failures = Counter[Key]()
    for (key, node), count in counts.items():
        failures[*key[:at], "".join(cause_of[key[at], node]), *key[at + 1 :]] += count
    return failures


def _pieces(message: str, node: str) -> list[str]:
    """Fixed text and text that may vary, in turn."""
    names = (node, node.partition(".")[0])  # It may call itself by its short name.
    pieces = [""]
    for text in _WORD.split(message):
        is_number = text[:1].isdigit() and not pieces[-1].rstrip(" :=").endswith(_BEFORE_A_CODE)
        if is_number or (text and text in names):
            pieces += [text, ""]
        else:
            pieces[-1] += text
    return pieces
