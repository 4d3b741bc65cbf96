"""The real daemon and a real schedd, which forwards no job."""

import time
from collections import Counter

from tests.daemon import static
from tests.downtimes.feed import downtime, topology
from tests.waiting import eventually


def test_a_gateway_is_closed_from_the_first_plan_until_the_feed_withdraws_its_downtime(grid, daemons, server):
    server.answer = topology(downtime("ce1.example.org", time.time() - 3600, time.time() + 3600))
    gateways = {
        name: {"htcondor": {"grid_resource": f"condor {name}.example.org {name}.example.org:9619"}}
        for name in ("ce1", "ce2", "ce3")
    }
    entry = {"backend": "site", "pilot": {"executable": "/bin/true"}, "sub_entries": gateways}
    daemon = daemons(
        {
            "backends": {"site": {"type": "htcondor", "schedd": "parked@grid"}},
            "entries": {"north": entry | {"limits": {"max_idle": 9, "max_total": 9}}},
            "demand": [static("astro", "north", 6)],
            "downtime_feeds": [{"type": "topology", "url": server.url}],
        }
    ).start()

    def queued():
        return Counter(ad["GlideinSubEntry"] for ad in grid.condor_q(daemon.name, schedd="parked@grid"))

    daemon.reaches("north", idle=6)
    assert queued() == {"ce2": 3, "ce3": 3}
    [closure] = daemon.status()["closures"]
    assert server.url in closure["who"] and closure["reason"] == "announcement 7: Power work"

    server.answer = topology()
    eventually(lambda: not daemon.status()["closures"])
    daemon.api("PUT", "/requests/astro/north", {"idle": 3})
    daemon.reaches("north", idle=9)
    assert queued() == {"ce1": 3, "ce2": 3, "ce3": 3}
