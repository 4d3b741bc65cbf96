"""Sites that kill, hold or start no pilots, and tokens that expire, with no operator at hand.

A `Site`'s pilots wait for ever, unless a sub-entry lifts that in its own options.
"""

import os
import re
import time
from collections import Counter
from datetime import datetime
from functools import partial
from itertools import pairwise

from tests.daemon import static
from tests.end_to_end.sites import GATES, Schedd, Slurm
from tests.engine.test_upkeep import token
from tests.waiting import eventually

LIMITS = {"max_idle": 40, "max_total": 40}


def why(daemon):
    return " ".join(daemon.command("why", "north").stdout.split())


def test_a_sub_entry_that_kills_pilots_gets_one_at_a_time_and_comes_back_by_itself(
    grid, daemons, scratch, broker_name
):
    site = Schedd(grid, scratch, broker_name, {"type": "htcondor", "schedd": "factory@grid"})
    config, repaired = site.config(LIMITS, static("astro", "north", 9)), scratch / "repaired"
    site.script.write_text(f"#!/bin/sh\n[ -e {repaired} ] || {{ echo the disk is broken >&2; exit 1; }}\n")
    config["entries"]["north"] |= {
        "backoff": {"first": "1s", "ceiling": "2s"},
        "sub_entries": {
            "gate1": {},
            "gate2": {},
            "gate3": {"htcondor": {"submit": {"requirements": "true"}}},
        },
    }
    daemon = daemons(config).start()
    [backoff] = eventually(lambda: daemon.status()["backed_off"])
    assert (backoff["sub_entry"], "the disk is broken" in backoff["reason"]) == ("gate3", True)

    def sick_pilots():
        return daemon.rows("SELECT * FROM pilots WHERE sub_entry = 'gate3' ORDER BY id")

    def met_by_the_others(idle):
        jobs = site.jobs()
        assert [job.state for job in jobs] == ["idle"] * idle
        assert {job.sub_entry for job in jobs} == {"gate1", "gate2"}
        assert daemon.entry("north")["sub_entries"]["gate3"]["total"] == 0

    def ask_for_more(idle):
        until = datetime.fromisoformat(daemon.status()["backed_off"][0]["until"])
        eventually(lambda: until.timestamp() + 1 < time.time())
        daemon.api("PUT", "/requests/astro/north", {"idle": idle - 9})

    eventually(partial(met_by_the_others, 9))
    before = len(sick_pilots())
    for idle in (13, 17):
        ask_for_more(idle)
        eventually(partial(met_by_the_others, idle))
    probes = sick_pilots()[before:]
    assert len(probes) >= 2
    assert len({pilot["batch"] for pilot in probes}) == len(probes)
    assert all(first["ended"] <= second["submitted"] for first, second in pairwise(probes))

    repaired.touch()
    ask_for_more(21)
    eventually(lambda: not daemon.status()["backed_off"])
    eventually(lambda: sick_pilots()[before + len(probes)]["outcome"] == "completed")
    daemon.api("PUT", "/requests/astro/north", {"idle": 24})
    eventually(lambda: max(Counter(pilot["batch"] for pilot in sick_pilots()[before:]).values()) > 1)


def test_with_one_of_four_stuck_and_a_request_of_one_pilots_still_start(grid, daemons, scratch, broker_name):
    site = Slurm(grid, scratch, broker_name, {"type": "slurm"})
    config = site.config(LIMITS, static("astro", "north", 1))
    site.script.write_text("#!/bin/sh\n")
    entry = config["entries"]["north"]
    entry |= {"stall_after": "8s", "sub_entries": {"gate1": {}}}
    daemon = daemons(config).start()
    [stuck] = eventually(site.jobs)
    entry["sub_entries"] |= {gate: {"slurm": {"arguments": []}} for gate in GATES[1:]}
    daemon.reload()
    eventually(lambda: len(daemon.rows("SELECT id FROM pilots WHERE outcome = 'completed'")) >= 3)
    assert [job for job in site.jobs() if job.sub_entry == "gate1"] == [stuck]


def test_a_pilot_that_is_held_again_and_again_is_released_once_and_then_removed(grid, daemons, scratch):
    entry = {
        "backend": "factory",
        "limits": {"max_idle": 1, "max_total": 1},
        "pilot": {"executable": "/bin/true"},
        "htcondor": {"submit": {"transfer_input_files": str(scratch / "missing")}},
        "held": {"releases": 1, "release_after": "2s", "remove_after": "1s"},
    }
    daemon = daemons(
        {
            "backends": {"factory": {"type": "htcondor", "schedd": "factory@grid"}},
            "entries": {"north": entry},
            "demand": [static("astro", "north", 1)],
        }
    ).start()
    [pilot] = eventually(lambda: daemon.rows("SELECT * FROM pilots WHERE outcome IS NOT NULL"))
    assert (pilot["outcome"], pilot["message"], pilot["releases"]) == ("removed", "held for too long", 1)


def test_an_expiring_token_is_announced_and_then_why_names_it(daemons, scratch):
    file = scratch / "astro.jwt"
    file.write_text(token(expires := int(time.time()) + 3600))
    os.utime(file, (expires - 86400,) * 2)  # It is in the last hour of its day.
    entry = {
        "backend": "here",
        "limits": LIMITS,
        "pilot": {"executable": "/bin/true"},
        "credentials": {"scitoken_file": str(file)},
    }
    config = {"backends": {"here": {"type": "local", "slots": 0}}, "entries": {"north": entry}}
    daemon = daemons(config | {"demand": [static("astro", "north", 2)]}).start()
    daemon.reaches("north", idle=2)
    assert "credential expires soon" in daemon.log
    [metric] = re.findall(
        r"credential_expiry_timestamp_seconds{.*} (.*)", daemon.request("GET", "/metrics")[1]
    )
    assert float(metric) == expires

    file.write_text(token(time.time() - 1))
    eventually(lambda: daemon.status()["credentials"][0]["problem"])
    daemon.api("PUT", "/requests/astro/north", {"idle": 3})
    eventually(lambda: f"3 more wanted, but {file} expired at" in why(daemon))
    assert daemon.entry("north")["total"] == 2

    file.write_text(token(expires))
    daemon.reaches("north", idle=5)


def test_when_nothing_is_submitted_why_names_the_scope_and_the_limit(daemons):
    config = {
        "backends": {"here": {"type": "local", "limits": {"max_total": 0}}},
        "entries": {"north": {"backend": "here", "limits": LIMITS, "pilot": {"executable": "/bin/true"}}},
        "demand": [static("astro", "north", 2)],
    }
    daemon = daemons(config).start()
    eventually(lambda: "2 more wanted, but max_total of backends/here is 0" in why(daemon))
