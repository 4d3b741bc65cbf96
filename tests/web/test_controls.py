"""Live limits, closures, requests and reloads, through the commands."""

from datetime import UTC, datetime

import pytest

from tests.waiting import eventually
from tests.web.operating import MARKUP, MARKUP_AS_TEXT, attempt, data, run, small


def findings(daemon, entry):
    return {each["code"]: each["text"] for each in data(daemon, "why", entry)["findings"]}


def test_a_limit_binds_at_each_of_the_six_scopes_until_it_is_reset(daemons):
    daemon = daemons(small()).start()
    daemon.api("PATCH", "/entries/north2/limits", {"max_idle": None})
    scopes = "entries/north2", "entries/north2/sub_entries/default", "entries/north2/clients/astro"
    daemon.config["entries"]["north2"]["groups"] = ["shared"]
    daemon.write()
    run(daemon, "reload")
    for count, scope in enumerate((*scopes, "clients/astro", "groups/shared", "backends/here")):
        daemon.api("PATCH", f"/{scope}/limits", {"max_total": count, "reason": "a test"})
        daemon.api("PUT", "/requests/astro/north2", {"idle": count + 1})
        eventually(lambda: daemon.entry("north2")["held_back"])
        reason = daemon.reaches("north2", total=count)["held_back"]
        assert (reason["code"], reason["scope"]) == ("max_total", scope)
        assert "override by admin: a test" in reason["text"]
        [limit] = [
            each for each in daemon.api("GET", f"/{scope}/limits")["limits"] if each["key"] == "max_total"
        ]
        assert (limit["limit"], limit["used"], limit["override"]["who"]) == (count, count, "admin")
        daemon.api("DELETE", f"/{scope}/limits?key=max_total")
        daemon.reaches("north2", total=count + 1, held_back=None)
    assert daemon.entry("north2")["limits"] == {"max_idle": None, "max_total": 8}


def test_a_dry_run_changes_nothing_an_override_runs_out_and_lowering_removes_nothing(daemons):
    daemon = daemons(small(("north", 8), ("south", 1))).start()
    daemon.reaches("north", idle=4)
    [effect] = data(daemon, "limits set north max-idle=6 --dry-run")["effects"]
    assert [effect[key] for key in ("entry", "wanted", "before", "after")] == ["north", 4, 0, 2]
    assert "would submit the same" in run(daemon, "limits set south max_idle=6 --dry-run")
    assert data(daemon, "drain north --dry-run")["removes"] == 4
    assert not data(daemon, "audit")["records"]
    assert not daemon.status()["overrides"] and not daemon.status()["closures"]

    run(daemon, "limits set north max_idle=1 max_total=1")
    eventually(lambda: "is 1, with 4 used" in daemon.entry("north")["held_back"]["text"])
    run(daemon, "limits reset north max_total")
    run(daemon, "limits set north max_total=0 --for 1s")
    run(daemon, "limits set north max_idle=6")
    daemon.reaches("north", idle=6)
    assert not data(daemon, "pilots --ended")["pilots"]
    assert "override by admin (the file has 4)" in run(daemon, "limits show north")
    assert "Reset" in run(daemon, "limits reset north")
    assert "nothing to lift" in run(daemon, "limits reset north")


def test_a_standing_pause_and_limit_are_back_when_timed_ones_end(daemons):
    daemon = daemons(small()).start()
    for line in ("pause north", "limits set south max_idle=2"):
        run(daemon, line)
    for line in ("pause north", "limits set south max_idle=0"):
        run(daemon, line, "--for", "1s")
    for entry in ("north", "south"):
        run(daemon, "request set astro", entry, "--idle", 4)
    daemon.reaches("south", idle=2)
    assert [each["until"] for each in daemon.status()["closures"]] == [None]
    assert daemon.entry("north")["total"] == 0


def test_a_budget_is_overridden_and_shown_like_any_limit(daemons):
    budget = {"astro": {"budget": {"core_hours": 4, "period": "month"}}}
    daemon = daemons(small(("north2", 4), clients=budget)).start()
    assert daemon.reaches("north2", idle=2)
    eventually(lambda: "budget" in findings(daemon, "north2"))
    run(daemon, "limits set clients/astro budget=6.5 --reason grant")
    daemon.reaches("north2", idle=3)
    [shown] = daemon.status()["budgets"]
    assert (shown["limit"], shown["used"], shown["in_file"], shown["unit"]) == (6.5, 6, 4, "core hours")
    assert shown["runs_out"] and shown["renews"]
    for command in ("status", "why north2"):
        assert "override by admin: grant (the file has 4)" in run(daemon, command)
    assert "has no budget in the file" in attempt(daemon, "limits set north budget=1").err


