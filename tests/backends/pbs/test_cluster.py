"""What is particular to PBS, on the stand-ins."""

import itertools
import os
import signal
import subprocess
import time
from dataclasses import replace
from unittest.mock import Mock

import pytest

from broker.backends import BackendError, InDoubt, Outcome, Refused, State
from broker.backends.pbs import PbsOptions
from broker.config.tables import PilotSettings
from tests.backends.commands import wrap
from tests.backends.contract import Driver
from tests.backends.pbs.conftest import site_with
from tests.waiting import eventually

ARRAY = "0[].pbs.example.org"
SHRINKING = PbsOptions(queue="parked", resources={"min_walltime": "01:00:00"})


async def states(driver):
    return [seen.state for seen in (await driver.list()).values()]


async def test_states_have_their_meaning_and_only_a_pilot_on_a_node_has_a_start(driver, pbs):
    meanings = {"Q": State.IDLE, "R": State.RUNNING, "S": State.HELD, "E": State.LEAVING, "?": State.UNKNOWN}
    pilots = await driver.submit(driver.unstarted(len(meanings)))
    pbs.change(ARRAY, job_state="B", stime=1e9, comment="Job Array Began at Sun Sep 09 at 01:46")
    for pilot, state in zip(pilots, meanings, strict=True):
        pbs.change(pilot.job_id, job_state=state)
    listed = (await driver.list()).values()
    assert {seen.native_state: seen.state for seen in listed} == meanings
    assert [seen.started for seen in listed] == [None, 1e9, 1e9, 1e9, None]
    assert {seen.reason for seen in listed} == {""}
    assert driver.backend.max_batch == 500


async def test_the_pilots_of_a_held_array_are_held_and_are_released_only_all_together(driver, pbs):
    pilots = await driver.submit(driver.unstarted(3))
    pbs.change(ARRAY, job_state="H", Hold_Types="s", comment="job held, too many failed attempts to run")
    assert await states(driver) == [State.HELD] * 3
    assert "too many failed attempts" in driver.view[pilots[0].job_id].reason
    with pytest.raises(BackendError, match="only an operator of PBS"):
        await driver.backend.release(pilots)
    pbs.change(ARRAY, Hold_Types="u")
    with pytest.raises(BackendError, match="only as a whole"):
        await driver.backend.release(pilots[:2])
    assert await states(driver) == [State.HELD] * 3
    await driver.backend.release(pilots)
    assert await states(driver) == [State.IDLE] * 3


async def test_a_pilot_that_starts_between_the_look_and_the_removal_is_spared(driver, pbs, scratch):
    batch = replace(driver.batch(f"touch {scratch}/ran; exec sleep 600", 3), options=driver.site.waiting)
    pilots = await driver.submit(batch)
    start = f"qrun '{pilots[1].job_id}'; until [ -e {scratch}/ran ]; do sleep 0.05; done"
    wrap(pbs.bin, "mkdir", f'{start}; real "$@"')
    await driver.backend.remove(pilots, spare_started=True)
    assert {key: seen.state for key, seen in (await driver.list()).items()} == {
        pilots[1].job_id: State.RUNNING
    }
    await driver.close()


async def test_a_pilot_whose_removal_was_cut_short_never_runs_and_counts_as_removed(driver, pbs, scratch):
    [pilot] = await driver.submit(replace(driver.batch(f"touch {scratch}/ran"), options=driver.site.waiting))
    wrap(pbs.bin, "qdel", "exit 255")
    with pytest.raises(BackendError, match="status 255"):
        await driver.backend.remove([pilot], spare_started=True)
    pbs.run("qrun", pilot.job_id)
    [ending] = await driver.endings([pilot])
    assert (ending.outcome, ending.started) == (Outcome.REMOVED, None)
    assert not (scratch / "ran").exists()


async def test_a_pilot_that_pbs_has_requeued_waits_and_is_removed_like_any_other(driver, pbs, scratch):
    batch = replace(driver.batch(f"touch {scratch}/ran; exec sleep 600", 2), options=driver.site.waiting)
    requeued, other = await driver.submit(batch)
    pbs.run("qrun", requeued.job_id)
    eventually((scratch / "ran").exists)
    with pbs.server() as server:
        os.killpg(server.jobs[requeued.job_id]["_pid"], signal.SIGKILL)
        server.jobs[requeued.job_id] = {"job_state": "Q"}
    await driver.backend.remove([requeued], spare_started=True)
    assert list(await driver.list()) == [other.job_id]


