"""Limits and downtimes that recur, in virtual time. It begins on a Monday at 00:00 UTC."""

import pytest

from broker.engine import Broker
from broker.engine.commands.closures import Downtime
from broker.engine.commands.limits import NewLimits
from broker.engine.commands.models import Explained
from broker.model import scopes
from broker.model.orders import Order
from broker.simulator.virtual import MONDAY
from broker.state.clock import FOLLOW_AFTER
from tests.engine.rig import HEAD, simulated
from tests.engine.test_orders import Collectors, command

HOUR, DAY = 3600, 86400
NIGHTS = "22:00-06:00"


@pytest.fixture(autouse=True)
def long_interval(monkeypatch, tmp_path):
    """So that only an edge itself can wake the planner in time."""
    monkeypatch.setattr("tests.engine.rig.HEAD", HEAD.replace('"10s"', '"47m"'))
    (tmp_path / "state").mkdir()


async def until(rig, hours):
    await rig.wait(MONDAY + hours * HOUR - rig.clock.time())


async def shown(rig, key, entry="e"):
    limits = await (await Broker.open(rig.engine, None)).limits(scopes.entry(entry))
    [limit] = [each for each in limits.limits if each.key == key]
    return limit.limit, limit.next and (limit.next.limit, round((limit.next.at - MONDAY) / HOUR, 1))


@pytest.mark.parametrize("in_file", [False, True])
@simulated
async def test_pilots_keep_to_a_recurring_limit_from_edge_to_edge(rig, in_file):
    """It has a rate to fill, so that batches go on across the edges."""
    text = "[entries.e.limits]\nmax_idle = 2\nmax_per_minute = 1\n"
    await rig.start(text + f'every."{NIGHTS}".max_idle = 900\n' * in_file)
    if not in_file:
        await command(rig, "set_selected_limits", "e", NewLimits(max_idle=900, every=NIGHTS))
    await until(rig, 5.9)
    await rig.ask(1000)
    await until(rig, 6)
    sent = len(rig.jobs())
    assert sent in (6, 7)
    await until(rig, 12)
    assert await shown(rig, "max_idle") == (2, (900, 22))
    await rig.restart()
    await until(rig, 21.999)
    assert len(rig.jobs()) == sent
    await until(rig, 22.001)
    assert len(rig.jobs()) == sent + 1
    assert await shown(rig, "max_idle") == (900, (2, 30))


@simulated
async def test_timed_limits_lie_over_recurring_ones_and_the_lowest_of_those_over_the_standing_one(rig):
    await rig.start('[entries.e.limits]\nevery = { "Tue" = { max_idle = "none" } }')

    async def change(**body):
        return await command(rig, "set_selected_limits", "e", NewLimits(**body))

    await change(max_idle="+100%", every=NIGHTS, ttl="2d")
    standing = await change(max_idle=50)
    assert [(each.before, each.after, each.in_force) for each in standing.changed] == [(100, 50, 200)]
    assert f"no limit every Tue, 200 every {NIGHTS}" in standing.warnings[0]
    await change(max_idle=0, ttl="1h")
    steps = {0.5: (0, (200, 1)), 2: (200, (50, 6)), 7: (50, (200, 22)), 25: (200, (None, 30))}
    for hours, expected in (steps | {47: (200, (50, 48)), 49: (50, (None, 192))}).items():
        await until(rig, hours)
        assert await shown(rig, "max_idle") == expected


