"""How downtimes follow their feed, and operators' overrules."""

from datetime import UTC, datetime

import pytest

from broker import parts
from broker.config.errors import ConfigError
from broker.downtimes.findings import findings
from broker.downtimes.reader import TIMEOUT
from broker.downtimes.service import FIRST_WAIT
from broker.engine import Broker
from broker.engine.commands.closures import Downtime
from broker.engine.commands.controls import Temporary
from broker.engine.sources import LedgerView
from broker.simulator.virtual import MONDAY
from broker.status import views
from broker.store import tables
from tests.downtimes.feed import HANGS, gocdb, service, topology
from tests.downtimes.rig import HOUR, POLL, A, FeedRig, down, entry
from tests.engine.rig import simulated


@pytest.mark.parametrize("selection", ["depth-fill", "glideinwms"])
@simulated
async def test_open_gateways_take_the_share_of_a_closed_one_from_the_first_plan(rig, selection):
    keys = f'selection = "{selection}"\nlimits = {{ max_idle = 6, max_total = 6 }}'
    await rig.start(entry(keys=keys) + '[[demand]]\ntype = "static"\nclient = "c"\nentry = "e"\nidle = 6\n')
    assert rig.spread() == {"b": 3, "c": 3}
    [text] = await rig.why("downtime")
    assert f"the topology feed {rig.server.url}" in text and text.endswith("announcement 7: Power work")


@simulated
async def test_a_downtime_follows_its_changes_and_its_withdrawal(rig):
    await rig.start(entry(gateways="a"))
    view = LedgerView(rig.ledger, False)
    await rig.ask(2)
    assert (rig.spread(), rig.closed()) == ({}, [("entries/e", 0, 2)])
    assert "announcement 7" in view.downtime("e")
    await rig.announce(down(end=5))
    assert rig.closed() == [("entries/e", 0, 5)]
    await rig.announce(down(start=1, end=5))
    assert (rig.spread(), view.downtime("e")) == ({"a": 2}, None)
    await rig.wait(HOUR)
    assert view.downtime("e")
    await rig.announce()
    assert (rig.closed(), view.downtime("e"), list(rig.ledger.faults)) == ([], None, [])


@simulated
async def test_downtimes_with_one_start_stand_beside_each_other_and_an_operators(rig):
    await rig.start(entry())
    await rig.command("downtime", A, Downtime(start=datetime.fromtimestamp(MONDAY, UTC), ttl="1h"))
    await rig.announce(down(), down(id=8, end=3))
    assert rig.closed() == [(A, 0, 1), (A, 0, 2), (A, 0, 3)]
    await rig.announce()
    assert rig.closed() == [(A, 0, 1)]


NAMED = 'attributes.GLIDEIN_ResourceName = "North"'
SITE = (
    entry("e", "ab", NAMED)
    + entry("sibling", "c", NAMED)
    + entry("hostless", "", NAMED)
    + entry("stranger", "d")
    + '[backends.far]\ntype = "slurm"\nssh = "me@Login.test"\nwork_dir = "/w"\n'
    + '[entries.login]\nbackend = "far"\n'
)


@pytest.mark.parametrize(
    ("answer", "closed"),
    [
        (topology(down("A.TEST:9619")), "e/sub_entries/a"),
        (topology(down("a.test.example.org"), down("a", id=8)), ""),
        (topology(down("login.test")), "login"),
        (topology(down("alias.test", name="NORTH")), "e hostless sibling"),
        (topology(down("a.test", name="North")), "e/sub_entries/a hostless"),
        (topology(down("d.test", name="North")), "e hostless sibling stranger"),
        (gocdb([service("a.test"), service("b.test")], MONDAY, MONDAY + HOUR), "e"),
        (gocdb([service("unused.test", site="North")], MONDAY, MONDAY + HOUR), "hostless"),
    ],
    ids=[
        "host",
        "like hosts",
        "login",
        "name",
        "name and host",
        "other's host",
        "all hosts",
        "site's other CE",
    ],
)
@simulated
async def test_a_downtime_closes_only_what_is_down(rig, answer, closed):
    rig.server.answer = answer
    rig.feeds = rig.feeds.replace("topology", "gocdb") if "<results>" in answer else rig.feeds
    await rig.start(SITE)
    assert [scope.removeprefix("entries/") for scope, *_ in rig.closed()] == closed.split()


