"""Makes room for a large job that smaller ones keep passing, where a limit allows no pilot for it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from broker.config.effective import Config
from broker.demand.pool.messages import JoinedPilot, Outlook
from broker.demand.pool.packing import PilotId, Supply
from broker.demand.pool.pilots import Followed, PoolPilots
from broker.demand.pool.waiting import Waiting, longest_wait
from broker.demand.protocol import Room
from broker.model.orders import Order
from broker.model.slots import Shape

_ONE_PILOT_IN = 10  # At most so many drain for a turn.
_MOST_JOBS_EACH = 10  # Then the smaller jobs get the pilot back.

Accepting = Sequence[tuple[Followed, JoinedPilot]]


@dataclass
class Turn:
    jobs: Waiting
    began: float
    entry: str
    orders: Mapping[PilotId, Order]
    text: str
    scope: str | None = None  # Where pilots are retired. The room that they leave is for `entry` alone.
    owed: int = field(init=False)  # Of the jobs that waited when it began, those that have yet to start.

    def __post_init__(self) -> None:
        self.owed = min(self.jobs.number, _MOST_JOBS_EACH * len(self.orders))


class Turns:
    """One group of jobs at a time, since the cores that are kept for it stand idle meanwhile."""

    def __init__(self, pilots: PoolPilots) -> None:
        self.current: Turn | None = None
        self._pilots = pilots
        self._not_before: dict[str, float] = {}  # By job, after a turn that did not start it.

    def update(
        self,
        waiting: Sequence[Waiting],
        outlooks: Mapping[str, Outlook],
        rooms: Mapping[str, Room],
        config: Config,
        now: float,
    ) -> None:
        self._not_before = {job: time for job, time in self._not_before.items() if time > now}
        if turn := self.current:
            if any(jobs is turn.jobs for jobs in waiting) and turn.entry in turn.jobs.needs:
                self._follow(turn, outlooks[turn.entry].supply, config, now)
            else:
                self.current = None
            return
        has_pilot_in_sight = {entry for entry, each in outlooks.items() if each.supply.room or each.starting}
        passed_over = [
            jobs
            for jobs in waiting
            if has_pilot_in_sight.isdisjoint(jobs.needs) and self._is_passed_over(jobs, outlooks)
        ]
        accepting = self._accepting(now) if passed_over else []
        # Most groups are no larger than what runs, and this rules them out without a look at each pilot.
        payloads = {each for _, shown in accepting for each in shown.payloads}
        smallest = Shape(*map(min, zip(*payloads, strict=True))) if payloads else None
        for jobs in sorted(passed_over, key=lambda jobs: jobs.unmoved_since):
            if smallest and not all(_covers(smallest, need) for need in set(jobs.needs.values())):
                self.current = _keep_pilots(jobs, accepting, rooms, now)
            self.current = self.current or _retire(jobs, accepting, outlooks, rooms, config, now)
            if self.current:
                return

    def _follow(self, turn: Turn, supply: Supply, config: Config, now: float) -> None:
        """Ends the turn once it has served its jobs, or can no longer."""
        has_moved = turn.jobs.unmoved_since > turn.began
        turn.owed -= turn.jobs.unmoved_since == now
        if not turn.owed or (turn.scope and (has_moved or supply.queued or supply.started)):
            self.current = None
        elif self._pilots.live.keys().isdisjoint(turn.orders) and not (turn.scope and supply.room):
            self.current = None
            if not has_moved:
                wait = longest_wait(config.upkeep_of(turn.entry).backoff)
                self._not_before[turn.jobs.firsts[0]] = now + wait

    def _is_passed_over(self, jobs: Waiting, outlooks: Mapping[str, Outlook]) -> bool:
        """No slot is free for it, and a pilot's worth of other jobs has started meanwhile."""
        if jobs.has_slot or jobs.slowdown or not jobs.needs or jobs.firsts[0] in self._not_before:
            return False
        passed = self._pilots.payloads - jobs.payloads_before
        return passed > 0 and any(passed >= outlooks[entry].offer.shape.cpus for entry in jobs.needs)

    def _accepting(self, now: float) -> Accepting:
        """The pilots that take jobs, those with the fewest payloads first."""
        found = ((p, p.in_pool) for p in self._pilots.live.values() if p.in_pool and p.in_pool.work)
        return sorted((each for each in found if each[1].retires > now), key=lambda e: len(e[1].payloads))


def _keep_pilots(jobs: Waiting, accepting: Accepting, rooms: Mapping[str, Room], now: float) -> Turn | None:
    """Pilots that are large enough take no smaller job meanwhile."""
    kept = []
    for pilot, shown in accepting:
        need = jobs.needs.get(pilot.place.entry)
        # Where any slot that comes free would do, it is the pool that prefers the other jobs.
        if need and shown.shape.holds(need) and not all(_covers(each, need) for each in shown.payloads):
            kept.append((pilot, need))
    if not (kept := kept[: max(min(jobs.number, len(accepting) // _ONE_PILOT_IN), 1)]):
        return None
    orders = {p.id: Order(min_cpus=n.cpus, min_memory=n.memory, min_gpus=n.gpus) for p, n in kept}
    entry = kept[0][0].place.entry
    return Turn(jobs, now, entry, orders, _text(jobs, entry, rooms, orders, "closed to smaller jobs"))


def _retire(
    jobs: Waiting,
    accepting: Accepting,
    outlooks: Mapping[str, Outlook],
    rooms: Mapping[str, Room],
    config: Config,
    now: float,
) -> Turn | None:
    """Its entries have no pilot, because those of other entries fill a limit that they share."""
    if any(outlooks[entry].supply.started for entry in jobs.needs):
        return None
    for entry in sorted(jobs.needs, key=lambda entry: outlooks[entry].supply.rank):
        limit, orders = rooms[entry].limit, {}
        lacking = {"max_total": 1, "max_cores": outlooks[entry].offer.shape.cpus}.get(limit.code, 0)
        # A limit of the entry alone is not filled by other entries.
        for pilot, shown in accepting if lacking and limit.scope.entry is None else ():
            if lacking > 0 and limit.scope in config.scopes_of(pilot.place):
                orders[pilot.id] = Order(retire_at=now)
                lacking -= shown.shape.cpus
        if orders and lacking <= 0:
            text = _text(jobs, entry, rooms, orders, "retiring to make room")
            return Turn(jobs, now, entry, orders, text, limit.scope)
    return None


def _covers(payload: Shape, need: Shape) -> bool:
    return payload.holds(need._replace(disk=0)) > 0


def _text(jobs: Waiting, entry: str, rooms: Mapping[str, Room], pilots: Collection[PilotId], how: str) -> str:
    need, limit = jobs.needs[entry], rooms[entry].limit
    named = ", ".join(job_id for _, job_id in islice(pilots, 3)) + ", ..." * (len(pilots) > 3)
    return (
        f"job {jobs.firsts[0]} waits for {need.describe([0, 1, 3] if need.gpus else [0, 1])} in one pilot. "
        f"Other jobs have passed it, and {limit.code} of {limit.scope} admits no new pilot, "
        f"so {f'pilots {named} are' if len(pilots) > 1 else f'pilot {named} is'} {how}"
    )
