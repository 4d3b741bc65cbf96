"""Sites that refuse, remove and hold pilots by rules of their own."""

import asyncio
from collections import Counter
from dataclasses import replace
from decimal import Decimal

import pytest

from broker.backends.protocol import BackendError
from broker.engine import actions
from broker.model.controls import Closure, ClosureKind, Override
from broker.model.health import HealthKey
from broker.model.pilots import Outcome, State
from broker.model.replies import InDoubt, Listing, Refused
from broker.model.scopes import Scope
from broker.model.text import LONGEST_TEXT
from broker.simulator.standins import ModelBackend
from broker.state import credentials
from broker.status.views import why
from broker.store import tables
from broker.store.database import StoreError
from tests.dashboard.trouble import broker_of
from tests.engine.rig import SECOND_BACKEND, simulated
from tests.engine.test_limits import entry


def ruled(rig, rule):
    """`rule` answers a batch in the site's place, or returns None. Returns the size of each call."""
    sizes = []

    class Ruled(ModelBackend):
        async def submit(self, batch):
            sizes.append(batch.count)
            return rule(batch) or await super().submit(batch)

    rig.backend_type = Ruled
    return sizes


def with_room_for(rig, room):
    return ruled(rig, lambda batch: len(rig.jobs()) + batch.count > room and Refused("nein"))


async def said(rig, name="e"):
    return "\n".join(finding.text for finding in (await why(broker_of(rig), name)).findings)


def backed_off(rig):
    return [health.reason for _, health in rig.ledger.health.backed_off()]


@simulated
async def test_the_room_that_a_site_has_is_filled_at_once_whatever_its_refusal_says(rig):
    sizes = with_room_for(rig, 18)
    await rig.start(entry(text="limits.max_total = 20"))
    await rig.ask(20)
    assert (len(rig.jobs()), rig.counts().total, "nein" in rig.reason().text) == (18, 18, True)
    await rig.wait(3600)
    assert len(sizes) < 20


@simulated
async def test_room_that_our_own_pilot_leaves_is_used_at_the_next_listing(rig):
    with_room_for(rig, 3)
    await rig.start(entry())
    await rig.ask(5)
    await rig.wait(3 * 3600)
    for _ in range(3):
        rig.world.end(rig.jobs()[0], Outcome.COMPLETED)
        await rig.wait(11)
        assert len(rig.jobs()) == 3


@simulated
async def test_pilots_that_fail_one_by_one_at_a_full_site_are_still_backed_off(rig):
    with_room_for(rig, 1)
    await rig.start(entry())
    rig.site(slots=9, failures=1)
    await rig.ask(5)
    await rig.wait(3600)
    assert len(rig.world.ended) < 15


@simulated
async def test_batches_shrink_to_what_a_site_takes_and_grow_back(rig):
    most = 5
    sizes = ruled(rig, lambda batch: batch.count > most and Refused("over MAX_JOBS_PER_SUBMISSION"))
    await rig.start(entry())
    await rig.ask(40)
    assert (len(rig.jobs()), backed_off(rig), "MAX_JOBS_PER_SUBMISSION" in await said(rig)) == (40, [], True)
    most = 100
    await rig.wait(180)
    await rig.ask(100)
    assert sizes[-1] == 60


@simulated
async def test_batches_keep_shrinking_however_long_an_entry_waits_for_its_turn(rig):
    sizes = []

    class Slow(ModelBackend):
        async def submit(self, batch):
            sizes.append(batch.count)
            await asyncio.sleep(20)
            return Refused("nein")

    rig.backend_type = Slow
    names = [f"e{number}" for number in range(6)]
    await rig.start("".join(f"[entries.{name}]\n" for name in names))
    for name in names:
        await rig.ask(8, name)
    await rig.wait(1200)
    assert (len(backed_off(rig)), sum(size > 1 for size in sizes)) == (6, 6 * len([8, 4, 2]))


@simulated
async def test_an_entry_that_is_refused_leaves_shared_room_to_the_other(rig):
    ruled(rig, lambda batch: batch.place.entry == "e" and Refused("no pilots on Mondays"))
    await rig.start("[entries.e]\n[entries.f]\n[clients.c]\nlimits.max_total = 6")
    await rig.ask(6)
    await rig.ask(6, "f")
    assert (rig.spread("entry"), "no pilots on Mondays" in await said(rig)) == ({"f": 6}, True)