@pytest.mark.parametrize(
    "answer",
    [500, "", "<Downtimes/>", topology(down())[:-20], HANGS],
    ids=["500", "empty", "no sections", "cut", "hangs"],
)
@simulated
async def test_a_failing_feed_keeps_what_was_known_also_across_a_restart(rig, answer):
    await rig.start(entry())
    rig.server.answer = answer
    await rig.wait(POLL + 60)
    assert rig.closed() == [(A, 0, 2)]
    assert "what it last said stands" in (await rig.why("feed"))[0]

    await rig.restart(entry() + entry("new", "a"))
    await rig.wait(FIRST_WAIT)
    await rig.ask(6)
    assert (rig.spread(), rig.closed()) == ({"b": 3, "c": 3}, [(A, 0, 2), ("entries/new", 0, 2)])
    await rig.wait(TIMEOUT)
    [warning] = (await views.warnings(await Broker.open(rig.engine, None))).warnings
    assert warning.code == "feed"

    await rig.announce()
    await rig.wait(60)
    assert (rig.closed(), await rig.why("feed")) == ([], [])


@simulated
async def test_only_entries_that_a_slow_feed_could_close_wait_for_its_first_answer(rig):
    rig.delay = 20
    await rig.start(entry() + entry("hostless", ""))
    await rig.ask(6)
    await rig.ask(1, "hostless")
    await rig.wait(FIRST_WAIT)
    assert (rig.spread("entry"), list(rig.ledger.faults)) == ({"hostless": 1}, [])
    assert rig.server.url in (await rig.why("feed"))[0]
    await rig.wait(rig.delay)
    assert rig.spread() == {"default": 1, "b": 3, "c": 3}


@simulated
async def test_a_feed_that_a_reload_puts_back_is_awaited_again(rig):
    await rig.start(entry())
    feeds, rig.feeds = rig.feeds, ""
    await rig.engine.reload(rig.load(entry()))
    rig.feeds, rig.delay = feeds, 20
    await rig.engine.reload(rig.load(entry()))
    await rig.ask(6)
    await rig.wait(rig.delay)
    assert rig.spread() == {"b": 3, "c": 3}


@simulated
async def test_a_feed_that_never_answers_holds_entries_back_only_once(rig):
    rig.server.answer = HANGS
    await rig.start(entry())
    await rig.ask(3)
    await rig.wait(FIRST_WAIT + TIMEOUT)
    assert len(rig.jobs()) == 3
    assert "none of its downtimes is known" in next(iter(rig.ledger.faults)).text
    await rig.engine.reload(rig.load(entry()))
    await rig.ask(6)
    assert len(rig.jobs()) == 6


@simulated
async def test_a_restart_goes_by_the_stored_answer_of_a_slow_feed_and_reads_it_again_at_once(rig):
    rig.server.answer = topology()
    await rig.start(entry())
    rig.server.answer, rig.delay = topology(down()), 20
    await rig.restart()
    await rig.wait(FIRST_WAIT)
    await rig.ask(3)
    assert len(rig.jobs()) == 3
    await rig.wait(rig.delay)
    assert rig.closed() == [(A, 0, 2)]


@simulated
async def test_a_plan_waits_for_the_first_answer_of_a_slow_feed(rig):
    rig.delay, rig.shadow = 20, True
    rig.make_engine(rig.load(entry()))
    await rig.engine.run_once()
    assert rig.closed() == [(A, 0, 2)]


@simulated
async def test_a_feed_is_read_once_in_five_intervals_and_at_a_reload(rig):
    await rig.start(entry())
    await rig.wait(2 * POLL)
    assert len(rig.server.asked) == 3
    rig.server.answer = topology(down("b.test"))
    await rig.engine.reload(rig.load(entry("f", keys='former_names = ["e"]')))
    assert (len(rig.server.asked), rig.closed()) == (4, [("entries/f/sub_entries/b", 0, 2)])


@simulated
async def test_a_removed_feed_takes_its_downtimes_and_its_fault_along(rig):
    await rig.start(entry())
    rig.server.answer = 500
    await rig.wait(POLL)
    rig.feeds = ""
    await rig.engine.reload(rig.load(entry()))
    await rig.wait(2 * POLL)
    assert (rig.closed(), list(rig.ledger.faults), len(rig.server.asked)) == ([], [], 2)
    assert not {row.kind for row in rig.rows(tables.notes)} & {"feed", "closure"}


@pytest.mark.parametrize("standby", [False, True])
@simulated
async def test_a_plan_reads_the_feed_and_a_standby_shows_what_is_stored(rig, standby):
    await rig.start(entry())
    await rig.stop()
    rig.server.answer, rig.shadow = topology(down("b.test")), True
    rig.make_engine(rig.load(entry()))
    rig.engine.standby = standby
    await rig.engine.run_once()
    assert rig.closed() == [(A if standby else "entries/e/sub_entries/b", 0, 2)]


