"""Listings by differences, held to `condor_q` while the queue is changed from outside."""

import asyncio
import random
import subprocess
import sys
from contextlib import contextmanager

import pytest

from broker.backends import BackendError, InDoubt, Outcome, PilotRef, State
from tests.waiting import eventually, eventually_async

SCHEDD, HISTORY = "ce@grid", "/var/spool/condor/ce/history"
NATIVE = {1: "Idle", 5: "Held"}


@pytest.fixture
def driver(connect):
    return connect(SCHEDD)


@pytest.fixture
def outside(grid):
    return lambda tool, *arguments, **how: grid.run(f"condor_{tool}", "-name", SCHEDD, *arguments, **how)


@pytest.fixture
def agrees(grid, driver, broker_name):
    """One listing brings the view to what the schedd has."""

    async def check():
        view = await driver.list()
        assert {key: (seen.batch, seen.native_state) for key, seen in view.items()} == {
            f"{ad['ClusterId']}.{ad['ProcId']}": (ad["GlideinBatch"], NATIVE[ad["JobStatus"]])
            for ad in grid.condor_q(broker_name, schedd=SCHEDD)
        }
        return view

    return check


def backdate(outside, pilots):
    """So that the next look for recent changes does not find them by luck."""
    for cluster in {pilot.job_id.partition(".")[0] for pilot in pilots}:
        outside("qedit", cluster, "EnteredCurrentStatus", "1000")


async def test_a_listing_has_only_what_changed(driver, outside):
    held, removed, *_ = await driver.submit(driver.unstarted(30))
    await driver.list()
    outside("hold", "-reason", "by hand", held.job_id)
    outside("rm", removed.job_id)
    listing = await driver.backend.list(everything=False)
    [seen] = listing.pilots
    assert (seen.job_id, seen.state, seen.passing) == (held.job_id, State.HELD, False)
    assert seen.reason.startswith("by hand")
    assert listing.gone == [removed.job_id]
    assert (await driver.backend.outcomes([removed]))[removed].outcome is Outcome.REMOVED
    quiet = await driver.backend.list(everything=False)
    assert (quiet.pilots, quiet.gone) == ([], [])


async def test_one_listing_finds_any_mix_of_changes(driver, connect, outside, agrees):
    rng, stranger = random.Random(8), connect(SCHEDD)
    await driver.submit(driver.unstarted(40))
    for _ in range(10):
        view = await agrees()
        await rng.choice([driver, stranger]).submit(driver.unstarted(rng.randint(1, 5)))
        for tool, state in rng.sample([("hold", State.IDLE), ("release", State.HELD), ("rm", None)], 2):
            fitting = [key for key, seen in view.items() if state in (None, seen.state)]
            if chosen := rng.sample(fitting, min(len(fitting), 4)):
                outside(tool, *chosen)
                view = {key: seen for key, seen in view.items() if key not in chosen}
    await agrees()


async def test_changes_during_listings_lose_no_pilot_and_leave_none_behind(driver, outside, agrees):
    jobs = [pilot.job_id for pilot in await driver.submit(driver.unstarted(60))]
    kept, doomed = jobs[:20], jobs[20:]

    def change():
        for turn in range(10):
            outside("release" if turn % 2 else "hold", *kept)
            outside("rm", *doomed[turn::10])

    changing, totals = asyncio.create_task(asyncio.to_thread(change)), []
    while not changing.done():
        view = await driver.list()
        assert view.keys() >= set(kept)
        totals.append(len(view))
    await changing
    assert totals == sorted(totals, reverse=True)
    assert len(await agrees()) == 20


@pytest.mark.parametrize(
    "edits",
    [
        [("JobStatus", "5"), ("EnteredCurrentStatus", "1000")],
        [("GlideinFactory", '"{}-other"')],
    ],
    ids=["its status", "its broker"],
)
async def test_an_edit_that_leaves_no_time_stamp_is_found_by_the_counts(
    driver, outside, agrees, broker_name, edits
):
    pilots = await driver.submit(driver.unstarted(3)) + await driver.submit(driver.unstarted(3))
    backdate(outside, pilots)
    before = dict(await agrees())
    outside("qedit", pilots[1].job_id, *(word.format(broker_name) for edit in edits for word in edit))
    assert await agrees() != before


