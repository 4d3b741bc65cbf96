"""Two daemons, one real PostgreSQL database and one real schedd."""

import json
import os
import signal
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psycopg
import pytest

from tests.daemon import static
from tests.postgres import PASSWORD
from tests.waiting import eventually

SCHEDD = "parked@grid"
CONFIG = {
    "backends": {"site": {"type": "htcondor", "schedd": SCHEDD, "settle": "1s"}},
    "entries": {
        "north": {
            "backend": "site",
            "limits": {"max_idle": 5, "max_total": 5},
            "pilot": {"executable": "/bin/true"},
            "htcondor": {"submit": {"requirements": "MY.Go =?= true"}},
        }
    },
}


@pytest.fixture
def url(postgres):
    return postgres.new_database()


@pytest.fixture
def pair(grid, daemons, broker_name, url):
    """The leader and its standby."""
    config = CONFIG | {"broker": {"database": url, "interval": "2s"}}
    leader, standby = daemons(config), daemons(config, name=f"{broker_name}-standby")
    standby.config["broker"]["name"] = broker_name
    leads(leader.start())
    assert standby.start().status()["standby"]
    return leader, standby


def leads(daemon):
    eventually(lambda: (status := daemon.status())["ready"] and not status["standby"])
    return daemon


def ask(daemon, idle):
    daemon.api("PUT", "/requests/astro/north", {"idle": idle})


def queued(grid, daemon):
    return len(grid.condor_q(daemon.config["broker"]["name"], schedd=SCHEDD))


def freeze_within_a_call(grid, leader, url):
    """The leader and its workers stop between an intent and its arrival. Returns their process ids."""
    threads = Path(f"/proc/{leader.process.pid}/task").glob("*/children")
    ask(leader, 1)
    leader.reaches("north", idle=1)
    workers = [int(pid) for children in threads for pid in children.read_text().split()]
    for pid in workers:
        os.kill(pid, signal.SIGSTOP)
    ask(leader, 20)
    with psycopg.connect(url, autocommit=True) as database:
        eventually(lambda: database.execute("SELECT 1 FROM batches WHERE landed IS NULL").fetchall())
    # Staging comes between the intent and the call.
    eventually(
        lambda: "has yet to answer the last submission" in str(leader.api("GET", "/entries/north/why"))
    )
    leader.process.send_signal(signal.SIGSTOP)
    return [*workers, leader.process.pid]


def test_a_standby_serves_reads_refuses_writes_and_takes_over_with_the_state(grid, pair):
    leader, standby = pair
    today, tomorrow, later = (f"{datetime.now(UTC) + timedelta(days):%a}" for days in (0, 1, 3))
    leader.api("PATCH", "/entries/north/limits", {"max_idle": 4})
    leader.api("PATCH", "/entries/north/limits", {"max_idle": 3, "every": f"{today},{tomorrow}"})
    leader.api("POST", "/downtime?scope=north", {"every": later})
    ask(leader, 20)
    standby.reaches("north", idle=3)
    eventually(lambda: len(standby.api("GET", "/pilots")["pilots"]) == 3)
    status, problem = standby.request("PUT", "/api/v1/requests/astro/north", {"idle": 1})
    assert (status, str(leader.state_dir) in problem["detail"]) == (409, True)
    assert "a standby" in standby.command("status").stdout

    leader.kill()
    leads(standby).cycles()
    assert queued(grid, leader) == 3
    assert [(each["every"], each["active"]) for each in standby.status()["closures"]] == [(later, False)]
    standby.api("DELETE", "/entries/north/limits")
    eventually(lambda: queued(grid, leader) == 5)
    assert leader.start().status()["standby"]
    assert standby.stop() == 0
    leads(leader).reaches("north", idle=5)
    assert json.loads(leader.command("report", "--json").stdout)["jobs"] == 5
    shown = [leader.command(*words, "--json") for words in (["check"], ["check", "--live"], ["plan"])]
    assert [each.returncode for each in shown] == [0, 0, 0]
    assert PASSWORD not in leader.log + standby.log + "".join(each.stdout for each in shown)


