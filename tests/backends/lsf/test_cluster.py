"""What is particular to LSF, on the stand-ins."""

import json
import subprocess
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from broker.backends import BackendError, InDoubt, Outcome, Refused, State
from broker.backends.cluster.tags import Tags
from broker.backends.lsf import LsfBackend, LsfOptions, LsfSettings, bjobs
from tests.backends.commands import wrap
from tests.backends.contract import Driver, Site
from tests.waiting import eventually

WAIT = "Cannot connect to LSF. Please wait ..."


@pytest.fixture
async def drivers(lsf, scratch, broker_name):
    made = []

    def make(**settings):
        site = Site(LsfBackend, LsfSettings(type="lsf", **settings), LsfOptions(), LsfOptions(queue="parked"))
        made.append(Driver(site, broker_name, scratch / "state"))
        return made[-1]

    yield make
    for driver in made:
        await driver.backend.close()


@pytest.fixture
def driver(drivers):
    return drivers()


async def test_states_have_their_meaning_and_a_strange_one_is_unknown(driver, lsf):
    meanings = {
        "WAIT": State.IDLE,
        "UNKWN": State.RUNNING,
        "SSUSP": State.HELD,
        "NEW": State.UNKNOWN,
        "ZOMBI": None,
    }
    pilots = await driver.submit(driver.unstarted(len(meanings)))
    for pilot, state in zip(pilots, meanings, strict=True):
        lsf.change(pilot, stat=state)
    listed = {seen.native_state: seen.state for seen in (await driver.list()).values()}
    assert {state: listed.get(state) for state in meanings} == meanings
    assert driver.backend.max_batch == 500


async def test_a_kill_by_the_owner_is_told_from_one_by_the_site(driver, lsf):
    pilots = await driver.submit(driver.unstarted(2))
    lsf.change(pilots[0], stat="EXIT", exit_reason="TERM_OWNER: job killed by owner")
    lsf.change(pilots[1], stat="EXIT", exit_reason="TERM_ADMIN: job killed by root or LSF administrator")
    endings = [(ending.outcome, ending.by_operator) for ending in await driver.endings(pilots)]
    assert endings == [(Outcome.REMOVED, True), (Outcome.REMOVED, False)]


async def test_a_pilot_that_reaches_its_wall_time_has_timed_out_and_so_on(driver, lsf):
    reasons = {
        "TERM_RUNLIMIT: job killed after reaching LSF run time limit": Outcome.TIMED_OUT,
        "job killed after reaching LSF memory usage limit": Outcome.OUT_OF_MEMORY,
        "TERM_PREEMPT: job killed after preemption": Outcome.PREEMPTED,
        "": Outcome.FAILED,
    }
    pilots = await driver.submit(driver.unstarted(len(reasons)))
    for pilot, reason in zip(pilots, reasons, strict=True):
        lsf.change(pilot, stat="EXIT", exit_reason=reason, exit_code=140)
    assert [ending.outcome for ending in await driver.endings(pilots)] == list(reasons.values())
    assert await driver.backend.outcomes([replace(pilots[0], job_id="5[1]")]) == {}


async def test_a_pilot_that_starts_between_the_listing_and_its_removal_keeps_running(driver, lsf):
    starter, other = await driver.submit(driver.unstarted(2))
    await driver.reach([starter, other], State.IDLE)
    lsf.change(starter, stat="RUN")
    await driver.backend.remove([starter, other], spare_started=True)
    assert list(await driver.list()) == [starter.job_id]


@pytest.mark.parametrize(
    "script",
    [
        f'echo "{WAIT}"; echo "{WAIT}"; real "$@"',
        r"""real "$@" | sed 's/\[[0-9]*\]"/"/'""",  # The index is not in the name.
        'real "$@" | sed s/JOBINDEX/OTHER/',
    ],
)
async def test_other_sites_spellings_of_a_listing_give_the_same_pilots(driver, lsf, script):
    pilots = await driver.submit(driver.unstarted(2))
    wrap(lsf.bin, "bjobs", script)
    assert list(await driver.list()) == [pilot.job_id for pilot in pilots]


