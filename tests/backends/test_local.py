import asyncio
import fcntl
import json
import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from broker.backends import BackendError, Outcome, Refused, Renewal, State, Table, local
from broker.backends.local import LocalBackend, LocalSettings
from broker.backends.local.supervisor import Queue, identify, is_alive
from broker.config.tables import Credentials, Glidein
from tests.backends.contract import Contract, Site
from tests.backends.tokens import replace_file, token
from tests.waiting import eventually_async


def folder(driver):
    return driver.state_dir / "local" / driver.backend.broker_name / driver.backend.name


def with_walltime(batch, walltime):
    return replace(batch, pilot=batch.pilot.model_copy(update={"walltime": walltime}))


def set_up(driver, **settings):
    driver.backend.settings = LocalSettings(type="local", **settings)


async def kill(process):
    os.killpg(os.getpgid(process["pid"]), signal.SIGKILL)
    await eventually_async(lambda: not is_alive(process))


async def first_line(driver, pilot):
    async def read():
        return (await driver.backend.logs(pilot)).stdout.strip()

    return await eventually_async(read)


class TestLocal(Contract):
    @pytest.fixture
    def site(self):
        return Site(LocalBackend, LocalSettings(type="local", slots=2), Table())

    async def test_pilots_beyond_the_slots_queue_without_a_process(self, driver):
        pilots = await driver.submit(driver.batch(count=1000))
        await driver.reach(pilots[:2], State.RUNNING)
        await driver.reach(pilots[2:], State.IDLE)
        parent = Queue.read(folder(driver)).supervisor["pid"]
        assert len(Path(f"/proc/{parent}/task/{parent}/children").read_text().split()) == 2

    async def test_queued_pilots_start_in_order_with_no_daemon(self, driver, drivers, scratch):
        set_up(driver, slots=1)
        script = f"until [ -e {scratch}/go ]; do sleep 0.1; done; echo $PILOT_JOB_ID >> {scratch}/order"
        pilots = [pilot for count in (11, 2) for pilot in await driver.submit(driver.batch(script, count))]
        await driver.backend.close()
        (scratch / "order").touch()
        (scratch / "go").touch()
        await eventually_async(lambda: len((scratch / "order").read_text().split()) == 13)
        assert (scratch / "order").read_text().split() == [pilot.job_id for pilot in pilots]
        assert {ending.outcome for ending in await drivers().endings(pilots)} == {Outcome.COMPLETED}

    async def test_nothing_is_left_once_the_queue_is_empty_and_cleaned_up(self, driver):
        [pilot] = await driver.submit(driver.batch("sleep 600 & echo $!; sleep 1"))
        supervisor = Queue.read(folder(driver)).supervisor
        straggler = identify(int(await first_line(driver, pilot)))
        await driver.endings([pilot])
        await eventually_async(lambda: not is_alive(supervisor) and not is_alive(straggler))
        await driver.backend.clean_up([pilot.batch])
        assert {path.name for path in folder(driver).iterdir()} == {"lock", "queue.json", "supervisor.log"}
        assert (folder(driver) / "supervisor.log").read_text() == ""

    async def test_the_wall_time_ends_a_pilot_as_timed_out_but_its_exit_code_alone_does_not(self, driver):
        slow = await driver.submit(with_walltime(driver.batch(), 0.5))
        quick = await driver.submit(with_walltime(driver.batch("echo oops >&2; exit 124"), 600))
        timed_out, failed = await driver.endings(slow + quick)
        assert timed_out.outcome == Outcome.TIMED_OUT
        assert (failed.outcome, failed.message) == (Outcome.FAILED, "oops")

    async def test_a_pilot_that_ignores_its_removal_counts_until_it_is_killed(self, driver):
        [pilot] = await driver.submit(driver.batch("trap '' TERM; echo deaf; sleep 600"))
        await first_line(driver, pilot)
        await driver.backend.remove([pilot], spare_started=False)
        assert (await driver.list())[pilot.job_id].state == State.LEAVING
        await driver.backend.remove([pilot], spare_started=False, force=True)
        assert (await driver.endings([pilot]))[0].outcome == Outcome.REMOVED

    async def test_a_pilot_inherits_no_secret_open_file_or_blocked_signal(self, driver, scratch, monkeypatch):
        monkeypatch.setenv("DATABASE_PASSWORD", "hunter2")
        credentials = Credentials(scitoken_file=scratch / "token")
        script = "env; ls -l /proc/$$/fd; exec grep Sig[BI] /proc/self/status"
        with (scratch / "daemon.lock").open("w") as lock:
            os.set_inheritable(lock.fileno(), True)
            [logs] = (await driver.run(driver.batch(script, credentials=credentials))).values()
        assert "hunter2" not in logs.stdout
        assert "lock" not in logs.stdout
        assert f"BEARER_TOKEN_FILE={scratch}/token\n" in logs.stdout
        assert "SigBlk:\t0000000000000000" in logs.stdout
        assert not int(logs.stdout.split()[-1], 16) >> signal.SIGPIPE - 1 & 1, "SIGPIPE is ignored"

    async def test_a_pilot_reaches_its_own_files_but_no_state_or_other_secret(
        self, driver, scratch, monkeypatch
    ):
        state = driver.state_dir
        monkeypatch.setenv("HOME", str(scratch))
        (scratch / ".ssh").mkdir()
        for path in (
            state / "admin.token",
            state / "broker.db",
            scratch / "other.token",
            scratch / ".ssh/id",
            scratch / ".pgpass",
        ):
            path.write_text("s3cret\n")
        for path in (state / "own.token", scratch / "own.pem", scratch / "pool.token"):
            path.write_text(f"{path.name}\n")
        [other] = await driver.submit(
            driver.batch("echo s3cret; exec sleep 600", files=(scratch / "other.token",))
        )
        await first_line(driver, other)
        script = f"""
            cat $BEARER_TOKEN_FILE $X509_USER_PROXY $PILOT_FILES/pool.token
            echo overwritten > {state}/broker.db
            grep -rh s3[c]ret {state} {scratch}/*.token ~/.ssh ~/.pgpass
            grep -rh s3[c]ret ../../../../.. /proc/{os.getpid()}/root{state}
            wc -c /proc/{os.getpid()}/environ
            echo visible > {scratch}/elsewhere
        """
        batch = driver.batch(
            script,
            credentials=Credentials(scitoken_file=state / "own.token", proxy_file=scratch / "own.pem"),
            files=(scratch / "pool.token",),
            private_paths=tuple(
                scratch / name for name in ("other.token", "own.pem", "pool.token", "absent")
            ),
        )
        [logs] = (await driver.run(batch)).values()
        assert logs.stdout == "own.token\nown.pem\npool.token\n"
        assert (state / "broker.db").read_text() == (scratch / "other.token").read_text() == "s3cret\n"
        assert (scratch / "elsewhere").read_text() == "visible\n"

    async def test_a_running_pilot_sees_a_credential_renewed_that_lies_in_state_dir(self, driver):
        file, fresh = replace_file(driver.state_dir / "own.token", token(exp=1)), token(exp=2)
        script = f"echo began; until grep -x {fresh.decode().strip()} $BEARER_TOKEN_FILE; do sleep 0.1; done"
        [pilot] = await driver.submit(driver.batch(script, credentials=Credentials(scitoken_file=file)))
        await first_line(driver, pilot)
        await driver.backend.renew({pilot.batch: Renewal([fresh])})
        assert (await driver.endings([pilot]))[0].outcome == Outcome.COMPLETED

    async def test_without_user_namespaces_pilots_run_and_the_check_says_what_they_see(
        self, driver, monkeypatch
    ):
        assert await driver.backend.diagnose([]) == []
        forbid = 'echo 0 >/proc/sys/user/max_user_namespaces; exec "$@"'  # It holds for that namespace alone.
        python = ("unshare", "--map-root-user", "sh", "-c", forbid, "-", *local._PYTHON)
        with monkeypatch.context() as patch:
            patch.setattr(local, "_PYTHON", python)
            [finding] = await driver.backend.diagnose([])
            [logs] = (await driver.run(driver.batch("echo fine"))).values()
        assert "a new user namespace" in finding.problem
        assert logs.stdout == "fine\n"

    async def test_a_glidein_is_given_no_credential(self, driver, scratch):
        batch = driver.batch("env", credentials=Credentials(scitoken_file=scratch / "site.token"))
        glidein = Glidein(collector="cm", token_file=scratch / "pool.token")
        batch = replace(batch, pilot=batch.pilot.model_copy(update={"glidein": glidein}))
        [logs] = (await driver.run(batch)).values()
        assert "PILOT_FILES=" in logs.stdout
        assert "site.token" not in logs.stdout

    async def test_running_pilots_outlive_a_killed_supervisor_and_keep_their_slots(self, driver):
        first, second, lost = await driver.submit(driver.batch(count=3))
        await driver.reach([first, second], State.RUNNING)
        await asyncio.sleep(0.5)  # For the gates to open.
        await kill(Queue.read(folder(driver)).supervisor)
        assert set(await driver.list()) == {first.job_id, second.job_id}
        [later] = await driver.submit(driver.batch())
        await asyncio.sleep(0.5)
        assert (await driver.list())[later.job_id].state == State.IDLE
        await driver.backend.remove([first], spare_started=False)
        await driver.reach([second, later], State.RUNNING)
        assert lost.job_id not in driver.view

    async def test_the_wall_time_holds_without_a_supervisor(self, driver):
        [pilot] = await driver.submit(with_walltime(driver.batch("echo up; exec sleep 600"), 4))
        await first_line(driver, pilot)
        await kill(Queue.read(folder(driver)).supervisor)
        await driver.reach([pilot], None)

    async def test_after_a_reboot_no_process_is_taken_for_a_pilot_and_the_queue_works(self, driver):
        [held] = await driver.submit(driver.batch(held=True))
        pilots = await driver.submit(driver.batch(count=3))
        await driver.reach(pilots[:2], State.RUNNING)
        queue = Queue.read(folder(driver))
        for process in (queue.supervisor, *(run["process"] for run in queue.running.values())):
            await kill(process)
            process["pid"] = os.getpid()  # The new boot has given its id to another.
        queue.write(folder(driver))
        before = (folder(driver) / "queue.json").read_bytes()
        assert list(await driver.list()) == [held.job_id]
        assert (folder(driver) / "queue.json").read_bytes() == before
        await driver.backend.remove(pilots, spare_started=False)
        [later] = await driver.run(driver.batch("true"))
        assert later.job_id not in {pilot.job_id for pilot in pilots}

    async def test_a_batch_that_cannot_be_staged_is_refused_whole(self, driver, scratch):
        for changes in ({"files": (scratch / "absent",)}, {"executable": scratch / "absent"}):
            answer = await driver.backend.submit(driver.batch(count=3, **changes))
            assert isinstance(answer, Refused)
            assert "absent" in answer.reason
        assert await driver.list() == {}

    async def test_a_pilot_that_cannot_start_fails_and_blocks_no_other(self, driver):
        huge = await driver.submit(driver.batch(arguments=["x" * 3_000_000]))
        await driver.run(driver.batch("true"))
        [ending] = await driver.endings(huge)
        assert ending.outcome == Outcome.FAILED
        assert "could not start" in ending.message

    async def test_a_locked_queue_refuses_in_time_and_can_still_be_listed(self, driver):
        await driver.submit(driver.batch(held=True))
        set_up(driver, timeout="200ms")
        with (folder(driver) / "lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            assert isinstance(await driver.backend.submit(driver.batch()), Refused)
            assert len(await driver.list()) == 1

    async def test_a_damaged_queue_is_an_error_and_never_empty(self, driver):
        await driver.submit(driver.batch(held=True))
        path = folder(driver) / "queue.json"
        whole = json.loads(path.read_text())
        path.write_text("{")
        with pytest.raises(BackendError, match=str(folder(driver))):
            await driver.list()
        path.write_text(json.dumps(whole))
