"""State that the daemon of version 0.1.0 wrote, up to its death within a submission, opens whole.

`state-0.1.0` has that daemon's configuration, a dump of its `backup`, and the queue of its back end `queued`.
The expected values are what it showed.
"""

import hashlib
import json
import re
import sqlite3
import subprocess
import time
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from broker.backends.local.supervisor import identify

OLD = Path(__file__).with_name("state-0.1.0")
DIED = 1798577937
ANNS_DIGEST = "2106cd27080458decf44d0a087218fb551d17aa0eaa83d7c162583575c2beaba"


def as_of_now(name):
    """The file, with its times moved so that the daemon has only just died."""
    shift = int(time.time()) - DIED
    text = re.sub(
        r"\b(179\d{7}\.\d+|1\.79\d+e\+09)", lambda at: repr(float(at[0]) + shift), (OLD / name).read_text()
    )
    return text.replace(f'"spending" VALUES({DIED // 86400}', f'"spending" VALUES({(DIED + shift) // 86400}')


def write_database(path, journal_mode):
    with closing(sqlite3.connect(path)) as database:
        database.execute(f"PRAGMA journal_mode = {journal_mode}")
        secret = hashlib.sha256(b"anns-secret").hexdigest()
        database.executescript(as_of_now("broker.sql").replace(ANNS_DIGEST, secret))


@pytest.fixture
def daemon(daemons):
    """Not yet started. Idle pilots need a live supervisor; with no slots it only waits, as `sleep` does."""
    daemon = daemons((OLD / "broker.toml").read_text(), name="old")
    (folder := daemon.state_dir / "local" / "old" / "queued").mkdir(parents=True)
    write_database(daemon.state_dir / "broker.db", "WAL")
    with subprocess.Popen(["sh", "-c", "trap '' USR1; exec sleep 600"], start_new_session=True) as supervisor:
        queue = json.loads(as_of_now("queue.json")) | {"supervisor": identify(supervisor.pid)}
        (folder / "queue.json").write_text(json.dumps(queue))
        yield daemon
        supervisor.kill()


@pytest.mark.parametrize("restored", [False, True], ids=["in place", "from a backup"])
def test_the_state_of_the_first_release_opens_whole(daemon, scratch, restored):
    if restored:
        write_database(scratch / "backup.db", "DELETE")
        assert daemon.command("restore", scratch / "backup.db").returncode == 0
    daemon.start().cycles()

    status = daemon.status()
    assert {
        name: (entry["requested"], entry["idle"], entry["in_doubt"], (entry["held_back"] or {}).get("code"))
        for name, entry in status["entries"].items()
    } == {
        "limited": (5, 3, 0, "max_idle"),
        "rated": (5, 2, 0, "max_per_hour"),
        "paused": (5, 0, 0, "paused"),
        "drained": (2, 0, 0, "paused"),
        "down": (5, 0, 0, "downtime"),
        "failing": (5, 0, 0, "backoff"),
        "doubted": (2, 2, 2, None),
    }
    assert {(o["scope"], o["key"], o["value"], bool(o["until"])) for o in status["overrides"]} == {
        ("entries/limited", "max_idle", 3, False),
        ("entries/limited", "max_total", 4, True),
        ("entries/rated", "max_total", None, False),
        ("clients/astro", "budget", 50, False),
    }
    assert {(each["scope"], each["kind"], bool(each["until"])) for each in status["closures"]} == {
        ("entries/paused", "pause", False),
        ("clients/bio", "pause", True),
        ("entries/drained", "drain", False),
        ("entries/down", "downtime", True),
    }
    [budget] = daemon.api("GET", "/clients/astro/limits")["limits"]
    assert (budget["used"], budget["limit"]) == (7, 50)
    assert len(daemon.rows("select id from pilots")) == 14
    assert "unknown kind" not in daemon.log

    total = daemon.command("report").stdout.splitlines()[-1].split()
    assert total == ["total", "14", "0.0", "9.000", "CHF", "0.000", "CHF", "268ms", "5", "0", "0%"]
    assert "no pilot has reported its work" in daemon.command("report").stderr
    assert "entries/drained was drained by admin" in json.dumps(daemon.api("GET", "/pilots/1"))
    as_ann = {"Authorization": "Bearer anns-secret"}
    assert len(daemon.request("GET", "/api/v1/audit", headers=as_ann)[1]["records"]) == 18

    # What the old daemon set can be lifted, and its pilots removed.
    daemon.api("POST", "/resume?scope=entries/paused&scope=entries/down")
    daemon.api("POST", "/drain?scope=entries/limited")
    daemon.api("DELETE", "/entries/limited/limits")
    for name, idle in {"paused": 5, "down": 5, "limited": 0}.items():
        daemon.reaches(name, idle=idle)
    assert daemon.rows("select key from notes where key like 'entries/limited max%'") == []


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_commands_that_only_read_leave_the_first_format_as_it_is(daemon, request, kind):
    def sql(statement):
        if kind == "sqlite":
            return [tuple(row.values()) for row in daemon.rows(statement)]
        with psycopg.connect(daemon.config["broker"]["database"]) as connection:
            return list(cursor) if (cursor := connection.execute(statement)).description else None

    if kind == "postgresql":
        daemon.config["broker"]["database"] = request.getfixturevalue("postgres").new_database()
        daemon.write()
        assert "Copied 14 pilots" in daemon.command("copy-state").stdout
        sql("ALTER TABLE pilots DROP work, DROP cpu_time, DROP provisional")
        sql("ALTER TABLE batches DROP site, DROP hepscore23, DROP vo")
        sql("UPDATE alembic_version SET version_num = '0001'")

    report = json.loads(daemon.command("report", "--json").stdout)
    assert [report[key] for key in ("jobs", "unmeasured_pilots", "payload_jobs")] == [14, 5, None]
    assert json.loads(daemon.command("plan", "--json").stdout)["decisions"]
    daemon.start("--shadow")
    assert daemon.api("GET", "/pilots/1")["work"] is None
    assert daemon.api("GET", "/entries/failing/why")["findings"]
    daemon.stop()
    assert sql("SELECT version_num FROM alembic_version") == [("0001",)]

    daemon.start()
    assert sql("SELECT count(*) FROM pilots WHERE id <= 14 AND work IS NULL AND cpu_time IS NULL") == [(14,)]
    assert sql("SELECT count(site) FROM batches") == [(0,)]