async def test_a_moved_pilot_is_removed_only_if_that_was_meant_and_it_has_not_started(driver, pbs, scratch):
    [waiting] = await driver.submit(driver.unstarted(1))
    [started] = await driver.submit(driver.batch(f"touch {scratch}/ran; exec sleep 600"))
    eventually((scratch / "ran").exists)
    for pilot in (waiting, started):
        pbs.change(pilot.job_id, job_state="M", substate="94")
    await driver.backend.remove([waiting, started], spare_started=True)
    assert list(await driver.list()) == [waiting.job_id, started.job_id]
    await driver.backend.remove([replace(p, at_site=True) for p in (waiting, started)], spare_started=True)
    assert list(await driver.list()) == [started.job_id]
    pbs.change(started.job_id, job_state="R")
    await driver.close()


async def test_nothing_is_removed_where_no_mark_can_be_made(driver, pbs):
    pilots = await driver.submit(driver.unstarted(2))
    wrap(pbs.bin, "mkdir", "echo 'mkdir: Disk quota exceeded' >&2; exit 1")
    with pytest.raises(BackendError, match="quota exceeded"):
        await driver.backend.remove(pilots, spare_started=True)
    assert await states(driver) == [State.IDLE] * 2


async def test_qdel_gets_one_job_or_range_at_a_time_and_one_failure_stops_no_other(driver, pbs):
    pilots = await driver.submit(driver.unstarted(6)) + await driver.submit(driver.unstarted(1))
    failure = "echo 'qdel: Server could not connect to MOM' >&2; exit 222"
    calls = wrap(pbs.bin, "qdel", f'case $3 in 1.*) {failure};; esac; real "$@"')
    with pytest.raises(BackendError, match="MOM"):
        await driver.backend.remove(pilots[:3] + pilots[4:5] + pilots[6:], spare_started=False, force=True)
    assert calls() == [f"-W force {each}.pbs.example.org" for each in ("1", "0[1-3]", "0[5]")]
    assert list(await driver.list()) == [pilots[index].job_id for index in (3, 5, 6)]


async def test_a_job_that_went_just_before_its_qdel_is_no_error_and_hides_none(driver, pbs):
    pilots = [pilot for _ in range(4) for pilot in await driver.submit(driver.unstarted(1))]
    wrap(
        pbs.bin,
        "qdel",
        'case $1 in 3.*) echo "qdel: Unauthorized Request" >&2; exit 159;; esac; real $1; real $1',
    )
    await driver.backend.remove(pilots[:2], spare_started=True)
    with pytest.raises(BackendError, match="Unauthorized"):
        await driver.backend.remove(pilots[2:], spare_started=True)
    assert list(await driver.list()) == [pilots[3].job_id]


async def test_another_accounts_job_with_our_tags_is_never_listed_or_touched(driver, pbs):
    batch = driver.unstarted(1)
    [ours] = await driver.submit(batch)
    theirs = pbs.run("qsub", "-N", driver.backend.tags.write(batch), "-q", "parked", STANDIN_USER="other")
    assert list(await driver.list()) == [ours.job_id]
    await driver.backend.remove([replace(ours, job_id=theirs)], spare_started=False)
    with pbs.server() as server:
        assert server.jobs[theirs]["job_state"] == "Q"


async def test_pilots_that_a_hook_has_renamed_are_still_found(driver, pbs):
    await driver.submit(driver.unstarted(2))
    pbs.change(ARRAY, Job_Name="site_job")
    assert await states(driver) == [State.IDLE] * 2


