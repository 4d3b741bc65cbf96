"""The daemon, with default upkeep, at a Slurm site that has rules of its own."""

import re

import pytest

from tests.daemon import static
from tests.waiting import eventually

WAITING = {"arguments": ["--begin=now+1day"]}


@pytest.fixture
def broker(grid, daemons):
    """Makes a daemon whose entries, given by their `slurm` tables, each want `idle` pilots and no more."""

    def make(idle, executable="/bin/true", backend=None, **entries):
        common = {"backend": "site", "limits": {"max_idle": idle, "max_total": idle}}
        common["pilot"] = {"executable": executable, "walltime": "1h"}
        return daemons(
            {
                "backends": {"site": {"type": "slurm", **(backend or {})}},
                "entries": {name: {**common, "slurm": table} for name, table in entries.items()},
                "demand": [static("astro", name, idle) for name in entries],
            }
        )

    return make


def submit_filter(grid, body):
    script = f"function slurm_job_submit(job, partitions, uid)\n{body}\nreturn slurm.SUCCESS\nend\n"
    script += "function slurm_job_modify(job, record, partitions, uid) return slurm.SUCCESS end\n"
    grid.slurm_rule("JobSubmitPlugins=lua", files={"job_submit.lua": script})


def other_job(grid):
    return grid.run("sbatch", "--parsable", "--hold", "--wrap=true", user="pilot").strip()


def why_says(daemon, entry, words):
    def check():
        assert words in "\n".join(
            each["text"] for each in daemon.api("GET", f"/entries/{entry}/why")["findings"]
        )

    eventually(check)


def submitted(daemon):
    return len(daemon.rows("select id from pilots"))


def outcomes(daemon):
    return {row["outcome"] for row in daemon.rows("select outcome from pilots where outcome is not null")}


def test_the_room_under_an_accounts_submit_limit_is_used(grid, broker):
    grid.account_rule("MaxSubmitJobs=20")
    for _ in range(2):
        other_job(grid)
    daemon = broker(20, north=WAITING).start()
    daemon.reaches("north", idle=18)
    why_says(daemon, "north", "AssocMaxSubmitJobLimit")
    assert len(grid.squeue(daemon.name)) == 18


def test_a_filters_rejection_is_quoted_and_leaves_the_room_to_another_entry(grid, broker):
    submit_filter(
        grid, 'if job.partition == "a" then slurm.log_user("a is for staff") return slurm.ERROR end'
    )
    entries = {"north": {"partition": "a", **WAITING}, "south": {"partition": "b", **WAITING}}
    daemon = broker(6, backend={"limits": {"max_total": 6}}, **entries).start()
    daemon.reaches("south", idle=6)
    why_says(daemon, "north", "a is for staff")
    assert len(grid.squeue(daemon.name)) == 6
    assert "in doubt" not in daemon.log


def test_a_cluster_is_filled_to_its_max_job_count_without_doubt(grid, broker):
    grid.slurm_rule("MaxJobCount=5")
    grid.restart_slurm_empty()  # Jobs that have ended count too.
    daemon = broker(8, north=WAITING).start()
    why_says(daemon, "north", "MaxJobCount")
    eventually(lambda: "backing off" in daemon.log)
    queued = len(grid.squeue(daemon.name))
    assert queued in (4, 5)  # Slurm 24.11 stops one short of the limit.
    daemon.reaches("north", idle=queued)
    assert "in doubt" not in daemon.log


def test_failing_pilots_back_off_at_a_cluster_without_accounting(grid, broker):
    grid.slurm_rule("AccountingStorageType=")
    daemon = broker(4, executable="/bin/false", north={}).start()
    why_says(daemon, "north", "pilots fail (exit status 1)")
    assert "backing off" in daemon.log
    eventually(lambda: outcomes(daemon) == {"failed"})


def test_pilots_that_a_failing_prolog_cancels_back_off(grid, broker):
    grid.slurm_rule("PrologSlurmctld=/usr/bin/false")
    daemon = broker(4, north={}).start()
    eventually(lambda: daemon.log.count("backing off") >= 2)
    assert submitted(daemon) <= 12
    why_says(daemon, "north", "CANCELLED")


def test_a_job_that_got_a_pilots_id_after_a_restart_outlives_the_pilots_removal(grid, broker):
    grid.restart_slurm_empty()
    daemon = broker(1, north=WAITING)
    daemon.config["broker"]["interval"] = "1h"
    daemon.start()
    [pilot] = eventually(lambda: grid.squeue(daemon.name))
    daemon.reaches("north", idle=1)
    grid.restart_slurm_empty()
    assert other_job(grid) == pilot["id"]
    removal = daemon.command("remove", "north")
    assert removal.returncode == 0, removal.stderr
    assert "removing" in daemon.log
    assert grid.run("squeue", "--noheader", "--format=%T", f"--jobs={pilot['id']}") == "PENDING\n"


def test_a_named_cluster_is_checked_and_served(grid, broker):
    daemon = broker(2, backend={"cluster": "grid"}, north={})
    daemon.config["entries"]["north"]["pilot"]["walltime"] = "3d"
    daemon.write()
    check = daemon.command("check", "--live")
    assert re.findall("FAILED.*: (.*)", check.stdout) == ["3d is more than the MaxTime of partition a, 2d"]
    daemon.config["entries"]["north"]["pilot"]["walltime"] = "2d"
    daemon.start()
    eventually(lambda: outcomes(daemon) == {"completed"})


def test_pilots_whose_names_a_filter_rewrites_are_counted_and_removed(grid, broker):
    submit_filter(grid, 'job.name = "guest-" .. job.name')
    daemon = broker(3, backend={"settle": "1s"}, north=WAITING).start()
    why_says(daemon, "north", "BeginTime")
    assert [job["name"][:6] for job in grid.squeue(daemon.name)] == ["guest-"] * 3
    assert daemon.command("drain", "north").returncode == 0
    eventually(lambda: not grid.squeue(daemon.name))
    assert submitted(daemon) == 3


def test_a_drained_partition_is_quoted_and_filled_when_it_reopens(grid, broker):
    grid.slurm_rule("PartitionName=b Nodes=grid State=DRAIN")
    daemon = broker(5, north={"partition": "b", **WAITING}).start()
    why_says(daemon, "north", "Required partition not available")
    grid.run("scontrol", "update", "PartitionName=b", "State=UP")
    daemon.reaches("north", idle=5)


def test_a_site_that_disables_arrays_under_the_daemon_still_gets_its_pilots(grid, broker):
    daemon = broker(5, north=WAITING)
    demand, daemon.config["demand"] = daemon.config["demand"], []
    daemon.start()
    grid.slurm_rule("MaxArraySize=0")
    daemon.config["demand"] = demand
    daemon.reload()
    eventually(lambda: len(grid.squeue(daemon.name)) == 5)
    assert "backing off" not in daemon.log


def test_pilots_that_a_filter_holds_are_not_replaced_without_end(grid, broker):
    submit_filter(grid, "job.priority = 0")
    daemon = broker(4, north={})
    daemon.config["entries"]["north"]["limits"]["max_total"] = 100
    daemon.start()
    why_says(daemon, "north", "pilots are held: JobHeld")
    daemon.cycles()
    assert len(grid.squeue(daemon.name)) == 4


def test_pilots_that_a_nodes_prolog_fails_back_off(grid, broker):
    grid.slurm_rule("Prolog=/usr/bin/false")
    daemon = broker(4, north={}).start()
    eventually(lambda: "backing off" in daemon.log)
    assert submitted(daemon) <= 12
