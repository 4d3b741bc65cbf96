"""Which glidein is told what, and when, with modelled sites and collectors."""

import asyncio
from collections import Counter
from datetime import UTC, datetime

import pytest
from sqlalchemy import delete

from broker.demand.pool import slot
from broker.demand.protocol import Source, SourceError
from broker.engine import Broker
from broker.engine.commands.closures import Cancellation, Downtime, Drain
from broker.engine.commands.controls import Target
from broker.engine.commands.errors import Invalid
from broker.engine.commands.models import Explained
from broker.engine.commands.tokens import Caller, Role
from broker.model.orders import Order
from broker.model.pilots import State
from broker.model.requests import Reading
from broker.orders.protocol import OrderError
from broker.policy.orders import is_retiring
from broker.status import views
from broker.store import tables
from tests.engine.rig import simulated

CONFIG = """
[entries.e.pilot]
glidein = { collector = "cm", token_file = "token" }
[entries.far.pilot]
glidein = { collector = "cm1, cm2", token_file = "token" }
[entries.plain]
"""
ANN = Caller("ann", Role.OPERATOR)


class Collectors:
    def __init__(self):
        self.held, self.calls, self.frozen = {}, Counter(), set()

    def sender(self, config, destination):
        collectors, name = self, destination.collector

        class Sender:
            async def publish(self, orders):
                collectors.calls[name] += 1
                await asyncio.sleep(20 if name in collectors.frozen else 0.1)
                if name in collectors.frozen:
                    raise OrderError("no answer")
                collectors.held[name] = dict(orders)

            async def close(self):
                pass

        return Sender()

    def at(self, name="cm"):
        return list(self.held.get(name, {}).values())


@pytest.fixture
def pool(rig):
    (rig.path.parent / "token").write_text("eyJ")
    (rig.path.parent / "state").mkdir()
    collectors = Collectors()
    rig.make_sender = collectors.sender
    return collectors


async def with_pilots(rig):
    """Each entry has two that run and one that waits."""
    await rig.start(CONFIG)
    for entry in ("e", "far", "plain"):
        rig.site(entry=entry, slots=2, runtime=36000)
        await rig.ask(1, entry)
    await rig.wait(60)
    assert rig.spread("entry", State.RUNNING) == {"e": 2, "far": 2, "plain": 2}


async def command(rig, name, scope, how, **query):
    broker = await Broker.open(rig.engine, None)
    return await getattr(broker, name)(ANN, Target(scope=[scope], **query), how)


async def why(rig, entry, code):
    findings = (await views.why(await Broker.open(rig.engine, None), entry)).findings
    return [each.text for each in findings if each.code == code]


@simulated
async def test_a_drain_retires_glideins_until_it_is_lifted_and_its_deadline_removes_the_rest(rig, pool):
    await with_pilots(rig)
    retire = Drain(retire=True, deadline="1h")
    tried = await command(rig, "drain", "backends/one", retire, dry_run=True)
    assert (tried.removes, tried.retires, tried.cannot_retire) == (3, 4, 2)
    await rig.wait(60)
    assert not pool.calls

    [drain] = (await command(rig, "drain", "backends/one", retire)).set
    assert (
        set(pool.at()) == set(pool.at("cm1")) == set(pool.at("cm2")) == {Order(drain.start, drain.deadline)}
    )
    assert "2 running are told to retire" in (await why(rig, "e", "retiring"))[0]
    assert "2 running cannot be told" in (await why(rig, "plain", "retiring"))[0]
    await command(rig, "resume", "backends/one", Explained())
    assert pool.at() == pool.at("cm2") == []
    pool.calls.clear()
    await rig.restart()
    await rig.wait(4000)
    assert not pool.calls
    assert len(rig.jobs(State.RUNNING)) == 6

    await command(rig, "drain", "backends/one", retire)
    await rig.restart()
    await rig.wait(3590)
    assert len(rig.jobs()) == 6
    assert len(pool.at()) == 2
    await rig.wait(40)
    assert rig.jobs() == pool.at() == []


@simulated
async def test_orders_are_withdrawn_when_their_drain_ran_out_between_two_daemons(rig, pool):
    await with_pilots(rig)
    await command(rig, "drain", "entries/e", Drain(retire=True, ttl="1m"))
    await rig.stop()
    await rig.wait(120)
    assert pool.at()
    await rig.start()
    assert pool.at() == []


