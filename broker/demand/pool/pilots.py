"""Follows one client's live pilots from one reading of their pool to the next."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from broker.demand.pool.messages import JoinedPilot
from broker.demand.pool.packing import PilotId
from broker.demand.protocol import View
from broker.model.pilots import Outcome, PilotRef, Place, State
from broker.model.records import Pilot
from broker.model.slots import Shape

JOINS_WITHIN = 600.0  # Seconds for which a running pilot counts as free room before it joins the pool.


@dataclass(eq=False)
class Followed:
    id: PilotId
    ref: PilotRef
    place: Place
    started: float | None = None  # When it was first seen to run.
    in_pool: JoinedPilot | None = None
    has_joined: bool = False  # Now or earlier.
    is_learnt: bool = False  # Its slot has been read in full.
    payloads: int = 0  # All that it was seen to start.
    recent_ends: float = 0  # Of payloads, within about the entry's lead time.
    spare_since: float | None = None
    dismissed: bool = False


@dataclass
class AtEntry:
    """The client's live pilots at one entry, compared with the slots in its pool."""

    joined: list[Followed] = field(default_factory=list)
    waits: list[float] = field(default_factory=list)  # How long each queued pilot has waited.
    in_doubt: int = 0
    lagging: int = 0  # In the pool, though the back end still shows them as idle.
    starting: int = 0  # Running, and expected in the pool.
    started: int = 0  # All that are not queued.


class EmptyPilot(NamedTuple):
    """It has left, and was not seen to run a payload."""

    place: Place
    submitted: float
    started: float
    measured: bool  # It said so itself.
    dismissed: bool = False


@dataclass
class News:
    joined: list[Followed] = field(default_factory=list)  # Since the last reading.
    first_payload: list[Followed] = field(default_factory=list)
    empty: list[EmptyPilot] = field(default_factory=list)


