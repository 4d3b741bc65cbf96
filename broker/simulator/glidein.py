"""A modelled glidein: one partitionable slot, which keeps count of its time and obeys orders."""

import asyncio
from collections import defaultdict
from typing import NamedTuple

from broker.config.tables import PilotSettings
from broker.demand.pool import slot
from broker.model.orders import Order
from broker.model.pilots import Outcome
from broker.model.work import Work
from broker.simulator.jobs import JobQueue, Kind, Payload
from broker.simulator.world import Job, World

_CLAIM_WORKLIFE = 1200  # HTCondor's default: an older claim gets no further job.


class _Run(NamedTuple):
    began: float
    claimed: float
    timer: asyncio.TimerHandle


class Glidein:
    def __init__(self, world: World, job: Job, pilot: PilotSettings, startup: float, queue: JobQueue) -> None:
        assert pilot.glidein
        now = world.clock.time()
        self.job = job
        self.shape = self.free = slot.shape_of(pilot)
        self.running: dict[Payload, _Run] = {}
        self.joined = False
        self.order = Order()
        self._world = world
        self._queue = queue
        self._idle_timeout = pilot.glidein.idle_timeout
        self._began = self._counted_until = now
        self._joins = self._idle_since = now + startup
        self._lifetime = [now + age for age in slot.lifetime(job.walltime or slot.NEVER)]
        self.retires, self.dies = self._lifetime
        self._core_seconds: dict[str, float] = defaultdict(float)
        self._payloads = self._evicted = 0
        self._timer = asyncio.get_running_loop().call_later(0, self._review)

    def admits(self, kind: Kind, now: float) -> bool:
        need, order = kind.need, self.order
        large = (
            need.cpus >= order.min_cpus and need.memory >= order.min_memory and need.gpus >= order.min_gpus
        )
        in_time = now < self.retires and now + kind.stated_runtime <= self.dies
        return self.joined and large and in_time and self.free.holds(need) > 0

    def start(self, kind: Kind, claimed: float | None = None) -> None:
        now = self._count()
        payload = self._queue.take(kind, now)
        timer = asyncio.get_running_loop().call_later(payload.runtime, self._finish, payload)
        self.running[payload] = _Run(now, claimed or now, timer)
        self.free = self.free.less(kind.need)
        self._payloads += 1

    def obey(self, order: Order) -> None:
        if order != self.order:
            self._count()
            self.order = order
            self.dies = min(self._lifetime[1], order.end_by or self._lifetime[1])
            self.retires = min(self._lifetime[0], order.retire_at or self.dies, self.dies)
            self._review()

    def report(self) -> Work:
        age, seconds = self._count() - self._began, self._core_seconds
        return Work(
            age,
            self.job.ending is not None,
            self._payloads,
            self._evicted,
            max(seconds["running"] - seconds["lost"], 0),
            seconds["lost"],
            seconds["startup"],
            seconds["waiting"],
            seconds["draining"],
            self.shape.cpus,
            idle=0 if self.running else max(self._counted_until - self._idle_since, 0),
        )

    def stop(self) -> Work:
        """Its pilot has ended. Evicted jobs wait again, and begin anew."""
        now = self._count()
        self._timer.cancel()
        for payload, run in self.running.items():
            run.timer.cancel()
            self._core_seconds["lost"] += (now - run.began) * payload.kind.need.cpus
            self._evicted, self._idle_since = self._evicted + 1, now
            self._queue.put(payload, now)
        self.running, self.free = {}, self.shape
        return self.report()

    def _finish(self, payload: Payload) -> None:
        now, need = self._count(), payload.kind.need
        claimed = self.running.pop(payload).claimed
        payload.finished, self.free, self._idle_since = True, self.free.less(need, -1), now
        if now - claimed < _CLAIM_WORKLIFE:
            kinds = [kind for kind in self._queue.startable() if kind.need == need and self.admits(kind, now)]
            if kinds:
                self.start(self._queue.oldest(kinds), claimed)
        if not self.running:
            self._review()

    def _review(self) -> None:
        """Joins or leaves if it is time, and wakes at the next moment that may change either."""
        now, gives_up = self._count(), self._idle_since + self._idle_timeout
        self._timer.cancel()
        self.joined = now >= self._joins
        unwanted = self.order.leave_if_idle or now >= min(self.retires, gives_up)
        if now >= self.dies or (unwanted and self.joined and not self.running):
            self._world.end(self.job, Outcome.COMPLETED)
            return
        wakes = min(at for at in (self._joins, gives_up, self.retires, self.dies) if at > now)
        self._timer = asyncio.get_running_loop().call_later(wakes - now, self._review)

    def _count(self) -> float:
        """Books the time since the last change, and returns the present."""
        now, order = self._world.clock.time(), self.order
        closed = self._counted_until >= self.retires or order.min_cpus or order.min_memory or order.min_gpus
        use = "startup" if not self.joined else "draining" if closed else "waiting"
        self._core_seconds[use] += (now - self._counted_until) * self.free.cpus
        self._core_seconds["running"] += (now - self._counted_until) * (self.shape.cpus - self.free.cpus)
        self._counted_until = now
        return now