@simulated
async def test_a_dead_collector_is_named_and_costs_only_its_own_glideins(rig, pool):
    await with_pilots(rig)
    pool.frozen.add("cm1")
    [warning] = (await command(rig, "drain", "entries/far", Drain(retire=True))).warnings
    assert "cm1 have not been told" in warning
    began = rig.clock.time()
    assert (await command(rig, "drain", "entries/e", Drain(retire=True))).warnings == []
    assert rig.clock.time() - began < 1
    await rig.wait(30)
    assert await why(rig, "far", "orders") == [
        "orders for glideins do not reach the collector cm1: no answer"
    ]
    assert await why(rig, "e", "orders") == []

    pool.frozen.clear()
    pool.held.clear()  # They all restart.
    await rig.wait(30)
    assert len(pool.at()) == len(pool.at("cm1")) == 2
    assert await why(rig, "far", "orders") == []


@simulated
async def test_glideins_retire_ahead_of_a_downtime_as_they_would_ahead_of_their_wall_time(rig, pool):
    await with_pilots(rig)
    start = int(rig.clock.time()) + 11 * 3600
    await command(
        rig, "downtime", "entries/e", Downtime(start=datetime.fromtimestamp(start, UTC), drain_ahead=True)
    )
    await rig.wait(3500)
    assert not pool.calls  # No pilot can run into it yet.
    await rig.wait(200)
    retire_at = start - 36000 + slot.lifetime(36000)[0]
    assert pool.at() == [Order(retire_at)] * 3
    [pilot, _] = rig.ledger.pilots.of("e", "c", State.RUNNING)
    closures = rig.ledger.controls.retiring_at(rig.engine.config, pilot.place)
    assert [is_retiring(closures, pilot, retire_at + off) for off in (-1, 0)] == [False, True]

    broker = await Broker.open(rig.engine, None)
    await broker.cancel_downtime(ANN, Cancellation(scope=["entries/e"]))
    assert pool.at() == []


@pytest.mark.parametrize("walltime", [36000, None])
@simulated
async def test_a_downtime_from_now_retires_glideins_but_evicts_and_removes_nothing(rig, pool, walltime):
    await with_pilots(rig)
    for pilot in rig.ledger.pilots.by_id.values():
        pilot.terms = pilot.terms._replace(walltime=walltime)
    reply = await command(rig, "downtime", "entries/e", Downtime(drain_ahead=True))
    await rig.wait(600)
    assert (reply.retires, reply.removes, len(rig.jobs(entry="e"))) == (3, 0, 3)
    assert [(order.retire_at < rig.clock.time(), order.end_by) for order in pool.at()] == [(True, None)] * 3


@simulated
async def test_a_sources_orders_go_at_once_and_do_not_outlast_its_failure(rig, pool):
    class Pool(Source):
        reading = Reading(())

        async def read(self, view):
            if self.reading is None:
                raise SourceError("down")
            return self.reading

    source = Pool("pool", None)
    rig.sources = lambda config: [source]
    await with_pilots(rig)
    one, two = (("one", job.seen.job_id) for job in rig.jobs(State.RUNNING, entry="e"))
    orders = {one: Order(leave_if_idle=True), two: Order(), ("one", "gone"): Order(min_cpus=8)}

    async def read(reading):
        source.reading = reading
        await rig.engine.readers["pool"].read()
        await rig.wait(0.5)
        return pool.held["cm"]

    assert await read(Reading((), orders=orders)) == {one: Order(leave_if_idle=True)}
    assert await read(None) == {}
    [drain] = (await command(rig, "drain", "entries/e", Drain(retire=True))).set
    assert (await read(Reading((), orders=orders)))[one] == Order(drain.start, leave_if_idle=True)


@simulated
async def test_a_shadow_tells_nobody_and_glideins_of_the_last_release_count_as_untold(rig, pool):
    await with_pilots(rig)
    await command(rig, "drain", "entries/e", Drain(retire=True))
    pool.calls.clear()
    rig.shadow = True
    await rig.restart()
    await rig.wait(60)
    assert not pool.calls

    await rig.stop()
    forget = delete(tables.notes).where(tables.notes.c.key == "pilot before orders")
    rig.store.transact(lambda connection: connection.execute(forget))
    rig.shadow = False
    await rig.start()
    reply = await command(rig, "drain", "entries/far", Drain(retire=True))
    assert (reply.retires, reply.cannot_retire) == (0, 2)


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ('{"retire": true, "running": true}', "not both"),
        ('{"deadline": "1h"}', "needs retire"),
        ('{"retire": true, "deadline": "2001-01-01T00:00:00Z"}', "has passed"),
        ('{"retire": true, "deadline": "2h", "ttl": "1h"}', "not before the drain's end"),
    ],
)
@simulated
async def test_a_drain_that_contradicts_itself_is_refused(rig, pool, body, error):
    await rig.start(CONFIG)
    with pytest.raises(Invalid, match=error):
        await command(rig, "drain", "entries/e", Drain.model_validate_json(body))
