"""Excess, held pilots, sick and stalled sub-entries, and credentials."""

import base64
import json
from itertools import pairwise

import pytest

from broker.backends import Refused
from broker.demand.protocol import Source, SourceError
from broker.model.controls import Closure, ClosureKind
from broker.model.pilots import Outcome, Place, State
from broker.model.requests import Reading, Removal, Request
from broker.model.scopes import Scope
from broker.simulator.standins import ModelBackend
from tests.engine.rig import simulated
from tests.engine.test_limits import entry


class Scripted(Source):
    reading = Reading(())

    async def read(self, view):
        if isinstance(self.reading, Exception):
            raise self.reading
        return self.reading


@pytest.fixture
def source(rig):
    scripted = Scripted("scripted", None)
    rig.sources = lambda _: [scripted]
    return scripted


def wants(idle, **more):
    return Request("scripted", "key", "c", "e", idle, **more)


@simulated
async def test_the_newest_pilots_beyond_a_request_go_after_the_grace_time(rig):
    await rig.start(entry())
    await rig.ask(3)
    oldest = rig.jobs()
    await rig.ask(10)
    await rig.ask(3)
    await rig.wait(290)
    assert len(rig.jobs()) == 10
    await rig.wait(30)
    assert rig.jobs() == oldest
    assert {(row.outcome, row.message) for row in rig.rows() if row.ended} == {
        ("removed", "beyond the request")
    }


@pytest.mark.parametrize("change", ["expires", "disabled", "deleted"])
@simulated
async def test_idle_pilots_go_and_running_ones_stay_when_nobody_wants_them(rig, change):
    await rig.start(entry())
    rig.site(slots=2)
    await rig.ask(5, expires=rig.clock.time() + 30 if change == "expires" else None)
    await rig.wait(20)
    text = {"expires": entry(), "disabled": entry(text="enabled = false"), "deleted": "[entries.other]"}
    await rig.engine.reload(rig.load(text[change]))
    await rig.wait(400)
    assert (len(rig.jobs(State.RUNNING)), len(rig.jobs()), rig.counts().total) == (2, 2, 2)


@simulated
async def test_a_pilot_that_starts_between_the_listing_and_the_removal_keeps_running(rig):
    class Racing(ModelBackend):
        async def remove(self, pilots, **conditions):
            rig.site(slots=1)
            await super().remove(pilots, **conditions)

    rig.backend_type = Racing
    await rig.start(entry())
    await rig.ask(3)
    await rig.ask(0)
    await rig.wait(400)
    assert [job.seen.state for job in rig.jobs()] == [State.RUNNING]


@simulated
async def test_excess_spares_pilots_that_joined_their_pool_and_prefers_those_not_yet_at_the_site(rig, source):
    source.reading = Reading([wants(4)])
    await rig.start(entry())
    first, second, at_site, joined = rig.jobs()
    rig.world.change(at_site, at_site=True)
    source.reading = Reading([wants(1)], joined=frozenset({(joined.seen.batch, joined.seen.job_id)}))
    await rig.wait(400)
    assert rig.world.ended == [second, first]


@pytest.mark.parametrize(
    "reading",
    [
        SourceError("the collector restarted"),
        Reading((), partial=True),
        Reading([wants(0, removal=Removal.NONE)]),
    ],
)
@simulated
async def test_nothing_is_excess_while_demand_is_unknown_or_forbids_removal(rig, source, reading):
    source.reading = Reading([wants(4)])
    await rig.start(entry())
    source.reading = reading
    await rig.restart()
    await rig.wait(3600)
    assert (len(rig.jobs()), rig.counts().total) == (4, 4)


@simulated
async def test_adopted_pilots_stay_until_a_request_has_been_seen(rig):
    rig.world.arrive(Place("one", "e", "default", "c"), "", None)
    await rig.start(entry())
    await rig.wait(3600)
    assert len(rig.jobs()) == 1


@simulated
async def test_requests_with_tags_add_up_and_each_gets_its_own_pilots(rig, source):
    source.reading = Reading([wants(2, tag="x"), wants(5, tag="y")])
    await rig.start(entry(2))
    assert rig.spread("request") == {"x": 2, "y": 5}
    source.reading = Reading([wants(2, tag="renewed"), wants(5, tag="y")])
    await rig.wait(60)
    assert len(rig.jobs()) == 7


@simulated
async def test_the_surplus_of_one_tagged_request_neither_starves_nor_shields_another(rig, source):
    source.reading = Reading([wants(6, tag="x")])
    await rig.start(entry())
    keeps = wants(0, total=0, tag="x", removal=Removal.NONE)
    source.reading = Reading([keeps, wants(9, total=4, tag="y")])
    await rig.wait(400)
    assert rig.spread("request") == {"x": 6, "y": 4}
    source.reading = Reading([keeps, wants(1, tag="y")])
    await rig.wait(400)
    assert rig.spread("request") == {"x": 6, "y": 1}


