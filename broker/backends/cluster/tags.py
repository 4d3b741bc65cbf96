"""A pilot's tags as its job's name, which both the queue and the accounting return."""

import re
from typing import Any, NamedTuple

from broker.backends.protocol import Batch
from broker.model.pilots import Place

_TAGS = re.compile(r"([^/]+)/([^/]+)/([^/]+)/([^/]+)/([^/]*)/([0-9a-f]{16})")


class Tags(NamedTuple):
    broker_name: str
    backend: str
    escaped: bool = False

    def write(self, batch: Batch[Any]) -> str:
        name = "/".join([self.broker_name, *batch.place[1:], batch.id])
        return escape(name) if self.escaped else name

    def read(self, name: str) -> tuple[Place, str] | None:
        """The place and the batch id, or None for a job that is not this broker's."""
        match = _TAGS.fullmatch(unescape(name) if self.escaped else name)
        if match is None or match[1] != self.broker_name:
            return None
        return Place(self.backend, *match.group(2, 3, 4, 5)), match[6]


def escape(name: str) -> str:
    """Leaves only letters, digits and `._-`: `/` becomes `..`, and `@` becomes `.40`."""
    return re.sub(r"[^\w-]", lambda m: ".." if m[0] == "/" else f".{ord(m[0]):02x}", name, flags=re.ASCII)


def unescape(name: str) -> str:
    return re.sub(r"\.(\.|[0-9a-f]{2})", lambda m: "/" if m[1] == "." else chr(int(m[1], 16)), name)
