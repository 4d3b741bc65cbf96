"""Makes room for a large job that smaller ones keep passing, where a limit allows no pilot for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from broker.config.effective import Config
from broker.demand.pool.messages import JoinedPilot, Outlook
from broker.demand.pool.packing import PilotId
from broker.demand.pool.pilots import Followed, PoolPilots
from broker.demand.pool.waiting import Waiting
from broker.demand.protocol import Room
from broker.model.decisions import Reason
from broker.model.orders import Order
from broker.model.slots import Shape


@dataclass
class Turn:
    jobs: Waiting
    began: float
    entry: str
    orders: Mapping[PilotId, Order]
    text: str
    scope: str | None = None  # Where pilots are retired. The room that they leave is for `entry` alone.


class Turns:
    """One job at a time, since the cores that are kept for it stand idle meanwhile."""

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
            supply = outlooks[turn.entry].supply if turn.entry in turn.jobs.needs else None
            waits = any(jobs is turn.jobs for jobs in waiting) and turn.jobs.unmoved_since <= turn.began
            if not waits or not supply or (turn.scope and (supply.queued or supply.started)):
                self.current = None
            elif self._pilots.live.keys().isdisjoint(turn.orders) and not (turn.scope and supply.room):
                self._not_before[turn.jobs.firsts[0]] = now + config.upkeep_of(turn.entry).backoff.ceiling
                self.current = None
            return
        for jobs in sorted(waiting, key=lambda jobs: jobs.unmoved_since):
            if self._is_passed_over(jobs, outlooks):
                self.current = self._keep_pilot(jobs, rooms, now) or self._retire(
                    jobs, outlooks, rooms, config, now
                )
                if self.current:
                    return

    def _is_passed_over(self, jobs: Waiting, outlooks: Mapping[str, Outlook]) -> bool:
        """No slot or pilot is in sight for it, and a pilot's worth of other jobs has started meanwhile."""
        if jobs.has_slot or jobs.slowdown or not jobs.needs or jobs.firsts[0] in self._not_before:
            return False
        own = [outlooks[entry] for entry in jobs.needs]
        passed = self._pilots.payloads - jobs.payloads_before
        return not any(each.supply.room for each in own) and passed >= min(e.offer.shape.cpus for e in own)

    def _accepting(self, now: float) -> list[tuple[Followed, JoinedPilot]]:
        """The pilots that take jobs, those with the fewest payloads first."""
        found = ((p, p.in_pool) for p in self._pilots.live.values() if p.in_pool and p.in_pool.work)
        return sorted((each for each in found if each[1].retires > now), key=lambda e: len(e[1].payloads))

    def _keep_pilot(self, jobs: Waiting, rooms: Mapping[str, Room], now: float) -> Turn | None:
        """A pilot that is large enough takes no smaller job until this one has started."""
        for pilot, shown in self._accepting(now):
            entry = pilot.place.entry
            if (need := jobs.needs.get(entry)) and shown.shape.holds(need):
                if all(payload.holds(need._replace(disk=0)) for payload in shown.payloads):
                    continue  # Any slot that ends there would do, so the pool prefers the others.
                order = Order(min_cpus=need.cpus, min_memory=need.memory, min_gpus=need.gpus)
                remedy = f"pilot {pilot.ref.job_id} takes no smaller job until then"
                return Turn(
                    jobs, now, entry, {pilot.id: order}, _text(jobs, need, rooms[entry].limit, remedy)
                )
        return None

    def _retire(
        self,
        jobs: Waiting,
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
            for pilot, shown in self._accepting(now):
                if lacking > 0 and limit.scope in config.scopes_of(pilot.place):
                    orders[pilot.id] = Order(retire_at=now)
                    lacking -= shown.shape.cpus
            if orders and lacking <= 0:
                remedy = f"pilots retire to make room: {', '.join(job_id for _, job_id in orders)}"
                return Turn(
                    jobs, now, entry, orders, _text(jobs, jobs.needs[entry], limit, remedy), limit.scope
                )
        return None


def _text(jobs: Waiting, need: Shape, limit: Reason, remedy: str) -> str:
    resources = need.describe([0, 1, 3] if need.gpus else [0, 1])
    return (
        f"job {jobs.firsts[0]} waits for {resources} in one pilot, while smaller jobs pass it and "
        f"{limit.scope} admits no more pilots ({limit.code}); {remedy}"
    )