@simulated
async def test_why_quotes_a_doubt_and_does_not_call_its_pilots_queued(rig):
    ruled(rig, lambda _: InDoubt("Socket timed out"))
    await rig.start(entry())
    await rig.ask(3)
    await rig.restart()
    assert "3 in doubt at default, for up to 2s: Socket timed out" in await said(rig)
    assert "0 are queued" in rig.reason().text


@pytest.mark.parametrize(
    ("outcome", "slots"), [(Outcome.REMOVED, 0), (Outcome.REMOVED, 9), (Outcome.PREEMPTED, 9)]
)
@simulated
async def test_a_site_that_ends_pilots_before_they_can_work_is_backed_off(rig, outcome, slots):
    await rig.start(entry())
    rig.site(slots=slots)
    await rig.ask(4)
    for _ in range(300):
        for job in rig.jobs():
            rig.world.end(job, outcome, "the prolog failed")
        await rig.wait(2)
    assert len(rig.world.ended) <= 12
    assert "before they can work" in await said(rig) and "the prolog failed" in await said(rig)


@pytest.mark.parametrize("by", ["the site, after hours", "the broker"])
@simulated
async def test_other_removals_are_no_failure(rig, by):
    await rig.start(entry())
    rig.site(slots=4 if by != "the broker" else 0)
    await rig.ask(4, total=4)
    await rig.wait(3600)
    if by == "the broker":
        await actions.remove(
            rig.engine, rig.ledger.pilots.by_id.values(), "asked", running=False, force=False
        )
    for job in rig.jobs():
        rig.world.end(job, Outcome.REMOVED)
    await rig.wait(11)
    assert (len(rig.world.ended), len(rig.jobs()), backed_off(rig)) == (4, 4, [])


@simulated
async def test_each_pilot_counts_once_by_the_last_that_is_known_of_it(rig):
    await rig.start(entry())
    rig.site(slots=2)
    await rig.ask(2, total=2)
    await rig.ask(0)
    await rig.wait(600)
    for job, outcome in zip(rig.jobs(), (Outcome.COMPLETED, Outcome.FAILED), strict=True):
        rig.world.end(job, outcome)
    await rig.wait(11)
    assert rig.ledger.health[HealthKey("e", "default", "c")].latest == "SF"


@simulated
async def test_pilots_that_vanish_at_once_are_backed_off_where_the_site_keeps_no_records(rig):
    class Unrecorded(ModelBackend):
        async def outcomes(self, pilots):
            return {}

    rig.backend_type = Unrecorded
    await rig.start(entry())
    rig.site(slots=99, failures=1)
    await rig.ask(4)
    await rig.wait(600)
    assert (len(rig.world.ended) <= 12, "no record" in await said(rig)) == (True, True)


@simulated
async def test_records_that_could_not_be_looked_up_are_asked_for_again(rig):
    class Flaky(ModelBackend):
        async def outcomes(self, pilots):
            if rig.clock.monotonic() < 3000:
                raise BackendError("the accounting is down")
            return await super().outcomes(pilots)

    rig.backend_type = Flaky
    await rig.start(entry())
    rig.site(slots=2, runtime=100)
    await rig.ask(2, total=2)
    await rig.ask(0)
    await rig.wait(3100)
    assert [row.outcome for row in rig.rows()] == ["completed"] * 2


@simulated
async def test_a_job_more_than_was_submitted_is_counted_like_the_others(rig):
    def one_more(batch):
        rig.world.arrive(batch.place, batch.id, None)

    ruled(rig, one_more)
    await rig.start(entry())
    await rig.ask(3)
    await rig.wait(60)
    assert (rig.engine.runners["one"].error, rig.counts().idle, len(rig.jobs())) == (None, 4, 4)
    assert [row.count for row in rig.rows(tables.batches)] == [4]


def closure(kind):
    return lambda rig: Closure(Scope.parse("entries/e"), kind, "ops", rig.clock.time())


def override(key, value):
    return lambda rig: Override(Scope.parse("entries/e"), key, Decimal(value), "ops", rig.clock.time())


@pytest.mark.parametrize(
    ("control", "reason"),
    [
        (closure(ClosureKind.PAUSE), "is paused"),
        (closure(ClosureKind.DOWNTIME), "is in a downtime"),
        (override("max_per_hour", 1), "max_per_hour"),
        (override("max_idle", 0), "max_idle"),
        (override("budget", 5), "budget"),
    ],
)
@simulated
async def test_a_release_obeys_closures_and_limits(rig, control, reason):
    await rig.start(entry(text='budget = { core_hours = 100, period = "total" }'))
    await rig.ask(1, total=1)
    await rig.control(change := control(rig))
    rig.hold([job := rig.jobs()[0]], passing=True)
    await rig.wait(1000)
    await actions.release(rig.engine, rig.ledger.pilots.by_id.values(), "by hand")
    assert job.seen.state is State.HELD
    assert reason in (await said(rig)).partition("1 held cannot be released now")[2]
    rig.ledger.controls.drop(change)
    await rig.wait(11)
    assert job.seen.state is State.IDLE


