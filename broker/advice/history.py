"""What the pilots of one scope did in a period."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import NamedTuple, Self

from sqlalchemy import Connection

from broker.model import scopes
from broker.model.pilots import Place
from broker.model.records import Pilot
from broker.model.scopes import Scope
from broker.policy.usage import Usage, total, usage_of
from broker.store import history
from broker.store.lives import Life, read_lives

_MOST_PILOTS = 50_000
# Reports are slow to read, so a sample stands for all: so many in all, but at least so many of each
# client at each sub-entry.
_SAMPLE, _LEAST_SAMPLE = 5000, 15


class Sampled(NamedTuple):
    pilot: Pilot
    usage: Usage
    stands_for: float  # So many pilots.


class Step(NamedTuple):
    """A count, and from when until when it stood."""

    pilots: int
    start: float
    end: float


def steps(spans: Iterable[tuple[float, float]]) -> list[Step]:
    """How many of the spans overlap, over time."""
    changes: dict[float, int] = defaultdict(int)
    for start, end in spans:
        changes[start] += 1
        changes[end] -= 1
    times = sorted(changes)
    counts = accumulate(map(changes.__getitem__, times))
    return [Step(count, *span) for count, span in zip(counts, pairwise(times), strict=False)]


@dataclass(frozen=True)
class History:
    scope: Scope
    since: float
    now: float
    lives: list[Life]
    sample: list[Sampled]  # Of the pilots that started, in that order.

    @cached_property
    def start(self) -> float:
        """A scope may be younger than the period."""
        return max(self.since, min(each.submitted for each in self.lives))

    @property
    def length(self) -> float:
        return self.now - self.start

    @cached_property
    def waits(self) -> list[float]:
        """Of the pilots that started in the period."""
        return [at - each.submitted for each in self.lives if (at := each.started) and at >= self.since]

    @cached_property
    def places(self) -> list[Place]:
        found = set(map(attrgetter("backend", "entry", "sub_entry", "client"), self.lives))
        return [Place(*each) for each in found]

    def usage(self) -> Usage:
        """An estimate for all pilots."""
        return total(Usage._make(part * each.stands_for for part in each.usage) for each in self.sample)

    def after(self, since: float) -> Self:
        """That older pilots had work does not show that those which a new limit let in have."""
        lives = [each for each in self.lives if (each.ended or self.now) > since]
        sample = [each for each in self.sample if each.pilot.submitted >= since]
        return replace(self, since=max(since, self.since), lives=lives, sample=sample)

    def by_sub_entry(self, entry: str) -> Iterator[Self]:
        return (self._part(scopes.sub_entry(entry, name), "sub_entry") for name in self._names("sub_entry"))

    def by_client(self, entry: str) -> Iterator[Self]:
        return (self._part(scopes.entry_client(entry, name), "client") for name in self._names("client"))

    def _names(self, field: str) -> list[str]:
        return sorted(set(map(attrgetter(field), self.places)))

    def _part(self, scope: Scope, field: str) -> Self:
        name_of, name = attrgetter(field), scope.names[field]
        lives = [each for each in self.lives if name_of(each) == name]
        sample = [each for each in self.sample if name_of(each.pilot.place) == name]
        return replace(self, scope=scope, lives=lives, sample=sample)


def read_histories(
    connection: Connection, entries: list[str] | None, since: float, now: float
) -> tuple[dict[str, History], float]:
    """By entry; and the start of the period, which is later than `since` if that has too many pilots."""
    lives, since = read_lives(connection, entries, since, _MOST_PILOTS)
    found = {name: History(scopes.entry(name), since, now, [], []) for name in {each.entry for each in lives}}
    for life in lives:
        found[life.entry].lives.append(life)
    weights = _choose_sample(lives)
    for pilot in sorted(history.among(connection, list(weights)), key=lambda each: each.started or 0):
        if own := found.get(pilot.place.entry):  # Unless it has just been renamed.
            own.sample.append(Sampled(pilot, usage_of(pilot, now), weights[pilot.id]))
    return found, since


def _choose_sample(lives: list[Life]) -> dict[int, float]:
    """Pilots that started, spread evenly over time, each with how many it stands for."""
    by_place: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    for each in lives:
        if each.started is not None:
            by_place[each.entry, each.sub_entry, each.client].append(each.id)
    weights: dict[int, float] = {}
    for ids in by_place.values():
        size = min(len(ids), max(_SAMPLE // len(by_place), _LEAST_SAMPLE))
        ids.sort(reverse=True)
        weights |= {ids[index * len(ids) // size]: len(ids) / size for index in range(size)}
    return weights