@pytest.mark.parametrize("new_json", [False, True])
async def test_what_other_jobs_of_the_account_do_to_the_json_harms_no_listing(driver, pbs, new_json):
    [pilot] = await driver.submit(driver.unstarted(1))
    with pbs.server() as server:
        server.state["new_json"] = new_json
        server.settings["default_qsub_arguments"] = "-V"
    odd = {"A": "nan", "B": "007", "C": ".5", "D": '"a', "E": "C:\\dir\\", "job_state": "F", "G": "x\n}\n"}
    pbs.run("qsub", "-N", "inf", "-q", "parked", **odd)
    pbs.change(pilot.job_id, comment='Not Running: "big" is down')
    [seen] = (await driver.list()).values()
    assert (seen.state, seen.reason) == (State.IDLE, 'Not Running: "big" is down')
    assert seen.submitted == pytest.approx(time.time(), abs=600)


@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("qselect", "echo 'qselect: cannot connect to server pbs (errno=0)' >&2"),
        ("qselect", "exit 255"),
        ("id", "echo pilot@example.org"),
        ("qstat", "real -B >/dev/null; echo 'qstat: End of File' >&2; real \"$@\""),
        ("qstat", 'real "$@" | head -n 30'),
        ("qstat", "real -f -F json -t -E 99.pbs"),
        ("qstat", 'real "$@" | sed \'/^        "0.[12]/,/^        }/d\''),
        ("qstat", 'real "$@" | grep -v job_state'),
        ("qstat", 'real "$@" | tr -d "\\n"'),
    ],
)
async def test_a_listing_that_may_be_incomplete_is_an_error(driver, pbs, name, script):
    await driver.submit(driver.unstarted(2))
    wrap(pbs.bin, name, script)
    with pytest.raises(BackendError, match=name):
        await Driver(driver.site, driver.backend.broker_name, driver.state_dir).list()


async def test_a_server_that_is_down_refuses_and_is_no_empty_queue(driver, pbs):
    pilots = await driver.submit(driver.unstarted(1))
    with pbs.server() as server:
        server.state["up"] = False
    for call in (driver.list(), driver.backend.outcomes(pilots)):
        with pytest.raises(BackendError, match="cannot connect"):
            await call
    assert isinstance(await driver.backend.submit(driver.batch()), Refused)


async def test_a_job_that_is_forgotten_during_the_listing_has_gone(driver, pbs):
    pbs.configure(job_history_enable="False")
    [gone], [kept] = [await driver.submit(driver.unstarted(1)) for _ in range(2)]
    wrap(pbs.bin, "qstat", f'qdel {gone.job_id}; real "$@"')
    assert list(await driver.list()) == [kept.job_id]


async def test_pilots_that_were_moved_to_another_server_count_until_it_reports_their_end(driver, pbs):
    await driver.submit(driver.unstarted(2))
    pbs.change(ARRAY, job_state="M", substate="94")
    assert [(seen.state, seen.at_site) for seen in (await driver.list()).values()] == [(State.IDLE, True)] * 2
    pbs.change(ARRAY, substate="92")
    calls = wrap(pbs.bin, "qstat", 'real "$@"')
    assert await driver.list() == await driver.list() == {}
    assert len(calls()) == 1


async def test_pilots_are_routed_to_another_server_singly_and_not_if_that_would_hide_them(driver, pbs):
    pbs.configure("away", route_destinations="workq@other")
    pilots = await driver.submit(driver.batch(count=2, options=PbsOptions(queue="away")))
    assert [pilot.job_id for pilot in pilots] == ["0.pbs.example.org", "1.pbs.example.org"]
    pbs.configure(job_history_enable="False")
    await driver.list()
    answer = await driver.backend.submit(driver.batch(options=PbsOptions(queue="away")))
    assert isinstance(answer, Refused) and "routes to workq@other" in answer.reason


@pytest.mark.parametrize(
    ("count", "options", "reason"),
    [
        (1, {"queue": "nope"}, "status 170: qsub: Unknown queue"),
        (1, {"queue": "closed"}, "not enabled"),
        (1, {"chunk": {"nfpgas": 1}}, "Unknown resource: nfpgas"),
        (1, {"queue": "parked", "resources": {"walltime": "02:00:00"}}, "violates queue"),
        (4, {"queue": "parked"}, "per-user limit"),
        (501, {}, "exceeds server or queue size limit"),
    ],
)
async def test_a_refusal_is_quoted_whatever_its_exit_status(driver, pbs, count, options, reason):
    pbs.configure("closed", enabled="False")
    pbs.configure("parked", max_queued=["[u:PBS_GENERIC=3]"], resources_max__walltime="01:00:00")
    answer = await driver.backend.submit(driver.batch(count=count, options=PbsOptions(**options)))
    assert isinstance(answer, Refused) and reason in answer.reason and answer.taken is None


