"""The standing faults of what the daemon relies on besides its back ends and sources."""

from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

import structlog

from broker.model.text import brief

log = structlog.get_logger()

Code = Literal["staging", "issuer", "renewal", "feed", "export"]
Level = Literal["error", "warning"]  # An error keeps pilots from being sent.


class Fault(NamedTuple):
    code: Code
    subject: str  # An address or a path.
    text: str
    level: Level
    entries: frozenset[str]  # Those that it bears on, if any.


class Faults:
    """Each is logged when it begins, when its text changes, and when it ends."""

    def __init__(self) -> None:
        self._standing: dict[tuple[Code, str], Fault] = {}

    def __iter__(self) -> Iterator[Fault]:
        return iter(list(self._standing.values()))

    def report(
        self, code: Code, subject: str, text: str, level: Level = "warning", entries: Collection[str] = ()
    ) -> None:
        before = self._standing.get((code, subject))
        fault = self._standing[code, subject] = Fault(code, subject, brief(text), level, frozenset(entries))
        if before is None or before.text != fault.text:
            log.warning(f"{code} fails", subject=subject, error=fault.text)

    def clear(self, code: Code, subject: str) -> None:
        if self._standing.pop((code, subject), None):
            log.info(f"{code} no longer fails", subject=subject)