def test_a_frozen_leader_that_wakes_up_passes_no_limit(grid, pair, url):
    leader, standby = pair
    frozen = freeze_within_a_call(grid, leader, url)
    try:
        leads(standby).cycles()  # Longer than `settle`.
        assert (queued(grid, leader), standby.entry("north")["in_doubt"]) == (1, 4)
        assert "deposed leader" in standby.command("why", "north").stdout
        for pid in frozen[:-1]:
            os.kill(pid, signal.SIGCONT)
        standby.reaches("north", idle=5)
    finally:
        for pid in frozen:
            os.kill(pid, signal.SIGCONT)
    eventually(lambda: leader.status()["standby"])
    standby.cycles()
    assert queued(grid, leader) == 5


@pytest.mark.parametrize("how", ["it reports", "an operator clears them"])
def test_a_dead_leaders_unfinished_pilots_stay_in_doubt_until(grid, pair, url, how):
    leader, standby = pair
    freeze_within_a_call(grid, leader, url)
    leader.kill()
    leads(standby).cycles()
    assert (queued(grid, leader), standby.entry("north")["in_doubt"]) == (1, 4)
    if how == "it reports":
        leader.start()
    else:
        assert standby.command("remove", "entries/north", "--state", "in_doubt", "--force").returncode == 0
    standby.reaches("north", idle=5)
    assert queued(grid, leader) == 5


def test_while_the_database_is_down_nothing_is_submitted_and_then_one_leads_again(grid, pair, postgres):
    ask(pair[0], 2)
    pair[0].reaches("north", idle=2)
    postgres.stop()
    try:
        grid.remove_jobs(pair[0].name)
        eventually(lambda: all((s := each.status())["standby"] and not s["database"]["ok"] for each in pair))
        assert queued(grid, pair[0]) == 0
    finally:
        postgres.start()
    eventually(lambda: queued(grid, pair[0]) == 2)
    assert sorted(each.status()["standby"] for each in pair) == [False, True]


def test_copy_state_carries_overrides_and_pilots_into_postgresql(grid, daemons, url):
    daemon = daemons(CONFIG).start()
    daemon.api("PATCH", "/entries/north/limits", {"max_idle": 2})
    ask(daemon, 20)
    daemon.reaches("north", idle=2)
    daemon.config["broker"]["database"] = url
    daemon.write()
    assert "already running" in daemon.command("copy-state").stderr
    daemon.stop()
    assert "Copied 2 pilots" in daemon.command("copy-state").stdout
    leads(daemon.start()).cycles()
    assert (queued(grid, daemon), "adopted" in daemon.log) == (2, False)


def busy(url):
    """No grid is needed for pilots that change all the time."""
    entry = CONFIG["entries"]["north"] | {"pilot": {"executable": "/bin/sleep", "arguments": ["1"]}}
    del entry["htcondor"]
    return {
        "broker": {"database": url},
        "backends": {"site": {"type": "local", "slots": 1}},
        "entries": {"north": entry},
        "demand": [static("astro", "north", 5)],
    }


def test_a_leader_that_stood_down_with_unwritten_changes_leads_again(daemons, postgres, url):
    daemon = leads(daemons(busy(url)).start())
    daemon.reaches("north", total=5)
    postgres.stop()
    try:
        eventually(lambda: "standing down" in daemon.log)
    finally:
        postgres.start()
    leads(daemon).reaches("north", total=5)
    assert (daemon.stop(), "Traceback" in daemon.log) == (0, False)


def test_sigterm_ends_a_daemon_whose_database_hangs(daemons, url):
    daemon = leads(daemons(busy(url)).start())
    with psycopg.connect(url) as blocker, psycopg.connect(url, autocommit=True) as watcher:
        blocker.execute("LOCK TABLE pilots")
        eventually(lambda: watcher.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchall())
        daemon.process.terminate()
        assert daemon.process.wait(30) == 0


def test_plan_never_migrates_the_database(daemons, url):
    daemon = daemons(busy(url))
    assert json.loads(daemon.command("plan", "--json").stdout)["decisions"][0]["submit"] == 5
    with psycopg.connect(url, autocommit=True) as database:
        assert database.execute("SELECT 1 FROM pg_tables WHERE schemaname = 'public'").fetchall() == []
        database.execute("CREATE TABLE alembic_version AS SELECT '9999' AS version_num")
    assert "has format 9999, from a newer pilot-broker" in daemon.command("plan").stderr
