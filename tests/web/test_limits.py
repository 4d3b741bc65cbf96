"""Relative and guarded changes, single downtimes and the export, through the commands."""

import tomllib
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from tests.web.operating import MARKUP, attempt, bearer, data, run, small


def with_idle_limits(**limits):
    return small(entries={name: {"limits": {"max_idle": n, "max_total": 8}} for name, n in limits.items()})


def test_relative_and_bounded_changes_say_what_they_raise_lower_and_leave(daemons):
    daemon = daemons(with_idle_limits(a=0, b=1, c=10, d=5000, e="none")).start()
    for change, after in {
        "=+20%": [0, 2, 12, 6000, None],
        "=-20%": [0, 1, 8, 4000, None],
        "=+5": [5, 6, 15, 5005, None],
        "=-20": [0, 1, 1, 4980, None],
        "=77 --at-least": [77, 77, 77, 5000, None],
        "=77 --at-most": [0, 1, 10, 77, 77],
    }.items():
        assert [
            each["after"] for each in data(daemon, f"limits set '*' max_idle{change} --dry-run")["changed"]
        ] == after
    shown = run(daemon, "limits set '*' max_idle=77 --dry-run")
    assert (
        "lowered max_idle 5000 -> 77  at entries/d\n" in shown and "raised: 3, lowered: 2, left: 0" in shown
    )

    run(daemon, "limits set c max_idle=0 --for 1h --reason broken")
    shown = run(daemon, "limits set '*' max_idle=+20%")
    assert "raised: 3, lowered: 0, left: 2" in shown and "raised  max_idle 10 -> 12" in shown
    for words in (
        "entries/a: max_idle is 0",
        "entries/e: there is no max_idle",
        "entries/c: max_idle is overlaid by 0",
    ):
        assert words in shown
    [limit] = [each for each in data(daemon, "limits show c")["limits"] if each["key"] == "max_idle"]
    assert (limit["limit"], limit["next"]["limit"]) == (0, 12)
    records = {each["target"]: each["detail"] for each in reversed(data(daemon, "audit")["records"])}
    assert records.keys() == {"entries/b", "entries/c", "entries/d"}
    assert (records["entries/d"]["before"], records["entries/d"]["max_idle"]) == ({"max_idle": 5000}, 6000)
    assert "entries/a: max_idle was 0, and no longer blocks" in run(daemon, "limits set a max_idle=+1")

    for line, words in {
        "max_idle=-100%": "set the limit to 0",
        "max_idle=+1.5": "whole number",
        "max_idle=+x": "no relative change",
        "max_idle=3 --at-least --at-most": "not both",
        "max_idle=3 --every Sat,Snu": "no day",
        "budget=3 --every Sat": "cannot recur",
    }.items():
        done = attempt(daemon, f"limits set b {line}")
        assert done.code == 2 and words in done.err, done


def test_operators_do_not_overwrite_each_other_unawares(daemons):
    daemon = daemons(small()).start()
    bob = bearer(daemon, "bob", "operator")

    def patch(value, **more):
        return daemon.request("PATCH", "/api/v1/entries/north/limits", {"max_idle": value, **more}, bob)

    with ThreadPoolExecutor(8) as threads:
        seen = {"entries/north": {"max_idle": 4, "max_held": None}}
        replies = threads.map(lambda _: patch(10, expected=seen, reason="mine"), range(8))
        assert sorted(status for status, _ in replies) == [200] + [409] * 7
        assert {status for status, _ in threads.map(patch, ["+1"] * 8)} == {200}
    status, refusal = daemon.request(
        "DELETE", "/api/v1/limits?scope=north&expected=entries/north:max_idle=10"
    )
    assert status == 409 and "max_idle of entries/north is 18 (override by bob), not 10" in refusal["detail"]
    assert "this replaces the override of max_idle by bob" in run(daemon, "limits set north max_idle=3")
    assert "replaces" not in run(daemon, "limits set north max_idle=2")
    reset = daemon.api(
        "DELETE", "/entries/north/limits?expected=north:max_idle=2&expected=north:max_held=none"
    )
    assert [(each["before"], each["after"]) for each in reset["changed"]] == [(2, 4)]


def test_operators_are_told_whose_closure_they_replace_or_lift(daemons):
    daemon = daemons(small()).start()
    bob = bearer(daemon, "bob", "operator")
    for action, body in {"pause": {}, "downtime": {"every": "Sat", "start": "2031-03-01T00:00:00Z"}}.items():
        assert daemon.request("POST", f"/api/v1/{action}?scope=*", body | {"reason": "disks"}, bob)[0] == 200
    replaced = run(daemon, "downtime north --every Sat --start 2031-03-01 --for 1h")
    assert "this replaces the downtime by bob (every Sat): disks" in replaced
    assert "entries/south: this lifts the pause by bob: disks" in run(daemon, "resume south")
    assert "the whole series, every Sat" in run(daemon, "downtime south --cancel --start 2031-03-01")


def test_where_finds_the_members_of_a_list(daemons):
    config = small()
    for entry, value in {"north": "DUNE, CMS", "north2": "CMST1,CMS GPU", "south": " cms"}.items():
        config["entries"][entry]["attributes"] = {"VOs": value}
    daemon = daemons(config).start()
    for value, entries in {"CMS": ["north", "south"], "cms gpu": ["north2"], "DUNE, CMS": ["north"]}.items():
        assert list(data(daemon, "status --where", f"VOs={value}")["entries"]) == entries


