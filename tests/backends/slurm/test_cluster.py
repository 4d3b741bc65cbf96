"""What is particular to Slurm, on the real one. A wrapper adds what this cluster would never say."""

import asyncio
import random
import shlex
from dataclasses import replace
from decimal import Decimal

import pytest

from broker.backends import Accepted, BackendError, Ending, InDoubt, Outcome, PilotRef, Refused, State
from broker.backends.slurm import SlurmOptions
from broker.config.tables import Credentials
from tests.waiting import eventually


def shaped(batch, **shape):
    return replace(batch, pilot=batch.pilot.model_copy(update=shape))


async def test_the_shape_arrives_and_the_operators_arguments_win(slurm, grid):
    driver = slurm()
    options = SlurmOptions(partition="b", arguments=("--begin=now+1day", "--time=7", "--comment", "%C:%M:%%"))
    batch = shaped(driver.batch(options=options), cpus=3, memory=300 * 2**20 + 1, walltime=3600.0)
    [pilot] = await driver.submit(batch)
    shown = grid.run("squeue", "--noheader", "--format=%P %c %m %l %k", f"--jobs={pilot.job_id}")
    assert shown.split() == ["b", "3", "301M", "7:00", "3:301:%"]


async def test_billing_is_listed_and_recorded_and_is_not_the_number_of_cpus(slurm):
    driver = slurm()
    [pilot] = await driver.submit(shaped(driver.batch(), cpus=2, memory=8 * 2**30))
    await driver.reach([pilot], State.RUNNING)
    assert (driver.view[pilot.job_id].billing, driver.view[pilot.job_id].node) == (Decimal(4), "grid")
    await driver.backend.remove([pilot], spare_started=False)
    [ending] = await driver.endings([pilot])
    assert (ending.billing, ending.node) == (Decimal(4), "grid")


async def test_the_operators_variables_change_nothing(slurm, monkeypatch):
    variables = {"SQUEUE_PARTITION": "b", "SQUEUE_NAMES": "x", "SBATCH_WAIT": "1", "SBATCH_ARRAY_INX": "1-9"}
    for name, value in (variables | {"SLURM_CLUSTERS": "elsewhere", "SLURM_TIME_FORMAT": "relative"}).items():
        monkeypatch.setenv(name, value)
    driver = slurm()
    [pilot] = await driver.submit(driver.unstarted(1))
    assert list(await driver.list()) == [pilot.job_id]
    assert driver.view[pilot.job_id].submitted == pytest.approx(pilot.submitted, abs=60)


async def test_an_array_stays_exact_through_any_holds_releases_and_removals(slurm, grid, fault):
    driver, rng = slurm(), random.Random(3)
    pilots = await driver.submit(driver.unstarted(120))
    expected = dict.fromkeys(pilots, State.IDLE)
    while expected:
        some = rng.sample(list(expected), min(len(expected), 40))
        held, released, removed = some[15:30], some[30:], some[:15]
        if held:
            grid.run("scontrol", "uhold", ",".join(pilot.job_id for pilot in held))
        await driver.backend.release(released)
        await driver.backend.remove(removed, spare_started=True)
        expected |= dict.fromkeys(held, State.HELD) | dict.fromkeys(released, State.IDLE)
        expected = {pilot: state for pilot, state in expected.items() if pilot not in removed}
        listed = {job_id: seen.state for job_id, seen in (await driver.list()).items()}
        assert listed == {pilot.job_id: state for pilot, state in expected.items()}
        calls = fault("squeue", 'real "$@"')
        before = len(calls())
        await driver.list()
        assert len(calls()) == before + 1


@pytest.mark.parametrize(
    ("setting", "most"),
    [
        ("", 1001),
        ("s/^MaxArraySize.*/MaxArraySize = 0/", 1),
        ("s/^SchedulerParameters.*/SchedulerParameters = defer,max_array_tasks=50/", 50),
    ],
)
async def test_a_batch_is_as_large_as_the_cluster_allows(slurm, fault, setting, most):
    fault("scontrol", f"real \"$@\" | sed '{setting}'")
    driver = slurm()
    await driver.list()
    assert driver.backend.max_batch == most
    assert len(await driver.submit(driver.unstarted(most))) == len(await driver.list()) == most


