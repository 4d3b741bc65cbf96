"""Pilots that a server without job history has moved to another one, on the stand-ins."""

from dataclasses import replace
from pathlib import Path

import pytest

from broker.backends import Outcome, State
from tests.backends.commands import wrap
from tests.backends.contract import PLACE
from tests.daemon import static
from tests.waiting import eventually


@pytest.fixture(autouse=True)
def no_history(pbs):
    pbs.configure(job_history_enable="False")


def set_peer(pbs, *, up):
    with pbs.server() as server:
        server.state["peer_up"] = up


async def singles(driver, count):
    return [pilot for _ in range(count) for pilot in await driver.submit(driver.unstarted(1))]


async def follow(driver, pilots):
    assert not (await driver.list()).keys() & {pilot.job_id for pilot in pilots}
    return {seen.job_id: seen for seen in await driver.backend.follow(dict.fromkeys(pilots, PLACE))}


async def test_they_are_found_in_their_true_state_and_a_job_that_took_an_id_is_not(driver, pbs):
    pilots = deleted, waiting, running, reused = await singles(driver, 4)
    pbs.run("qdel", deleted.job_id)
    pbs.change(waiting.job_id, _moved=True)
    pbs.change(running.job_id, _moved=True, job_state="R")
    pbs.change(reused.job_id, Job_Owner="other@login.example.org")
    found = {key: (seen.state, seen.at_site) for key, seen in (await follow(driver, pilots)).items()}
    assert found == {waiting.job_id: (State.IDLE, True), running.job_id: (State.RUNNING, True)}


async def test_one_whose_server_is_down_is_kept_and_keeps_no_other(driver, pbs):
    pilots = moved, deleted = await singles(driver, 2)
    pbs.change(moved.job_id, _moved=True)
    pbs.run("qdel", deleted.job_id)
    set_peer(pbs, up=False)
    [seen] = (await follow(driver, pilots)).values()
    assert (seen.job_id, seen.batch, seen.state) == (moved.job_id, moved.batch, State.IDLE)
    assert "cannot connect" in seen.reason and "Unknown" not in seen.reason


async def test_one_that_has_noted_its_end_costs_no_qstat(driver, pbs):
    pilots = list(await driver.run(driver.batch("true")))
    calls = wrap(pbs.bin, "qstat", 'real "$@"')
    assert await driver.backend.follow(dict.fromkeys(pilots, PLACE)) == []
    assert calls() == []


async def test_one_that_has_ended_at_the_other_server_is_leaving_until_that_forgets_it_or_is_down(
    driver, pbs
):
    [pilot] = await singles(driver, 1)
    pbs.change(pilot.job_id, _moved=True, job_state="E")
    Path(driver.backend.work_dir.pilot_file(pilot, "run")).write_text("started 1 far\nended 9 0 \n")
    pilot = replace(pilot, at_site=True)
    assert (await follow(driver, [pilot]))[pilot.job_id].state is State.LEAVING
    set_peer(pbs, up=False)
    assert await follow(driver, [pilot]) == {}
    assert (await driver.backend.outcomes([pilot]))[pilot].outcome is Outcome.COMPLETED


async def test_one_is_removed_only_if_that_was_meant_and_it_has_not_started(driver, pbs):
    pilots = waiting, running = await singles(driver, 2)
    pbs.change(waiting.job_id, _moved=True)
    pbs.change(running.job_id, _moved=True, job_state="R")
    await driver.backend.remove(pilots, spare_started=True)
    assert list(await follow(driver, pilots)) == [waiting.job_id, running.job_id]
    await driver.backend.remove([replace(pilot, at_site=True) for pilot in pilots], spare_started=True)
    assert list(await follow(driver, pilots)) == [running.job_id]


def test_they_count_toward_the_limit_across_a_restart_until_they_end(pbs, daemons):
    pbs.configure(max_array_size="1")
    entry = {"backend": "hpc", "limits": {"max_idle": 3, "max_total": 3}, "pbs": {"queue": "parked"}}
    entry |= {"pilot": {"executable": "/bin/true"}}
    config = {"backends": {"hpc": {"type": "pbs"}}, "entries": {"e": entry}, "demand": [static("a", "e", 9)]}
    daemon = daemons(config).start()
    daemon.reaches("e", idle=3)
    first, second, third = (f"{number}.pbs.example.org" for number in range(3))
    pbs.change(first, _moved=True, job_state="R")
    daemon.reaches("e", idle=2, running=1)
    daemon.kill()
    pbs.change(second, _moved=True)
    set_peer(pbs, up=False)
    daemon.start().cycles()
    daemon.reaches("e", idle=3, total=3)
    set_peer(pbs, up=True)
    daemon.reaches("e", idle=2, running=1)
    jobs = "select job_id from pilots where outcome is null order by id"
    with pbs.server() as server:
        assert list(server.jobs) == [row["job_id"] for row in daemon.rows(jobs)] == [first, second, third]
    pbs.run("qdel", second)
    eventually(lambda: second not in [row["job_id"] for row in daemon.rows(jobs)])
