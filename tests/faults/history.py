"""One seeded history: the real engine under random faults, judged by the sites' true state."""

import asyncio
import random
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial

from broker.engine.engine import Engine
from broker.engine.parts import Parts
from broker.model import scopes
from broker.model.limits import LIMITS
from broker.model.pilots import Outcome, State
from broker.model.requests import REST, Request
from broker.simulator.scenario import Behaviour
from broker.simulator.standins import model_batch, stage_nothing
from broker.simulator.virtual import VirtualClock, run_virtually
from broker.simulator.world import World
from broker.store.database import StoreError
from tests.faults.faulty import FaultyBackend, FaultyStore, Life

STORM, CALM = 150, 40  # Seconds with faults, and then without.
WALLTIME = 120
PAIRS = [(entry, client) for entry in "ef" for client in "cd"]


def configuration(rng):
    def limits(*always):
        highest = {"max_idle": 8, "max_total": 16, "max_per_minute": 12}
        keys = [key for key in highest if key in always or rng.random() < 0.25]
        return "{ " + ", ".join(f"{key} = {rng.randint(2, highest[key])}" for key in keys) + " }"

    return f"""
        broker = {{ name = "test", state_dir = "state", interval = "20s" }}
        backends.one = {{ type = "htcondor", schedd = "one", limits = {limits()} }}
        backends.two = {{ type = "htcondor", schedd = "two" }}
        groups.g = {{ limits = {limits()} }}
        clients.c.limits = {limits()}
        clients.c.budget = {{ core_hours = {rng.choice([0.3, 99])}, period = "total" }}
        [defaults]
        pilot = {{ executable = "/bin/true", walltime = "{WALLTIME}s" }}
        backoff = {{ first = "5s", ceiling = "20s" }}
        held = {{ release_after = "20s", remove_after = "60s" }}
        excess_grace = "10s"
        stall_after = "never"
        [entries.e]
        backend = "one"
        limits = {limits("max_idle", "max_total")}
        client_limits = {limits()}
        sub_entries.s = {{ groups = ["g"], limits = {limits()} }}
        sub_entries.t = {{ backend = "two" }}
        [entries.f]
        backend = ["one", "two"]
        groups = ["g"]
        selection = "{rng.choice(["depth-fill", "glideinwms"])}"
        limits = {limits("max_idle", "max_total")}
    """


class JudgedWorld(World):
    """Looks at every limit at the moment that a pilot reaches its queue."""

    def __init__(self, config, rng):
        def behaviour(_):
            return Behaviour.model_construct(
                slots=rng.choice([0, 2, 20]),
                wait=rng.choice([1, 30]),
                runtime=rng.choice([10, 60, 600]),
                failures=rng.choice([0, 0, 0.5]),
            )

        super().__init__(behaviour, VirtualClock(), rng)
        self.config = config
        self.broken = []
        self.still = False
        self.rates_forgotten = float("-inf")
        self._arrivals = defaultdict(list)

    def wait(self, job):
        """A submission and a release both end here."""
        super().wait(job)
        place, now = job.seen.place, self.clock.monotonic()
        for scope in self.config.scopes_of(place):
            self._arrivals[scope].append(now)
            jobs = [each for each in self.jobs() if scope in self.config.scopes_of(each.seen.place)]
            since = max(now - LIMITS["max_per_minute"].window, self.rates_forgotten)
            true = {
                "max_total": len(jobs),
                "max_idle": sum(each.seen.state is State.IDLE for each in jobs),
                "max_per_minute": sum(at > since for at in self._arrivals[scope]),
            }
            for key, number in true.items():
                limit = getattr(self.config.limits_of(scope), key)
                if limit is not None and number > limit:
                    self.broken.append(f"{key} of {scope} is {limit}, but reached {number}")
        if place.client == "c":
            self._judge_budget()

    def end(self, job, outcome, message=""):
        if outcome is Outcome.REMOVED and job.seen.started is not None:
            self.broken.append("a pilot that had started was removed")
        if not self.still:
            super().end(job, outcome, message)

    def fill_slots(self, site):
        if not self.still:
            super().fill_slots(site)

    def _judge_budget(self):
        seconds = sum(WALLTIME for job in self.jobs() if job.seen.place.client == "c")
        ran = [job.ending for job in self.ended if job.seen.place.client == "c" and job.seen.started]
        hours = (seconds + sum(ending.ended - ending.started for ending in ran)) / 3600
        # Each pilot's cost is rounded to three places.
        if hours > float(self.config.budgets["clients/c"].limit) + 0.0005 * len(ran) + 0.005:
            self.broken.append(f"the budget was passed: {hours:.3f} core hours")