@pytest.mark.parametrize(
    ("cut", "last"),
    [
        *((cut, 1) for cut in ("head -c -1", "head -c -40", "head -n -1", "sed '/records=/q'", "head -c 0")),
        ("head -c -40", 3),
    ],
)
async def test_output_that_is_cut_off_is_an_error_even_with_status_0(slurm, fault, cut, last):
    driver = slurm()
    await driver.submit(driver.unstarted(2))
    await driver.submit(driver.unstarted(last))
    fault("squeue", f'real "$@" --sort=i | {cut}')  # So that no other test's job is last.
    with pytest.raises(BackendError, match="squeue"):
        await driver.list()
    fault("squeue", 'real "$@"')
    assert len(await driver.list()) == 2 + last


async def test_root_is_listed_though_its_count_of_records_is_everyones(slurm, grid, fault, scratch):
    driver = slurm()
    pilots = await driver.submit(driver.unstarted(2))
    settings = grid.run("squeue", "--me", "--verbose").partition("last_update_time")[0]
    (scratch / "head").write_text(f"{settings}last_update_time=1 records=99999\n")
    fault("squeue", f'cat {scratch}/head; real "$@" | sed 1,/records=/d')
    assert sorted(await driver.list()) == [pilot.job_id for pilot in pilots]


async def test_odd_names_of_the_accounts_other_jobs_do_no_harm(slurm, grid, broker_name):
    driver = slurm()
    [pilot] = await driver.submit(driver.unstarted(1))
    names = ["a|b|c", "two\nlines", "größe", "ends|.\nlike a row"]
    command = ["sbatch", "--parsable", "--hold", "--wrap=true"]
    others = [grid.run(*command, f"--job-name={name}", user="pilot").strip() for name in names]
    try:
        assert list(await driver.list()) == [pilot.job_id]
    finally:
        grid.run("scancel", *others)


async def test_a_state_that_slurm_adds_one_day_is_listed_as_unknown(slurm, fault):
    driver = slurm()
    await driver.submit(driver.unstarted(2))
    fault("squeue", 'real "$@" | sed s/PENDING/PONDERING/')
    listed = [(seen.state, seen.native_state) for seen in (await driver.list()).values()]
    assert listed == [(State.UNKNOWN, "PONDERING")] * 2


async def test_a_pilot_that_starts_between_the_listing_and_its_removal_keeps_running(
    slurm, grid, broker_name
):
    driver = slurm()
    starter, other = await driver.submit(driver.unstarted(2))
    await driver.reach([starter, other], State.IDLE)
    grid.run("scontrol", "update", f"JobId={starter.job_id}", "StartTime=now")
    eventually(lambda: "RUNNING" in [job["state"] for job in grid.squeue(broker_name)])
    await driver.backend.remove([starter, other], spare_started=True)
    assert {key: seen.state for key, seen in (await driver.list()).items()} == {starter.job_id: State.RUNNING}


async def test_a_suspended_pilot_has_started_and_is_spared(slurm, grid):
    driver = slurm()
    [pilot] = await driver.submit(driver.batch())
    await driver.reach([pilot], State.RUNNING)
    grid.run("scontrol", "suspend", pilot.job_id)
    await driver.backend.remove([pilot], spare_started=True)
    await driver.reach([pilot], State.HELD)
    assert driver.view[pilot.job_id].started
    grid.run("scontrol", "resume", pilot.job_id)