@pytest.mark.parametrize("in_file", [False, True])
@simulated
async def test_resume_opens_one_window_and_that_outlives_a_restart_and_a_rename(rig, in_file):
    def config(name):
        downtime = (
            f'[[downtimes]]\nscope = "entries/{name}"\nevery = "{NIGHTS}"\nuntil = 2026-01-07T00:00:00Z'
        )
        return f"[entries.{name}]\n" + 'former_names = ["e"]\n' * (name != "e") + downtime * in_file

    await rig.start(config("e"))
    if not in_file:
        await command(rig, "downtime", "e", Downtime(every=NIGHTS, ttl="2d"))
    await rig.ask(1)
    assert (rig.jobs(), rig.reason().code) == ([], "downtime")
    [warning] = (await command(rig, "resume", "e", Explained())).warnings
    assert f"every {NIGHTS} is back at 2026-01-05 22:00:00 UTC" in warning
    await rig.restart(config("new"))
    await rig.ask(2, "new")
    assert len(rig.jobs()) == 2
    for asked_at, opens_at in ((22, 30), (46, 48.001), (70, 70)):
        await until(rig, asked_at)
        await rig.ask((before := len(rig.jobs())) + 1, "new")
        if opens_at > asked_at:
            await until(rig, opens_at - 0.002)
            assert len(rig.jobs()) == before
            await until(rig, opens_at + 0.001)
        assert len(rig.jobs()) == before + 1
    assert not list(rig.ledger.controls)


@pytest.mark.parametrize("jump", [12 * HOUR, -12 * HOUR - 7 * DAY])
@simulated
async def test_windows_follow_a_clock_that_has_been_set(rig, jump):
    await rig.start(f'[entries.e]\n[entries.f.limits]\nevery."{NIGHTS}".max_idle = 0')
    await command(rig, "downtime", "e", Downtime(every=NIGHTS))
    await until(rig, 11)
    rig.clock.offset += jump
    await rig.wait(2 * HOUR + FOLLOW_AFTER)
    for entry in "ef":
        await rig.ask(1, entry)
    assert not rig.jobs()
    await until(rig, 30.001 if jump > 0 else 6.001 - 7 * 24)
    assert len(rig.jobs()) == 2


@simulated
async def test_glideins_retire_and_pilots_are_held_back_ahead_of_each_window(rig):
    (rig.path.parent / "token").write_text("eyJ")
    rig.make_sender = (pool := Collectors()).sender
    await rig.start('[entries.e.pilot]\nglidein = { collector = "cm", token_file = "token" }')
    tight = await command(rig, "downtime", "e", Downtime(every="08:00-23:00", drain_ahead=True), dry_run=True)
    assert "never be sent: their walltime is not set, or does not fit in the 9h" in tight.warnings[0]
    assert not (await command(rig, "downtime", "e", Downtime(every="20:00-22:00", drain_ahead=True))).warnings
    for day in (0, 1):
        await until(rig, 24 * day + 9.9)
        await rig.ask(2 * day + 1)
        assert (len(rig.jobs()), pool.at()) == (2 * day + 1, [])
        await until(rig, 24 * day + 11)
        await rig.ask(2 * day + 2)
        assert "would run into the downtime" in rig.reason().text
        assert set(pool.at()) == {Order(MONDAY + day * DAY + 18 * HOUR)}
        await until(rig, 24 * day + 22.001)
        assert (len(rig.jobs()), pool.at()) == (2 * day + 2, [])


@simulated
async def test_a_timed_bound_warns_if_the_limit_changes_before_its_end(rig):
    await rig.start(f'[entries.e.limits]\nevery."{NIGHTS}" = {{ max_idle = 10 }}')
    await until(rig, 12)
    for body, fault in (
        ({"max_idle": 50, "at_most": True, "ttl": "1d"}, "high"),
        ({"max_idle": 50, "at_least": True, "ttl": "1d"}, "low"),
        ({"max_idle": 50, "at_most": True, "ttl": "9h"}, None),
        ({"max_idle": 5, "at_most": True, "ttl": "1d"}, None),
    ):
        reply = await command(rig, "set_selected_limits", "e", NewLimits(**body), dry_run=True)
        expected = [f"2026-01-05 22:00:00 UTC it will be too {fault}"] if fault else []
        assert [each.partition(" from ")[2] for each in reply.warnings] == expected
