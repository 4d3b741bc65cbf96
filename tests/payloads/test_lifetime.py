"""A glidein retires by the time that it was really granted, and takes only jobs that fit into it."""

import re
import subprocess
import time
from importlib import resources

import pytest

from broker.demand.pool import slot
from tests.waiting import eventually


def lifetime(user):
    """What its slot has left, in seconds: until it retires, and from then until it dies."""
    ad = eventually(user.slots_with_policy)[0]
    return ad["GLIDEIN_ToRetire"] - time.time(), ad["GLIDEIN_ToDie"] - ad["GLIDEIN_ToRetire"]


def grace(walltime):
    retires, dies = slot.lifetime(walltime)
    return pytest.approx(dies - retires, abs=10)


def test_the_script_and_the_broker_divide_a_wall_time_alike():
    part = (resources.files("broker.payloads") / "script" / "lifetime.sh").read_text()
    walltimes = [1, 25, 119, 120, 2999, 3000, 3001, 48 * 3600]
    calls = "".join(f"set_lifetime {each}; echo $glidein_retires $glidein_dies\n" for each in walltimes)
    lines = subprocess.check_output(["bash", "-c", part + calls], text=True).splitlines()
    assert [tuple(map(int, line.split())) for line in lines] == [slot.lifetime(each) for each in walltimes]


def test_it_leaves_before_its_wall_time_though_a_job_still_runs(node, user):
    user.submit(script="exec sleep 600")
    node.start(shape={"walltime": "25s"})
    ad = eventually(user.slots_with_policy)[0]
    assert ad["GLIDEIN_ToRetire"] < ad["GLIDEIN_ToDie"] < ad["DaemonStartTime"] + 25
    assert node.ending() == (0, "it reached its wall time")


def test_it_retires_by_the_end_that_its_site_publishes(node):
    (node.folder / "jobstart_secs").write_text(f"{int(time.time()) - 3600}\n")
    (node.folder / "wall_limit_secs").write_text("3620\n")
    node.start(shape={"walltime": "48h"}, setup=[f"JOBFEATURES={node.folder}"])
    assert node.ending() == (0, "it retired ahead of its wall time")


@pytest.mark.parametrize("setup", ["true", "unset SLURM_JOB_END_TIME"], ids=["variable", "squeue"])
def test_it_goes_by_slurms_limit_also_when_that_changes(grid, node, user, broker_name, setup):
    script = node.write_script(shape={"walltime": "48h", "memory": 100}, setup=[setup], interval=1)
    options = ("--parsable", "--array=0", "--time=60", f"--job-name={broker_name}", f"--chdir={node.folder}")
    job = grid.run("sbatch", *options, script, user="pilot").strip()
    assert lifetime(user) == (pytest.approx(0.8 * 3600, abs=90), grace(3600))
    if setup == "true":
        grid.run("scontrol", "update", f"JobId={job}", "TimeLimit=600")
        eventually(lambda: lifetime(user)[1] == grace(36000))


def test_a_job_that_states_its_run_time_starts_only_if_it_can_finish(node, user):
    for name, hour in {"MaxRuntime": 3600, "MaxWallTimeMins": 60, "AllowedExecuteDuration": 3600}.items():
        user.submit(script="echo short", **{f"MY.{name}": hour // 2})
        user.submit(script="echo long", **{f"MY.{name}": hour})  # Next in line for the same claim.
    user.submit(script="echo long", allowed_job_duration=3600)
    user.submit(script="echo unknown", **{"MY.MaxRuntime": '"a while"'})
    node.start(shape={"walltime": "1h"})
    eventually(lambda: len(user.outputs()) == 4)
    assert sorted(user.outputs()) == ["short\n"] * 3 + ["unknown\n"]
    eventually(lambda: user.statuses() == [1] * 4)
    assert node.work().failed == 0


def test_under_htcondor_it_goes_by_the_duration_that_its_job_is_allowed(grid, node, user):
    script = node.write_script(shape={"walltime": "48h", "memory": 100})
    keys = {"executable": script, "transfer_input_files": node.token, "allowed_execute_duration": 3600}
    description = user.description(**keys).replace(
        "TARGET.GLIDEIN_Factory == MY.ForBroker", "IS_GLIDEIN =!= true"
    )
    grid.run("condor_submit", "-", user="pilot", input=description)
    assert lifetime(user) == (pytest.approx(0.8 * 3600, abs=90), grace(3600))


def test_a_slot_that_joins_before_it_has_its_times_does_not_wait_for_the_next_update(node, user):
    """As on a busy node, the cron job that brings them is late: here until the slot has been listed."""
    (node.folder / "cat").write_text(
        f'#!/bin/sh\nwhile grep -qsx $$ cron_job.pid && ! grep -q "joined the pool" {node.folder}/stdout\n'
        'do sleep 3; done\nexec /bin/cat "$@"\n'
    )
    (node.folder / "cat").chmod(0o755)
    user.submit(script="echo ran")
    node.start(setup=[f"PATH={node.folder}:$PATH"], interval=60)
    eventually(lambda: user.outputs() == ["ran\n"])


@pytest.mark.parametrize(
    ("shown", "left"),
    [
        pytest.param(
            "Resource_List.walltime = 08:09:00\n    stime = {ago}", 29340 - 600, id="from its start"
        ),
        pytest.param("Resource_List.walltime = 01:00:00", 3600, id="no start"),
        pytest.param("Resource_List.walltime = 00:05:00\n    stime = {ago}", 300, id="clocks differ"),
        pytest.param("Resource_List.walltime = 100:00:00\n    stime = {ago}", 172800, id="more than asked"),
        pytest.param("Resource_List.max_walltime = 01:00:00", 172800, id="no limit"),
    ],
)
def test_under_pbs_it_goes_by_the_wall_time_that_qstat_shows_also_when_that_changes(tmp_path, shown, left):
    (tmp_path / "shown").write_text(f"    {shown.format(ago=time.asctime(time.gmtime(1e9 - 600)))}\n")
    (tmp_path / "qstat").write_text('#!/bin/sh\n[ "$TZ $*" = "UTC0 -f 7[1].pbs" ] && cat shown\n')
    (tmp_path / "qstat").chmod(0o755)
    folder = resources.files("broker.payloads") / "script"
    helpers = re.findall(r"^(?:is_count|attribute|lower)\(\).*$", (folder / "base.sh").read_text(), re.M)
    script = [
        "glidein_never=9999999999 glidein_start=1000000000 glidein_walltime=172800 glidein_interval=1",
        'with_timeout() { "${@:2}" >output; }; run_and_watch() { with_timeout "$@"; }',
        *helpers,
        (folder / "lifetime.sh").read_text(),
        "read_granted_time; echo $((glidein_dies - glidein_start))",
        "echo '    Resource_List.walltime = 02:00:00' >shown; glidein_age=20000",
        "follow_batch_system; echo $((glidein_dies - glidein_start))",
    ]
    variables = {"PATH": "/usr/bin:/bin", "TZ": "XYZ-9", "PBS_JOBID": "7[1].pbs", "PBS_O_PATH": str(tmp_path)}
    printed = subprocess.check_output(["bash", "-c", "\n".join(script)], cwd=tmp_path, env=variables)
    assert list(map(int, printed.split())) == [slot.lifetime(left)[1], slot.lifetime(7200)[1]]
