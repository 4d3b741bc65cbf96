"""A budget through the daemon, on the real Slurm's partition with billing weights."""

import json

from tests.accounting.reporting import report_json
from tests.daemon import static
from tests.waiting import eventually

COLUMNS = "JobID,Account,Cluster,State,Elapsed,Timelimit,AllocCPUS,AllocTRES,ReqTRES"
FIGURES = ("jobs", "elapsed_seconds", "cpu_seconds", "cost_reserved", "cost_used")


def test_a_budget_worth_ten_pilots_admits_more_only_as_they_give_back_also_across_a_kill(
    grid, daemons, scratch, broker_name
):
    script = scratch / "pilot.sh"
    script.write_text(f'#!/bin/sh\nuntil [ -e "{scratch}/end-$PILOT_JOB_ID" ]; do sleep 1; done\n')
    script.chmod(0o755)
    # One cpu and 4 GB are two billing units there, so a pilot reserves 2.
    entry = {
        "backend": "grid",
        "limits": {"max_idle": 30, "max_total": 30},
        "pilot": {"executable": str(script), "cpus": 1, "memory": "4GB", "walltime": "1h"},
        "slurm": {"partition": "a"},
    }
    daemon = daemons(
        {
            "broker": {"interval": "1s"},
            "backends": {"grid": {"type": "slurm", "work_dir": str(scratch / "work")}},
            "entries": {"e": entry},
            "pricing": {"tiers": {"U0": {"grid": 1}}},
            "clients": {"c": {"budget": {"amount": 20, "period": "total"}}},
            "demand": [static("c", "e", 30)],
        }
    ).start()

    def queue(state=None):
        return sorted(job["id"] for job in grid.squeue(broker_name) if state in (None, job["state"]))

    def settles_at(count):
        daemon.reaches("e", total=count)
        daemon.cycles()
        assert daemon.entry("e")["decisions"][0]["reason"]["code"] == "budget"
        assert len(queue()) == count
        return queue()

    first = settles_at(10)
    assert daemon.status()["budgets"][0]["used"] == 20
    daemon.kill()
    daemon.start()
    assert settles_at(10) == first

    eventually(lambda: len(queue("RUNNING")) >= 2)
    ending = queue("RUNNING")[:2]
    daemon.kill()
    for job_id in ending:
        (scratch / f"end-{job_id}").touch()
    eventually(lambda: len(queue()) == 8)
    daemon.start()
    # Two have given back all but the seconds that they ran, which leaves room for one.
    (new,) = set(settles_at(9)) - set(first)

    daemon.config["demand"] = []
    daemon.reload()
    eventually(lambda: "reloaded" in daemon.log)
    grid.run("scancel", *{job_id.partition("_")[0] for job_id in queue()})
    daemon.reaches("e", total=0)

    def agrees_with_sacct():
        jobs = ",".join({job_id.partition("_")[0] for job_id in (*first, new)})
        text = grid.run("sacct", "--array", "--parsable2", "--jobs", jobs, "--format", COLUMNS)
        (scratch / "sacct.txt").write_text(text)
        theirs = report_json("--config", daemon.config_file, "--sacct", scratch / "sacct.txt")
        ours = json.loads(daemon.command("report", "--json").stdout)
        assert [ours[name] for name in FIGURES] == [theirs[name] for name in FIGURES], text
        assert (ours["jobs"], ours["cost_reserved"]) == (11, 22)
        assert 0 < daemon.status()["budgets"][0]["used"] == ours["cost_used"]

    eventually(agrees_with_sacct, timeout=30, pause=1)
