"""An operator at work on real schedds."""

from tests.daemon import static
from tests.waiting import eventually
from tests.web.operating import attempt, data, run

LIMITS = {"max_idle": 2, "max_total": 20}


def config(schedd, interval, entries):
    return {
        "broker": {"interval": interval},
        "backends": {"factory": {"type": "htcondor", "schedd": schedd}},
        "defaults": {"backend": "factory", "pilot": {"executable": "/bin/true"}, "limits": LIMITS},
        "entries": entries,
        "demand": [static("astro", name, 10) for name in entries],
    }


def waiting(interval):
    return config(
        "factory@grid", interval, {"north": {"htcondor": {"submit": {"requirements": "MY.Go =?= true"}}}}
    )


def test_a_raised_limit_acts_without_waiting_for_the_interval_and_survives_a_kill(grid, daemons):
    # Longer than any wait below, so only the change itself can bring the pilots.
    daemon = daemons(waiting("10m")).start()
    eventually(lambda: len(grid.condor_q(daemon.name)) == 2)
    token = {"Authorization": "Bearer " + run(daemon, "token create night-shift --role operator").strip()}
    body = {"max_idle": 5, "reason": "a quiet night", "ttl": "2h"}
    assert daemon.request("PATCH", "/api/v1/entries/north/limits", body, token)[0] == 200
    eventually(lambda: len(grid.condor_q(daemon.name)) == 5)
    daemon.kill()
    daemon.start()
    assert daemon.entry("north")["limits"]["max_idle"] == 5
    shown = daemon.command("why", "north").stdout
    assert "max_idle of entries/north is 5, with 5 used (override by night-shift until" in shown
    assert "a quiet night" in shown and len(grid.condor_q(daemon.name)) == 5


def test_held_pilots_show_their_reason_as_text_and_can_be_released_or_removed(grid, daemons):
    daemon = daemons(waiting("500ms")).start()
    jobs = eventually(lambda: len(found := grid.condor_q(daemon.name)) == 2 and found)
    run(daemon, "pause north")
    first, second = (f"{job['ClusterId']}.{job['ProcId']}" for job in jobs)
    grid.run("condor_hold", "-reason", "[red]<b>quota</b>[/red] \x1b[2J", first, second)
    daemon.reaches("north", held=2)
    for command in ("why north", "pilots --state held", f"pilots --job {first} --history"):
        shown = run(daemon, command)
        assert r"[red]<b>quota</b>[/red] \x1b[2J" in shown and "\x1b" not in shown
    assert r"! entries/north: 2 held: [red]<b>quota</b>[/red] \x1b[2J" in run(daemon, "status")
    assert "2 held at default" in run(daemon, "why north")

    done = attempt(daemon, "release north")
    assert done.code == 1 and "2 stay held: entries/north is paused" in done.err
    run(daemon, "limits set north max_total=0")
    run(daemon, "resume north")
    run(daemon, f"release --job {first}")
    daemon.reaches("north", held=1, idle=1)
    run(daemon, "remove north --matching quota")
    daemon.reaches("north", idle=1, total=1)
    assert [job["JobStatus"] for job in grid.condor_q(daemon.name)] == [1]


def test_a_host_name_selects_what_goes_through_it_and_force_forgets_its_pilots(grid, daemons):
    def through(host):
        return {"htcondor": {"grid_resource": f"condor {host} {host}:9619"}}

    both = {"sub_entries": {"one": through("ce1.invalid"), "two": through("ce2.invalid")}}
    entries = {"both": both, "dead": through("ce1.invalid"), "well": through("ce2.invalid")}
    daemon = daemons(config("parked@grid", "500ms", entries)).start()
    for name in entries:
        daemon.reaches(name, idle=2)
    assert list(data(daemon, "status --host CE1.invalid")["entries"]) == ["both", "dead"]
    assert data(daemon, "pause --host ce1")["scopes"] == ["entries/both/sub_entries/one", "entries/dead"]

    # Marked as sent, they wait for their site's answer to a removal, which never comes.
    sent = "Managed", '"External"', "GridJobId", '"condor ce1.invalid ce1.invalid:9619 1.0"'
    ours = f'GlideinFactory == "{daemon.name}" && GlideinEntryName == "dead"'
    grid.run("condor_qedit", "-name", "parked@grid", "-constraint", ours, *sent)
    run(daemon, "remove --host ce1 --running")
    daemon.reaches("dead", idle=0, total=2)
    run(daemon, "remove --host ce1 --force")
    daemon.reaches("dead", total=0)
    daemon.reaches("both", idle=2, total=2)
    jobs = grid.condor_q(daemon.name, schedd="parked@grid")
    assert sorted(job["GlideinSubEntry"] for job in jobs) == ["default", "default", "two", "two"]