@pytest.mark.parametrize(
    "script",
    [
        "echo 'qsub: End of File' >&2; exit 183",
        "echo 'qsub: Error (104) submitting job' >&2; exit 104",
        "echo 'qsub: note: your project is low on hours' >&2; exit 255",
        "exit 0",
    ],
)
async def test_a_batch_whose_reply_is_lost_is_in_doubt_and_then_listed(driver, pbs, script):
    wrap(pbs.bin, "qsub", f'real "$@" >/dev/null; {script}')
    batch = driver.unstarted(2)
    assert isinstance(await driver.backend.submit(batch), InDoubt)
    assert [seen.batch for seen in (await driver.list()).values()] == [batch.id] * 2


async def test_pilots_that_shrink_to_fit_go_one_by_one_until_the_queue_is_full(driver, pbs):
    pbs.configure("parked", max_queued=["[u:PBS_GENERIC=3]"])
    batch = driver.batch(count=5, options=SHRINKING, pilot=PilotSettings(walltime="24h"))
    answer = await driver.backend.submit(batch)
    assert isinstance(answer, Refused) and "per-user limit" in answer.reason
    assert list(answer.taken) == list(await driver.list()) == [f"{n}.pbs.example.org" for n in range(3)]


async def test_pilots_that_a_slow_server_had_no_time_for_are_not_held_against_it(driver, pbs, monkeypatch):
    half_timeouts = itertools.count(step=driver.backend.settings.timeout / 2)
    monkeypatch.setattr("broker.backends.cluster.backend.time", Mock(monotonic=half_timeouts.__next__))
    answer = await driver.backend.submit(driver.batch(count=3, options=SHRINKING))
    assert isinstance(answer, Refused) and answer.out_of_time
    assert list(answer.taken) == list(await driver.list()) == ["0.pbs.example.org"]


async def test_each_way_to_end_has_its_outcome(driver, pbs):
    ran = {"job_state": "X", "exec_host": "node7/0*2+node8/0", "stime": 1e9, "obittime": 1e9 + 60}
    late = {"resources_used__walltime": "01:00:09", "Resource_List__walltime": "01:00:00"}
    cases = [
        ({"Exit_status": "-29"}, Outcome.TIMED_OUT, None),
        ({"Exit_status": "271", **late}, Outcome.TIMED_OUT, 143),
        ({"Exit_status": "-27"}, Outcome.OUT_OF_MEMORY, None),
        ({"Exit_status": "-1"}, Outcome.FAILED, None),
        ({"Exit_status": "265"}, Outcome.FAILED, 137),
        ({"Exit_status": "0", "substate": "91", "comment": "terminated by root@pbs"}, Outcome.REMOVED, 0),
        ({"substate": "91", "comment": "terminated by Scheduler@pbs"}, Outcome.PREEMPTED, None),
    ]
    pilots = await driver.submit(driver.unstarted(len(cases)))
    with pbs.server() as server:
        common = server.jobs[ARRAY] | ran | {"resources_used.cput": "01:00:01"}
    for pilot, (attributes, _, _) in zip(pilots, cases, strict=True):
        pbs.change(pilot.job_id, **common | attributes)
    endings = await driver.endings(pilots)
    assert [(end.outcome, end.exit_code) for end in endings] == [case[1:] for case in cases]
    details = {(end.started, end.ended, end.node, end.cpu_time, end.by_operator) for end in endings}
    assert details == {(1e9, 1e9 + 60, "node7", 3601, False)}


async def test_a_subjob_that_never_ran_does_not_get_its_arrays_start_and_exit_status(driver, pbs):
    failed, deleted = await driver.submit(replace(driver.batch("exit 3", 2), options=driver.site.waiting))
    pbs.run("qrun", failed.job_id)
    pbs.run("qdel", deleted.job_id)
    first, second = await driver.endings([failed, deleted])
    assert (first.outcome, first.exit_code) == (Outcome.FAILED, 3)
    assert (second.outcome, second.started, second.exit_code) == (Outcome.REMOVED, None, None)