@pytest.mark.parametrize(
    "script",
    [
        "true",
        "exit 255",
        f'echo "{WAIT}"; sleep 600',
        'real "$@" | head -n -3',
        'real "$@" | grep -v JOBID',
        """real "$@" | sed 's/"JOBS": 2/"JOBS": 3/'""",
    ],
)
async def test_what_is_not_a_whole_answer_is_never_an_empty_queue(drivers, driver, lsf, script):
    await driver.submit(driver.unstarted(2))
    wrap(lsf.bin, "bjobs", script)
    with pytest.raises(BackendError, match="bjobs"):
        await drivers(timeout="2s").list()


@pytest.mark.parametrize(
    "script",
    [
        'real "$@" >/dev/null; exit 255',
        'real "$@"; real "$@"',
        'real "$@" >/dev/null; echo "End of file. Job not submitted." >&2; exit 255',
        'real "$@" >/dev/null; echo "Failed in an LSF library call: x. Job not submitted." >&2; exit 255',
        'real "$@" >/dev/null; echo "Connection to login closed by remote host." >&2; exit 255',
    ],
)
async def test_an_answer_that_settles_nothing_leaves_the_batch_in_doubt(driver, lsf, script):
    wrap(lsf.bin, "bsub", script)
    batch = driver.unstarted(1)
    assert isinstance(await driver.backend.submit(batch), InDoubt)
    assert {seen.batch for seen in (await driver.list()).values()} == {batch.id}


async def test_a_refusal_has_lsfs_words_and_diagnosis_foresees_it(driver):
    batch = driver.batch(options=LsfOptions(queue="nowhere"))
    answer = await driver.backend.submit(batch)
    assert isinstance(answer, Refused)
    assert "nowhere: No such queue" in answer.reason
    assert [each.subject for each in await driver.backend.diagnose([batch]) if each.problem] == [
        "queue nowhere"
    ]


@pytest.mark.parametrize(
    ("words", "status"), [("Project astro has no hours left. Job not submitted.", 255), ("Use -P.", 1)]
)
async def test_a_complaint_in_the_sites_own_words_is_a_refusal(driver, lsf, words, status):
    wrap(lsf.bin, "bsub", f"echo 'All connections are logged'; echo '{words}' >&2; exit {status}")
    answer = await driver.backend.submit(driver.unstarted(2))
    assert isinstance(answer, Refused)
    assert words in answer.reason


async def test_a_full_queue_refuses_and_bsub_does_not_try_again(driver):
    answer = await driver.backend.submit(driver.unstarted(401))
    assert isinstance(answer, Refused)
    assert "Pending job threshold reached" in answer.reason


@pytest.mark.parametrize(
    ("options", "hours", "too_long"),
    [
        ({"queue": "normal"}, 12, False),
        ({"queue": "normal"}, 13, True),
        ({"queue": "normal parked"}, 13, False),
        ({"queue": "parked", "arguments": ("-q", "normal", "-W", "13:00")}, 1, True),
    ],
)
async def test_diagnosis_compares_wall_time_with_the_run_limit(driver, options, hours, too_long):
    batch = driver.batch(options=LsfOptions(**options))
    batch = replace(batch, pilot=batch.pilot.model_copy(update={"walltime": hours * 3600.0}))
    problems = [each.problem for each in await driver.backend.diagnose([batch]) if each.problem]
    assert problems == ["13h is more than its RUNLIMIT, 12h"] * too_long


async def test_a_job_that_got_a_pilots_id_is_neither_resumed_nor_killed(driver, lsf):
    [pilot] = await driver.submit(driver.batch(held=True))
    await driver.list()
    lsf.change(pilot, job_name="analysis[1]")
    await driver.backend.release([pilot])
    await driver.backend.remove([pilot], spare_started=False, force=True)
    assert lsf.jobs[pilot.job_id]["stat"] == "PSUSP"


