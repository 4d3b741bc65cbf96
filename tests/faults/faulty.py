"""A store and a back end that fail in every way that the promises allow for."""

import asyncio
from copy import copy
from dataclasses import replace

from broker.backends.protocol import BackendError
from broker.model.pilots import State
from broker.model.replies import Accepted, InDoubt, Refused
from broker.simulator.standins import ModelBackend
from broker.store.changes import Saved
from broker.store.database import StoreError


class Life:
    """One run of the daemon. Once it is over, nothing that it does has any effect."""

    def __init__(self, history):
        self.history = history
        self.over = asyncio.Event()

    def dead(self, step):
        """Called on both sides of every effect, so that a crash can fall between any two."""
        if not self.over.is_set() and self.history.fault(f"crash {step}", self.history.crash_rate):
            self.over.set()
        return self.over.is_set()


class FaultyStore:
    def __init__(self, life):
        self._life = life

    async def commit(self, changes):
        history = self._life.history
        await asyncio.sleep(0.005)
        if self._life.dead("before a commit") or history.disk_full:
            raise StoreError("the disk is full")
        await history.disk.commit(changes)
        self._life.dead("after a commit")


class MemoryDisk:
    """What the database would give back, at a tenth of the cost of SQL."""

    def __init__(self):
        self._pilots, self._batches, self._spending, self._notes = {}, {}, {}, {}

    async def commit(self, changes):
        self._pilots |= {key: copy(pilot) for key, pilot in changes.pilots.items()}
        self._pilots = {key: each for key, each in self._pilots.items() if key not in changes.cancelled}
        self._batches |= {key: copy(batch) for key, batch in changes.batches.items()}
        self._spending |= changes.spending
        self._notes |= changes.notes

    def load(self, now):
        saved = Saved(
            [copy(pilot) for _, pilot in sorted(self._pilots.items()) if pilot.ending is None],
            {key: copy(batch) for key, batch in self._batches.items()},
            {key: spend for key, spend in self._spending.items() if spend},
        )
        for (kind, key), value in self._notes.items():
            if value is not None:
                saved.notes.setdefault(kind, {})[key] = value
        return saved


class FaultyBackend(ModelBackend):
    def __init__(self, config, name, life):
        super().__init__(config, name, life.history.world)
        self._life, self._fault, self._rng = life, life.history.fault, life.history.rng

    async def list(self, *, everything):
        self._check("before a listing")
        listing = await super().list(everything=everything)
        await asyncio.sleep(self._rng.uniform(1, 15) if self._fault("stale listing") else 0.01)
        self._check("after a listing")
        if self._fault("failed listing"):
            raise BackendError("timed out")
        return listing

    async def submit(self, batch):
        if self._life.dead("before a submission"):
            return InDoubt("dead")
        if self._fault("refusal"):
            return Refused("no")
        if self._fault("refusal of a part"):
            taken = await super().submit(replace(batch, count=self._rng.randrange(batch.count)))
            await asyncio.sleep(self._rng.uniform(0, 10))
            lost = self._life.dead("after a submission") or not isinstance(taken, Accepted)
            return InDoubt("timed out") if lost else Refused("no more", taken.job_ids)
        if self._fault("late arrival"):
            # Any part of it, as late as `settle` allows.
            for _ in range(self._rng.randint(0, batch.count)):
                delay = self._rng.uniform(0, self.settings.settle - 0.1)
                arrival = batch.place, batch.id, batch.pilot.walltime
                asyncio.get_running_loop().call_later(delay, self.world.arrive, *arrival)
            self._life.dead("during a submission")
            return InDoubt("timed out")
        result = await super().submit(batch)
        await asyncio.sleep(self._rng.uniform(1, 30) if self._fault("slow reply") else 0.01)
        lost = self._life.dead("after a submission") or self._fault("lost reply")
        return InDoubt("timed out") if lost else result

    async def remove(self, pilots, **how):
        await asyncio.sleep(self._rng.uniform(0, 5))
        for job in self._live(pilots):
            # Left to chance, this race comes up in one history of hundreds.
            if job.seen.state is State.IDLE and self._fault("start during a removal", 0.5):
                self.world.start(job)
        self._check("before a removal")
        await super().remove(pilots, **how)
        self._check("after a removal")

    async def release(self, pilots):
        self._check("before a release")
        await super().release(pilots)
        self._check("after a release")

    async def outcomes(self, pilots):
        self._check("before outcomes")
        return {} if self._fault("no record") else await super().outcomes(pilots)

    def _check(self, step):
        if self._life.dead(step):
            raise BackendError("dead")