@pytest.mark.parametrize("at_site", [False, True])
@simulated
async def test_a_release_takes_from_the_rate_also_across_a_restart(rig, at_site):
    await rig.start(entry(text="limits.max_per_hour = 3"))
    await rig.ask(2, total=2)
    rig.hold(rig.jobs(), passing=True, at_site=at_site)
    await rig.wait(400)
    await rig.restart()
    await rig.wait(400)
    assert len(rig.jobs(State.IDLE)) == 1


@simulated
async def test_a_release_that_no_listing_has_shown_holds_idle_room_across_a_restart(rig):
    await rig.start(
        SECOND_BACKEND + '[entries.e]\n[entries.f]\nbackend = "two"\n[clients.c]\nlimits.max_idle = 1'
    )
    await rig.ask(1, total=1)
    rig.hold(rig.jobs())
    await rig.wait(11)
    rig.world.queues["one"].down = 1  # For listings; the release gets through.
    await actions.release(rig.engine, list(rig.ledger.pilots.by_id.values()), "by hand")
    await rig.restart()
    await rig.ask(1, "f")
    assert rig.spread("entry", State.IDLE) == {"e": 1}


@simulated
async def test_the_run_before_a_release_is_charged(rig):
    await rig.start(entry(text='budget = { core_hours = 100, period = "total" }'))
    rig.site(slots=1, runtime=10**6)
    await rig.ask(1, total=1)
    await rig.wait(3600)
    rig.hold(rig.jobs(), passing=True, started=None)
    await rig.wait(400)
    spent = rig.ledger.budgets.use("entries/e", Decimal(100), rig.clock.time()).spent
    assert (len(rig.jobs(State.HELD)), round(spent, 1)) == (0, 10 + 1)


@simulated
async def test_a_held_pilot_that_never_finds_room_for_its_release_is_removed(rig):
    await rig.start(entry(text="limits.max_idle = 1"))
    await rig.ask(1)
    rig.hold([held := rig.jobs()[0]], passing=True)
    await rig.wait(3700)
    assert (rig.world.ended, len(rig.jobs())) == ([held], 1)


@simulated
async def test_a_held_pilot_that_has_ended_at_its_site_is_cleared_and_never_released(rig):
    await rig.start(entry(text="limits.max_per_hour = 1"))
    await rig.ask(1)
    rig.hold([job := rig.jobs()[0]], passing=True, ended=True)
    await rig.wait(30)
    assert (rig.world.ended, rig.counts().total) == ([job], 0)
    assert "release asked" not in [row.what for row in rig.rows(tables.events)]


@simulated
async def test_a_held_pilot_that_its_site_may_be_running_is_released_until_it_is_found_again(rig):
    await rig.start(entry(text="limits.max_idle = 1"))
    await rig.ask(1)
    [job] = rig.jobs()
    for _ in range(5):
        rig.hold([job], passing=True, at_site=True)
        await rig.wait(4000)
        assert (job.seen.state, job.ending) == (State.IDLE, None)
        rig.world.change(job, reason="listed again")
        await rig.wait(11)


@pytest.mark.parametrize("cause", ["excess", "old", "drain", "remove"])
@pytest.mark.parametrize(("setting", "left"), [("", 1), ("remove_at_site = true", 0)])
@simulated
async def test_a_pilot_that_has_reached_its_site_goes_only_where_the_entry_allows(rig, cause, setting, left):
    await rig.start(entry(text=setting + ('\nidle_lifetime = "1m"' if cause == "old" else "")))
    await rig.ask(2)
    pilots = rig.jobs()
    rig.world.change(pilots[0], at_site=True)
    await rig.wait(11)
    if cause == "excess":
        await rig.ask(0)
    elif cause == "drain":
        await rig.control(closure(ClosureKind.DRAIN)(rig))
    elif cause == "remove":
        await actions.remove(
            rig.engine, rig.ledger.pilots.by_id.values(), "asked", running=False, force=False
        )
    await rig.wait(400)
    assert [job for job in pilots if not job.ending] == pilots[:left]
    assert ("remove_at_site" in await said(rig)) == (cause == "excess" and bool(left))


