"""The real daemon where our schedd or the CE has rules of its own."""

import pytest

from tests.daemon import static
from tests.waiting import eventually

WAITS = {"submit": {"requirements": "MY.Go =?= true"}}
SHORT_WAITS = {"excess_grace": "1s", "held": {"release_after": "1s"}}
GRIDMANAGER_LIMIT = "GRIDMANAGER_MAX_SUBMITTED_JOBS_PER_RESOURCE"


@pytest.fixture
def factory(grid, daemons, scratch):
    """Makes a daemon whose entry `north` wants so many pilots. Each notes its start, and runs on."""
    script = scratch / "pilot.sh"
    script.write_text(f"#!/bin/sh\necho >> {scratch}/starts\nwhile [ -d {scratch} ]; do sleep 0.5; done\n")
    script.chmod(0o755)

    def make(wanted, htcondor, *, limits=(), pilot=(), **more):
        entry = {
            "backend": "factory",
            "limits": {"max_idle": 20, "max_total": 20, **dict(limits)},
            "pilot": {"executable": str(script), **dict(pilot)},
            "htcondor": htcondor,
        }
        return daemons(
            {
                "backends": {"factory": {"type": "htcondor", "schedd": "factory@grid"}},
                "entries": {"north": entry | SHORT_WAITS | more},
                "demand": [static("astro", "north", wanted, total=wanted)],
            }
        )

    return make


@pytest.fixture
def starts(scratch):
    (scratch / "starts").touch()
    (scratch / "starts").chmod(0o666)
    return lambda: len((scratch / "starts").read_text())


def why(daemon):
    return "\n".join(finding["text"] for finding in daemon.api("GET", "/entries/north/why")["findings"])


def ended(daemon):
    return daemon.rows("SELECT * FROM pilots WHERE outcome IS NOT NULL ORDER BY id")


def test_a_request_beyond_max_jobs_per_submission_is_filled_and_the_limit_is_named(grid, factory):
    grid.condor_rule("MAX_JOBS_PER_SUBMISSION = 5")
    daemon = factory(17, WAITS).start()
    daemon.reaches("north", idle=17)
    assert len(grid.condor_q(daemon.name)) == 17
    assert "MAX_JOBS_PER_SUBMISSION leaves room for 5 jobs" in daemon.log


@pytest.mark.parametrize("limit", ["MAX_JOBS_PER_OWNER", "MAX_JOBS_SUBMITTED"])
def test_the_room_under_a_schedds_limit_is_used_and_why_names_the_limit(grid, factory, limit):
    grid.condor_rule(f"{limit} = 7")
    daemon = factory(17, WAITS).start()
    daemon.reaches("north", idle=7)
    eventually(lambda: limit in why(daemon))
    assert len(grid.condor_q(daemon.name)) == 7


def test_a_submit_requirement_is_a_refusal_in_the_schedds_words(grid, factory):
    grid.condor_rule(
        "SUBMIT_REQUIREMENT_NAMES = Project",
        "SUBMIT_REQUIREMENT_Project = Project isnt undefined",
        'SUBMIT_REQUIREMENT_Project_REASON = "name your project"',
    )
    daemon = factory(4, WAITS).start()
    eventually(lambda: "name your project" in why(daemon) and "backing off" in daemon.log)
    daemon.reaches("north", total=0)
    assert {row["result"] for row in daemon.rows("SELECT result FROM batches")} == {"refused"}


def test_a_pilot_that_a_job_transform_holds_is_not_released(grid, factory):
    grid.condor_rule(
        "JOB_TRANSFORM_NAMES = Review",
        'JOB_TRANSFORM_Review = [ set_JobStatus = 5; set_HoldReason = "awaits review"; ]',
    )
    daemon = factory(1, WAITS, limits={"max_per_hour": 2}, held={"release_after": "1s", "remove_after": "3s"})
    daemon.start()
    [first, *_] = eventually(lambda: ended(daemon), timeout=20)
    assert (first["outcome"], first["releases"]) == ("removed", 0)


def test_a_pilot_that_the_ce_removes_at_its_wall_time_starts_once_and_has_timed_out(grid, factory, starts):
    late = "JobUniverse == 5 && JobStatus == 2 && time() - JobCurrentStartDate > BatchRuntime"
    grid.condor_rule(f"SYSTEM_PERIODIC_REMOVE = {late}", "PERIODIC_EXPR_INTERVAL = 1")
    htcondor = {"grid_resource": grid.ce, "submit": {"+BatchRuntime": 5}}
    daemon = factory(1, htcondor, limits={"max_per_hour": 1}).start()
    daemon.reaches("north", total=1)
    assert daemon.command("pause", "north").returncode == 0
    eventually(lambda: ended(daemon) or starts() > 1)
    assert starts() == 1
    [pilot] = ended(daemon)
    assert (pilot["outcome"], pilot["releases"]) == ("timed_out", 0)
    assert 5 <= pilot["ended"] - pilot["started"] < 60
    assert grid.condor_q(daemon.name) == []