async def test_a_batch_that_commits_long_after_its_stamp_and_below_a_known_cluster_is_found(
    driver, connect, outside, agrees, broker_name
):
    late = await connect(SCHEDD).submit(driver.unstarted(2))
    backdate(outside, late)
    cluster = late[0].job_id.partition(".")[0]
    outside("qedit", cluster, "GlideinFactory", f'"{broker_name}-not-yet"')
    await driver.submit(driver.unstarted(1))
    assert len(await agrees()) == 1
    outside("qedit", cluster, "GlideinFactory", f'"{broker_name}"')
    assert len(await agrees()) == 3


async def test_a_pilot_whose_record_is_lost_is_still_seen_to_go(driver, grid, outside, agrees):
    first, second, third, *_ = pilots = await driver.submit(driver.unstarted(5))
    backdate(outside, pilots)
    outside("rm", first.job_id)
    await agrees()
    outside("rm", second.job_id)
    grid.run("truncate", "--size=0", HISTORY)
    assert len(await agrees()) == 3
    assert await driver.backend.outcomes([second]) == {}
    outside("rm", third.job_id)
    assert len(await agrees()) == 2
    assert (await driver.backend.outcomes([third]))[third].outcome is Outcome.REMOVED


@contextmanager
def without_history(grid):
    def reconfigure(expected):
        grid.run("condor_reconfig", "-name", SCHEDD, "-schedd")
        ask = ("condor_config_val", "-name", SCHEDD, "-schedd", "HISTORY")
        eventually(lambda: (HISTORY in grid.run(*ask, check=False)) == expected)

    file = "/etc/condor/config.d/99-no-history.conf"
    grid.run("tee", file, input="CE.HISTORY =\n")
    try:
        reconfigure(False)
        yield
    finally:
        grid.run("rm", file)
        reconfigure(True)


async def test_a_schedd_without_history_is_listed_and_named_by_the_check(driver, grid, outside, agrees):
    assert [finding.problem for finding in await driver.backend.diagnose([])] == [None]
    with without_history(grid):
        gone, _ = await driver.submit(driver.unstarted(2))
        await agrees()
        outside("rm", gone.job_id)
        assert len(await agrees()) == 1
        assert await driver.backend.outcomes([gone]) == {}
        [finding] = await driver.backend.diagnose([])
    assert "HISTORY" in finding.fix


async def test_a_restart_of_the_schedd_gives_errors_and_never_an_empty_queue(driver, grid, outside, agrees):
    held, removed, *_ = await driver.submit(driver.unstarted(4))
    await agrees()
    outside("rm", removed.job_id)
    before = grid.run("cat", "/run/pids/ce")
    grid.run("condor_restart", "-fast", "-name", SCHEDD, "-schedd")

    async def back():
        restarted = grid.run("cat", "/run/pids/ce", check=False) not in ("", before)
        try:
            view = await driver.list()
        except BackendError:
            return False
        if len(view) != 3:
            pytest.fail(f"the listing has {list(view)}")
        return restarted

    await eventually_async(back)
    outside("hold", held.job_id)
    await driver.submit(driver.unstarted(1))
    assert len(await agrees()) == 4


async def test_a_frozen_schedd_gives_an_error_and_a_batch_in_doubt_and_then_everything(connect, grid):
    driver = connect(SCHEDD, timeout="8s")
    await driver.submit(driver.unstarted(2))
    batch = driver.unstarted(3)
    driver.backend.log_dir(batch.id).mkdir()
    with grid.frozen("ce"):
        calls = driver.backend.list(everything=False), driver.backend.submit(batch)
        error, answer = await asyncio.gather(*calls, return_exceptions=True)
    assert (type(error), str(error)) == (BackendError, "ce@grid: no answer within 8s")
    assert answer == InDoubt(str(error))
    listing = await driver.backend.list(everything=False)
    assert (len(listing.pilots), listing.gone) == (2, None)


async def test_a_sites_words_may_be_any_bytes(driver, grid):
    [pilot] = await driver.submit(driver.unstarted(1))
    hold = f"""condor_hold -name {SCHEDD} -reason "$(printf 'ferm\\351 \\303\\251')" {pilot.job_id}"""
    grid.run("sh", "-c", hold)
    assert (await driver.list())[pilot.job_id].reason.startswith("ferm\ufffd é")
    await driver.backend.remove([pilot], spare_started=True)
    [ending] = await driver.endings([pilot])
    assert "ferm\ufffd" in ending.message