@simulated
async def test_an_entry_that_asks_for_it_is_drained_ahead(rig):
    rig.server.answer = topology(down(start=5, end=6))
    await rig.start(entry(keys="drain_ahead = true") + entry("plain"))
    await rig.ask(6)
    await rig.ask(6, "plain")
    assert [len(rig.jobs(entry=name, sub_entry="a")) for name in ("e", "plain")] == [0, 2]
    assert list(rig.ledger.controls.retiring()) == [A]


def test_draining_ahead_needs_a_wall_time(rig):
    rig.load(entry(keys="drain_ahead = true"))
    rig.path.write_text(rig.path.read_text().replace(', walltime = "10h"', ""))
    with pytest.raises(ConfigError, match=r"drain_ahead.*needs pilot\.walltime"):
        parts.load_config(rig.path)


@pytest.mark.parametrize("command", ["resume", "cancel"])
@simulated
async def test_an_overrule_outlasts_reads_restarts_renames_and_a_gap_in_the_feed(rig, command):
    await rig.start(entry())
    await rig.command(command, A, dry_run=True)
    assert rig.closed() == [(A, 0, 2)]
    await rig.command(command, A)
    await rig.announce(down(text="Reworded"))
    await rig.ask(6)
    assert rig.spread() == {"a": 2, "b": 2, "c": 2}
    assert (await rig.why("downtime"))[0].startswith(f"ann has overruled the downtime of {A}")
    [audited] = rig.rows(tables.audit)
    assert (audited.who, audited.detail["announcement topology 7"]) == ("ann", "overruled")

    await rig.announce()
    assert await rig.why("downtime") == []
    await rig.announce(down())
    await rig.restart(entry("f", keys='former_names = ["e"]'))
    assert rig.closed() == []
    await rig.announce(down(), down(id=8))
    assert rig.closed() == [("entries/f/sub_entries/a", 0, 2)]


@pytest.mark.parametrize(
    ("before", "scope", "after", "closed"), [("a", "e", "ab", []), ("ab", A, "a", [("entries/e", 0, 2)])]
)
@simulated
async def test_an_overrule_never_spreads_beyond_its_scope(rig, before, scope, after, closed):
    await rig.start(entry(gateways=before))
    await rig.command("resume", scope)
    await rig.engine.reload(rig.load(entry(gateways=after)))
    assert rig.closed() == closed


@simulated
async def test_a_flood_of_downtimes_for_one_gateway_is_set_a_few_at_a_time(rig):
    rig.server.answer = topology(*(down(start=n / 2, end=(n + 1) / 2, id=n) for n in reversed(range(25))))
    await rig.start(entry())
    assert [start for _, start, _ in rig.closed()] == [n / 2 for n in range(20)]
    rig.server.answer = 500
    await rig.wait(HOUR / 2 + POLL)
    assert rig.closed()[-1] == (A, 10, 10.5)


@simulated
async def test_an_extension_closes_again_from_the_end_that_was_overruled(rig):
    await rig.start(entry(gateways="a"))
    await rig.command("resume", "e")
    await rig.announce(down(end=4))
    await rig.ask(1)
    assert (rig.spread(), rig.closed()) == ({"a": 1}, [("entries/e", 2, 4)])
    await rig.wait(2 * HOUR)
    await rig.ask(2)
    assert (rig.spread(), rig.reason().code) == ({"a": 1}, "downtime")
    await rig.command("resume", "e")
    await rig.wait(POLL)
    assert rig.spread() == {"a": 2}


@simulated
async def test_lifting_a_pause_does_not_overrule_a_feed(rig):
    await rig.start(entry(gateways="a") + entry("other", "b"))
    await rig.command("pause", "other", Temporary())
    reply = await rig.command("resume", "*")
    assert rig.closed() == [("entries/e", 0, 2)]
    assert reply.warnings == ["entries/e: a downtime that a feed announced stays; repeat this to overrule it"]


@pytest.mark.parametrize("command", ["resume", "cancel"])
@simulated
async def test_a_command_for_the_entry_says_how_to_overrule_a_gateways_downtime(rig, command):
    await rig.start(entry() + entry("other", "a"))
    reply = await rig.command(command, "e")
    assert reply.warnings == [f"{A}: a downtime that a feed announced stays; name this scope to overrule it"]
    assert (await rig.command(command, "other")).warnings[1:] == []


async def test_a_live_check_counts_the_outages_that_match(tmp_path, server):
    config, far = FeedRig(tmp_path, server).load(entry() + entry("f", "a")), 10**6
    server.answer = topology(down(end=far), down("elsewhere.test", end=far, id=8))
    [found] = await findings(config)
    assert found.subject.endswith("1 of 2 compute outages match; entries: 2") and not found.problem
    server.answer = 404
    assert (await findings(config))[0].problem == "it answered with HTTP status 404"
