"""The real engine and store against modelled sites, in virtual time."""

import asyncio
import random
from collections import Counter
from contextlib import suppress
from functools import wraps

from sqlalchemy import StaticPool, create_engine, select

from broker import parts
from broker.engine.engine import Engine
from broker.engine.parts import Parts
from broker.model import scopes
from broker.model.pilots import State
from broker.model.requests import REST, Request
from broker.simulator.pools import Pools
from broker.simulator.scenario import Behaviour, Jobs
from broker.simulator.standins import ModelBackend, model_batch, stage_nothing
from broker.simulator.virtual import VirtualClock, run_virtually
from broker.simulator.world import World
from broker.store import tables
from broker.store.store import Store

HEAD = """
[broker]
name = "test"
state_dir = "state"
interval = "10s"
[backends.one]
type = "htcondor"
schedd = "one"
[defaults]
backend = "one"
pilot = { executable = "/bin/true", walltime = "10h" }
limits = { max_idle = 100, max_total = 1000 }
"""
SECOND_BACKEND = '[backends.two]\ntype = "htcondor"\nschedd = "two"\n'
# For `Rig.use_pool`: the client c runs glideins at every entry, and follows its pool.
POOL = """
[clients.c.pilot]
glidein = { collector = "127.0.0.1:9", token_file = "token" }
[[demand]]
type = "pool"
client = "c"
"""


def simulated(test):
    @wraps(test)
    def run(*args, **kwargs):
        return run_virtually(test(*args, **kwargs))

    return run


def behaviour(**keys):
    return Behaviour.model_construct(**({"slots": 0, "wait": 0, "runtime": 7200} | keys))


class InlineStore(Store):
    """Real SQL, in memory."""

    def __init__(self):
        super().__init__(create_engine("sqlite://", poolclass=StaticPool))
        tables.metadata.create_all(self.engine)

    async def _run(self, threads, work):
        return self.transact(work)


class Rig:
    """Sites start no pilot until a test gives them slots."""

    def __init__(self, folder, rng=None):
        self.path = folder / "broker.toml"
        self.clock = VirtualClock()
        self.world = World(lambda _: behaviour(), self.clock, random.Random(1))
        self.store = InlineStore()
        self.backend_type = ModelBackend
        self.sources = parts.make_sources
        self.make_sender = None
        self.make_batch, self.stage = model_batch, stage_nothing
        self._rng = rng or random.Random(2)
        self.shadow = False
        self._task = None

    def use_pool(self, client="c", negotiation=60):
        """Before `start`. The client's glideins run the jobs of a modelled pool, which is returned."""
        (self.path.parent / "token").write_text("eyJ")
        pools = Pools(self.world, [client], negotiation, seed=1)
        self.sources, self.make_sender = pools.make_sources, pools.make_sender
        self.pool = pools.by_client[client]
        return self.pool

    def submit(self, count=1, **keys):
        """Takes the keys of a scenario's [[jobs]], with times in seconds and memory in bytes."""
        self.pool.submit(Jobs.model_construct(count=count, **keys))

    def load(self, text):
        self.path.write_text(HEAD + text)
        return parts.load_config(self.path)

    async def start(self, text=None):
        self.make_engine(parts.load_config(self.path) if text is None else self.load(text))
        await self.run()

    def make_engine(self, config):
        standins = Parts(
            lambda config, name: self.backend_type(config, name, self.world),
            self.sources,
            self.make_batch,
            self.stage,
            make_sender=self.make_sender,
        )
        self.engine = Engine(
            config,
            standins,
            self.store,
            self.store.load(self.clock.time()),
            self.clock,
            self._rng,
            shadow=self.shadow,
        )
        self.ledger = self.engine.ledger

    async def run(self):
        self._task = asyncio.create_task(self.engine.run())
        await self.wait(1)

    async def stop(self):
        self._task.cancel()
        with suppress(asyncio.CancelledError):
            await self._task

    async def restart(self, text=None):
        await self.stop()
        await self.start(text)

    async def wait(self, seconds):
        await asyncio.sleep(seconds)
        if self._task.done() and not self._task.cancelled():
            self._task.result()

    async def ask(self, idle, entry="e", client="c", **more):
        self.ledger.demand.put(Request(REST, f"{client}/{entry}", client, entry, idle, **more))
        await self._commit(scopes.entry_client(entry, client))

    async def control(self, change):
        self.ledger.controls.put(change)
        await self._commit(change.scope)

    async def _commit(self, scope):
        self.engine.list_soon([scope])
        await self.ledger.journal.flush()
        await self.wait(1)

    def site(self, sub_entry="default", entry="e", **keys):
        site = self.world.site(entry, sub_entry)
        if keys:
            site.behaviour = behaviour(**keys)
            self.world.fill_slots(site)
        return site

    def jobs(self, state=None, **where):
        return [
            job
            for job in self.world.jobs()
            if state in (None, job.seen.state) and where.items() <= job.seen.place._asdict().items()
        ]

    def spread(self, by="sub_entry", state=None):
        return dict(Counter(getattr(job.seen.place, by) for job in self.jobs(state)))

    def hold(self, jobs, reason="no proxy", **facts):
        for job in jobs:
            self.world.change(job, state=State.HELD, reason=reason, **facts)

    def counts(self, scope="entries/e"):
        return self.ledger.pilots.counts(scope)

    def reason(self, entry="e", client="c"):
        return next(each.reason for each in self.engine.decisions[entry] if each.client == client)

    def rows(self, table=tables.pilots):
        return self.store.transact(lambda connection: connection.execute(select(table)).all())
