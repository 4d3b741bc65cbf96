"""The pool source over hours, against a modelled pool."""

from dataclasses import replace
from functools import partialmethod

import pytest
from structlog.testing import capture_logs

from broker.demand.pool import learning
from broker.demand.pool.messages import FreeSlot
from broker.model.pilots import Outcome, State
from broker.model.slots import Learnt, SeenSlot, Shape
from broker.simulator.glidein import Glidein
from broker.simulator.jobs import Kind
from broker.simulator.reader import ModelReader
from tests.engine.rig import POOL, Rig, simulated

MINUTE, HOUR = 60, 3600
ENTRY = "[entries.e]\npilot = { cpus = 4 }\n"
PAID = '[entries.paid]\npilot = { cpus = 4 }\ncluster = "shop"\n[pricing.tiers.U0]\nshop = 1\n'


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


async def start(rig, text=ENTRY, **site):
    rig.use_pool()
    await rig.start(text + POOL)
    for entry in rig.engine.config.entries:
        rig.site(entry=entry, **{"slots": 100, "startup": MINUTE, "runtime": 100 * HOUR} | site)


def sent(rig, entry=None):
    return sum(entry in (None, job.seen.place.entry) for job in (*rig.world.ended, *rig.world.jobs()))


def waits(rig, cpus=1):
    return [
        job.wait for job in rig.pool.queue.all if job.kind.need.cpus == cpus and not job.kind.never_starts
    ]


def notices(rig):
    return " ".join(notice.text for notice in rig.ledger.demand.sources["pool-1"].reading.notices)


@simulated
async def test_idle_glideins_leave_long_before_their_timeout(rig):
    await start(rig)
    rig.submit(8, runtime=10 * MINUTE)
    await rig.wait(11 * MINUTE)
    assert len(rig.jobs(State.RUNNING)) == 2
    await rig.wait(3 * MINUTE)
    assert (rig.jobs(), sent(rig)) == ([], 2)


@simulated
async def test_a_glidein_that_a_fixed_request_would_replace_is_not_sent_away(rig):
    await start(rig)
    await rig.ask(1, total=1)
    await rig.wait(15 * MINUTE)
    assert (len(rig.jobs(State.RUNNING)), sent(rig)) == (1, 1)


@pytest.mark.parametrize(("setting", "left"), [("", 0), ('excess_grace = "5m"\n', 2)])
@simulated
async def test_queued_pilots_go_with_their_jobs_unless_the_file_says_otherwise(rig, setting, left):
    await start(rig, ENTRY + setting, slots=0)
    rig.submit(8)
    await rig.wait(MINUTE)
    assert len(rig.jobs()) == 2
    rig.pool.queue.waiting.clear()
    await rig.wait(MINUTE)
    assert len(rig.jobs()) == left


@simulated
async def test_short_jobs_get_fewer_pilots_and_long_ones_after_them_still_get_theirs(rig):
    await start(rig)
    rig.submit(40, runtime=MINUTE)
    await rig.wait(30 * MINUTE)
    first = sent(rig)
    rig.submit(40, runtime=MINUTE)
    await rig.wait(30 * MINUTE)
    assert (first, sent(rig) - first <= 6) == (10, True)
    rig.submit(40, runtime=5 * HOUR)
    await rig.wait(30 * MINUTE)
    assert max(waits(rig)) < 15 * MINUTE


@pytest.mark.parametrize(
    "jobs",
    [
        pytest.param({"never_starts": True}, id="a concurrency limit"),
        pytest.param({"stated_runtime": 9.9 * HOUR}, id="too long once the glidein has started"),
    ],
)
@simulated
async def test_jobs_that_never_start_are_slowed_but_not_for_good(rig, jobs):
    await start(rig, startup=3 * MINUTE)
    rig.submit(40, **jobs)
    await rig.wait(4 * HOUR)
    assert "40 idle jobs, such as 1.0 at " in notices(rig)
    before = sent(rig)
    await rig.wait(5 * HOUR)
    assert 1 <= sent(rig) - before <= 6  # At full speed, 130 or more.


@simulated
async def test_other_jobs_are_served_at_full_speed_beside_slowed_ones(rig):
    await start(rig)
    rig.submit(40, never_starts=True)
    await rig.wait(3 * HOUR)
    rig.submit(40, runtime=HOUR)
    await rig.wait(3 * MINUTE)
    assert None not in waits(rig)


@simulated
async def test_slowed_jobs_regain_full_speed_once_they_start(rig, monkeypatch):
    await start(rig)
    monkeypatch.setattr(rig.pool.queue, "startable", list)
    rig.submit(200, runtime=5 * HOUR)
    await rig.wait(30 * MINUTE)
    assert len(rig.jobs()) == 1
    monkeypatch.undo()
    await rig.wait(20 * MINUTE)
    assert (None in waits(rig), notices(rig)) == (False, "")


