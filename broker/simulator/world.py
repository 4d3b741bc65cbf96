"""The true state of modelled queues and sites, which the broker sees only through its back ends."""

import asyncio
import random
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from broker.model.pilots import Ending, Outcome, Place, Seen, State
from broker.model.work import Work
from broker.simulator.scenario import Behaviour
from broker.state.clock import Clock

_FAILURE_TAKES = 5.0


@dataclass(slots=True, eq=False)
class Job:
    seen: Seen
    walltime: float | None
    ending: Ending | None = None
    stop: Callable[[], Work] | None = None  # Set while a modelled glidein runs in it.
    work: Work | None = None  # That glidein's last report.


@dataclass(slots=True)
class Site:
    behaviour: Behaviour
    down: int = 0  # Outages under way.
    running: int = 0
    ready: deque[Job] = field(default_factory=deque)


@dataclass(slots=True)
class Queue:
    down: int = 0
    live: dict[str, Job] = field(default_factory=dict)
    history: dict[str, Job] = field(default_factory=dict)
    changed: dict[str, None] = field(default_factory=dict)  # Since the last listing.


class World:
    def __init__(self, behaviour: Callable[[str], Behaviour], clock: Clock, rng: random.Random) -> None:
        self.clock = clock
        self.queues: dict[str, Queue] = defaultdict(Queue)
        self.waits: list[float] = []  # Of each pilot that started.
        self.ended: list[Job] = []
        self.tally: Counter[tuple[Place, State]] = Counter()  # Of the live ones.
        # Starts a glidein in a pilot, if it should have one. The glidein then decides when the pilot ends.
        self.launch: Callable[[Job], bool] = lambda job: False
        self._behaviour = behaviour
        self._rng = rng
        self._sites: dict[str, Site] = {}
        self._numbers = count(1)

    def site(self, entry: str, sub_entry: str) -> Site:
        name = f"{entry}/{sub_entry}"
        if name not in self._sites:
            self._sites[name] = Site(self._behaviour(name))
        return self._sites[name]

    def jobs(self) -> list[Job]:
        return [job for queue in self.queues.values() for job in queue.live.values()]

    def arrive(self, place: Place, batch: str, walltime: float | None) -> Job:
        job = Job(
            Seen(str(next(self._numbers)), place, batch, State.IDLE, submitted=self.clock.time()), walltime
        )
        self.queues[place.backend].live[job.seen.job_id] = job
        self.tally[place, State.IDLE] += 1
        self.wait(job)
        return job

    def wait(self, job: Job) -> None:
        self.change(job, state=State.IDLE, reason="")
        site = self._site_of(job)
        asyncio.get_running_loop().call_later(
            self._rng.expovariate(1) * site.behaviour.wait, self._ready, job
        )

    def change(self, job: Job, **facts: object) -> None:
        self.tally[job.seen.place, job.seen.state] -= 1
        job.seen = job.seen._replace(**facts)  # type: ignore[arg-type]
        self.tally[job.seen.place, job.seen.state] += 1
        self.queues[job.seen.place.backend].changed[job.seen.job_id] = None

    def end(self, job: Job, outcome: Outcome, message: str = "") -> None:
        if job.ending:
            return
        job.ending = Ending(outcome, job.seen.started, self.clock.time(), message=message)
        if job.stop:
            job.work, job.stop = job.stop(), None
        queue = self.queues[job.seen.place.backend]
        queue.history[job.seen.job_id] = queue.live.pop(job.seen.job_id)
        queue.changed[job.seen.job_id] = None
        self.tally[job.seen.place, job.seen.state] -= 1
        self.ended.append(job)
        if job.seen.started is not None:
            self._site_of(job).running -= 1
            self.fill_slots(self._site_of(job))

    def fill_slots(self, site: Site) -> None:
        while site.ready and not site.down and site.running < site.behaviour.slots:
            job = site.ready.popleft()
            if job.ending is None and job.seen.state is State.IDLE:
                self.start(job)

    def _site_of(self, job: Job) -> Site:
        return self.site(job.seen.place.entry, job.seen.place.sub_entry)

    def _ready(self, job: Job) -> None:
        self._site_of(job).ready.append(job)
        self.fill_slots(self._site_of(job))

    def start(self, job: Job) -> None:
        site, now = self._site_of(job), self.clock.time()
        site.running += 1
        self.change(job, state=State.RUNNING, started=now)
        self.waits.append(now - (job.seen.submitted or now))
        seconds, outcome, message = site.behaviour.runtime, Outcome.COMPLETED, ""
        if self._rng.random() < site.behaviour.failures:
            seconds, outcome, message = _FAILURE_TAKES, Outcome.FAILED, "the node is broken"
        elif self.launch(job):
            return
        if job.walltime is not None and seconds > job.walltime:
            seconds, outcome, message = job.walltime, Outcome.TIMED_OUT, ""
        asyncio.get_running_loop().call_later(seconds, self.end, job, outcome, message)
