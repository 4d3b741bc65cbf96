"""The daemon's life, on the local back end."""

import json
import os
import signal

import pytest

from tests.daemon import static
from tests.waiting import eventually


@pytest.fixture
def daemon(daemons):
    """It keeps two pilots running and three idle."""
    entry = {
        "backend": "here",
        "limits": {"max_idle": 10, "max_total": 10},
        "pilot": {"executable": "/bin/sleep", "arguments": ["600"]},
    }
    return daemons(
        {
            "backends": {"here": {"type": "local", "slots": 2}},
            "entries": {"north": entry},
            "demand": [static("astro", "north", 3)],
        }
    )


def queue(daemon):
    return json.loads((daemon.state_dir / "local" / daemon.name / "here" / "queue.json").read_text())


def contents(folder):
    # SQLite's readers make and use its shared memory, and an empty log.
    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.endswith("-shm"))
    return {path: path.read_bytes() for path in files if path.stat().st_size or "-wal" not in path.name}


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL], ids=lambda each: each.name
)
def test_pilots_outlive_the_daemon_and_the_next_one_has_the_same_counts(daemon, number):
    daemon.start().reaches("north", running=2, idle=3)
    before = queue(daemon)
    daemon.process.send_signal(number)
    assert daemon.process.wait(5) == (-number if number == signal.SIGKILL else 0)
    daemon.start().cycles()
    daemon.reaches("north", running=2, idle=3, total=5)
    assert queue(daemon) == before
    assert "Traceback" not in daemon.log


def test_a_pilot_that_ends_while_the_daemon_is_down_frees_its_room(daemon):
    daemon.start().reaches("north", running=2, idle=3)
    daemon.stop()
    job_id, run = queue(daemon)["running"].popitem()
    os.kill(run["process"]["pid"], signal.SIGTERM)
    eventually(lambda: len(queue(daemon)["idle"]) == 2)
    daemon.start().reaches("north", running=2, idle=3, total=5)
    ended = daemon.rows("SELECT job_id, outcome FROM pilots WHERE ended IS NOT NULL")
    assert ended == [{"job_id": job_id, "outcome": "failed"}]


@pytest.mark.grid
def test_sigterm_ends_the_daemon_in_time_while_a_schedd_hangs(grid, daemon):
    daemon.config["backends"]["here"] = {"type": "htcondor", "schedd": "parked@grid"}
    daemon.config["entries"]["north"]["htcondor"] = {"submit": {"requirements": "false"}}
    daemon.start().reaches("north", idle=3)
    with grid.frozen("parked"):
        daemon.api("PUT", "/requests/bio/north", {"idle": 2})
        daemon.reaches("north", in_doubt=2)
        assert daemon.stop() == 0
    daemon.start().reaches("north", idle=5)
    daemon.cycles()
    assert len(grid.condor_q(daemon.name, schedd="parked@grid")) == 5


def test_a_second_daemon_says_so_and_exits(daemon):
    daemon.start().reaches("north", total=5)
    second = daemon.command("run")
    assert second.returncode == 1
    assert str(daemon.state_dir) in second.stderr
    assert "Traceback" not in second.stderr
    daemon.cycles()


def test_a_rate_limit_survives_a_kill(daemon):
    daemon.config["entries"]["north"]["limits"]["max_per_hour"] = 4
    daemon.start().reaches("north", running=2, idle=2)
    daemon.kill()
    daemon.start().cycles()
    [decision] = daemon.entry("north")["decisions"]
    assert (decision["wanted"], decision["reason"]["code"]) == (1, "max_per_hour")
    assert len(queue(daemon)["idle"]) == 2


def test_sighup_applies_a_good_file_and_keeps_the_old_one_for_a_bad_file(daemon):
    daemon.start().reaches("north", running=2, idle=3)
    good = daemon.config_file.read_text().replace("idle = 3", "idle = 6")
    for bad, cause in [
        (good + "[entries", daemon.config_file.name),
        (good.replace("max_total", "max_totl"), "max_totl"),
        (good.replace(f'name = "{daemon.name}"', 'name = "other"'), "name"),
        (good.replace(".state", ".moved"), "state_dir"),
        (good.replace("here", "there"), "here"),
    ]:
        seen = len(daemon.log)
        daemon.reload(bad)
        eventually(lambda seen=seen, cause=cause: cause in daemon.log[seen:])
        daemon.cycles(2)
        assert daemon.entry("north")["total"] == 5
    daemon.reload(good)
    daemon.reaches("north", running=2, idle=6)


def test_pilots_of_a_removed_entry_stay_visible_and_counted(daemon):
    daemon.config["backends"]["here"]["limits"] = {"max_total": 6}
    daemon.start().reaches("north", running=2, idle=3)
    daemon.config["entries"] = {"south": daemon.config["entries"]["north"]}
    daemon.config["demand"] = [static("astro", "south", 3)]
    daemon.reload()
    daemon.reaches("south", total=1)
    daemon.stop()
    daemon.start().cycles()
    assert {name: entry["total"] for name, entry in daemon.status()["entries"].items()} == {
        "north": 5,
        "south": 1,
    }
    assert "north" in daemon.command("status").stdout


@pytest.mark.parametrize("how", ["reload", "restart", "without the database"])
def test_a_renamed_entry_keeps_its_pilots(daemon, how):
    daemon.start().reaches("north", running=2, idle=3)
    before = queue(daemon)
    daemon.config["entries"] = {"arctic": daemon.config["entries"]["north"] | {"former_names": ["north"]}}
    daemon.config["demand"] = [static("astro", "arctic", 3)]
    if how == "reload":
        daemon.reload()
    else:
        daemon.stop()
        if how == "without the database":
            daemon.delete_database()
        daemon.start()
    daemon.reaches("arctic", running=2, idle=3, total=5)
    daemon.cycles()
    assert list(daemon.status()["entries"]) == ["arctic"]
    assert queue(daemon) == before


@pytest.mark.parametrize("earlier_run", [False, True], ids=["no state yet", "with pilots"])
def test_plan_and_shadow_decide_but_change_nothing(daemon, earlier_run):
    if earlier_run:
        daemon.start().reaches("north", running=2, idle=3)
        daemon.stop()
    daemon.config["demand"] = [static("astro", "north", 7)]
    daemon.write()
    before, shortfall = contents(daemon.state_dir), 4 if earlier_run else 7

    plan = daemon.command("plan", "--json")
    assert plan.returncode == 0, plan.stderr
    assert f'"submit": {shortfall}' in plan.stdout
    daemon.start("--shadow").cycles()
    assert [decision["submit"] for decision in daemon.entry("north")["decisions"]] == [shortfall]
    assert daemon.stop() == 0
    assert contents(daemon.state_dir) == before
    assert daemon.state_dir.exists() == earlier_run


def test_plan_works_beside_a_running_daemon(daemon):
    daemon.start().reaches("north", running=2, idle=3)
    plan = daemon.command("plan", "--json")
    assert plan.returncode == 0, plan.stderr
    assert '"submit": 0' in plan.stdout