@pytest.mark.parametrize(("version", "by_controller"), [("23.11.6", False), ("23.11.7", True)])
async def test_the_controller_checks_the_condition_where_that_is_safe(slurm, fault, version, by_controller):
    fault("scontrol", f"real \"$@\" | sed 's/^SLURM_VERSION.*/SLURM_VERSION = {version}/'")
    driver, calls = slurm(), fault("scancel", 'real "$@"')
    pilots = await driver.submit(driver.unstarted(2))
    for _ in range(2):
        await driver.backend.remove(pilots[:1], spare_started=True)
    assert list(await driver.list()) == [pilots[1].job_id]
    assert ("--ctld" in calls()[0]) == by_controller


async def test_an_id_that_has_passed_to_another_batch_is_left_alone(slurm):
    driver = slurm()
    [pilot] = await driver.submit(driver.unstarted(1))
    await driver.list()
    await driver.backend.remove([replace(pilot, batch="0" * 16)], spare_started=False)
    assert list(await driver.list()) == [pilot.job_id]


async def test_a_job_that_got_a_pilots_id_is_neither_released_nor_cancelled(slurm, grid, fault, scratch):
    grid.restart_slurm_empty()
    driver = slurm()
    [pilot] = await driver.submit(driver.batch(held=True))
    fault("squeue", f'real "$@" | tee {scratch}/answer')
    await driver.list()
    grid.restart_slurm_empty()
    fault("squeue", 'real "$@"')
    assert grid.run("sbatch", "--parsable", "--hold", "--wrap=true", user="pilot").strip() == pilot.job_id
    await driver.backend.release([pilot])
    await driver.backend.remove([pilot], spare_started=False)
    fault("squeue", f"cat {scratch}/answer")  # As if Slurm had restarted between the look and scancel.
    for spare_started in (True, False):
        await driver.backend.remove([pilot], spare_started=spare_started)
    assert grid.run("squeue", "--noheader", "--format=%i %r").split() == [pilot.job_id, "JobHeldUser"]


async def test_removing_the_last_task_of_a_running_array_spares_the_others(slurm):
    driver = slurm()
    first, last = await driver.submit(driver.batch(count=2))
    await driver.reach([first, last], State.RUNNING)
    await driver.backend.remove([last], spare_started=False)
    await driver.reach([last], None)
    assert driver.view[first.job_id].state is State.RUNNING


@pytest.mark.parametrize(
    "script",
    [
        'echo "Welcome! 3 jobs are queued."; echo "sbatch: charged to astro" >&2; real "$@"',
        'echo "$(real "$@");grid"',
        'id=$(real "$@"); echo "sbatch: error: Slurm job queue full, sleeping and retrying" >&2; echo $id',
    ],
)
async def test_a_banner_before_the_id_or_a_cluster_after_it_is_passed_over(slurm, fault, script):
    fault("sbatch", script)
    driver = slurm()
    pilots = await driver.submit(driver.unstarted(2))
    assert sorted(await driver.list()) == [pilot.job_id for pilot in pilots]


@pytest.mark.parametrize(
    "script",
    [
        'real "$@" >/dev/null',
        'echo 2024; real "$@"',
        'real "$@"; exit 255',
        'real "$@" >/dev/null; echo "sbatch: error: Socket timed out on send/recv operation" >&2; exit 1',
        'real "$@" >/dev/null; echo "Batch job submission failed: Connection reset by peer" >&2; exit 1',
        'real "$@" >/dev/null; printf "unpack_header: bad\\nfailed: Unspecified error" >&2; exit 1',
        'real "$@" >/dev/null; echo "sbatch: charged to astro" >&2; kill -SEGV $$',
        'real "$@" >/dev/null; echo "Connection to login closed by remote host." >&2; exit 255',
        'real "$@" >/dev/null; exit 1',
    ],
)
async def test_an_answer_that_settles_nothing_leaves_the_batch_in_doubt(slurm, fault, script):
    fault("sbatch", script)
    driver = slurm()
    batch = driver.unstarted(2)
    assert isinstance(await driver.backend.submit(batch), InDoubt)
    assert [seen.batch for seen in (await driver.list()).values()] == [batch.id] * 2


