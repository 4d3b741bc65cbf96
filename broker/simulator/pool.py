"""The true state of one client's modelled pool: its jobs, its glideins and its negotiator."""

import asyncio
import random
from bisect import insort

from broker.config.tables import PilotSettings
from broker.demand.pool.packing import PilotId
from broker.model.slots import Shape
from broker.model.units import megabytes
from broker.model.work import Work
from broker.simulator.glidein import Glidein
from broker.simulator.jobs import JobQueue, Kind
from broker.simulator.scenario import Jobs
from broker.simulator.world import Job, World


class Pool:
    def __init__(self, world: World, negotiation: float, seed: str) -> None:
        self.world = world
        self.queue = JobQueue()
        self.glideins: dict[PilotId, Glidein] = {}  # Those that run.
        self._negotiation = negotiation
        # Apart, so that every configuration gets the same jobs.
        self._jobs_rng, self._cycles_rng = random.Random(f"jobs {seed}"), random.Random(f"cycles {seed}")
        self._await_cycle()

    def submit(self, jobs: Jobs) -> None:
        """`jobs.at` counts from now."""
        need = Shape(jobs.cpus, megabytes(jobs.memory or 1) or 1, 0, jobs.gpus)
        kind, rng = Kind(need, jobs.stated_runtime, jobs.never_starts), self._jobs_rng
        for _ in range(jobs.count):
            runtime = jobs.runtime * (1 + jobs.spread * rng.uniform(-1, 1))
            asyncio.get_running_loop().call_later(
                jobs.at + jobs.over * rng.random(), self._arrive, kind, runtime
            )

    def launch(self, job: Job, pilot: PilotSettings, startup: float) -> None:
        key = job.seen.place.backend, job.seen.job_id
        self.glideins[key] = Glidein(self.world, job, pilot, startup, self.queue)
        job.stop = lambda: self.glideins.pop(key).stop()

    def report_of(self, job: Job) -> Work | None:
        glidein = self.glideins.get((job.seen.place.backend, job.seen.job_id))
        return glidein.report() if glidein else job.work

    def _arrive(self, kind: Kind, runtime: float) -> None:
        self.queue.submit(kind, runtime, self.world.clock.time())

    def _await_cycle(self) -> None:
        # Exact periods would keep step with the broker's readings.
        pause = self._negotiation * self._cycles_rng.uniform(0.9, 1.1)
        asyncio.get_running_loop().call_later(pause, self._negotiate)

    def _negotiate(self) -> None:
        """The oldest job first, each into the fullest glidein that takes it."""
        self._await_cycle()
        now, queue = self.world.clock.time(), self.queue
        kinds = queue.startable()
        fullest = sorted(
            (each for each in self.glideins.values() if kinds and each.free.cpus), key=_free_cpus
        )
        while kinds:
            kind = queue.oldest(kinds)
            if glidein := next((each for each in fullest if each.admits(kind, now)), None):
                fullest.remove(glidein)
                glidein.start(kind)
                if glidein.free.cpus:
                    insort(fullest, glidein, key=_free_cpus)
            if not glidein or kind not in queue.waiting:
                kinds.remove(kind)


def _free_cpus(glidein: Glidein) -> int:
    return glidein.free.cpus
