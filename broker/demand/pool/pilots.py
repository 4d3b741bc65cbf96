"""Follows one client's live pilots from one reading of their pool to the next."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from broker.demand.pool.forecast import Turnover
from broker.demand.pool.messages import JoinedPilot
from broker.demand.pool.packing import PilotId
from broker.demand.protocol import View
from broker.model.pilots import Outcome, PilotRef, Place, State
from broker.model.records import Pilot

JOINS_WITHIN = 600.0  # Seconds for which a running pilot counts as free room before it joins the pool.
_STATES = tuple(State)  # Walking an enum is slow.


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
        self.turnover = Turnover()
        self._client = client
        self._read_at: float | None = None

    def unlearnt(self, view: View) -> list[PilotId]:
        found = ((place.backend, ref.job_id) for place, _, ref in self._listed(view))
        return [key for key in found if key not in self.live or not self.live[key].is_learnt]

    def update(self, view: View, joined: Mapping[PilotId, JoinedPilot]) -> News:
        now, news, before = view.now, News(), self.live
        news.empty += filter(None, map(self._ended_empty, view.newly_ended(self._client)))
        running = sum(len(pilot.in_pool.payloads) for pilot in before.values() if pilot.in_pool)
        self.turnover.ran(running * max(now - (self._read_at or now), 0))
        self.live, self.by_entry = {}, defaultdict(AtEntry)
        for place, state, ref in self._listed(view):
            key, at_entry = (place.backend, ref.job_id), self.by_entry[place.entry]
            if state is State.IN_DOUBT:
                at_entry.in_doubt += 1
                continue
            pilot = before[key] if key in before and before[key].ref == ref else Followed(key, ref, place)
            self.live[key], pilot.place = pilot, place
            if pilot.started is None and (state is State.RUNNING or key in joined):
                pilot.started = now
            self._observe(pilot, joined.get(key), news)
            _count(at_entry, pilot, state, now)
        self._read_at = now
        return news

    def _listed(self, view: View) -> Iterator[tuple[Place, State, PilotRef]]:
        for entry in view.config.entries:
            for place in view.places(entry):
                for state in _STATES if place.client == self._client else ():
                    for ref in view.pilots(place, state):
                        yield place, state, ref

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
            self.turnover.ended(max(new + ran - running, 0))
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

    def newest_unused(self) -> dict[str, float]:
        """By entry, when the newest pilot was submitted that is in the pool and has had no payload."""
        unused = (pilot for pilot in self.live.values() if pilot.in_pool and not pilot.payloads)
        return {p.place.entry: p.ref.submitted for p in sorted(unused, key=lambda p: p.ref.submitted)}

    def dismiss(
        self, entry: str, is_needed: Callable[[PilotId], bool], linger: float, now: float
    ) -> list[PilotId]:
        """The glideins that have been idle and of no use for `linger`."""
        joined = self.by_entry[entry].joined
        for pilot in joined:
            shown = pilot.in_pool
            # Smaller jobs may be waiting for a reserved one to open again.
            is_idle = shown and shown.work and not shown.payloads and not shown.is_reserved
            is_spare = is_idle and not is_needed(pilot.id)
            pilot.spare_since = (pilot.spare_since or now) if is_spare else None
            pilot.dismissed = pilot.spare_since is not None and now - pilot.spare_since >= linger
        return [pilot.id for pilot in joined if pilot.dismissed]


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
