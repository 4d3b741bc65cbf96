"""Every request in force, whatever its source."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import structlog

from broker.config.effective import Config
from broker.model.requests import Reading, Request
from broker.state.journal import Journal, from_note
from broker.store.changes import Saved

log = structlog.get_logger()

REST = "rest"
_SEEN_STORED_EVERY = 600

Pair = tuple[str, str]  # Entry and client.


@dataclass(slots=True)
class SourceState:
    speaks_for: Callable[[str], bool]
    reading: Reading = field(default_factory=lambda: Reading((), partial=True))
    error: str | None = None


class Demand:
    """Requests put over REST are stored. The others are read afresh from their sources."""

    def __init__(self, config: Config, journal: Journal, saved: Saved, now: float) -> None:
        self._config = config
        self._now = now  # Of the last `expire`. What has run out by then is hidden until it is deleted.
        self._journal = journal
        self.sources: dict[str, SourceState] = {}
        stored = [from_note(Request, value) for value in saved.notes.get("request", {}).values()]
        self._stored = {(request.entry, request.client): request for request in stored}
        self.last_seen: dict[Pair, float] = {}
        for key, at in saved.notes.get("request_seen", {}).items():
            entry, _, client = key.partition("/")
            self.last_seen[entry, client] = at
        self._seen_stored = dict(self.last_seen)
        self._by_entry: dict[str, dict[str, list[Request]]] | None = None

    def reconfigure(self, config: Config) -> None:
        self._config = config
        self._by_entry = None
        for entry, client in [pair for pair in self._stored if pair[0] in config.renames]:
            self.put(replace(self._stored[entry, client], entry=config.renames[entry]))
            self.delete(entry, client)
        for entry, client in [pair for pair in self.last_seen if pair[0] in config.renames]:
            self.last_seen.setdefault((config.renames[entry], client), self.last_seen[entry, client])

    def put(self, request: Request) -> None:
        """Replaces the stored request of that client at that entry."""
        self._stored[request.entry, request.client] = request
        self._journal.note("request", f"{request.entry}/{request.client}", request)
        self._by_entry = None

    def delete(self, entry: str, client: str) -> bool:
        self._journal.note("request", f"{entry}/{client}", None)
        self._by_entry = None
        request = self._stored.pop((entry, client), None)
        return request is not None and self._stands(request)

    def shift(self, seconds: float) -> None:
        """The clock is set, and each stored request keeps the time that it had left."""
        for request in list(filter(self._stands, self._stored.values())):
            if request.expires is not None:
                self.put(replace(request, expires=request.expires + seconds))
        self._now, self._by_entry = self._now + seconds, None

    def forget_unseen(self, since: float, keep: Callable[[Pair], bool]) -> None:
        for entry, client in [pair for pair, at in self.last_seen.items() if at < since and not keep(pair)]:
            del self.last_seen[entry, client]
            self._seen_stored.pop((entry, client), None)
            self._journal.note("request_seen", f"{entry}/{client}", None)

    def _stands(self, request: Request) -> bool:
        return request.expires is None or request.expires > self._now

    def read(self, source: str, reading: Reading) -> bool:
        """Take a source's reading. True if its requests have changed."""
        state = self.sources[source]
        changed = reading.requests != state.reading.requests
        state.reading, state.error = reading, None
        if changed:
            self._by_entry = None
        return changed

    def by_entry(self) -> Mapping[str, Mapping[str, Sequence[Request]]]:
        """By entry, then client."""
        if self._by_entry is None:
            found: dict[str, dict[str, list[Request]]] = defaultdict(dict)
            read = [request for state in self.sources.values() for request in state.reading.requests]
            for request in (*filter(self._stands, self._stored.values()), *read):
                entry = self._config.renames.get(request.entry, request.entry)
                found[entry].setdefault(request.client, []).append(request)
            self._by_entry = dict(found)
        return self._by_entry

    def of(self, entry: str, client: str) -> Sequence[Request]:
        return self.by_entry().get(entry, {}).get(client, ())

    def is_whole(self, client: str) -> bool:
        """False while a source that may hold demand of the client cannot be read."""
        return not any(
            (state.error or state.reading.partial) and state.speaks_for(client)
            for state in self.sources.values()
        )

    def has_joined(self, batch: str, job_id: str) -> bool:
        return any((batch, job_id) in state.reading.joined for state in self.sources.values())

    def expire(self, now: float, proven: float) -> list[float]:
        """End what has run out, and note what is still wanted. Returns when the rest run out."""
        before, self._now, stands = self._now, now, self._stands
        for request in [request for request in self._stored.values() if not stands(request)]:
            if (request.expires or 0) > before:
                self._by_entry = None
                log.info("request expired", entry=request.entry, client=request.client)
            if (request.expires or 0) <= proven:
                self.delete(request.entry, request.client)
        for state in self.sources.values():
            if not all(map(stands, state.reading.requests)):
                state.reading = replace(state.reading, requests=list(filter(stands, state.reading.requests)))
                self._by_entry = None
        times = []
        for entry, clients in self.by_entry().items():
            for client, requests in clients.items():
                self.last_seen[entry, client] = now
                if abs(now - self._seen_stored.get((entry, client), 0)) > _SEEN_STORED_EVERY:
                    self._seen_stored[entry, client] = now
                    self._journal.note("request_seen", f"{entry}/{client}", now)
                times += [request.expires for request in requests if request.expires is not None]
        return times


def added_up(requests: Sequence[Request]) -> tuple[int, int | None]:
    """The `idle` and `total` of one client at one entry."""
    if len(requests) == 1:
        return requests[0].idle, requests[0].total
    totals = [request.total for request in requests if request.total is not None]
    total = sum(totals) if requests and len(totals) == len(requests) else None
    return sum(request.idle for request in requests), total