@simulated
async def test_a_tagged_request_gets_no_pilots_from_the_total_of_another(rig, source):
    source.reading = Reading([wants(9, total=2, tag="x"), wants(1, total=50, tag="y")])
    await rig.start(entry())
    assert rig.spread("request") == {"x": 2, "y": 1}


@pytest.mark.parametrize(("removal", "left"), [(Removal.IDLE, 3), (Removal.RUNNING, 1)])
@simulated
async def test_running_pilots_beyond_a_total_go_only_if_their_own_request_allows(rig, source, removal, left):
    source.reading = Reading([wants(3, total=3, tag="x"), wants(2, total=2, tag="y")])
    await rig.start(entry())
    rig.site(slots=5)
    source.reading = Reading([wants(0, total=1, tag="x", removal=removal), wants(0, total=0, tag="y")])
    await rig.wait(400)
    assert rig.spread("request", State.RUNNING) == {"x": left, "y": 2}


@pytest.mark.parametrize(("remove_running", "left"), [(False, 2), (True, 0)])
@simulated
async def test_a_drain_removes_running_pilots_only_when_told_to(rig, remove_running, left):
    await rig.start(entry())
    rig.site(slots=2)
    await rig.ask(5)
    await rig.control(
        Closure(Scope.parse("clients/c"), ClosureKind.DRAIN, "ops", 0, remove_running=remove_running)
    )
    await rig.wait(30)
    assert len(rig.jobs()) == len(rig.jobs(State.RUNNING)) == left


@simulated
async def test_when_every_pilot_is_held_the_site_is_backed_off_with_the_hold_reason(rig):
    await rig.start(entry(text="limits.max_total = 20"))
    await rig.ask(10)
    for _ in range(100):
        rig.hold(rig.jobs(State.IDLE), "disk quota exceeded")
        await rig.wait(3)
        assert len(rig.jobs()) <= 20
    assert len(rig.jobs()) < 17
    assert (rig.reason().code, "disk quota exceeded" in rig.reason().text) == ("backoff", True)


@simulated
async def test_a_passing_fault_is_released_a_few_times_and_then_removed(rig):
    await rig.start(entry())
    await rig.ask(3, total=3)
    passing, lasting, suspended = rig.jobs()
    rig.hold([lasting])
    rig.hold([suspended], started=rig.clock.time())
    releases = -1
    for _ in range(800):
        if passing.seen.state is State.IDLE:
            releases += 1
            await rig.wait(11)
            rig.hold([passing], passing=True)
        await rig.wait(10)
    assert (releases, rig.world.ended) == (3, [lasting, passing])


@simulated
async def test_a_sub_entry_that_kills_pilots_gets_one_at_a_time_and_comes_back_by_itself(rig):
    await rig.start(entry(3, "limits.max_idle = 12"))
    rig.site("s0", slots=99, failures=1)
    await rig.ask(12)
    await rig.wait(60)
    await rig.restart()
    for _ in range(1800):
        await rig.wait(2)
        assert len(rig.jobs(sub_entry="s0")) <= 1
    assert (len(rig.world.ended) < 20, rig.counts().idle) == (True, 12)

    for name in ("s0", "s1", "s2"):
        rig.site(name, slots=99, runtime=600, wait=30)
    await rig.wait(3600)
    assert len(rig.jobs(State.RUNNING, sub_entry="s0")) > 10


@simulated
async def test_back_off_is_for_one_client_only(rig):
    class Picky(ModelBackend):
        async def submit(self, batch):
            return Refused("not you") if batch.place.client == "c" else await super().submit(batch)

    rig.backend_type = Picky
    await rig.start(entry())
    await rig.ask(5)
    await rig.ask(5, client="other")
    assert (rig.spread("client"), rig.reason().code) == ({"other": 5}, "backoff")
    assert "not you" in rig.reason().text


@simulated
async def test_refusals_are_followed_by_growing_waits_and_the_site_reopens_on_its_own(rig):
    calls = []

    class Counted(ModelBackend):
        async def submit(self, batch):
            if batch.count == 1:
                calls.append(rig.clock.monotonic())
            return await super().submit(batch)

    rig.backend_type = Counted
    rig.site().down = 1
    await rig.start(entry())
    await rig.ask(10)
    await rig.wait(3 * 3600)
    waits = [later - earlier for earlier, later in pairwise(calls)]
    assert all(1.5 < later / earlier < 2.6 for earlier, later in pairwise(waits[:8]))
    assert 1400 < max(waits) <= 1801
    assert (rig.counts().total, rig.rows()) == (0, [])
    rig.site().down = 0
    await rig.wait(1801)
    assert len(rig.jobs()) == 10