def break_next_node(rig, monkeypatch):
    """The next glidein joins the pool, and no job can start on it."""
    launch = rig.pool.launch

    def launch_broken(job, *more):
        monkeypatch.setattr(rig.pool, "launch", launch)
        launch(job, *more)
        rig.pool.glideins["one", job.seen.job_id].admits = lambda *_: False

    monkeypatch.setattr(rig.pool, "launch", launch_broken)


@simulated
async def test_one_broken_node_neither_slows_jobs_nor_sends_them_to_a_paid_entry(rig, monkeypatch):
    await start(rig, ENTRY + "stall_after = 'never'\n" + PAID, slots=10)
    break_next_node(rig, monkeypatch)
    rig.submit(200, runtime=10 * MINUTE, spread=0.5)
    await rig.wait(25 * MINUTE)
    assert [job.work.jobs for job in rig.world.ended if job.work] == [0]
    assert (sent(rig, "paid"), notices(rig)) == (0, "")


@simulated
async def test_slowed_jobs_that_busy_pilots_serve_still_regain_full_speed(rig, monkeypatch):
    await start(rig, slots=10)
    rig.submit(5000, runtime=2 * MINUTE, spread=0.5)
    await rig.wait(5 * MINUTE)
    monkeypatch.setattr(Glidein, "admits", partialmethod(admits_if_among, list(rig.pool.glideins.values())))
    rig.site(slots=15, startup=MINUTE)
    rig.site(slots=10, startup=MINUTE)  # No others follow those five.
    await rig.wait(25 * MINUTE)
    assert "did not start" in notices(rig)
    monkeypatch.undo()
    rig.site(slots=40, startup=MINUTE)
    await rig.wait(20 * MINUTE)
    assert len(rig.jobs(State.RUNNING)) == 40


def admits_if_among(glidein, sound, kind, now, admits=Glidein.admits):
    return glidein in sound and admits(glidein, kind, now)


@simulated
async def test_a_free_slot_that_never_takes_a_job_does_not_keep_it_from_a_pilot(rig, monkeypatch):
    def with_own_node(*arguments, state=ModelReader.state):
        found = state(*arguments)
        return found._replace(free=[*found.free, FreeSlot("[Start = true]", Shape(64, 9999, 9, 0), None)])

    monkeypatch.setattr(ModelReader, "state", with_own_node)
    await start(rig)
    rig.submit(8)
    await rig.wait(9 * MINUTE)
    assert sent(rig) == 0
    await rig.wait(5 * MINUTE)
    assert None not in waits(rig)


@simulated
async def test_a_glidein_that_leaves_before_its_queue_shows_it_running_is_not_replaced(rig):
    await start(rig, startup=5)
    rig.submit(1)
    await rig.wait(12)
    rig.pool.queue.waiting.clear()
    await rig.wait(10 * MINUTE)
    assert (sent(rig), rig.jobs()) == (1, [])


@simulated
async def test_a_job_that_fits_only_the_guess_tries_one_entry_at_a_time(rig, monkeypatch):
    def with_small_disk(glidein, *arguments, init=Glidein.__init__):
        init(glidein, *arguments)
        glidein.shape = glidein.free = glidein.shape._replace(disk=1000)

    monkeypatch.setattr(Glidein, "__init__", with_small_disk)
    await start(rig, "".join(f"[entries.e{n}]\n" for n in range(5)), startup=5)
    rig.pool.queue.submit(Kind(Shape(1, 1, 10**12, 0)), 1, rig.clock.time())
    await rig.wait(2 * MINUTE)
    assert (sent(rig), "(TARGET.Disk >= RequestDisk) fails" in notices(rig)) == (3, True)
    await rig.wait(20 * MINUTE)
    assert (sent(rig), "no entry fits 1 idle job" in notices(rig)) == (5, True)


@simulated
async def test_a_reason_is_logged_once_while_its_jobs_keep_coming(rig):
    await start(rig)
    rig.submit(2, cpus=8)
    rig.submit(50, cpus=8, over=10 * MINUTE)
    with capture_logs() as logs:
        await rig.wait(11 * MINUTE)
    assert [each["event"] for each in logs].count("demand is not served") == 1


@pytest.mark.parametrize("scope", ["clients.c", "backends.one"])
@pytest.mark.parametrize("limit", ["max_total = 10", "max_cores = 40"])
@simulated
async def test_a_paid_entry_gets_only_what_the_free_one_leaves_of_a_limit_of_both(rig, scope, limit):
    await start(rig, f"{ENTRY}limits = {{ max_total = 9 }}\n{PAID}[{scope}.limits]\n{limit}\n")
    rig.submit(200)
    await rig.wait(5 * MINUTE)
    assert rig.spread("entry") == {"e": 9, "paid": 1}