class PoolPilots:
    def __init__(self, client: str) -> None:
        self.live: dict[PilotId, Followed] = {}
        self.by_entry: dict[str, AtEntry] = defaultdict(AtEntry)
        self.payloads = 0  # All that were seen to start.
        self._client = client
        self._recent_cpus: dict[str, float] = defaultdict(float)  # By entry: of payloads that started lately.
        self._read_at: float | None = None

    def unlearnt(self, view: View) -> list[PilotId]:
        found = ((place.backend, ref.job_id) for place, _, ref in self._listed(view))
        return [key for key in found if key not in self.live or not self.live[key].is_learnt]

    def update(
        self, view: View, joined: Mapping[PilotId, JoinedPilot], horizons: Mapping[str, float]
    ) -> News:
        """`horizons` says, by entry, for how many seconds a payload's start or end counts as recent."""
        now, news, before = view.now, News(), self.live
        news.empty += filter(None, map(self._ended_empty, view.newly_ended(self._client)))
        elapsed = max(now - (self._read_at or now), 0)
        fading = defaultdict(float, {entry: math.exp(-elapsed / span) for entry, span in horizons.items()})
        for entry in self._recent_cpus:
            self._recent_cpus[entry] *= fading[entry]
        self.live, self.by_entry = {}, defaultdict(AtEntry)
        for place, state, ref in self._listed(view):
            key, at_entry = (place.backend, ref.job_id), self.by_entry[place.entry]
            if state is State.IN_DOUBT:
                at_entry.in_doubt += 1
                continue
            pilot = before[key] if key in before and before[key].ref == ref else Followed(key, ref, place)
            self.live[key], pilot.place = pilot, place
            pilot.recent_ends *= fading[place.entry]
            if pilot.started is None and (state is State.RUNNING or key in joined):
                pilot.started = now
            self._observe(pilot, joined.get(key), news)
            _count(at_entry, pilot, state, now)
        self._read_at = now
        return news

    def _listed(self, view: View) -> Iterator[tuple[Place, State, PilotRef]]:
        for entry in view.config.entries:
            for place in view.places(entry):
                for state in State if place.client == self._client else ():
                    yield from ((place, state, ref) for ref in view.pilots(place, state))

    def _observe(self, pilot: Followed, shown: JoinedPilot | None, news: News) -> None:
        last, pilot.in_pool = pilot.in_pool, shown
        if shown is None:
            if last and not pilot.payloads:
                news.empty.append(_empty(pilot, measured=last.work is not None))
            return
        running, ran = len(shown.payloads), len(last.payloads) if last else 0
        reported = shown.work.jobs - pilot.payloads if shown.work else running - ran
        new = max(reported, running - pilot.payloads, 0)
        if self._read_at is not None:  # At the first reading, nothing is known of when things happened.
            news.joined += [pilot] * (not pilot.has_joined)
            news.first_payload += [pilot] * bool(new and not pilot.payloads)
            self.payloads += new
            cpus_each = (shown.shape.cpus - shown.free_cpus) / running if running else 1
            self._recent_cpus[pilot.place.entry] += new * cpus_each
            pilot.recent_ends += max(new + ran - running, 0)
        pilot.has_joined, pilot.payloads = True, pilot.payloads + new

    def _ended_empty(self, ended: Pilot) -> EmptyPilot | None:
        """A pilot that fails, or that its site ends, is the site's affair and says nothing of the jobs."""
        if not ended.ending or ended.ending.outcome not in (Outcome.COMPLETED, Outcome.TIMED_OUT):
            return None
        if ended.work and ended.work.jobs:
            return None
        measured, pilot = ended.work is not None, self.live.get((ended.place.backend, ended.job_id))
        if pilot and pilot.has_joined:
            return _empty(pilot, measured) if pilot.in_pool and not pilot.payloads else None
        return EmptyPilot(ended.place, ended.submitted, ended.started or ended.since, measured)

    def soon_free(self, entry: str, until: float) -> dict[Shape, int]:
        """Payloads are expected to go on ending as they lately did, on pilots that take jobs `until` then."""
        pilots = [(p, p.in_pool) for p in self.by_entry[entry].joined if p.in_pool]
        busy = [(pilot, shown) for pilot, shown in pilots if shown.payloads and shown.retires > until]
        ends: dict[Shape, float] = defaultdict(float)
        for pilot, shown in busy:
            ends[min(shown.payloads)] += pilot.recent_ends
        return {shape: int(number) for shape, number in ends.items() if number >= 1}

    def dismiss(
        self, entry: str, needed: Container[PilotId], wanted_elsewhere: Callable[[Followed], bool], view: View
    ) -> list[PilotId]:
        """Idle pilots that no waiting job fits in, beyond those that new jobs are likely to fill."""
        now, likely, idle = view.now, self._recent_cpus[entry], []
        for pilot in self.by_entry[entry].joined:
            shown = pilot.in_pool
            assert shown
            if shown.payloads or pilot.id in needed or not shown.work or wanted_elsewhere(pilot):
                pilot.spare_since, pilot.dismissed = None, False
                likely -= shown.free_cpus * (shown.retires > now)
            else:
                pilot.spare_since = pilot.spare_since or now
                idle.append((pilot, shown.shape.cpus))
        # Those that have longest to live are kept.
        for pilot, cpus in sorted(idle, key=lambda each: (each[0].dismissed, -each[0].ref.submitted)):
            # One reading may fall between a job's match and its start, or between two steps of a workflow.
            pilot.dismissed = likely < 1 and now - (pilot.spare_since or now) >= view.config.broker.interval
            likely -= cpus
        return [pilot.id for pilot, _ in idle if pilot.dismissed]


def _empty(pilot: Followed, measured: bool) -> EmptyPilot:
    assert pilot.started is not None
    return EmptyPilot(pilot.place, pilot.ref.submitted, pilot.started, measured, pilot.dismissed)


def _count(at_entry: AtEntry, pilot: Followed, state: State, now: float) -> None:
    if state is State.IDLE and not pilot.in_pool:
        at_entry.waits.append(now - pilot.ref.submitted)
        return
    at_entry.started += 1
    if pilot.in_pool:
        at_entry.joined.append(pilot)
        at_entry.lagging += state is State.IDLE
    elif state is State.RUNNING and not pilot.has_joined and now < (pilot.started or now) + JOINS_WITHIN:
        at_entry.starting += 1
