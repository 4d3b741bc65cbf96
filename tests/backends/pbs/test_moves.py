"""Pilots that a server without job history has moved to another one, on the stand-ins."""

from pathlib import Path

import pytest

from broker.backends import Outcome, Seen, State
from tests.backends.commands import wrap
from tests.backends.contract import PLACE
from tests.daemon import static
from tests.waiting import eventually


@pytest.fixture(autouse=True)
def no_history(pbs):
    pbs.configure(job_history_enable="False")


def site(**limits):
    entry = {
        "backend": "hpc",
        "limits": limits,
        "pbs": {"queue": "parked"},
        "pilot": {"executable": "/bin/true"},
    }
    return {"backends": {"hpc": {"type": "pbs"}}, "entries": {"e": entry}, "demand": [static("a", "e", 9)]}


def set_peer(pbs, *, up):
    with pbs.server() as server:
        server.state["peer_up"] = up


async def singles(driver, count):
    return [pilot for _ in range(count) for pilot in await driver.submit(driver.unstarted(1))]


def as_last_seen(pilots):
    return {pilot: Seen(pilot.job_id, PLACE, pilot.batch, State.HELD) for pilot in pilots}


async def follow(driver, pilots):
    assert not (await driver.list()).keys() & {pilot.job_id for pilot in pilots}
    return {seen.job_id: seen for seen in await driver.backend.follow(as_last_seen(pilots))}


async def test_they_are_found_in_their_true_state_and_a_job_that_took_an_id_is_not(driver, pbs):
    pilots = deleted, waiting, running, reused = await singles(driver, 4)
    pbs.run("qdel", deleted.job_id)
    pbs.change(waiting.job_id, _moved=True)
    pbs.change(running.job_id, _moved=True, job_state="R")
    pbs.change(reused.job_id, Job_Owner="other@login.example.org")
    found = {key: seen.state for key, seen in (await follow(driver, pilots)).items()}
    assert found == {waiting.job_id: State.IDLE, running.job_id: State.RUNNING}


async def test_one_whose_server_is_down_keeps_its_state_until_it_is_removed_by_force(driver, pbs):
    pilots = moved, deleted = await singles(driver, 2)
    pbs.change(moved.job_id, _moved=True)
    pbs.run("qdel", deleted.job_id)
    set_peer(pbs, up=False)
    [seen] = (await follow(driver, pilots)).values()
    assert (seen.job_id, seen.batch, seen.state) == (moved.job_id, moved.batch, State.HELD)
    assert "cannot connect" in seen.reason and "Unknown" not in seen.reason
    await driver.backend.remove([moved], spare_started=False)
    assert list(await follow(driver, [moved])) == [moved.job_id]
    await driver.backend.remove([moved], spare_started=False, force=True)
    assert await follow(driver, [moved]) == {}


async def test_a_server_that_hangs_keeps_no_pilot_that_has_gone_since(driver, pbs):
    pilots = moved, deleted = await singles(driver, 2)
    pbs.change(moved.job_id, _moved=True)
    await follow(driver, [moved])
    pbs.run("qdel", deleted.job_id)
    # xargs ends as it would at the timeout.
    hang = f"sed '/^{moved.job_id}/,$d' | real \"$@\"; exit 124"
    wrap(pbs.bin, "xargs", hang)
    [seen] = (await follow(driver, pilots)).values()
    assert (seen.job_id, "no answer within" in seen.reason) == (moved.job_id, True)


async def test_one_that_has_noted_its_end_costs_no_qstat(driver, pbs):
    pilots = list(await driver.run(driver.batch("true")))
    calls = wrap(pbs.bin, "qstat", 'real "$@"')
    assert await driver.backend.follow(as_last_seen(pilots)) == []
    assert calls() == []


async def test_one_that_has_ended_at_the_other_server_is_leaving_until_that_forgets_it_or_is_down(
    driver, pbs
):
    [pilot] = await singles(driver, 1)
    pbs.change(pilot.job_id, _moved=True, job_state="E")
    await follow(driver, [pilot])
    Path(driver.backend.work_dir.pilot_file(pilot, "run")).write_text("started 1 far\nended 9 0 \n")
    assert (await follow(driver, [pilot]))[pilot.job_id].state is State.LEAVING
    set_peer(pbs, up=False)
    assert await follow(driver, [pilot]) == {}
    assert (await driver.backend.outcomes([pilot]))[pilot].outcome is Outcome.COMPLETED


async def test_one_is_removed_if_it_has_not_started(driver, pbs):
    pilots = waiting, running = await singles(driver, 2)
    pbs.change(waiting.job_id, _moved=True)
    pbs.change(running.job_id, _moved=True, job_state="R")
    assert len(await follow(driver, pilots)) == 2
    await driver.backend.remove(pilots, spare_started=True)
    assert list(await follow(driver, pilots)) == [running.job_id]


def test_they_count_toward_the_limit_across_a_restart_until_they_end(pbs, daemons):
    pbs.configure(max_array_size="1")
    daemon = daemons(site(max_idle=3, max_total=3)).start()
    daemon.reaches("e", idle=3)
    first, second, third = (f"{number}.pbs.example.org" for number in range(3))
    pbs.change(first, _moved=True, job_state="R")
    daemon.reaches("e", idle=2, running=1)
    daemon.kill()
    pbs.change(second, _moved=True)
    set_peer(pbs, up=False)
    daemon.start().cycles()
    daemon.reaches("e", idle=2, running=1, total=3)
    set_peer(pbs, up=True)
    daemon.cycles()
    jobs = "select job_id from pilots where outcome is null order by id"
    with pbs.server() as server:
        assert list(server.jobs) == [row["job_id"] for row in daemon.rows(jobs)] == [first, second, third]
    pbs.run("qdel", second)
    eventually(lambda: second not in [row["job_id"] for row in daemon.rows(jobs)])


def test_a_held_one_is_not_released_past_max_idle(pbs, daemons):
    pbs.configure(max_array_size="1")
    daemon = daemons(site(max_idle=1, max_total=2)).start()
    daemon.reaches("e", idle=1)
    pbs.change("0.pbs.example.org", _moved=True, job_state="H", Hold_Types="u")
    daemon.reaches("e", idle=1, held=1)
    assert "max_idle" in daemon.command("release", "e").stderr
    daemon.cycles()
    daemon.reaches("e", idle=1, held=1)