def test_a_pause_keeps_pilots_and_a_drain_takes_running_ones_only_when_told(daemons):
    daemon = daemons(small(("north", 2), slots=1, broker={"interval": "300ms"})).start()
    daemon.reaches("north", idle=2, running=1)
    run(daemon, "pause north --reason", MARKUP)
    run(daemon, "request set bio north --idle 1")
    eventually(lambda: "paused" in findings(daemon, "north"))
    daemon.cycles()
    daemon.reaches("north", idle=2, running=1)
    for command in ("status", "why north", "pause north --dry-run", "audit"):
        shown = run(daemon, command, *(["--reason", MARKUP] if "pause" in command else []))
        assert MARKUP_AS_TEXT[:22] in shown and not set(shown) & set("\x1b\x07\u202e")
    assert MARKUP_AS_TEXT in run(daemon, "status")

    run(daemon, "drain north")
    daemon.reaches("north", idle=0, running=1)
    run(daemon, "drain north --running")
    daemon.reaches("north", total=0)
    assert {each["kind"] for each in data(daemon, "resume north")["lifted"]} == {"pause", "drain"}
    daemon.reaches("north", idle=3, running=1)


def test_a_downtime_closes_between_its_times_and_ahead_of_them_if_asked(daemons):
    in_file = [{"scope": "entries/south", "start": datetime(2020, 1, 1, tzinfo=UTC)}]
    daemon = daemons(small(downtimes=in_file)).start()
    run(daemon, "downtime north --start +1h --for 1h")
    run(daemon, "downtime north2 --start +1h --drain-ahead")
    for entry in ("north", "north2"):
        run(daemon, f"request set astro {entry} --idle 1")
    daemon.reaches("north", idle=1)
    eventually(lambda: "would run into the downtime" in findings(daemon, "north2")["downtime"])
    assert "nothing to lift" in run(daemon, "resume north2 south")
    run(daemon, "downtime north2 --cancel")
    daemon.reaches("north2", idle=1)

    [downtime] = data(daemon, "downtime north2 --for 2s")["set"]
    run(daemon, "request set astro north2 --idle 2")
    daemon.reaches("north2", idle=2)
    assert data(daemon, "pilots north2")["pilots"][0]["submitted"] >= downtime["until"]

    for spelling in (
        "2031-03-01 08:00",
        "2031-03-01T09:00+01:00",
        "2031-03-01 08:00:00 UTC",
        "2031-03-01t08:00z",
    ):
        [downtime] = data(daemon, "downtime north --dry-run --start", spelling)["set"]
        assert (downtime["start"], downtime["until"]) == ("2031-03-01T08:00:00.000Z", None)


def test_requests_are_put_together_or_not_at_all_are_stored_and_run_out(daemons):
    daemon = daemons(small()).start()
    assert findings(daemon, "north") == {"no_request": "no request, and none has ever been seen"}

    def put(*entries, client="bio"):
        requests = [{"client": client, "entry": entry, "idle": 2, "total": 3} for entry in entries]
        return daemon.request("PUT", "/api/v1/requests", {"requests": requests})[0]

    assert [put("north", "nort"), put("north", "south"), put("north", "north")] == [404, 403, 400]
    assert not data(daemon, "request list")["requests"]
    assert [put("north", "north2"), put("north", "north2")] == [200, 200]
    assert sum(each["action"] == "put request" for each in data(daemon, "audit")["records"]) == 2
    daemon.reaches("north2", idle=2)
    daemon.kill()
    daemon.start()
    assert [(each["idle"], each["total"]) for each in data(daemon, "request list")["requests"]] == [
        (2, 3)
    ] * 2
    assert "2 idle at default, for up to" in findings(daemon, "north2")["waiting"]

    run(daemon, "request set bio north --idle 2 --for 100ms")
    eventually(lambda: "the last was seen" in findings(daemon, "north").get("no_request", ""))
    assert run(daemon, "request delete bio north2") == "Withdrawn.\n"
    assert run(daemon, "request list") == "No request.\n"


def test_a_request_is_put_and_found_under_any_spelling_of_its_entry(daemons):
    config = small()
    config["entries"]["north"]["former_names"] = ["oslo"]
    daemon = daemons(config).start()
    run(daemon, "request set bio entries/north --idle 0")
    assert [each["entry"] for each in data(daemon, "request list --entry oslo")["requests"]] == ["north"]