async def test_long_hold_reasons_are_cut_and_each_pilot_keeps_its_own(driver, outside):
    pilots = await driver.submit(driver.unstarted(130))
    outside("hold", "-reason", "x" * 100_000, *(pilot.job_id for pilot in pilots[2:]))
    outside("hold", "-reason", "y" * 100_000, pilots[1].job_id)
    outside("hold", "-reason", "short", pilots[0].job_id)
    for everything in (False, True):
        view = await driver.list(everything)
        short, *long = (view[pilot.job_id].reason for pilot in pilots)
        assert short.startswith("short")
        assert long == ["y" * 1000] + ["x" * 1000] * 128
    outside("release", pilots[1].job_id)
    outside("hold", "-reason", "z" * 2000, pilots[1].job_id)  # No count changes.
    assert (await driver.list())[pilots[1].job_id].reason == "z" * 1000


async def test_the_first_long_reason_is_seen_also_if_its_pilot_was_held_before(driver, outside):
    [pilot] = await driver.submit(driver.unstarted(1))
    outside("hold", "-reason", "short", pilot.job_id)
    assert (await driver.list())[pilot.job_id].reason.startswith("short")
    outside("release", pilot.job_id)
    outside("hold", "-reason", "z" * 2000, pilot.job_id)
    assert (await driver.list())[pilot.job_id].reason == "z" * 1000


async def test_a_pilot_that_came_and_went_between_two_listings_has_its_outcome(driver, grid, outside):
    [pilot] = await driver.submit(driver.unstarted(1))
    outside("rm", pilot.job_id)
    eventually(lambda: grid.run("grep", "-l", pilot.batch, HISTORY, check=False))
    assert await driver.list() == {}
    grid.run("truncate", "--size=0", HISTORY)  # The listing has read the record already.
    assert (await driver.backend.outcomes([pilot]))[pilot].outcome is Outcome.REMOVED


async def test_another_accounts_job_with_our_tags_is_neither_listed_nor_touched(
    driver, grid, outside, broker_name
):
    [ours] = await driver.submit(driver.unstarted(1))
    tags = f'MY.GlideinFactory = "{broker_name}"\nMY.GlideinBatch = "{ours.batch}"'
    description = f"executable = /bin/true\nhold = true\n{tags}\nqueue\n"
    job_id = outside("submit", "-terse", user="nobody", input=description).split()[0]
    assert list(await driver.list()) == list(await driver.list(everything=True)) == [ours.job_id]
    theirs = [PilotRef(job_id, ours.batch, 0)]
    await driver.backend.release(theirs)
    await driver.backend.remove(theirs, spare_started=False, force=True)
    assert outside("q", "-allusers", job_id, "-af", "JobStatus") == "5\n"


def test_submissions_do_not_use_up_the_references_to_none(grid, as_pilot, broker_name):
    """On Python 3.11 the bindings drop one in each, and the process aborts after some thousands."""
    script = f"""
import gc, sys
from broker.backends.htcondor.schedd import Schedd
schedd = Schedd("{SCHEDD}", None, "{broker_name}")
description = {{"executable": "/bin/true", "hold": "true", "MY.GlideinFactory": '"{broker_name}"'}}
for _ in range(2):
    sys._clear_type_cache()  # Its empty places hold None.
    gc.collect()
    before = sys.getrefcount(None)
    for _ in range(30):
        assert isinstance(schedd.submit(description, 1), int)
sys._clear_type_cache()
gc.collect()
print(before - sys.getrefcount(None))
"""
    assert int(subprocess.check_output([sys.executable, "-c", script], cwd="/tmp")) < 10


async def test_reading_everything_again_in_slices_finds_an_edit_that_changes_no_count(driver, broker_name):
    batches = [await driver.submit(driver.batch(count=2, held=True)) for _ in range(4)]
    edited, removed = batches[0][1].job_id, batches[1][0].job_id
    script = f"""
import htcondor2
from broker.backends.htcondor import listing
listing._ADS_AT_ONCE, listing._REREAD_SECONDS, listing._OVERLAP_SECONDS = 3, 0, -60
lister = listing.Lister("site", "{SCHEDD}", None, "{broker_name}")
def news(everything):
    _, *parts = lister.list(everything, [])
    return [(job_id, seen and seen.reason) for part in parts for seen, ids in part for job_id in ids]
print(len(news(True)))
schedd = htcondor2.Schedd(htcondor2.Collector().locate(htcondor2.DaemonType.Schedd, "{SCHEDD}"))
schedd.edit(["{edited}"], "HoldReason", '"edited"')
schedd.act(htcondor2.JobAction.Remove, ["{removed}"])
schedd.act(htcondor2.JobAction.RemoveX, ["{removed}"])
print(sorted(news(False)))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed == f"8\n{sorted([(edited, 'edited'), (removed, None)])}\n"