@simulated
async def test_a_sites_words_are_cut_to_their_beginning_and_end(rig):
    words = f"first {'x' * 100_000} last"
    ruled(rig, lambda _: len(rig.jobs()) and Refused(words))
    await rig.start(entry())
    await rig.ask(2)
    rig.hold(rig.jobs(), words)
    await rig.wait(30)
    rig.world.end(rig.jobs()[0], Outcome.FAILED, words)
    await rig.wait(30)
    kept = [row for table in tables.metadata.sorted_tables for row in rig.rows(table)]
    assert max(len(str(value)) for row in kept for value in row) < 2 * LONGEST_TEXT
    assert all(row.reason.startswith("first x") and row.reason.endswith("x last") for row in rig.rows())


@simulated
async def test_a_credential_that_could_not_be_read_once_is_read_again(rig, tmp_path, monkeypatch):
    def no_descriptor(path):
        raise credentials.CredentialError(f"{path} cannot be read: Too many open files")

    (tmp_path / "token").write_text("opaque")
    with monkeypatch.context() as patch:
        patch.setattr(credentials, "_read", no_descriptor)
        await rig.start(entry(text='credentials.scitoken_file = "token"'))
        await rig.ask(2)
        assert rig.reason().code == "credential"
    await rig.wait(11)
    assert len(rig.jobs()) == 2


def one_by_one(rig, site):
    """The site takes pilots up to `site["room"]`, and its listings tell of `site["eased"]`."""
    sizes = []

    class OneByOne(ModelBackend):
        async def list(self, *, everything):
            return replace(await super().list(everything=everything), more_room=site.pop("eased", False))

        async def submit(self, batch):
            sizes.append(batch.count)
            if batch.place.entry == "misspelt":
                return Refused("unknown field", ())
            taken = await super().submit(
                replace(batch, count=min(batch.count, site["room"] - len(rig.jobs())))
            )
            return taken if len(taken.job_ids) == batch.count else Refused("quota", taken.job_ids, full=True)

    rig.backend_type = OneByOne
    return sizes


@simulated
async def test_only_the_part_that_a_site_took_counts_and_more_room_ends_the_wait(rig):
    sizes = one_by_one(rig, site := {"room": 12})
    budget = "budget = { core_hours = 200, period = 'month' }"
    await rig.start(entry(text=f"limits.max_per_hour = 20\n{budget}\nbackoff.first = '30m'"))
    await rig.ask(20)
    await rig.wait(600)
    assert (sizes, rig.counts().total, len(rig.rows()), "quota" in rig.reason().text) == ([20], 12, 12, True)
    assert [(row.count, row.result) for row in rig.rows(tables.batches)] == [(12, "accepted")]
    site |= {"room": 30, "eased": True}
    await rig.wait(15)
    assert len(rig.jobs()) == 20  # The rate and the budget have exactly that much room.


@simulated
async def test_more_room_does_not_repeat_a_batch_that_was_refused_for_another_reason(rig):
    sizes = one_by_one(rig, site := {"room": 12})
    await rig.start("[entries.misspelt]\nbackoff.first = '30m'")
    await rig.ask(5, "misspelt")
    for _ in range(20):
        site["eased"] = True
        await rig.wait(10)
    assert sizes == [5]


@simulated
async def test_entries_that_share_a_full_quota_each_get_some_of_the_room_that_comes_free(rig):
    one_by_one(rig, site := {"room": 6})
    await rig.start("".join(f"[entries.{name}]\nbackoff.first = '30m'\n" for name in "abc"))
    for name in "abc":
        await rig.ask(50, name)
    for _ in range(60):
        rig.world.end(rig.jobs()[0], Outcome.COMPLETED)
        site["eased"] = True
        await rig.wait(10)
    sent = Counter(row.entry for row in rig.rows())
    assert (sent.total(), min(sent[name] for name in "abc") >= 10) == (66, True)


@pytest.mark.parametrize(("in_time", "sizes"), [(2, [5, 3, 1]), (0, [5])])
@simulated
async def test_what_a_call_had_no_time_for_is_sent_next_unless_it_achieved_nothing(rig, in_time, sizes):
    asked = []

    class Slow(ModelBackend):
        async def submit(self, batch):
            asked.append(batch.count)
            taken = await super().submit(replace(batch, count=min(batch.count, in_time)))
            return taken if batch.count <= in_time else Refused("slow", taken.job_ids, out_of_time=True)

    rig.backend_type = Slow
    await rig.start(entry(text="backoff.first = '30m'"))
    await rig.ask(5)
    await rig.wait(60)
    assert asked == sizes