@pytest.mark.parametrize("outcome", [Outcome.COMPLETED, Outcome.TIMED_OUT, Outcome.PREEMPTED])
@simulated
async def test_these_ends_are_no_failure_of_the_site(rig, outcome):
    await rig.start(entry())
    await rig.ask(10)
    for job in rig.jobs():
        rig.world.end(job, outcome)
    await rig.wait(11)
    assert (len(rig.jobs()), list(rig.ledger.health.backed_off())) == (10, [])


@simulated
async def test_a_few_failures_among_many_sound_pilots_are_no_sickness(rig, logs):
    await rig.start(entry())
    rig.site(slots=900, failures=0.03, wait=60, runtime=30_000)
    await rig.ask(10)
    await rig.wait(3000)
    assert len(rig.world.ended) > 5
    assert not any(line["event"] == "backing off" for line in logs)


@simulated
async def test_a_pilot_that_fails_after_a_long_sleep_is_still_a_failure(rig):
    await rig.start(entry(text="limits.max_total = 6"))
    rig.site(slots=99)
    await rig.ask(6)
    most = []
    for _ in range(6):
        await rig.wait(1200)
        most.append(len(rig.jobs()))
        for job in rig.jobs():
            rig.world.end(job, Outcome.FAILED, "validation failed")
    assert most[2:] == [1, 1, 1, 1]


@simulated
async def test_with_one_of_four_stuck_and_a_request_of_one_pilots_still_start(rig):
    await rig.start(entry(4))
    await rig.ask(1)
    [stuck] = rig.spread()
    for name in {"s0", "s1", "s2", "s3"} - {stuck}:
        rig.site(name, slots=99, wait=60)
    await rig.wait(1700)
    await rig.restart()
    await rig.wait(1900)
    assert (len(rig.jobs(State.RUNNING)) > 10, len(rig.jobs(sub_entry=stuck)), rig.world.ended) == (
        True,
        1,
        [],
    )


@simulated
async def test_a_site_that_is_merely_full_is_not_flooded(rig):
    await rig.start(entry(4))
    await rig.ask(20)
    await rig.wait(86400)
    assert len(rig.jobs()) == 20


@simulated
async def test_very_old_idle_pilots_are_replaced(rig):
    await rig.start(entry(text='idle_lifetime = "1h"'))
    await rig.ask(2)
    old = rig.jobs()
    await rig.wait(3630)
    assert (rig.world.ended, len(rig.jobs())) == (old, 2)


def token(expires):
    return (
        "e30."
        + base64.urlsafe_b64encode(json.dumps({"exp": expires}).encode()).decode().rstrip("=")
        + ".c2ln"
    )


@simulated
async def test_an_expiring_token_warns_then_stops_only_its_own_submissions(rig, logs, tmp_path):
    file = tmp_path / "c.jwt"
    file.write_text(token(rig.clock.time() + 13 * 3600))
    await rig.start(entry() + '[clients.c]\ncredentials.scitoken_file = "c.jwt"')
    await rig.ask(2)
    await rig.wait(2 * 3600)
    assert [line["event"] for line in logs].count("credential expires soon") == 1
    await rig.wait(11 * 3600)
    await rig.ask(4)
    await rig.ask(4, client="other")
    assert (rig.spread("client"), rig.reason().code) == ({"c": 2, "other": 4}, "credential")
    file.write_text(token(rig.clock.time() + 99999.5))
    await rig.wait(11)
    assert rig.spread("client") == {"c": 4, "other": 4}
    assert "e30." not in str(logs)


@simulated
async def test_a_credential_of_another_kind_changes_no_count(rig, tmp_path):
    (tmp_path / "token").write_text("opaque")
    await rig.start(entry())
    await rig.ask(10)
    await rig.engine.reload(rig.load(entry(text='credentials.scitoken_file = "token"')))
    await rig.wait(60)
    assert (len(rig.jobs()), rig.counts().idle) == (10, 10)


@simulated
async def test_pilots_under_an_expired_token_do_not_meet_a_siblings_request(rig, source, tmp_path):
    for name, lifetime in {"x": 50, "y": 10**6}.items():
        (tmp_path / name).write_text(token(rig.clock.time() + lifetime))
    source.reading = Reading([first := wants(6, tag="x", scitoken_file=tmp_path / "x")])
    await rig.start(entry())
    await rig.wait(100)
    source.reading = Reading([first, wants(4, tag="y", scitoken_file=tmp_path / "y")])
    await rig.wait(100)
    assert rig.spread("request") == {"x": 6, "y": 4}