@pytest.mark.parametrize(
    ("options", "shape", "words"),
    [
        ({"partition": "nowhere"}, {}, "Invalid partition name specified"),
        ({"arguments": ("--bogus",)}, {}, "unrecognized option '--bogus'"),
        ({"arguments": ("--time=1h",)}, {}, "Invalid --time specification"),
        ({}, {"gpus": 1}, "Invalid generic resource"),
        ({}, {"memory": 2**40}, "Requested node configuration is not available"),
    ],
)
async def test_a_refusal_has_slurms_words_and_diagnosis_foresees_it(
    slurm, broker_name, options, shape, words
):
    driver = slurm()
    batch = shaped(driver.batch(options=SlurmOptions(**options)), **shape)
    answer = await driver.backend.submit(batch)
    assert isinstance(answer, Refused)
    assert words in answer.reason
    findings = await driver.backend.diagnose([batch, driver.batch()])
    [problem] = [finding.problem for finding in findings if finding.problem]
    assert words.split()[1] in problem
    assert await driver.list() == {}


async def test_a_call_that_outlasts_the_timeout_is_in_doubt_whatever_it_said(slurm, fault):
    fault("sbatch", 'echo "sbatch: error: Invalid qos specification" >&2; sleep 600')
    driver = slurm(timeout="2s")
    assert isinstance(await driver.backend.submit(driver.unstarted(1)), InDoubt)


@pytest.mark.parametrize("over_ssh", [False, True])
async def test_a_full_cluster_refuses_and_no_sbatch_stays_to_try_again(slurm, grid, sshd, over_ssh):
    grid.slurm_rule("MaxJobCount=5")
    driver = slurm(ssh=sshd.ssh if over_ssh else None)
    batch = driver.unstarted(6)
    answer = await driver.backend.submit(batch)
    assert isinstance(answer, Refused)
    assert "sleeping and retrying" in answer.reason
    assert "MaxJobCount" in answer.reason
    search = await asyncio.create_subprocess_exec("pgrep", "--full", batch.id)
    assert await search.wait() == 1


@pytest.mark.parametrize(
    ("options", "hours", "too_long"),
    [
        ({}, 48, False),
        ({}, 49, True),
        ({"partition": "b"}, 49, False),
        ({"partition": "a,b"}, 49, False),
        ({"partition": "b", "arguments": ("-pa",)}, 49, True),
        ({"arguments": ("--part", "b")}, 49, False),
        ({"arguments": ("-t", "2-1")}, 1, True),
        ({"arguments": ("--time=2:00:00",)}, 49, False),
        ({"arguments": ("--time-min=60",)}, 49, False),
    ],
)
async def test_diagnosis_compares_wall_time_with_max_time(slurm, options, hours, too_long):
    driver = slurm()
    batch = shaped(driver.batch(options=SlurmOptions(**options)), walltime=hours * 3600.0)
    problems = [each.problem for each in await driver.backend.diagnose([batch]) if each.problem]
    assert problems == ["2d1h is more than the MaxTime of partition a, 2d"] * too_long


async def test_every_command_is_told_the_cluster(slurm, fault):
    calls = [fault(name, 'real "$@"') for name in ("sbatch", "squeue", "scancel", "scontrol", "sacct")]
    driver = slurm(cluster="grid")
    released, removed = await driver.submit(driver.batch("true", count=2, held=True))
    await driver.backend.release([released])
    await driver.reach([released], None)
    await driver.backend.remove([removed], spare_started=True)
    endings = await driver.endings([released, removed])
    assert [ending.outcome for ending in endings] == [Outcome.COMPLETED, Outcome.REMOVED]
    assert not any(finding.problem for finding in await driver.backend.diagnose([driver.batch()]))
    assert [{call.split()[0] for call in each()} for each in calls] == [{"--clusters=grid"}] * 5
    with pytest.raises(BackendError, match="No cluster 'nowhere'"):
        await slurm(cluster="nowhere").list()


