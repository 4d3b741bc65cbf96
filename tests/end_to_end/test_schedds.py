"""What only HTCondor's schedds can show: forwarding to a CE, and one of two hanging."""

import statistics
import time

import pytest

from tests.daemon import static
from tests.waiting import eventually

LIMITS = {"max_idle": 10, "max_total": 10}


def test_a_pilot_goes_through_the_factory_to_the_ce_and_its_end_is_recorded(grid, daemons, scratch):
    script = scratch / "pilot.sh"
    script.write_text(f"#!/bin/sh\nwhile [ -d {scratch} ] && [ ! -e {scratch}/done ]; do sleep 0.5; done\n")
    script.chmod(0o755)
    entry = {
        "backend": "factory",
        "limits": LIMITS | {"max_per_hour": 1},
        "pilot": {"executable": str(script)},
        "htcondor": {"grid_resource": grid.ce},
    }
    began = time.time()
    daemon = daemons(
        {
            "backends": {"factory": {"type": "htcondor", "schedd": "factory@grid"}},
            "entries": {"north": entry},
            "demand": [static("astro", "north", 1)],
        }
    ).start()
    daemon.reaches("north", running=1, total=1)
    assert [job["JobStatus"] for job in grid.condor_q(daemon.name, schedd="ce@grid")] == [2]
    (scratch / "done").touch()
    [pilot] = eventually(lambda: daemon.rows("SELECT * FROM pilots WHERE outcome IS NOT NULL"))
    assert (pilot["outcome"], pilot["exit_code"]) == ("completed", 0)
    assert began - 1 <= pilot["submitted"] <= pilot["started"] + 1
    assert pilot["started"] <= pilot["ended"] <= time.time()
    daemon.reaches("north", total=0)


@pytest.mark.parametrize("timeout", ["4s", "2m"], ids=["the call times out", "the call outlasts the freeze"])
def test_a_frozen_schedd_costs_only_itself_and_nothing_is_submitted_twice(grid, daemons, timeout):
    entry = {
        "limits": LIMITS,
        "pilot": {"executable": "/bin/true"},
        "htcondor": {"submit": {"requirements": "MY.Go =?= true"}},
    }
    daemon = daemons(
        {
            "backends": {
                "sick": {"type": "htcondor", "schedd": "parked@grid", "timeout": timeout, "settle": "1s"},
                "well": {"type": "htcondor", "schedd": "factory@grid"},
            },
            "entries": {name: entry | {"backend": name} for name in ("sick", "well")},
            "demand": [static("astro", "sick", 2), static("astro", "well", 2)],
        }
    ).start()

    def queued(schedd):
        return len(grid.condor_q(daemon.name, schedd=schedd))

    def ask(entry, idle):
        daemon.api("PUT", f"/requests/bio/{entry}", {"idle": idle})

    def answer_time():
        began = time.monotonic()
        daemon.status()
        return time.monotonic() - began

    eventually(lambda: (queued("parked@grid"), queued("factory@grid")) == (2, 2))
    daemon.cycles()
    with grid.frozen("parked"):
        ask("sick", 4)
        daemon.reaches("sick", idle=6, in_doubt=4)
        assert statistics.median(answer_time() for _ in range(25)) < 0.1
        if timeout == "4s":
            eventually(lambda: daemon.status()["backends"]["sick"]["error"])
            assert not daemon.status()["backends"]["sick"]["ok"]
        ask("well", 4)
        eventually(lambda: queued("factory@grid") == 6)
        assert daemon.status()["backends"]["well"]["ok"]
        assert daemon.entry("sick")["total"] == 6

    eventually(lambda: daemon.status()["backends"]["sick"]["ok"] and queued("parked@grid") >= 6)
    daemon.reaches("sick", idle=6)
    daemon.cycles(8)
    assert queued("parked@grid") == 6
