"""A pilot that fails validation at a CE, as each command shows it."""

import json
import re

from tests.daemon import static
from tests.glideinwms.factory import startup_result
from tests.waiting import eventually

CAUSE = "validation failed in main/check.sh: No CVMFS & no space"


def test_a_validation_failure_shows_its_test_detail_and_node_everywhere(grid, daemons, scratch):
    script = scratch / "pilot.sh"
    marker = "=== End encoded XML description of glidein activity ==="
    script.write_text(
        f"#!/bin/sh\ncat <<E\n{startup_result('No CVMFS & no space')}E\necho {marker} >&2; exit 1\n"
    )
    script.chmod(0o755)
    entry = {
        "backend": "factory",
        "limits": {"max_idle": 4, "max_total": 4},
        "pilot": {"executable": str(script)},
        "htcondor": {"grid_resource": grid.ce},
    }
    daemon = daemons(
        {
            "backends": {"factory": {"type": "htcondor", "schedd": "factory@grid"}},
            "entries": {"north": entry},
            "demand": [static("astro", "north", 3, total=3)],
        }
    ).start()
    probe = daemon.command("probe", "north", "--client", "bio")
    assert f"failed (exit status 1) on wn7.example: {CAUSE}" in probe.stdout
    eventually(lambda: "backing off" in daemon.log)
    for command in ("report --failures", "why north", "status", "pilots --ended"):
        shown = " ".join(daemon.command(*command.split()).stdout.split())
        assert CAUSE in shown and "wn7.example" in shown and marker not in shown, shown
    [row] = json.loads(daemon.command("report", "--failures", "--by", "node", "--json").stdout)["groups"]
    assert (row["node"], row["message"]) == ("wn7.example", CAUSE)


def test_many_nodes_that_fail_a_test_are_one_cause_under_its_whole_name(daemons, tmp_path):
    script = tmp_path / "pilot.sh"
    result = startup_result("Only $$ s left", "setup_x509.sh", "wn$$.example")
    script.write_text(f"#!/bin/sh\ncat <<E\n{result}E\nexit 1\n")
    script.chmod(0o755)
    entry = {
        "backend": "here",
        "limits": {"max_idle": 8, "max_total": 8},
        "pilot": {"executable": str(script)},
    }
    daemon = daemons(
        {
            "backends": {"here": {"type": "local"}},
            "entries": {"north": entry},
            "demand": [static("astro", "north", 8, total=8)],
        }
    ).start()
    eventually(lambda: len(daemon.rows("SELECT id FROM pilots WHERE ended IS NOT NULL")) >= 8)
    [_, _, cause, _] = daemon.command("report", "--failures").stdout.splitlines()
    assert "validation failed in setup_x509.sh: Only * s left" in cause
    assert re.search(r"(wn\d+\.example \(1\),? ){2}and \d+ more", cause)


def test_the_output_of_a_factorys_pilot_is_read_where_that_factory_sent_it(grid, daemons, scratch):
    script = scratch / "pilot.sh"
    waits = f"while [ -d {scratch} ] && [ ! -e {scratch}/done ]; do sleep 0.5; done"
    # Its site loses the exit status.
    script.write_text(f"#!/bin/sh\n{waits}\ncat <<E\n{startup_result('No CVMFS & no space')}E\n")
    script.chmod(0o755)
    daemon = daemons({"backends": {"factory": {"type": "htcondor", "schedd": "factory@grid"}}})
    tags = {"Factory": daemon.name, "EntryName": "north", "FrontendName": "astro:frontend"}
    lines = [f"executable = {script}", f"initialdir = {scratch}", "output = job.$(Process).out"]
    lines += [
        *(f'+Glidein{key} = "{value}"' for key, value in tags.items()),
        "request_memory = 16",
        "queue 2\n",
    ]
    grid.run("condor_submit", "-", user="pilot", input="\n".join(lines))
    daemon.start()
    eventually(lambda: len(daemon.rows("SELECT id FROM pilots")) == 2)
    (scratch / "done").touch()
    ended = "SELECT outcome, message FROM pilots WHERE ended IS NOT NULL"
    eventually(lambda: len(daemon.rows(ended)) == 2)
    assert daemon.rows(ended) == [{"outcome": "failed", "message": CAUSE}] * 2
    assert "Result: ERROR" in daemon.command("logs", "1").stdout