def test_one_of_several_downtimes_is_cancelled(daemons):
    daemon = daemons(small(downtimes=[{"scope": "entries/north", "start": datetime(2032, 1, 1, tzinfo=UTC)}]))
    daemon.start()
    for when in ("+1h", "+2h", "2031-03-01", "2031-03-01 --every Sat,Sun", "2031-03-01 --every 22:00-23:00"):
        run(daemon, f"downtime north --start {when}")
    first, second, *_ = sorted(each["start"] for each in daemon.status()["closures"])
    printed = f"{first[:10]} {first[11:19]} UTC"
    assert printed in run(daemon, "status")
    run(daemon, "downtime '*' --cancel --start", printed)
    daemon.api("DELETE", f"/downtime?scope=north&start={second}")
    for which, words in {
        "2031-03-02": "from 2031-03-01 22:00:00 UTC (every 22:00-23:00), from 2032-01-01 00:00:00 UTC",
        "2031-03-01": "several downtimes start then",
        "2032-01-01": "ends only by an edit",
    }.items():
        done = attempt(daemon, "downtime north --cancel --start", which)
        assert done.code == 1 and words in done.err, done
    for which in ("--start 2031-03-01 --every none", "--start '2031-03-01 22:00'"):
        assert len(data(daemon, f"downtime north --cancel {which}")["lifted"]) == 1
    assert {(each["every"], each["active"]) for each in daemon.status()["closures"]} == {
        (None, False),
        ("Sat,Sun", False),
    }
    run(daemon, "downtime north --cancel --every weekends")
    assert len(daemon.status()["closures"]) == 1


def test_exported_overrides_give_the_same_limits_as_an_overlay(daemons):
    budget = {"budget": {"core_hours": 4, "period": "month"}}
    config = small(clients={"astro": budget, "bio": budget}, broker={"overlay": ["local.d/*.toml"]})
    limits = {"max_idle": 1, "max_total": 2, "every": {"sun, sat": {"max_idle": 3, "max_total": 4}}}
    config["entries"] |= {"ce.example.org": {"limits": limits}, "gone": {"limits": limits}}
    daemon = daemons(config).start()
    scopes = "north entries/north/sub_entries/a entries/south/sub_entries/default entries/north/clients/x"
    run(daemon, f"limits set {scopes} clients/new groups/shared backends/here gone max_held=7 max_idle=none")
    run(daemon, "limits set clients/astro budget=+12.5% --reason", f"{MARKUP}\n[broker]\nname = 'é'")
    run(daemon, "limits set clients/bio budget=none")
    run(daemon, "limits set ce.example.org max_idle=none max_held=1 --every weekends")
    run(daemon, "limits set north south max_held=0 --for 1h")
    del daemon.config["entries"]["gone"]
    daemon.write()
    run(daemon, "reload")

    def in_force():
        scopes = {each["scope"] for each in before} - {"entries/gone"}
        found = (each for scope in scopes for each in daemon.api("GET", f"/{scope}/limits")["limits"])
        return {
            (each["scope"], each["key"], *values)
            for each in found
            for values in [
                (None, each["limit"]),
                *((own["every"], own["value"]) for own in each["recurring"]),
            ]
            if values != (None, None)
        }

    before = daemon.status()["overrides"]
    expected, exported = in_force(), attempt(daemon, "limits export")
    assert "limits reset --redundant" in exported.err and "has no entries/gone: max_held = 7" in exported.out
    assert tomllib.loads(exported.out)["clients"]["astro"] == {"budget": {"core_hours": 4.5}}
    assert set(tomllib.loads(run(daemon, "limits export north"))["entries"]["north"]) == {
        *("limits", "sub_entries", "clients")
    }
    (daemon.folder / "local.d").mkdir()
    (daemon.folder / "local.d/limits.toml").write_text(exported.out)
    assert [each["value"] for each in data(daemon, "reload")["masked"]] == [0]
    run(daemon, "limits set north max_total=5")
    run(daemon, "limits reset --redundant")
    left = {
        (each["scope"], each["key"]) for each in daemon.status()["overrides"] if "gone" not in each["scope"]
    }
    assert left == {
        ("entries/north", "max_total"),
        ("entries/north", "max_held"),
        ("entries/south", "max_held"),
    }
    run(daemon, "limits reset north max_total")
    assert in_force() == expected


def test_an_export_over_an_earlier_one_loses_nothing(daemons):
    budget = {"budget": {"core_hours": 4, "period": "month"}}
    daemon = daemons(small(clients={"astro": budget, "bio": budget}, broker={"overlay": ["*.local"]})).start()
    overlay = daemon.folder / "limits.local"

    def export_after(*changes):
        for change in changes:
            run(daemon, f"limits set {change}")
        overlay.write_text("")  # As the shell does for `>`.
        overlay.write_text(run(daemon, "limits export"))
        run(daemon, "reload")
        run(daemon, "limits reset --redundant")

    export_after("north max_idle=1 max_total=none", "north max_held=2 --every Sat", "'clients/*' budget=5.5")
    export_after("north south max_idle=3", "clients/bio budget=none")
    assert not daemon.status()["overrides"]
    assert tomllib.loads(overlay.read_text()) == {
        "clients": {"astro": {"budget": {"core_hours": 5.5}}, "bio": {"budget": "none"}},
        "entries": {
            "north": {"limits": {"max_idle": 3, "max_total": "none", "every": {"Sat": {"max_held": 2}}}},
            "south": {"limits": {"max_idle": 3}},
        },
    }

    overlay.write_text("entries.north.priority = 3")
    run(daemon, "reload")
    overlay.write_text("")
    refused = attempt(daemon, "limits export")
    assert (refused.code, refused.out) == (1, "") and "such as entries.north.priority" in refused.err
    assert attempt(daemon, "reload").code