def test_reload_prints_what_differs_and_the_overrides_that_mask_it(daemons):
    daemon = daemons(small()).start()
    run(daemon, "limits set north south max_idle=2")
    daemon.config["entries"]["north"]["limits"] = {"max_idle": 5, "max_total": 9}
    daemon.write()
    for line, max_total in (("reload --dry-run", 8), ("reload", 9)):
        shown = run(daemon, line)
        assert "entries/north\n  limits.max_idle: 4 -> 5\n  limits.max_total: 8 -> 9\n" in shown
        assert "max_idle of entries/north stays 2" in shown and "south" not in shown
        assert daemon.entry("north")["limits"] == {"max_idle": 2, "max_total": max_total}

    daemon.config["entries"]["north"]["limitz"] = {}
    daemon.write()
    refused = attempt(daemon, "reload")
    assert refused.code == 2 and "limitz" in refused.err
    assert "Paused" in run(daemon, "pause north")
    assert [each["allowed"] for each in data(daemon, "audit --limit 3")["records"]] == [True, False, True]


def test_globs_and_attributes_select_scopes_and_mistakes_get_a_sentence(daemons):
    daemon = daemons(small()).start()
    for selection, expected in {
        "'north*'": ["entries/north", "entries/north2"],
        "'entries/north/sub_entries/*'": ["entries/north/sub_entries/a", "entries/north/sub_entries/b"],
        "--where glidein_site=ROME": ["entries/south"],
        "'n*' --where 'GLIDEIN_Site=*o*'": ["entries/north"],
        "groups/shared south/": ["groups/shared", "entries/south"],
    }.items():
        assert data(daemon, f"pause {selection} --dry-run")["scopes"] == expected
    assert list(data(daemon, "status groups/shared")["entries"]) == ["north"]
    assert list(data(daemon, "why 'north*'")["entries"]) == ["north", "north2"]
    assert "no request and no pilot" in run(daemon, "pause clients/astor --dry-run")

    for line, code, words in (
        ("pause", 2, "say where"),
        ("pause nroth", 1, "did you mean entries/north?"),
        ("pause north 'east*'", 1, "no scope matches entries/east*"),
        ("pause --host ce9", 1, "no entry selected has the host ce9"),
        ("pause north --for 12:00", 2, "minutes to Slurm"),
        ("limits set north max_idel=3", 2, "no limit max_idel"),
        ("limits set north max_idle=20%", 2, "a change such as +20%"),
        ("limits set north max_idle=1,000", 2, "whole number"),
        ("limits set north", 2, "at least one limit"),
        ("downtime north --start 01/03/2031", 2, "is not a time"),
        ("downtime north --end 2020-01-01", 2, "has passed"),
        ("downtime north --start +2h --end +1h", 2, "not after its start"),
        ("remove --state idle", 2, "say which pilots"),
        ("remove north --running --job ''", 2, "at least 1 character"),
        ("remove north --batch ''", 2, "at least 1 character"),
        ("logs ''", 2, "at least 1 character"),
        ("request set astro north --idle 1 --for ''", 2, "not a duration"),
        ("request list --entry nroth", 1, "did you mean north?"),
        ("why clients/astor", 1, "No entry"),
        ("request delete ../tokens x", 2, "not the name of a client"),
        ("probe east --client astro", 1, "no entry east"),
        ("logs 99", 1, "no pilot 99"),
        ("why", 2, "Give an entry"),
    ):
        done = attempt(daemon, line)
        assert (done.code, done.out) == (code, "") and words in done.err, (line, done)
    assert not daemon.status()["closures"] and not daemon.status()["overrides"]


def test_text_that_the_terminal_cannot_encode_is_printed_as_escapes(daemons, monkeypatch):
    daemon = daemons(small()).start()
    run(daemon, "pause north --reason 停電")
    monkeypatch.setenv("PYTHONIOENCODING", "latin-1")
    done = daemon.command("status")
    assert done.returncode == 0 and r"\u505c\u96fb" in done.stdout, done.stderr


@pytest.mark.parametrize("line", ["status", "why north", "pause north", "limits set north max_idle=1"])
def test_a_command_says_plainly_that_the_daemon_is_not_running(daemons, line):
    daemon = daemons(small())
    done = attempt(daemon, line)
    assert done.code == 1 and done.err.startswith(
        f"The daemon is not running: nothing listens at {daemon.url}."
    )
