"""Held grid pilots: which have ended, which their site may still run, and what an action does to each."""

from dataclasses import replace

from broker.backends import Outcome, State
from broker.backends.htcondor import HTCondorOptions
from tests.waiting import eventually_async


async def test_a_pilot_that_its_site_stops_has_ended_and_is_not_released(connect, grid, broker_name):
    """One test for three ways, since each takes a quarter of a minute."""
    unwelcome = "JobUniverse == 5 && JobStatus == 2 && Unwelcome"
    grid.condor_rule(f"SYSTEM_PERIODIC_HOLD = {unwelcome}", "PERIODIC_EXPR_INTERVAL = 1")
    driver = connect("factory@grid")
    ways = [
        HTCondorOptions(grid_resource=grid.ce),
        HTCondorOptions(grid_resource=grid.ce, submit={"+Unwelcome": True}),
        HTCondorOptions(grid_resource="batch slurm"),
    ]
    pilots = [pilot for way in ways for pilot in await driver.submit(driver.batch(options=way))]
    await driver.reach(pilots[::2], State.RUNNING)
    grid.run("condor_rm", "-name", "ce@grid", driver.view[pilots[0].job_id].site_job_id)
    grid.run("condor_hold", pilots[2].job_id)  # The gridmanager then cancels the Slurm job.

    async def all_have_ended():
        return all(seen.ended for seen in (await driver.list()).values())

    await eventually_async(all_have_ended, pause=0.3)
    held_at = [ad["EnteredCurrentStatus"] for ad in grid.condor_q(broker_name, "EnteredCurrentStatus")]

    await driver.backend.release(pilots)
    assert [(seen.ended, seen.passing, seen.at_site) for seen in (await driver.list()).values()] == [
        (True, False, False)
    ] * 3
    await driver.backend.remove(pilots, spare_started=True)
    endings = await driver.endings(pilots)
    assert [ending.outcome for ending in endings] == [Outcome.PREEMPTED, Outcome.FAILED, Outcome.REMOVED]
    assert sorted(ending.ended for ending in endings) == sorted(held_at)
    assert all(pilots[0].submitted - 1 <= ending.started <= ending.ended for ending in endings)
    assert "SYSTEM_PERIODIC_HOLD" in endings[1].message


async def test_a_pilot_held_for_its_credential_runs_on_and_a_release_finds_it_again(
    connect, grid, broker_name
):
    grid.condor_rule("SHADOW_LAZY_QUEUE_UPDATE = false")  # Else NumJobStarts can be minutes late.
    driver = connect("factory@grid", grid.ce)
    [pilot] = await driver.submit(driver.batch())
    await driver.reach([pilot], State.RUNNING)
    copy = driver.view[pilot.job_id].site_job_id
    # The gridmanager opens a job's proxy when it starts.
    grid.run("condor_qedit", pilot.job_id, "x509userproxy", '"/nonexistent"')
    grid.run("condor_restart", "-fast", "-name", "factory@grid", "-schedd")
    await eventually_async(
        lambda: grid.run("condor_q", "-allusers", pilot.job_id, "-af", "JobStatus", check=False) == "5\n"
    )
    await driver.reach([pilot], State.HELD)
    seen = driver.view[pilot.job_id]
    assert (seen.ended, seen.passing, seen.at_site) == (False, True, True)

    await driver.backend.remove([replace(pilot, at_site=False)], spare_started=True)
    grid.run("condor_qedit", pilot.job_id, "x509userproxy", "undefined")
    await driver.backend.release([pilot])
    await driver.reach([pilot], State.RUNNING)
    assert driver.view[pilot.job_id].site_job_id == copy

    def starts():
        return [ad["NumJobStarts"] for ad in grid.condor_q(broker_name, "NumJobStarts", schedd="ce@grid")]

    await eventually_async(lambda: starts() != [0])  # The shadow counts a start some time after it.
    assert starts() == [1]