async def test_without_history_a_pilots_own_mark_says_how_it_ended(driver, pbs, scratch):
    pbs.configure(job_history_enable="False")
    script = f"case $PILOT_JOB_ID in *1]*) exit 0;; *2]*) echo broken >&2; exit 3;; esac; touch {scratch}/ran"
    pilots = await driver.submit(driver.batch(f"{script}; exec sleep 600", 3))
    good, bad = await driver.endings(pilots[:2])
    assert (good.outcome, bad.outcome, bad.exit_code) == (Outcome.COMPLETED, Outcome.FAILED, 3)
    assert bad.message == "broken"
    assert pilots[0].submitted - 2 <= good.started <= good.ended <= time.time()
    assert await driver.backend.outcomes(pilots[2:]) == {}
    eventually((scratch / "ran").exists)
    await driver.backend.remove(pilots[2:], spare_started=False)
    [stopped] = await driver.endings(pilots[2:])
    assert (stopped.outcome, stopped.exit_code) == (Outcome.REMOVED, None)
    withdrawn = await driver.submit(driver.unstarted(2))
    await driver.backend.remove(withdrawn, spare_started=True)
    *removed, first, second = await driver.endings(withdrawn + pilots[:2])
    assert ([end.outcome for end in removed], first, second) == ([Outcome.REMOVED] * 2, good, bad)


async def test_without_history_a_pilot_that_outlasts_its_wall_time_and_sigterm_has_timed_out(
    driver, pbs, scratch
):
    pbs.configure(job_history_enable="False")
    [pilot] = await driver.submit(driver.batch(f"trap '' TERM; touch {scratch}/ran; exec sleep 600"))
    eventually((scratch / "ran").exists)
    with pbs.server() as server:
        group = server.jobs[pilot.job_id]["_pid"]
    eventually(lambda: subprocess.run(["pgrep", "-g", str(group), "-fx", "sleep 99999999"]).returncode == 0)
    (pbs.bin / "spool" / f"{pilot.job_id}.ER").write_text(
        "=>> PBS: job killed: walltime 9 exceeded limit 5\n"
    )
    pbs.run("qdel", pilot.job_id)
    try:
        [ending] = await driver.endings([pilot])
    finally:
        os.killpg(group, signal.SIGKILL)
    assert (ending.outcome, ending.message) == (Outcome.TIMED_OUT, "walltime 9 exceeded limit 5")


async def test_a_server_that_exports_the_environment_gets_no_secret_of_the_daemon(driver, pbs, monkeypatch):
    pbs.configure(default_qsub_arguments="-V")
    for name, value in {"PGPASSWORD": "hunter2", "SLURM_JWT": "hunter2", "PBS_SERVER": "second"}.items():
        monkeypatch.setenv(name, value)
    [pilot] = await driver.submit(driver.unstarted(1))
    with pbs.server() as server:
        assert server.jobs[pilot.job_id]["Variable_List.PBS_SERVER"] == "second"
        assert "hunter2" not in str(server.jobs)


async def test_over_ssh_pilots_run_and_are_removed_behind_a_banner(sshd, as_pilot, pbs, scratch, broker_name):
    # The login node's PATH has no stand-ins, so this `ssh` adds them, and a banner.
    remote = f"echo Welcome to cluster 2; PATH={pbs.bin}:$PATH"
    each = f'''shift; case $word in "timeout "*) word='{remote}; '$word;; esac; set -- "$@" "$word"'''
    wrap(pbs.bin, "ssh", f'for word; do {each}; done; exec {pbs.bin}/ssh.real "$@"')
    driver = Driver(site_with(ssh=sshd.ssh, work_dir=str(scratch / "remote")), broker_name, scratch / "state")
    try:
        waiting = await driver.submit(driver.unstarted(2))
        [logs] = (await driver.run(driver.batch("echo $PILOT_JOB_ID"))).values()
        await driver.backend.remove(waiting, spare_started=True)
        assert (logs.stdout, await driver.list()) == ("1.pbs.example.org\n", {})
    finally:
        await driver.close()
