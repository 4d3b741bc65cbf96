"""What callers, and a locked database, can cost the daemon."""

import json
import resource
import socket
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

from tests.daemon import COMMAND
from tests.waiting import eventually
from tests.web.operating import attempt, bearer, data, run, small
from tests.web.test_access import certify, exchange


@pytest.fixture
def connect():
    """Opens a connection that is held until the test ends, and sends what it is given."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    with ExitStack() as stack:

        def connect(daemon, text=""):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", daemon.port), 30))
            connection.sendall(text.encode())
            return connection

        yield connect
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def many_entries(count):
    return small(entries={f"e{n}": {"limits": {"max_idle": 0, "max_total": 0}} for n in range(count)})


def wishes(clients, entries, **wish):
    return {"requests": [{"client": c, "entry": f"e{n}", **wish} for c in clients for n in range(entries)]}


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
def test_silent_connections_stop_neither_submission_nor_an_operator(daemons, scratch, connect, tls):
    limited = scratch / "limited"
    limited.write_text(f'#!/bin/sh\nulimit -n 1024\nexec {COMMAND} "$@"\n')
    limited.chmod(0o755)
    certify(scratch)
    files = {"tls_cert_file": "cert.pem", "tls_key_file": "key.pem"} if tls else {}
    daemon = daemons(small(api=files), command=limited).start(wait=False)
    eventually(lambda: attempt(daemon, "status").code == 0)
    for _ in range(1030):
        connect(daemon)

    run(daemon, "request set astro north --idle 2")
    eventually(lambda: [each["job_id"] != "" for each in data(daemon, "pilots")["pilots"]] == [True, True])
    assert len(list(Path(f"/proc/{daemon.process.pid}/fd").iterdir())) < 200
    assert daemon.stop() == 0 and '"error"' not in daemon.log


def test_a_connection_is_closed_after_its_call_or_when_the_call_does_not_come(daemons, connect):
    daemon = daemons(small()).start()
    head = f"PUT /api/v1/requests HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {daemon.token}\r\n"
    silent, unfinished = connect(daemon), connect(daemon, head)
    uploads = [connect(daemon, f"{head}Content-Length: 1000000\r\n\r\n{{") for _ in range(8)]
    twice = connect(daemon, "GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n" * 2)
    assert twice.makefile().read().count("200 OK") == 1
    daemon.api("PUT", "/requests", {"requests": []})
    assert silent.recv(1) == unfinished.recv(1) == b""
    assert all(b" 408 " in each.recv(100) for each in uploads)


def test_more_honest_callers_than_connections_are_all_served(daemons):
    daemon = daemons(small()).start()
    with ThreadPoolExecutor(200) as threads:
        list(threads.map(lambda n: daemon.api("PUT", f"/requests/c{n}/north", {"idle": 0}), range(200)))
    assert len(daemon.api("GET", "/requests")["requests"]) == 200


def test_a_request_line_and_headers_are_bounded_but_the_longest_selection_fits(daemons):
    name = "e" * 128
    daemon = daemons(small(entries={name: {"limits": {"max_idle": 0, "max_total": 0}}})).start()
    assert " 414 " in exchange(daemon, b"GET /" + b"a" * 70_000)
    assert " 414 " in exchange(daemon, b"GET / HTTP/1.1\r\nA: " + b"b" * 9000)
    assert daemon.request("PUT", "/api/v1/requests", "x" * 20_000_000)[0] == 413
    for target in ("http://[", "//[", "http://a:b/", "/%ff%00", "/api/v1/status?scope=%ff", "*"):
        with suppress(ConnectionError):
            exchange(daemon, f"GET {target} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
    assert "Traceback" not in daemon.log

    ids = "--id 1000000000000 " * 1000
    assert "No pilot" in run(daemon, f"pilots {ids}", *[f"entries/{name}/clients/{name}"] * 100)
    done = attempt(daemon, f"pilots {ids * 5}")
    assert done.code == 2 and "too long" in done.err


def test_a_clients_changes_fill_neither_the_audit_nor_the_log_and_hide_no_operators_act(daemons):
    daemon = daemons(many_entries(100)).start()
    astro = bearer(daemon, "pool", "client", "astro")

    def put(path, body):
        assert daemon.request("PUT", f"/api/v1{path}", body, astro)[0] == 200

    for _ in range(15):
        put("/requests", wishes(["astro"], 100, idle=1, ttl="1ms"))
        eventually(lambda: not daemon.api("GET", "/requests")["requests"], pause=0.01)
    for idle in range(400):
        put("/requests/astro/e0", {"idle": idle})
    for idle in range(250):
        daemon.api("PUT", "/requests/bio/e0", {"idle": idle})
    daemon.stop()

    *records, flood = daemon.rows("SELECT * FROM audit WHERE who = 'pool' ORDER BY id")
    assert len(records) + json.loads(flood["detail"])["changes"] == 415 and len(records) <= 400
    assert (records[0]["target"], json.loads(records[0]["detail"])["changed"]) == ("clients/astro", 100)
    assert len(daemon.rows("SELECT 1 FROM audit WHERE who = 'admin' AND action = 'put request'")) == 250
    assert daemon.log.count("request expired") < 1500 and "left out" in daemon.log


def test_the_stored_requests_are_bounded(daemons, scratch):
    # Planning for the real bound would take this test minutes.
    lowered = scratch / "lowered"
    lowered.write_text(
        f"#!{COMMAND.with_name('python')}\nimport broker.cli, broker.engine.commands.requests as r\n"
        "r.MOST_STORED = 20\nbroker.cli.main()\n"
    )
    lowered.chmod(0o755)
    daemon = daemons(many_entries(10), command=lowered).start()
    for idle in (1, 2):
        daemon.api("PUT", "/requests", wishes("ab", 10, idle=idle))
    status, problem = daemon.request("PUT", "/api/v1/requests/c/e0", {"idle": 1})
    assert (status, problem["detail"]) == (
        409,
        "at most 20 requests can be stored, and 20 are: withdraw some",
    )
    own = bearer(daemon, "pool", "client", "c")
    assert daemon.request("PUT", "/api/v1/requests/c/e0", {"idle": 1}, own)[0] == 200


def test_a_change_that_is_stored_slowly_is_not_answered_as_a_failure(daemons, scratch):
    slowed = scratch / "slowed"
    slowed.write_text(
        f"#!{COMMAND.with_name('python')}\nimport time, broker.cli, broker.store.store as s\n"
        "write = s._write\n"
        "s._write = lambda db, **k: (time.sleep(4 * len(k['changes'].audit)), write(db, **k))\n"
        "broker.cli.main()\n"
    )
    slowed.chmod(0o755)
    daemon = daemons(small(), command=slowed).start()
    assert daemon.request("POST", "/api/v1/pause?scope=north", {})[0] == 200


def test_while_the_database_is_locked_reads_go_on_and_each_change_is_told_what_became_of_it(daemons):
    daemon = daemons(small(("north", 2))).start()
    daemon.reaches("north", idle=2)
    with closing(sqlite3.connect(daemon.state_dir / "broker.db", timeout=30)) as database:
        database.execute("BEGIN IMMEDIATE")
        with ThreadPoolExecutor() as threads:
            lines = (
                ("/pause?scope=north", {}),
                ("/remove?scope=north", {}),
                ("/tokens", {"name": "n", "role": "reader"}),
            )
            pause, *others = threads.map(
                lambda line: daemon.request("POST", f"/api/v1{line[0]}", line[1]), lines
            )
        assert pause[0] == 503 and "acts, but is not yet stored" in pause[1]["detail"]
        assert all(status == 503 and "nothing was done" in problem["detail"] for status, problem in others)
        assert len(data(daemon, "pilots")["pilots"]) == 2 and "has a pause" in run(daemon, "why north")
        assert [each["name"] for each in data(daemon, "token list")["tokens"]] == ["admin"]

    run(daemon, "pause south")
    assert {each["action"] for each in data(daemon, "audit --refused")["records"]} == {
        "remove",
        "create token",
    }
    daemon.kill()
    assert len(daemon.start().status()["closures"]) == 2 and daemon.entry("north")["idle"] == 2