async def test_a_missing_command_or_credential_is_a_refusal(slurm, fault, scratch):
    driver = slurm()
    answer = await driver.backend.submit(driver.batch(credentials=Credentials(proxy_file=scratch / "absent")))
    assert isinstance(answer, Refused)
    assert f"{scratch}/absent: No such file" in answer.reason
    fault("sbatch", "exec no-such-sbatch")
    assert isinstance(await driver.backend.submit(driver.batch()), Refused)


async def test_a_failed_pilots_last_words_are_its_message(slurm):
    driver = slurm()
    [ending] = await driver.endings(
        await driver.submit(driver.batch("echo a >&2; echo no cvmfs >&2; exit 4"))
    )
    assert (ending.outcome, ending.exit_code, ending.message) == (Outcome.FAILED, 4, "no cvmfs")


async def test_a_work_dir_that_the_nodes_lack_is_named_as_the_cause(slurm, grid):
    driver = slurm(work_dir=str(grid.folder / "home" / "unmounted"))
    [ending] = await driver.endings(await driver.submit(driver.batch("true")))
    assert (ending.outcome, "work_dir" in ending.message) == (Outcome.FAILED, True)


async def test_files_that_cannot_be_deleted_hold_up_no_clean_up(slurm, fault):
    fault("rm", """real "$@"; echo "rm: cannot remove 'x': Permission denied" >&2; exit 1""")
    driver = slurm()
    await driver.backend.clean_up(["0" * 16])
    fault("rm", "exit 255")
    with pytest.raises(BackendError, match="rm ended with status 255"):
        await driver.backend.clean_up(["0" * 16])


@pytest.mark.parametrize("sacct", ["true", "echo 'sacct: error: Connection refused' >&2; exit 1"])
async def test_outcomes_do_not_depend_on_accounting_that_is_late_or_down(slurm, fault, sacct):
    calls = fault("sacct", sacct)
    driver = slurm()
    pilots = await driver.submit(driver.batch("exit 3")) + await driver.submit(driver.unstarted(1))
    await driver.backend.remove(pilots[1:], spare_started=True)
    failed, removed = await driver.endings(pilots)
    assert (failed.outcome, failed.exit_code, failed.node) == (Outcome.FAILED, 3, "grid")
    assert pilots[0].submitted - 1 <= failed.started <= failed.ended
    assert (removed.outcome, removed.started, removed.exit_code) == (Outcome.REMOVED, None, None)
    assert (failed.cpu_time, failed.provisional, removed.provisional) == (None, True, False)
    # A listing waits for this call, so it is made only about what the controller cannot tell.
    assert {call.rpartition("--jobs=")[2] for call in calls()} == {pilots[1].job_id}


async def test_cpu_time_is_that_of_the_last_run_once_its_steps_are_closed(slurm, fault):
    def job(job_id, cpu_time, state, start):
        return f"{cpu_time}|{job_id}|{state}|0:0|{start}|900|n1|cpu=1|7|site/e/b|"

    answer = [
        *(job("1_0", "00:09.000", "PREEMPTED", 100), job("1_0", "1-00:00:01", "COMPLETED", 500)),
        job("1_1", "00:01.500", "TIMEOUT", 500),
        "00:00:00|1_1.batch|RUNNING|0:0|500|Unknown|n1|cpu=1||batch|",
        *(job("1_2", "00:00:00", "FAILED", 500), "00:00:00|1_2.batch|FAILED|1:0|500|900|n1|cpu=1||batch|"),
        job("1_3", "00:09.000", "PREEMPTED", 100),
    ]
    backend = slurm().backend
    endings = {PilotRef(f"1_{n}", "b", 0): Ending(Outcome.COMPLETED, 500, 900) for n in range(5)}
    fault("sacct", f"printf '%s\\n' {shlex.join(answer)}")
    found = await backend.cpu_times(endings)
    assert {pilot.job_id: seconds for pilot, seconds in found.items()} == {"1_0": 86401, "1_2": None}
    fault("sacct", "echo 'Slurm accounting storage is disabled' >&2; exit 1")
    assert await backend.cpu_times(endings) == dict.fromkeys(endings)