def losing_the_answer(rig, arrivals):
    """So many pilots of the batch arrive, and finish at once. The queue keeps those that are returned."""
    kept = {}

    class Keeping(ModelBackend):
        async def list(self, *, everything):
            return replace(await super().list(everything=True), finished=[*kept.values()])

        async def submit(self, batch):
            await super().submit(replace(batch, count=arrivals))
            for job in rig.jobs():
                kept[job.seen.job_id] = job.seen
                rig.world.end(job, Outcome.FAILED)
            return InDoubt("timed out")

    rig.backend_type = Keeping
    return kept


@pytest.mark.parametrize("restart", [False, True])
@simulated
async def test_a_pilot_in_doubt_that_finished_before_any_listing_has_its_outcome_once(rig, restart):
    kept = losing_the_answer(rig, arrivals=2)
    await rig.start(entry(text="limits.max_per_hour = 3"))
    await rig.ask(3)
    assert rig.counts().in_doubt == 1
    if restart:
        await rig.restart()
    await rig.wait(60)
    ends = {row.job_id or None: row.outcome for row in rig.rows()}
    assert ends == dict.fromkeys(kept, "failed") | {None: "unknown"}


@simulated
async def test_finished_jobs_are_not_deleted_while_their_endings_cannot_be_stored(rig):
    deletions = []

    class Keeping(ModelBackend):
        async def delete_finished(self, spared):
            deletions.append([row.outcome for row in rig.rows()])

    async def full(changes):
        raise StoreError("the disk is full")

    rig.backend_type = Keeping
    await rig.start(entry(text="limits.max_per_hour = 1"))
    await rig.ask(1)
    await rig.wait(15)
    deletions.clear()
    rig.store.commit = full
    rig.world.end(rig.jobs()[0], Outcome.COMPLETED)
    await rig.wait(60)
    del rig.store.commit
    await rig.wait(10)
    assert deletions == [["completed"]]


@simulated
async def test_a_request_that_a_frozen_server_takes_up_when_it_thaws_passes_no_limit(rig):
    thawed, sent = asyncio.Event(), []

    class Frozen(ModelBackend):
        async def list(self, *, everything):
            if sent and not thawed.is_set():
                raise BackendError("timed out")
            return await super().list(everything=everything)

        async def submit(self, batch):
            sent.append(batch)
            return await super().submit(batch) if thawed.is_set() else InDoubt("timed out")

    rig.backend_type = Frozen
    await rig.start(entry(text="limits.max_total = 3\nbackoff.first = '1s'"))
    await rig.ask(3)
    await rig.wait(600)
    thawed.set()
    rig.engine.list_soon()
    await rig.wait(4.5)
    rig.engine.list_soon()
    await ModelBackend.submit(rig.engine.runners["one"].backend, sent[0])
    await rig.wait(60)
    assert (len(rig.jobs()), [row.outcome for row in rig.rows()]) == (3, [None] * 3)


def answering(rig, queues):
    """Each back end's listings name its queue in `queues`."""

    class Answering(ModelBackend):
        async def list(self, *, everything):
            pilots = (await super().list(everything=True)).pilots
            return Listing(pilots if queues[self.name] == "a" else [], queue=queues[self.name])

    rig.backend_type = Answering


@simulated
async def test_a_listing_from_another_queue_takes_no_pilot_for_gone(rig):
    answering(rig, queues := {"one": "a"})
    await rig.start(entry())
    await rig.ask(3)
    queues["one"] = "b"
    await rig.wait(60)
    assert (rig.counts().total, len(rig.jobs())) == (3, 3)
    assert "it now names another queue" in rig.engine.runners["one"].error


@simulated
async def test_of_two_back_ends_that_turn_out_to_list_one_queue_the_second_stands_still(rig):
    answering(rig, queues := {"one": "a", "two": "a"})
    await rig.start(SECOND_BACKEND + entry())
    await rig.wait(60)
    first, second = (runner.error for runner in rig.engine.runners.values())
    assert (first, 'the same queue as the back end "one"' in second) == (None, True)
    queues["two"] = "b"
    await rig.wait(15)
    assert rig.engine.runners["two"].error is None


@simulated
async def test_after_a_restart_a_queue_stays_with_the_back_end_that_has_its_pilots(rig):
    answering(rig, {"one": "a", "two": "a"})
    await rig.start(SECOND_BACKEND + entry())
    await rig.wait(15)
    rig.world.queues["one"].down = True  # So the other is listed first.
    await rig.restart()
    assert 'the same queue as the back end "one"' in rig.engine.runners["two"].error