async def test_an_argument_cannot_pass_for_a_directive(driver, lsf):
    await driver.submit(driver.batch(arguments=["\n#BSUB -J other\n"], held=True))
    assert not any("#BSUB" in job["script"] for job in lsf.jobs.values())


async def test_a_pilot_runs_over_ssh(sshd, as_pilot, lsf, drivers):
    sshd.login(f"echo 'Welcome {{to}} the cluster'; PATH={lsf.bin}:$PATH")
    driver = drivers(ssh=sshd.ssh)
    [(pilot, logs)] = (await driver.run(driver.batch('echo "$PILOT_JOB_ID"'))).items()
    assert logs.stdout == f"{pilot.job_id}\n"
    assert "span[hosts=1]" in lsf.jobs[pilot.job_id]["arguments"]
    await driver.backend.clean_up([pilot.batch])
    assert list((sshd.home / ".pilot-broker").iterdir()) == []
    assert await driver.backend.logs(pilot) == logs


@pytest.mark.parametrize(
    ("script", "answer"),
    [
        ("echo sudo: a password is required >&2; exit 1", Refused),
        ("echo broker is not in the sudoers file. >&2; exit 1", Refused),
        ('echo sudo: unable to resolve host login >&2; real "$@" >/dev/null; exit 255', InDoubt),
    ],
)
async def test_a_denial_by_sudo_is_a_refusal_and_its_warning_is_not(driver, lsf, script, answer):
    wrap(lsf.bin, "bsub", script)
    assert isinstance(await driver.backend.submit(driver.unstarted(2)), answer)


async def test_sudo_user_owns_the_jobs_and_files_and_a_hung_command_is_ended(grid, lsf, drivers, scratch):
    """The real sudo, whose secure_path does not have the stand-ins."""
    (lsf.bin / "sudo").write_text(
        '#!/bin/sh\nshift 3\nexec /usr/bin/sudo -E -u pilot env "PATH=$PATH" "$@"\n'
    )
    (lsf.bin / "sudo").chmod(0o755)
    driver = drivers(sudo_user="pilot", work_dir=str(scratch / "work"))
    [(pilot, logs)] = (await driver.run(driver.batch("id -un"))).items()
    assert logs.stdout == "pilot\n"
    assert (scratch / "work" / pilot.batch).owner() == "pilot"

    wrap(lsf.bin, "bjobs", f"echo $$ >{scratch}/pid; exec sleep 600")
    with pytest.raises(BackendError, match="no answer within 3s"):
        await drivers(sudo_user="pilot", timeout="3s").list()
    state = ["ps", "-o", "stat=", "-p", (scratch / "pid").read_text().strip()]
    eventually(lambda: subprocess.run(state, capture_output=True).stdout[:1] in (b"", b"Z"))


def test_a_record_as_lsf_prints_it_is_read():
    record = {
        "JOBID": "22005[3]",
        "JOB_NAME": "site..e..s..c....0123456789abcdef",
        "STAT": "DONE",
        "EXIT_CODE": "",
        "EXEC_HOST": "exec-host:exec-host",
        "START_TIME": "Dec 28 19:56",
        "FINISH_TIME": "Dec 28 19:56 L",
        "RUN_TIME": "00:00:01",
        "CPU_USED": "3.5 second(s)",
        "COMMAND": "ls -l",
    }
    found = bjobs.records(f"{WAIT}\n" + json.dumps({"COMMAND": "bjobs", "JOBS": 1, "RECORDS": [record]}), "")
    [job] = bjobs.ours(found, Tags("site", "c", escaped=True))
    ending = job.ending(now=datetime(2027, 1, 8, tzinfo=UTC).timestamp())
    started = datetime(2026, 12, 28, 19, 56, tzinfo=UTC).timestamp()
    assert (job.job_id, ending.outcome, ending.node) == ("22005[3]", Outcome.COMPLETED, "exec-host")
    assert (ending.started, ending.ended, ending.cpu_time) == (started, started + 1, 3.5)
    assert bjobs.read_time("Dec 28 19:56:07 2026", started + 1e8) == started + 7
