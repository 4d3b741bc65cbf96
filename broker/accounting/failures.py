"""Counts failures by cause, as `status` tells causes apart."""

from collections import Counter
from collections.abc import Iterable, Sequence

from broker.accounting.jobs import FAILURES, Job
from broker.accounting.totals import Key, key_maker
from broker.status.causes import gist

FAILURE_KEYS = ("entry", "client", "message", "node")


def count_failures(jobs: Iterable[Job], by: Sequence[str]) -> Counter[Key]:
    """`by` includes `message`. A cause that has several messages is named by their gist."""
    key_of, at = key_maker(by), by.index("message")
    counts = Counter((key_of(job), job.node) for job in jobs if job.outcome in FAILURES)
    said = {(key[at], node) for key, node in counts}
    # A node may call itself by its short name.
    causes = {(message, node): gist(message, (node, node.partition(".")[0])) for message, node in said}
    names: dict[str, str] = {}
    for (message, _), cause in causes.items():
        names[cause] = message if names.get(cause, message) == message else cause
    failures = Counter[Key]()
    for (key, node), count in counts.items():
        failures[*key[:at], names[causes[key[at], node]], *key[at + 1 :]] += count
    return failures