@simulated
async def test_empty_pilots_slow_a_fixed_request_and_not_the_jobs_beside_it(rig):
    await start(rig)
    await rig.ask(4, total=4)
    await rig.wait(4 * HOUR)
    assert sent(rig) <= 16  # At full speed, 45.
    assert "pilots leave without a payload" in rig.reason().text
    rig.submit(40, runtime=HOUR)
    await rig.wait(3 * MINUTE)
    assert None not in waits(rig)


@simulated
async def test_jobs_overflow_from_a_slow_entry_and_later_ones_do_not_wait_for_it_again(rig):
    await start(rig, ENTRY + PAID)
    rig.site(slots=0)
    rig.submit(8, runtime=10 * MINUTE)
    await rig.wait(25 * MINUTE)
    assert (sent(rig, "e"), sent(rig, "paid")) == (2, 0)
    rig.submit(8, at=35 * MINUTE, runtime=10 * MINUTE)
    await rig.wait(HOUR)
    assert [wait // (5 * MINUTE) for wait in waits(rig)] == [6] * 8 + [0] * 8
    rig.site(slots=100, startup=MINUTE)
    rig.submit(8, at=2 * HOUR, runtime=10 * MINUTE)
    await rig.wait(3 * HOUR)
    assert (sent(rig, "e"), sent(rig, "paid")) == (4, 4)


@simulated
async def test_priority_goes_before_the_price(rig):
    await start(rig, ENTRY + PAID.replace("cluster", "priority = 1\ncluster"))
    rig.submit(8)
    await rig.wait(MINUTE)
    assert rig.spread("entry") == {"paid": 2}


@simulated
async def test_a_pilot_that_was_kept_for_a_large_job_goes_back_to_the_small_ones(rig):
    await start(rig, ENTRY + "limits = { max_total = 1 }\n")
    rig.submit(500, runtime=10 * MINUTE, spread=0.5)
    rig.submit(cpus=4, at=10 * MINUTE, runtime=1)
    await rig.wait(HOUR)
    assert None not in waits(rig, cpus=4)
    assert (sent(rig), rig.pool.queue.count_waiting() < 490) == (1, True)


@simulated
async def test_small_pilots_retire_for_a_large_job_under_a_limit_that_they_share(rig):
    entries = "[entries.e]\n[entries.large]\npilot = { cpus = 8 }\npriority = -1\n"
    await start(rig, entries + "[clients.c.limits]\nmax_cores = 12\n")
    rig.submit(500, runtime=10 * MINUTE, spread=0.5)
    rig.submit(cpus=8, at=10 * MINUTE, runtime=10 * MINUTE)
    said = set()
    # Its turn comes at minute 16. Then a job of up to 15 minutes runs in the old pilots, and one in the new.
    for _ in range(50):
        await rig.wait(MINUTE)
        said.add(notices(rig))
    assert waits(rig, cpus=8) != [None]
    assert any("waits for 8 cores" in text and "max_cores of clients/c" in text for text in said)
    assert [job.ending.outcome for job in rig.world.ended] == [Outcome.COMPLETED] * 8


@simulated
async def test_what_was_learnt_survives_a_restart_but_not_a_new_shape(rig):
    await start(rig)
    rig.submit(4, runtime=5 * HOUR)
    await rig.wait(5 * MINUTE)
    learnt = rig.ledger.demand.learnt("e", "c")
    assert (learnt.slots[0].shape.cpus, MINUTE <= learnt.lead_time < 2 * MINUTE) == (4, True)
    await rig.stop()
    rig.make_engine(rig.engine.config)
    assert rig.ledger.demand.learnt("e", "c") == learnt

    await rig.start(ENTRY.replace("4", "8") + POOL)
    rig.submit(cpus=8)
    await rig.wait(5 * MINUTE)
    assert [slot.shape.cpus for slot in rig.ledger.demand.learnt("e", "c").slots] == [8]


def test_the_slots_that_are_kept_are_varied_and_recent():
    learnt, slot = Learnt(""), SeenSlot("[]", Shape(1, 1, 1, 0), "", "")
    for now, (node, hardware) in enumerate(["1a", "2b", "3b", "4b", "4b"]):
        learnt = learning.with_slot(learnt, replace(slot, node=node, hardware=hardware), now, now)
    assert [each.node for each in learnt.slots] == ["4", "1", "3"]
    later = learning.with_slot(learnt, replace(slot, node="5"), 0, 2 * 86400)
    assert [each.node for each in later.slots] == ["5"]
