"""Every request in force, whatever its source."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf

import structlog

from broker.config.effective import Config
from broker.config.needs import unmet_needs
from broker.model import scopes
from broker.model.orders import Orders
from broker.model.requests import Reading, Request, lender_among
from broker.model.slots import Learnt
from broker.state.clock import Clock
from broker.state.journal import Journal, from_note
from broker.state.marks import Marks
from broker.store.changes import Saved

log = structlog.get_logger()

_SEEN_STORED_EVERY = 600

Pair = tuple[str, str]  # Entry and client.


@dataclass(slots=True)
class SourceState:
    speaks_for: Callable[[str], bool]
    reading: Reading = field(default_factory=lambda: Reading((), partial=True))
    error: str | None = None
    by_pair: dict[Pair, Sequence[Request]] = field(default_factory=dict)
    orders: Orders = field(default_factory=dict)  # Unlike requests, they do not outlast an error.


class Demand:
    """Requests put over REST are stored. The others are read afresh from their sources."""

    def __init__(self, config: Config, journal: Journal, marks: Marks, saved: Saved, clock: Clock) -> None:
        self.sources: dict[str, SourceState] = {}
        self._incomplete: set[str] = set()  # Sources that are not read, or only in part.
        self._joined: dict[str, frozenset[tuple[str, str]]] = {}  # By source, of those that know any.
        self._config = config
        self._journal = journal
        self._marks = marks
        self._clock = clock
        stored = [from_note(Request, value) for value in saved.notes.get("request", {}).values()]
        self._stored = {(request.entry, request.client): request for request in stored}
        self._expired: set[Pair] = set()  # Stored, but hidden until it is certain that their time has come.
        self._in_force: dict[str, dict[str, Sequence[Request]]] = {}
        self._first_expiry: dict[
            str, float
        ] = {}  # By entry. A renewal leaves it too early, which is harmless.
        self._last_seen: dict[str, dict[str, float]] = defaultdict(dict)
        for key, at in saved.notes.get("request_seen", {}).items():
            entry, _, client = key.partition("/")
            self._last_seen[entry][client] = at
        notes = saved.notes.get("learnt", {})
        self._learnt = {key: from_note(Learnt, value) for key, value in notes.items()}  # By ENTRY/CLIENT.
        for pair in self._stored:
            self._index(*pair)

    @property
    def stored_count(self) -> int:
        return len(self._stored) - len(self._expired)

    def by_entry(self) -> Mapping[str, Mapping[str, Sequence[Request]]]:
        """By entry, then client."""
        return self._in_force

    def of(self, entry: str, client: str) -> Sequence[Request]:
        return self._in_force.get(entry, {}).get(client, ())

    def last_seen(self, entry: str) -> Mapping[str, float]:
        """When each client last had a request. For one that still has, it is some minutes old."""
        return self._last_seen.get(entry, {})

    def is_known(self, entry: str, client: str) -> bool:
        """False for a client that never asked here, and while a source of its demand cannot be read."""
        return client in self.last_seen(entry) and not any(
            self.sources[name].speaks_for(client) for name in self._incomplete
        )

    def has_joined(self, batch: str, job_id: str) -> bool:
        return any((batch, job_id) in joined for joined in self._joined.values())

    def learnt(self, entry: str, client: str) -> Learnt | None:
        return self._learnt.get(f"{entry}/{client}")

    def is_wanted_by_others(self, source: str, entry: str, client: str, pilot: tuple[str, str]) -> bool:
        """A request for a fixed number would replace a pilot that left."""
        others = (name for name, each in self.sources.items() if name != source and each.speaks_for(client))
        return any(not request.follows_jobs for request in self.of(entry, client)) or any(
            name in self._incomplete or pilot in self.sources[name].reading.needed for name in others
        )

    def put(self, request: Request) -> None:
        """Replace the stored request of that client at that entry."""
        self._stored[request.entry, request.client] = request
        self._expired.discard((request.entry, request.client))
        self._journal.note("request", f"{request.entry}/{request.client}", request)
        self._index(request.entry, request.client)

    def delete(self, entry: str, client: str) -> None:
        self._stored.pop((entry, client), None)
        self._journal.note("request", f"{entry}/{client}", None)
        self._index(entry, client)

    def read(self, name: str, reading: Reading, error: str | None = None) -> None:
        """Take a source's reading; with an `error`, its last one again."""
        source, by_pair = self.sources[name], defaultdict(list)
        for request in reading.requests:
            by_pair[self._config.renames.get(request.entry, request.entry), request.client].append(request)
        if (orders := {} if error else reading.orders) != source.orders:
            source.orders = orders
            self._marks.orders_changed.set()
        before, before_learnt = source.by_pair, source.reading.learnt
        source.reading, source.error, source.by_pair = reading, error, dict(by_pair)
        for pair in {**before, **by_pair}:
            if before.get(pair) != by_pair.get(pair):
                self._index(*pair)
        if reading.learnt is not before_learnt:
            for (entry, client), learnt in reading.learnt.items():
                self._keep_learnt(f"{entry}/{client}", learnt)
        self._joined.pop(name, None)
        if reading.joined:
            self._joined[name] = reading.joined
        if bool(error or reading.partial) != (name in self._incomplete):
            self._incomplete ^= {name}
            self._marks.mark_everything()

    def pilot_ended(self, entry: str, client: str) -> None:
        """A source that follows jobs counted this pilot. Only its next reading can ask for another."""
        for source in self.sources.values():
            if any(each.follows_jobs for each in source.by_pair.get((entry, client), ())):
                source.by_pair[entry, client] = list(map(_one_fewer, source.by_pair[entry, client]))
                self._index(entry, client)

    def reconfigure(self, config: Config) -> None:
        self._config = config
        for entry, client in [pair for pair in self._stored if pair[0] in config.renames]:
            self.put(replace(self._stored[entry, client], entry=config.renames[entry]))
            self.delete(entry, client)
        for former, entry in config.renames.items():
            for client, at in self.last_seen(former).items():
                self._last_seen[entry].setdefault(client, at)
        for key in [key for key in self._learnt if key.partition("/")[0] not in config.entries]:
            self._keep_learnt(key, None)
        for name, source in self.sources.items():
            self.read(name, source.reading, source.error)
        for entry, clients in list(self._in_force.items()):
            for client in [client for client, requests in clients.items() if len(requests) > 1]:
                self._index(entry, client)  # Whether one borrows from another depends on the entry.

    def add_source(self, name: str, speaks_for: Callable[[str], bool]) -> SourceState:
        self.sources[name] = SourceState(speaks_for)
        self._incomplete.add(name)
        return self.sources[name]

    def drop_source(self, name: str) -> None:
        self.read(name, Reading(()))
        del self.sources[name]

    def shift(self, seconds: float) -> None:
        """The clock has been set, and each stored request keeps the time that it had left."""
        before = self._clock.time() - seconds
        for request in [each for each in self._stored.values() if before < _end(each) < inf]:
            self.put(replace(request, expires=_end(request) + seconds))
        for pair in [*self._expired, *(pair for source in self.sources.values() for pair in source.by_pair)]:
            self._index(*pair)  # With the clock set back, what seemed to have run out is in force again.

    def expire(self, now: float) -> float:
        """End what has run out. Returns when the next request may."""
        for entry in [entry for entry, first in self._first_expiry.items() if first <= now]:
            del self._first_expiry[entry]
            for client in list(self._in_force.get(entry, ())):
                self._index(entry, client)
        return min(self._first_expiry.values(), default=inf)

    def tidy(self, proven: float) -> None:
        """Delete what has surely run out, and store which requests are still there."""
        for pair in [pair for pair in self._expired if _end(self._stored[pair]) <= proven]:
            self.delete(*pair)
        now = self._clock.time()
        for entry, clients in self._in_force.items():
            seen = self._last_seen[entry]
            for client in [each for each in clients if abs(now - seen.get(each, 0)) > _SEEN_STORED_EVERY]:
                self._saw(entry, client)

    def forget_unseen(self, since: float, keep: Callable[[str, str], bool]) -> None:
        for entry, seen in self._last_seen.items():
            for client in [each for each, at in seen.items() if at < since and not keep(entry, each)]:
                if not self.of(entry, client):
                    del seen[client]
                    self._journal.note("request_seen", f"{entry}/{client}", None)

    def _index(self, entry: str, client: str) -> None:
        """Bring the client's requests at the entry up to date, and mark them unless they are only renewed."""
        pair, before, now = (entry, client), self.of(entry, client), self._clock.time()
        stored = [self._stored[pair]] if pair in self._stored else []
        read = [request for source in self.sources.values() for request in source.by_pair.get(pair, ())]
        requests = self._with_borrowing(entry, [each for each in (*stored, *read) if _end(each) > now])
        if not stored or _end(stored[0]) > now:
            self._expired.discard(pair)
        elif pair not in self._expired:
            self._expired.add(pair)
            log.info("request expired", entry=entry, client=client)
        if requests:
            self._in_force.setdefault(entry, {})[client] = requests
            first = min(self._first_expiry.get(entry, inf), *map(_end, requests))
            self._first_expiry[entry] = first
            self._marks.expire_at(first)
        elif before:
            del self._in_force[entry][client]
            if not self._in_force[entry]:
                del self._in_force[entry]
        if (before and not requests) or (requests and client not in self.last_seen(entry)):
            self._saw(entry, client)
        if len(before) != len(requests) or _without_expiry(before) != _without_expiry(requests):
            self._marks.mark(scopes.entry_client(entry, client))

    def _with_borrowing(self, name: str, requests: Sequence[Request]) -> Sequence[Request]:
        """Where pilots cannot work without a Frontend's request, the client's other requests use it too."""
        entry = self._config.entries.get(name)
        if entry and len(requests) > 1 and (lender := lender_among(requests)):
            subs = (sub for sub in entry.sub_entries.values() if sub.enabled)
            if any(unmet_needs(entry, sub, lender.client, frozenset()) for sub in subs):
                return tuple(each if each.tag else each.borrowing_from(lender) for each in requests)
        return tuple(requests)

    def _keep_learnt(self, key: str, learnt: Learnt | None) -> None:
        if learnt != self._learnt.pop(key, None):
            self._journal.note("learnt", key, learnt)
        if learnt:
            self._learnt[key] = learnt

    def _saw(self, entry: str, client: str) -> None:
        now = self._last_seen[entry][client] = self._clock.time()
        self._journal.note("request_seen", f"{entry}/{client}", now)


def _end(request: Request) -> float:
    return inf if request.expires is None else request.expires


def _one_fewer(request: Request) -> Request:
    return replace(request, total=request.total and request.total - 1)


def _without_expiry(requests: Iterable[Request]) -> list[Request]:
    return [replace(request, expires=None) for request in requests]
