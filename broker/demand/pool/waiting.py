"""Follows groups of idle jobs over time, and slows those whose pilots leave without starting them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from broker.config.tables import BackoffSettings
from broker.demand.pool.forecast import Forecast
from broker.demand.pool.messages import GroupResult, JobGroup
from broker.demand.pool.packing import Availability
from broker.demand.pool.pilots import EmptyPilot, Followed
from broker.model.slots import Shape
from broker.model.units import format_time
from broker.policy.backoff import wait_after

_LONGER = 4  # Times a sub-entry's back-off, since an empty pilot costs more than a refusal.
_MOST_NOTICES = 20
_MOST_EXCUSED = 3  # Empty pilots in a row, at an entry whose other pilots start the jobs.
_TAKEN_WITHIN = 600.0  # Seconds. A free slot that has started none of the jobs by then is not going to.
_NO_CLAUSE_FAILS = (
    "No clause of their requirements is known to fail there: "
    "look for a concurrency limit, a quota or a firewall"
)


def longest_wait(settings: BackoffSettings) -> float:
    return _LONGER * settings.ceiling


@dataclass
class Slowdown:
    entry: str  # Of the last empty pilot.
    since: float
    until: float  # The jobs ask for no pilot before then.
    strikes: int
    measured: bool  # The pilot itself reported that it had no payload.
    allowed: int = 1  # How many of them ask afterwards.


@dataclass
class Waiting:
    """The jobs that share one `JobGroup.key`."""

    since: float
    unmoved_since: float  # None of them has started or gone since then.
    payloads_before: int  # The client's count of payloads at that time.
    firsts: Sequence[str] = ()
    number: int = 0
    # From the last packing.
    needs: Mapping[str, Shape] = field(default_factory=dict)
    has_slot: bool = False
    misfit: str = ""
    asks: set[str] = field(default_factory=set)
    asked_until: dict[str, float] = field(default_factory=dict)  # By entry.
    avoided_until: dict[str, float] = field(default_factory=dict)
    excused: Counter[str] = field(default_factory=Counter)  # By entry: one for each pilot that served them.
    slowdown: Slowdown | None = None

    def counted(self, now: float) -> int | None:
        if self.slowdown is None:
            return None
        return 0 if now < self.slowdown.until else self.slowdown.allowed

    def avoids(self, now: float) -> frozenset[str]:
        return frozenset(entry for entry, until in self.avoided_until.items() if now < until)

    def ignores(self, forecast: Forecast, now: float) -> tuple[Availability, ...]:
        """The slots that these jobs no longer count on. Slowed ones need a new pilot to prove themselves."""
        waited = now - self.unmoved_since
        ignored = [Availability.FREE] if self.slowdown or waited > _TAKEN_WITHIN else []
        if self.slowdown or waited > forecast.horizon(self.needs):  # The forecast was wrong about them.
            ignored.append(Availability.SOON_FREE)
        return tuple(ignored)

    def awaits_verdict(self, unused: Mapping[str, float]) -> bool:
        """Their one pilot has come, and has yet to start a job or leave."""
        if self.slowdown is None or self.slowdown.allowed > 1:
            return False
        return any(self.slowdown.until <= unused.get(e, 0) <= at for e, at in self.asked_until.items())


class WaitingJobs:
    def __init__(self) -> None:
        self.by_key: dict[str, Waiting] = {}

    def update(self, groups: Iterable[JobGroup], payloads: int, now: float) -> None:
        same_key = defaultdict(list)
        for group in groups:
            same_key[group.key].append(group)
        self.by_key = {key: self.by_key.get(key) or Waiting(now, now, payloads) for key in same_key}
        for key, jobs in self.by_key.items():
            firsts = list(dict.fromkeys(group.first for group in same_key[key]))
            number = sum(group.number for group in same_key[key])
            if number < jobs.number or not set(firsts).issuperset(jobs.firsts):
                jobs.unmoved_since, jobs.payloads_before = now, payloads
                if jobs.slowdown and not jobs.slowdown.measured:
                    jobs.slowdown = None
            jobs.firsts, jobs.number = firsts, number
            jobs.asked_until |= dict.fromkeys(jobs.asks, now)

    def left_empty(self, pilot: EmptyPilot, settings: BackoffSettings, now: float) -> None:
        """Slow the jobs that asked for the pilot, and waited for all its life."""
        entry = pilot.place.entry
        for jobs in self._that_asked(entry, pilot.submitted):
            moving = jobs.unmoved_since > pilot.started
            if jobs.since > pilot.started or (moving and not pilot.measured):
                continue
            if pilot.dismissed and (moving or jobs.has_slot):  # They had other slots.
                continue
            if moving and jobs.excused[entry]:  # It may have had a broken node.
                jobs.excused[entry] -= 1
                continue
            jobs.avoided_until[entry] = now + settings.ceiling
            if moving and jobs.needs.keys() - jobs.avoids(now):  # The fault may be this entry's alone.
                continue
            last = jobs.slowdown
            if last is None or pilot.submitted >= last.since:  # Pilots that were sent together count once.
                strikes = last.strikes + 1 if last else 0
                until = now + _LONGER * wait_after(strikes, settings)
                jobs.slowdown = Slowdown(entry, now, until, strikes, pilot.measured)

    def got_payload(self, pilot: Followed) -> None:
        """Each new pilot that starts slowed jobs lets them ask for two more."""
        entry, started = pilot.place.entry, pilot.started or 0
        for jobs in self._that_asked(entry, pilot.ref.submitted):
            if jobs.unmoved_since < started:
                continue
            jobs.excused[entry] = min(jobs.excused[entry] + 1, _MOST_EXCUSED)
            if (slowdown := jobs.slowdown) and pilot.in_pool and started >= slowdown.since:
                jobs.avoided_until.pop(entry, None)
                slowdown.allowed += 2 * pilot.in_pool.shape.cpus
                if slowdown.allowed >= jobs.number:
                    jobs.slowdown = None

    def _that_asked(self, entry: str, submitted: float) -> list[Waiting]:
        return [jobs for jobs in self.by_key.values() if jobs.asked_until.get(entry, 0) >= submitted]

    def weighed(
        self, groups: Iterable[JobGroup], forecast: Forecast, unused: Mapping[str, float], now: float
    ) -> Iterator[JobGroup]:
        """The groups, each with what its history allows it. `unused` is `PoolPilots.newest_unused`."""
        left = {key: jobs.counted(now) for key, jobs in self.by_key.items()}
        for group in groups:
            jobs, counted = self.by_key[group.key], left[group.key]
            if counted is not None:
                left[group.key] = max(counted - group.number, 0)
            ignores = jobs.ignores(forecast, now)
            if Availability.SOON_FREE in ignores:
                followers = int(jobs.awaits_verdict(unused))
            else:
                followers = forecast.followers(group.number)
            yield group._replace(
                slowed_at=jobs.slowdown.entry if jobs.slowdown else "",
                counted=counted,
                avoids=jobs.avoids(now),
                ignores=ignores,
                followers=followers,
            )

    def packed(self, groups: Iterable[JobGroup], results: Iterable[GroupResult]) -> None:
        for jobs in self.by_key.values():
            jobs.needs, jobs.has_slot, jobs.asks, jobs.misfit = {}, False, set(), ""
        for group, (needs, placement, misfit) in zip(groups, results, strict=True):
            jobs = self.by_key[group.key]
            jobs.needs = {**jobs.needs, **needs}
            jobs.has_slot |= placement.has_slot
            jobs.asks |= placement.entries
            jobs.misfit = jobs.misfit or misfit

    def notices(self, now: float) -> Iterator[tuple[str, str]]:
        """An entry and a sentence for each slowed group. Jobs that fit no entry have a better reason."""
        slowed = [(jobs, jobs.slowdown) for jobs in self.by_key.values() if jobs.slowdown and jobs.needs]
        for jobs, slowdown in sorted(slowed, key=lambda pair: -pair[0].number)[:_MOST_NOTICES]:
            pace = (
                f"they ask for no pilot until {format_time(slowdown.until)}"
                if now < slowdown.until
                else "they get pilots a few at a time"
            )
            cause = f"The job does not fit there: {jobs.misfit}" if jobs.misfit else _NO_CLAUSE_FAILS
            text = (
                f"{jobs.number} idle job{'s' * (jobs.number != 1)}, such as {jobs.firsts[0]}, did not start "
                f"on pilots at {slowdown.entry}, so {pace}. {cause}"
            )
            yield slowdown.entry, text