def test_pilots_that_the_ce_removes_before_they_start_fail_and_are_not_sent_again(grid, factory):
    grid.condor_rule("CE.SYSTEM_PERIODIC_REMOVE = JobStatus == 1", "CE.PERIODIC_EXPR_INTERVAL = 1")
    daemon = factory(4, {"grid_resource": grid.ce} | WAITS, limits={"max_per_hour": 4}).start()
    eventually(lambda: len(ended(daemon)) == 4, timeout=60)
    assert {(pilot["outcome"], pilot["started"], pilot["releases"]) for pilot in ended(daemon)} == {
        ("failed", None, 0)
    }
    assert "backing off" in daemon.log
    assert "disappeared from remote schedd" in why(daemon)


def test_grid_pilots_that_root_removes_from_our_own_schedd_are_replaced(grid, factory):
    daemon = factory(4, {"grid_resource": grid.ce} | WAITS).start()
    daemon.reaches("north", idle=4)
    grid.run("condor_rm", "-constraint", f'GlideinFactory == "{daemon.name}"')
    eventually(lambda: len(ended(daemon)) == 4)
    daemon.reaches("north", idle=4)
    assert "backing off" not in daemon.log


def test_a_running_pilot_that_shows_as_idle_is_removed_only_with_remove_at_site(grid, factory, starts):
    grid.condor_rule("GRIDMANAGER_JOB_PROBE_INTERVAL =", "CONDOR_JOB_POLL_INTERVAL = 600")
    daemon = factory(1, {"grid_resource": grid.ce} | WAITS).start()

    def at_ce():
        return [ad["JobStatus"] for ad in grid.condor_q(daemon.name, schedd="ce@grid")]

    # It starts only after the poll that follows its submission.
    eventually(lambda: grid.condor_q(daemon.name, "GridJobStatus")[0]["GridJobStatus"] == "IDLE")
    ours = f'GlideinFactory == "{daemon.name}"'
    grid.run("condor_qedit", "-name", "ce@grid", "-constraint", ours, "Go", "true")
    grid.run("condor_reschedule", "-name", "ce@grid")
    eventually(starts)
    daemon.config["demand"] = [static("astro", "north", 0)]
    daemon.reload()
    daemon.cycles(10)  # Three times the grace.
    daemon.reaches("north", idle=1, running=0)
    assert ([ad["JobStatus"] for ad in grid.condor_q(daemon.name)], at_ce()) == ([1], [2])

    daemon.config["entries"]["north"]["remove_at_site"] = True
    daemon.reload()
    daemon.reaches("north", total=0)
    eventually(lambda: not at_ce())


def test_pilots_behind_the_gridmanagers_limit_are_named_and_are_the_only_ones_taken_back(grid, factory):
    grid.condor_rule(f"{GRIDMANAGER_LIMIT} = 2")
    daemon = factory(5, {"grid_resource": grid.ce} | WAITS).start()
    eventually(lambda: "5 idle at default" in (text := why(daemon)) and "not sent to the site (3)" in text)
    daemon.config["demand"] = [static("astro", "north", 0)]
    daemon.reload()
    daemon.reaches("north", total=2)
    assert "not sent" not in why(daemon)
    assert len(grid.condor_q(daemon.name, schedd="ce@grid")) == 2


def test_the_check_adds_up_the_entries_at_one_ce_against_the_gridmanagers_limit(grid, factory):
    daemon = factory(0, {"grid_resource": grid.ce}, limits={"max_total": 600})
    daemon.config["entries"]["south"] = daemon.config["entries"]["north"]

    def check():
        daemon.write()
        return daemon.command("check", "--live")

    refused = check()
    assert refused.returncode == 1
    for words in ("allows 1200 pilots of north, south", "only 1000", GRIDMANAGER_LIMIT):
        assert words in refused.stdout + refused.stderr
    daemon.config["backends"]["factory"]["limits"] = {"max_total": 1000}
    assert check().returncode == 0
    grid.condor_rule(f"{GRIDMANAGER_LIMIT}_condor = 5000, ce@grid, 900")
    refused = check()
    assert f"raise {GRIDMANAGER_LIMIT}_CONDOR" in refused.stdout + refused.stderr


def test_pilots_that_the_ce_does_not_take_are_held_with_its_words_and_sent_once_it_does(grid, factory):
    grid.condor_rule(
        "CE.SUBMIT_REQUIREMENT_NAMES = Open",
        "CE.SUBMIT_REQUIREMENT_Open = false",
        'CE.SUBMIT_REQUIREMENT_Open_REASON = "closed to your project"',
        "GRIDMANAGER_CONNECT_FAILURE_RETRY_COUNT = 0",
    )
    daemon = factory(3, {"grid_resource": grid.ce} | WAITS, limits={"max_total": 3}).start()
    eventually(lambda: "closed to your project" in why(daemon) and "backing off" in daemon.log)
    grid.condor_rule("CE.SUBMIT_REQUIREMENT_Open = true")
    eventually(lambda: grid.condor_q(daemon.name, schedd="ce@grid"))
