"""Users' jobs, and the queue in which one client's wait."""

from collections import defaultdict
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import NamedTuple

from broker.model.slots import Shape


class Kind(NamedTuple):
    """All that decides where a job can start."""

    need: Shape
    stated_runtime: float = 0
    never_starts: bool = False


@dataclass(slots=True, eq=False)
class Payload:
    number: int  # The lower, the older.
    kind: Kind
    runtime: float
    submitted: float
    idle_since: float
    wait: float | None = None  # Until its first start.
    starts: int = 0
    finished: bool = False

    def __lt__(self, other: "Payload") -> bool:
        return self.number < other.number


class JobQueue:
    def __init__(self) -> None:
        self.all: list[Payload] = []
        self.waiting: dict[Kind, list[Payload]] = defaultdict(list)  # Heaps, none of them empty.

    def submit(self, kind: Kind, runtime: float, now: float) -> Payload:
        payload = Payload(len(self.all) + 1, kind, runtime, now, now)
        self.all.append(payload)
        self.put(payload, now)
        return payload

    def put(self, payload: Payload, now: float) -> None:
        payload.idle_since = now
        heappush(self.waiting[payload.kind], payload)

    def take(self, kind: Kind, now: float) -> Payload:
        """The oldest of a kind, in order to start it."""
        payload = heappop(self.waiting[kind])
        if not self.waiting[kind]:
            del self.waiting[kind]
        if not payload.starts:
            payload.wait = now - payload.submitted
        payload.starts += 1
        return payload

    def startable(self) -> list[Kind]:
        return [kind for kind in self.waiting if not kind.never_starts]

    def oldest(self, kinds: list[Kind]) -> Kind:
        return min(kinds, key=lambda kind: self.waiting[kind][0].number)

    def count_waiting(self) -> int:
        return sum(map(len, self.waiting.values()))