class History:
    def __init__(self, seed, config, disk):
        self.rng = random.Random(seed)
        self.config, self.disk = config, disk
        self.clock = VirtualClock()
        self.world = JudgedWorld(config, self.rng)
        self.stormy, self.disk_full = True, False
        self.crash_rate = self.rng.choice([0, 0.01, 0.05])
        self.fault_rate = self.rng.choice([0.05, 0.3])
        self.happened = Counter()
        self.engine = None
        self._latest_offset, self._jumped_ahead = self.clock.offset, float("-inf")

    def play(self):
        """The promises that were broken."""
        run_virtually(self._play())
        return self.world.broken

    def fault(self, name, rate=None):
        strikes = self.stormy and self.rng.random() < (self.fault_rate if rate is None else rate)
        self.happened[name] += strikes
        return strikes

    async def _play(self):
        async with asyncio.TaskGroup() as tasks:
            living = tasks.create_task(self._live())
            await asyncio.sleep(0.1)
            for pair in PAIRS:
                await self._ask(*pair)
            while self.clock.monotonic() < STORM:
                await asyncio.sleep(self.rng.expovariate(1 / 12))
                await self.rng.choice([self._ask_anew, self._hold, self._fill_disk, self._jump])()
            self.stormy, self.disk_full = False, False
            self._set_clock(self._latest_offset)
            await asyncio.sleep(CALM)
            await self._judge_the_books()
            living.cancel()

    async def _live(self):
        """Restarts the engine after each crash, as systemd would."""
        while True:
            life = Life(self)
            standins = Parts(partial(FaultyBackend, life=life), lambda _: [], model_batch, stage_nothing)
            # A new process has only the wall clock to tell how old a stored batch is.
            self.world.rates_forgotten = self._jumped_ahead
            saved = self.disk.load(self.clock.time())
            self.engine = Engine(self.config, standins, FaultyStore(life), saved, self.clock, self.rng)
            async with asyncio.TaskGroup() as tasks:
                running = tasks.create_task(self.engine.run())
                await life.over.wait()
                running.cancel()
            await asyncio.sleep(self.rng.choice([0.01, 1, 8]))

    async def _ask(self, entry, client):
        request = Request(REST, f"{client}/{entry}", client, entry, self.rng.choice([0, 3, 30]))
        self.engine.ledger.demand.put(request)
        self.engine.list_soon([scopes.entry(entry)])
        with suppress(StoreError):
            await self.engine.ledger.journal.flush()

    async def _ask_anew(self):
        await self._ask(*self.rng.choice(PAIRS))

    async def _hold(self):
        for job in self.world.jobs():
            if job.seen.state is State.IDLE and self.fault("hold"):
                self.world.change(job, state=State.HELD, reason="no proxy", passing=True)

    async def _fill_disk(self):
        self.disk_full = not self.disk_full and self.fault("full disk", 0.5)

    async def _jump(self):
        if self.fault("clock jump", 0.5):
            self._set_clock(self.clock.offset + self.rng.uniform(-7200, 7200))

    def _set_clock(self, offset):
        if offset > self.clock.offset:
            self._jumped_ahead = self.clock.monotonic()
        self.clock.offset, self._latest_offset = offset, max(self._latest_offset, offset)

    async def _judge_the_books(self):
        """With the sites standing still, the counts and the store must come to equal the truth."""
        self.world.still = True
        for _ in range(4):
            await asyncio.sleep(21)
            true = {job.seen.job_id: (job.seen.place, job.seen.state) for job in self.world.jobs()}
            pilots = self.engine.ledger.pilots.by_id.values()
            if len(pilots) == len(true) and {p.job_id: (p.place, p.state) for p in pilots} == true:
                break
        else:
            self.world.broken.append("the broker's pilots are not those in the queues")
        await self.engine.ledger.journal.flush()
        stored = Counter(pilot.job_id for pilot in self.disk.load(self.clock.time()).pilots)
        if stored != Counter(pilot.job_id for pilot in self.engine.ledger.pilots.by_id.values()):
            self.world.broken.append("the store and the ledger differ")