@pytest.mark.parametrize("plugin", ["(null)", "jobacct_gather/none", "jobacct_gather/cgroup"])
async def test_a_live_check_tells_of_a_cluster_that_counts_no_cpu_time(slurm, fault, plugin):
    fault("scontrol", f'real "$@" | sed "s,jobacct_gather/linux,{plugin},"')
    notes = [each.fix for each in await slurm().backend.diagnose([]) if each.fix]
    assert ["JobAcctGatherType" in note for note in notes] == ([] if "cgroup" in plugin else [True])


async def test_a_look_up_that_failed_is_an_error_and_a_cluster_without_accounting_is_not(slurm, fault):
    driver, forgotten = slurm(), PilotRef("999999", "0" * 16, 0)
    fault("sacct", "echo 'sacct: error: Connection refused' >&2; exit 1")
    with pytest.raises(BackendError, match="Connection refused"):
        await driver.backend.outcomes([forgotten])
    fault("sacct", "echo 'Slurm accounting storage is disabled' >&2; exit 1")
    assert await driver.backend.outcomes([forgotten]) == {}
    assert [each.subject for each in await driver.backend.diagnose([]) if each.fix] == ["accounting"]


async def test_accounting_knows_a_pilot_that_the_controller_has_forgotten(slurm, fault):
    fault("squeue", 'case "$*" in *exit_code*) ;; *) real "$@";; esac')
    driver = slurm()
    [ending] = await driver.endings(await driver.submit(driver.batch("exit 3")))
    assert (ending.outcome, ending.exit_code) == (Outcome.FAILED, 3)


async def test_over_ssh_secrets_are_private_output_comes_back_and_nothing_is_left(slurm, sshd, scratch):
    driver = slurm(ssh=sshd.ssh, work_dir="~/far side's")
    token = scratch / "token"
    token.write_text("s3cret")
    script = 'cat "$BEARER_TOKEN_FILE"; stat -c " %a" "$BEARER_TOKEN_FILE" "$PILOT_FILES/.."; echo "$PWD" >&2'
    batch = driver.batch(script, count=2, credentials=Credentials(scitoken_file=token))
    logs = await driver.run(batch)
    for pilot, log in logs.items():
        assert log.stdout == "s3cret 600\n 700\n"
        assert log.stderr == f"{sshd.home}/far side's/{batch.id}/run/{pilot.job_id}\n"
    await driver.backend.clean_up([batch.id, "0" * 16])
    assert list((sshd.home / "far side's").iterdir()) == []
    assert sshd.connections == 1
    sshd.stop()
    assert {pilot: await driver.backend.logs(pilot) for pilot in logs} == logs


async def test_a_key_that_is_held_to_the_documented_commands_is_enough(slurm, sshd, request):
    page = (request.config.rootpath / "docs" / "ssh.md").read_text()
    (sshd.bin / "gate").write_text(page.partition("```python\n")[2].partition("```")[0])
    sshd.login(then=f"exec python3 {sshd.bin}/gate")
    driver = slurm(ssh=sshd.ssh)
    batch = driver.batch('echo "$1"', arguments=["a; b"])
    assert [log.stdout for log in (await driver.run(batch)).values()] == ["a; b\n"]
    held = await driver.submit(driver.batch(count=2, held=True))
    await driver.backend.release(held[:1])
    await driver.backend.remove(held, spare_started=False)
    await driver.backend.clean_up([batch.id])
    assert not any(finding.problem for finding in await driver.backend.diagnose([batch]))


async def test_a_host_that_cannot_be_reached_refuses_since_nothing_was_sent(slurm, sshd):
    driver = slurm(ssh=sshd.ssh)
    assert isinstance(await driver.backend.submit(driver.unstarted(1)), Accepted)
    sshd.stop()
    answer = await driver.backend.submit(driver.unstarted(1))
    assert isinstance(answer, Refused)
    assert "127.0.0.1" in answer.reason
