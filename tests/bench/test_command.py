"""`pilot-broker bench`, as an operator runs it."""

import json
import signal
import subprocess

import pytest

from tests.daemon import COMMAND, static
from tests.grid import TOOL
from tests.waiting import eventually

PARKED = {"type": "htcondor", "schedd": "parked@grid"}
LONG = ("--duration", "9m", "--count", "40")


def config(backend, **entry):
    north = {
        "backend": "site",
        "limits": {"max_idle": 3, "max_total": 3},
        "pilot": {"executable": "/bin/true"},
    }
    return {"backends": {"site": backend}, "entries": {"north": north | entry}}


def measured(daemon, *options):
    done = daemon.command("bench", "site", "--duration", "4s", "--count", "25", "--json", *options)
    assert done.returncode == 0, done.stdout + done.stderr
    figures = json.loads(done.stdout)
    assert 0 < figures["submitted"] == figures["seen"] <= 25
    assert not any(figures["data_errors"].values())
    assert figures["suggested"]["max_per_minute"] > 0
    return figures


def start(daemon, grid):
    """Returns once its pilots are queued."""
    command = [TOOL, "as-pilot", COMMAND, "bench", "site", *LONG, "--config", daemon.config_file]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    eventually(lambda: len(queued(daemon, grid)) == 40)
    return process


def queued(daemon, grid):
    return grid.condor_q(f"{daemon.name}+bench", schedd="parked@grid")


def test_it_prints_a_table_and_progress_and_leaves_nothing(daemons):
    daemon = daemons({"backends": {"site": {"type": "local"}}})
    done = daemon.command("bench", "site", "--duration", "2s", "--count", "7", "--batch", "7")
    assert done.returncode == 0, done.stderr
    for text in ("Submitted: 7 pilots", "0 lost, 0 doubled, 0 wrong tags", "P99 MS", "max_per_minute = "):
        assert text in done.stdout
    assert "pilots submitted" in done.stderr
    assert list((daemon.state_dir / "bench").iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["sit"], '"site"'),
        (["site", "--duration", "20"], "has no unit"),
        (["site", "--duration", "0s"], "above zero"),
        (["site", "--count", "100001"], "100000"),
        (["site", "--entry", "south"], '"south"'),
    ],
)
def test_bad_usage_is_named(daemons, arguments, cause):
    done = daemons(config({"type": "local"})).command("bench", *arguments)
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr


def test_it_runs_beside_the_daemon_and_neither_sees_the_others_pilots(grid, daemons):
    options = {"grid_resource": "condor ce.invalid ce.invalid:9619"}
    daemon = daemons(config(PARKED, htcondor=options) | {"demand": [static("astro", "north", 3)]}).start()
    daemon.reaches("north", idle=3)
    measured(daemon)
    assert queued(daemon, grid) == []
    assert (
        len(grid.condor_q(daemon.name, schedd="parked@grid"))
        == len(daemon.rows("SELECT id FROM pilots"))
        == 3
    )


def test_it_measures_slurm(grid, daemons):
    daemon = daemons(config({"type": "slurm"}, slurm={"partition": "b"}))
    measured(daemon)
    assert grid.squeue(daemon.name) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_removes_the_pilots_and_still_reports(grid, daemons, number):
    daemon = daemons(config(PARKED))
    with start(daemon, grid) as process:
        assert {job["JobStatus"] for job in queued(daemon, grid)} == {5}
        process.send_signal(number)
        out, err = process.communicate()
    assert (process.returncode, "Submitted: 40" in out, "Interrupted" in err) == (1, True, True), err
    assert queued(daemon, grid) == []


def test_a_second_run_is_turned_away_and_a_later_one_removes_what_a_killed_one_left(grid, daemons):
    daemon = daemons(config(PARKED))
    with start(daemon, grid) as process:
        second = daemon.command("bench", "site")
        process.kill()
    assert "already running" in second.stderr
    assert len(queued(daemon, grid)) == 40
    measured(daemon)
    assert queued(daemon, grid) == []


def test_a_back_end_that_cannot_be_listed_gets_no_pilots(grid, daemons):
    done = daemons(config(PARKED | {"schedd": "nobody@grid"})).command("bench", "site")
    assert (done.returncode, done.stdout) == (1, "")
    assert "cannot find the schedd" in done.stderr
