"""What becomes of the share of a gateway at which pilots already wait when it closes."""

from datetime import UTC, datetime

import pytest

from broker.engine.commands.closures import Downtime
from broker.engine.commands.controls import Temporary
from broker.model.pilots import State
from broker.model.requests import Reading, Request
from broker.simulator.virtual import MONDAY
from tests.downtimes.feed import topology
from tests.downtimes.rig import HOUR, A, down, entry
from tests.engine.rig import simulated
from tests.engine.test_upkeep import Scripted

LATER = datetime.fromtimestamp(MONDAY + 5 * HOUR, UTC)
EVEN, MADE_UP = {"a": 2, "b": 2, "c": 2}, {"a": 2, "b": 3, "c": 3}


async def start(rig, keys="", **more):
    rig.server.answer = topology()
    await rig.start(entry(keys=keys))
    await rig.ask(6, **more)
    assert rig.spread() == EVEN


@pytest.mark.parametrize("keys", ["", 'selection = "glideinwms"', 'stall_after = "never"'])
@simulated
async def test_the_others_make_up_at_once_and_the_surplus_goes_after_the_reopening(rig, keys):
    await start(rig, keys)
    await rig.announce(down())
    assert rig.spread() == MADE_UP
    assert (await rig.why("met"))[0].endswith("; a downtime stalls 2")
    assert await rig.why("stalled") == []
    await rig.wait(HOUR / 4)
    assert (rig.spread(), len(rig.rows())) == (MADE_UP, 8)

    await rig.announce()
    await rig.wait(HOUR / 5)
    assert (rig.spread(), len(rig.rows())) == (EVEN, 8)


@simulated
async def test_pilots_that_have_reached_their_site_stay_through_a_downtime_and_after_it(rig):
    await start(rig)
    await rig.announce(down())
    for job in rig.jobs():
        rig.world.change(job, at_site=True)
    await rig.wait(3 * HOUR)
    assert (rig.closed(), rig.spread(), len(rig.rows())) == ([], MADE_UP, 8)


@pytest.mark.parametrize(
    ("keys", "request_keys"),
    [("limits.max_idle = 7", {}), ("limits = { max_idle = 7, max_total = 7 }", {}), ("", {"total": 7})],
)
@simulated
async def test_making_up_passes_no_limit(rig, keys, request_keys):
    await start(rig, keys, **request_keys)
    await rig.announce(down())
    assert len(rig.jobs()) == 7


@pytest.mark.parametrize(
    ("command", "scope", "how", "spread"),
    [
        ("downtime", A, Downtime(), MADE_UP),
        ("downtime", "e", Downtime(), EVEN),
        ("downtime", A, Downtime(start=LATER, drain_ahead=True), EVEN),
        ("pause", A, Temporary(), EVEN),
    ],
    ids=["typed", "whole entry", "ahead", "pause"],
)
@simulated
async def test_only_a_downtime_that_has_begun_beside_an_open_gateway_stalls(rig, command, scope, how, spread):
    await start(rig)
    await rig.command(command, scope, how)
    await rig.wait(60)
    [decision] = rig.engine.decisions["e"]
    assert (rig.spread(), decision.wanted) == (spread, 0)


@pytest.mark.parametrize("cause", ["downtime", "stall"])
@simulated
async def test_each_request_with_pilots_of_its_own_is_made_up_for_once(rig, cause):
    rig.server.answer = topology()
    source = Scripted("s", None)
    source.reading = Reading(
        [Request("s", tag, "c", "e", n, tag=tag) for tag, n in (("big", 3), ("small", 1))]
    )
    rig.sources = lambda _: [source]
    await rig.start(entry(gateways="a"))
    await rig.wait(60)
    await rig.engine.reload(rig.load(entry(gateways="ab")))
    rig.site("b", slots=1)
    await (rig.announce(down()) if cause == "downtime" else rig.wait(HOUR / 2))
    await rig.wait(300)
    assert rig.spread(state=State.IDLE) == {"a": 4, "b": 4}
    assert rig.spread("request", State.IDLE) == {"big": 6, "small": 2}
