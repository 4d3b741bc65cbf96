"""Real glideins for real jobs: the broker buys only those that achieve something, and lets them go."""

import pytest

from tests.payloads.glideins import ON_LOOPBACK, write_token
from tests.waiting import eventually


@pytest.fixture
def site(grid, scratch, user):
    glidein = {
        "collector": grid.collector,
        "token_file": str(write_token(grid, scratch)),
        "settings": ON_LOOPBACK,
    }
    return {
        "broker": {"interval": "1s"},
        "backends": {"site": {"type": "slurm"}},
        "defaults": {
            "backend": "site",
            "limits": {"max_idle": 20, "max_total": 20},
            "pilot": {"cpus": 4, "memory": "800MB", "walltime": "1h", "glidein": glidein},
        },
        "entries": {"north": {}},
        "demand": [{"type": "pool", "client": "astro", "constraint": user.constraint}],
    }


def why(daemon, entry="north"):
    return " ".join(daemon.command("why", entry).stdout.split())


def test_a_job_that_cannot_run_costs_one_pilot_and_is_named_while_others_are_served(daemons, user, site):
    daemon = daemons(site).start()
    user.submit(request_disk="900TB")
    # The idle timeout is 20 minutes, so the pilot leaves only because it is told to.
    eventually(lambda: daemon.rows("SELECT id FROM pilots WHERE outcome = 'completed'"), timeout=120, pause=1)
    said = why(daemon)
    assert "no entry fits 1 idle job, such as " in said
    assert "(TARGET.Disk >= RequestDisk) fails" in said

    user.submit(4, script="echo ok")
    eventually(lambda: user.outputs() == ["ok\n"] * 4, timeout=120, pause=1)
    eventually(lambda: daemon.entry("north")["total"] == 0, timeout=120, pause=1)
    assert len(daemon.rows("SELECT id FROM pilots")) == 2


def test_jobs_that_match_and_never_start_are_slowed_and_named(grid, daemons, user, site):
    grid.condor_rule("LICENCE_LIMIT = 0")
    site["defaults"]["pilot"]["glidein"]["idle_timeout"] = "10s"
    site["defaults"]["backoff"] = {"first": "5m"}
    daemon = daemons(site).start()
    user.submit(8, concurrency_limits="licence")
    eventually(lambda: daemon.status()["sources"]["pool-1"]["notices"], timeout=120, pause=1)
    assert "8 idle jobs, such as " in why(daemon)
    user.submit(script="echo ok")
    eventually(lambda: user.outputs() == ["ok\n"], timeout=120, pause=1)
    eventually(lambda: daemon.entry("north")["total"] == 0, timeout=120, pause=1)
    assert len(daemon.rows("SELECT id FROM pilots")) <= 3


def test_a_broken_wrapper_loses_no_job_and_its_entry_backs_off(daemons, user, site):
    pilot = site["defaults"]["pilot"]
    pilot["cpus"], pilot["glidein"]["settings"] = 1, ON_LOOPBACK | {"USER_JOB_WRAPPER": "/bin/false"}
    site["defaults"] |= {"backoff": {"first": "5m"}, "limits": {"max_idle": 4, "max_total": 4}}
    daemon = daemons(site).start()
    user.submit(4)
    eventually(
        lambda: "backing off" in daemon.log and not daemon.entry("north")["total"], timeout=120, pause=1
    )
    assert "the node grid is a black hole" in why(daemon)
    eventually(lambda: user.statuses() == [1] * 4)


def test_small_jobs_ask_the_free_plain_entry_alone_until_it_closes(daemons, user, site):
    site["backends"]["site"] = {"type": "htcondor", "schedd": "parked@grid"}
    site["defaults"]["htcondor"] = {"grid_resource": user.grid.ce}
    site["pricing"] = {"tiers": {"U0": {"shop": 0.02}}}
    site["entries"] = {
        "big": {"pilot": {"memory": "256GB"}},
        "free": {"limits": {"max_idle": 5}},
        "gpu": {"pilot": {"gpus": 1}},
        "paid": {"cluster": "shop"},
    }
    user.submit(48)
    daemon = daemons(site).start()

    def requested():
        return {name: n for name in site["entries"] if (n := daemon.entry(name)["requested"])}

    daemon.reaches("free", idle=5)
    daemon.cycles()
    assert requested() == {"free": 12}
    assert daemon.rows("SELECT DISTINCT entry FROM pilots") == [{"entry": "free"}]
    daemon.command("pause", "free")
    eventually(lambda: requested() == {"free": 5, "big": 7})

    user.remove_jobs()
    eventually(lambda: not daemon.entry("big")["total"] and not daemon.entry("free")["total"])


def test_a_large_job_gets_its_turn_among_small_ones_at_max_total(daemons, user, site):
    site["entries"]["north"]["limits"] = {"max_total": 1}
    daemon = daemons(site).start()
    user.submit(300, script="sleep $$([1+ProcId%4])")
    eventually(lambda: user.statuses().count(2) > 1, timeout=120, pause=1)
    user.submit(request_cpus=4, priority=10, script="echo large")
    eventually(
        lambda: "waits for 4 cores" in daemon.log and user.outputs() == ["large\n"], timeout=120, pause=1
    )
    assert user.statuses().count(1) > 200
    before = len(user.statuses())
    eventually(lambda: len(user.statuses()) < before - 4, timeout=120, pause=1)  # The small ones go on.
    assert len(daemon.rows("SELECT id FROM pilots")) == 1
