"""What every back end promises. A back end's test file subclasses `Contract` and provides `site`:

class TestLocal(Contract):
    @pytest.fixture
    def site(self):
        return Site(LocalBackend, LocalBackend.Settings(type="local", slots=8), Table())
"""

import asyncio
import secrets
import time
from dataclasses import dataclass, replace

import pytest

from broker.backends import (
    Accepted,
    Backend,
    BackendSettings,
    Batch,
    Outcome,
    PilotRef,
    Place,
    Renewal,
    State,
    Table,
)
from broker.config.tables import PilotSettings
from broker.model.work import last_work
from tests.backends.tokens import replace_file, token
from tests.waiting import eventually_async

PLACE = Place("site", "north", "ce1", "astro")
ODD_ARGUMENTS = [
    *("two words", "", " ", "it's", '"quoted"', "back\\slash", "tab\there", "größe", "-n", "%C %j %%"),
    *("$HOME", "$(Cluster)", "$$(x)", "`id`", "a;b", "a&b|c", "*", "#", "~", ",", "two\nlines"),
]


@dataclass
class Site:
    backend: type[Backend]
    settings: BackendSettings
    options: Table  # With these, pilots start.
    waiting: Table | None = None  # With these they stay idle. None: the contract holds them instead.
    one_log: bool = False  # It returns standard error within standard output.


class Driver:
    """Uses a back end as the engine does, keeping its own view of the queue from differences."""

    def __init__(self, site, broker_name, state_dir):
        self.site = site
        self.state_dir = state_dir
        self.backend = site.backend(PLACE.backend, site.settings, broker_name, state_dir)
        self.view = None

    def batch(self, script="exec sleep 600", count=1, arguments=(), **changes):
        batch_id = secrets.token_hex(8)
        executable = self.state_dir.parent / f"pilot-{batch_id}.sh"
        executable.write_text(f"#!/bin/sh\n{script}\n")
        executable.chmod(0o755)
        pilot = PilotSettings(executable=executable, arguments=tuple(arguments))
        return replace(Batch(batch_id, PLACE, count, executable, pilot, self.site.options), **changes)

    def unstarted(self, count):
        if self.site.waiting is None:
            return self.batch(count=count, held=True)
        return self.batch(count=count, options=self.site.waiting)

    async def submit(self, batch):
        await self.list()
        self.backend.log_dir(batch.id).mkdir(parents=True)
        submitted = time.time()
        answer = await self.backend.submit(batch)
        assert isinstance(answer, Accepted), answer
        return [PilotRef(job_id, batch.id, submitted) for job_id in answer.job_ids]

    async def list(self, everything=False):
        everything = everything or self.view is None
        listing = await self.backend.list(everything=everything)
        assert not (everything and listing.gone is not None), "differences, where everything was asked for"
        changed = {pilot.job_id: pilot for pilot in listing.pilots}
        assert len(changed) == len(listing.pilots), "a pilot is listed twice"
        if listing.gone is None:
            self.view = changed
        else:
            self.view = {key: seen for key, seen in self.view.items() if key not in listing.gone} | changed
        return self.view

    async def reach(self, pilots, state):
        """Waits until all are in this state; None stands for gone."""

        async def check():
            view = await self.list()
            states = [view[pilot.job_id].state if pilot.job_id in view else None for pilot in pilots]
            assert states == [state] * len(pilots)

        await eventually_async(check, timeout=150, pause=0.3)

    async def endings(self, pilots):
        await self.reach(pilots, None)

        async def recorded():
            found = await self.backend.outcomes(pilots)
            assert set(found) == set(pilots)
            return [found[pilot] for pilot in pilots]

        return await eventually_async(recorded, pause=0.5)

    async def run(self, batch):
        """Each pilot of the batch with its output, once all have completed."""
        pilots = await self.submit(batch)
        endings = await self.endings(pilots)
        logs = {pilot: await self.backend.logs(pilot) for pilot in pilots}
        assert {ending.outcome for ending in endings} == {Outcome.COMPLETED}, (endings, logs)
        return logs

    async def close(self):
        try:
            view = await self.list(everything=True)
            if left := [PilotRef(seen.job_id, seen.batch, seen.submitted or 0) for seen in view.values()]:
                await self.backend.remove(left, spare_started=False)
        finally:
            await self.backend.close()


class Contract:
    @pytest.fixture
    async def drivers(self, site, scratch, broker_name):
        """Makes instances of the back end; all of them are emptied and closed afterwards."""
        made = []

        def make(name=broker_name):
            (scratch / name).mkdir(exist_ok=True)
            made.append(Driver(site, name, scratch / name))
            return made[-1]

        yield make
        for driver in made:
            await driver.close()

    @pytest.fixture
    def driver(self, drivers):
        return drivers()

    async def test_an_empty_queue_lists_as_empty_and_listing_writes_nothing(self, driver):
        assert await driver.list() == {}
        assert driver.backend.max_batch >= 1
        assert list(driver.state_dir.iterdir()) == []

    async def test_rendering_submits_and_writes_nothing(self, driver):
        batch = driver.batch()
        assert driver.backend.problems(batch) in ((), [])
        assert set(driver.backend.render(batch)) & {"submit", "command"}
        assert await driver.list() == {}
        assert list(driver.state_dir.iterdir()) == []

    @pytest.mark.parametrize("count", [1, 3])
    async def test_accepted_pilots_are_in_the_next_listing_under_their_ids(self, driver, count):
        batch = driver.unstarted(count)
        pilots = await driver.submit(batch)
        view = await driver.list()
        assert len(view) == count
        assert sorted(view) == sorted(pilot.job_id for pilot in pilots)
        for seen in view.values():
            assert (seen.place, seen.batch, seen.started) == (PLACE, batch.id, None)
            assert seen.state == (State.HELD if batch.held else State.IDLE)

    async def test_every_character_of_a_name_survives_in_the_tags(self, driver):
        place = Place(PLACE.backend, "N._@:+-" + "n" * 60, "0ce.example.org:9619", "vo@pool+a", "0123abcd")
        [pilot] = await driver.submit(replace(driver.unstarted(1), place=place))
        assert (await driver.list())[pilot.job_id].place == place

    async def test_another_brokers_pilots_are_not_listed(self, drivers, broker_name):
        ours, theirs = drivers(), drivers(f"{broker_name}-2")
        [own] = await ours.submit(ours.unstarted(1))
        [other] = await theirs.submit(theirs.unstarted(1))
        assert [seen.batch for seen in (await ours.list()).values()] == [own.batch]
        assert [seen.batch for seen in (await theirs.list()).values()] == [other.batch]

    async def test_a_new_instance_finds_the_same_pilots(self, drivers, site, broker_name):
        first = drivers()
        running = await first.submit(first.batch())
        await first.submit(first.unstarted(2))
        await first.reach(running, State.RUNNING)
        before = _essentials(first.view)
        await first.backend.close()
        first.backend = Driver(site, broker_name, first.state_dir).backend
        assert _essentials(await first.list(everything=True)) == before
        assert len(before) == 3

    async def test_differences_add_up_to_a_full_listing(self, drivers):
        driver, witness = drivers(), drivers()

        async def agree(count):
            assert _essentials(await driver.list()) == _essentials(await witness.list(everything=True))
            assert len(driver.view) == count

        held = await driver.submit(driver.batch(count=3, held=True))
        await agree(3)
        await driver.submit(driver.unstarted(2))
        await agree(5)
        await witness.backend.release(held[:1])
        await witness.backend.remove(held[1:2], spare_started=False)
        await witness.reach(held[:1], State.RUNNING)
        await witness.reach(held[1:2], None)
        await agree(4)
        await agree(4)

    async def test_a_held_pilot_waits_until_it_is_released(self, driver):
        kept, released = await driver.submit(driver.batch(count=2, held=True))
        await driver.reach([kept, released], State.HELD)
        await driver.backend.release([released])
        await driver.reach([released], State.RUNNING)
        assert driver.view[kept.job_id].state == State.HELD
        assert driver.view[released.job_id].started == pytest.approx(time.time(), abs=160)

    async def test_a_started_pilot_is_removed_only_when_it_is_not_to_be_spared(self, driver):
        running = await driver.submit(driver.batch())
        *unstarted, bystander = await driver.submit(driver.unstarted(3))
        await driver.reach(running, State.RUNNING)
        await driver.backend.remove(running + unstarted, spare_started=True)
        await driver.reach(unstarted, None)
        await asyncio.sleep(1)
        assert (await driver.list())[running[0].job_id].state == State.RUNNING
        await driver.backend.remove(running, spare_started=False)
        assert [ending.outcome for ending in await driver.endings(running)] == [Outcome.REMOVED]
        assert list(driver.view) == [bystander.job_id]

    async def test_acting_on_no_pilots_or_on_gone_ones_touches_nothing(self, driver):
        gone, kept = await driver.submit(driver.batch(count=2, held=True))
        await driver.backend.remove([gone], spare_started=False)
        await driver.reach([gone], None)
        for pilots in ([], [gone]):
            await driver.backend.remove(pilots, spare_started=True)
            await driver.backend.remove(pilots, spare_started=False)
            await driver.backend.release(pilots)
        assert await driver.backend.outcomes([]) == {}
        assert {key: seen.state for key, seen in (await driver.list()).items()} == {kept.job_id: State.HELD}

    async def test_ended_pilots_have_their_outcome_times_and_output(self, driver):
        [good] = await driver.submit(driver.batch("echo fine; sleep 1"))
        [bad] = await driver.submit(driver.batch("echo before; echo broken >&2; sleep 1; exit 3"))
        completed, failed = await driver.endings([good, bad])
        assert (completed.outcome, completed.exit_code) == (Outcome.COMPLETED, 0)
        assert (failed.outcome, failed.exit_code) == (Outcome.FAILED, 3)
        for ending in (completed, failed):
            assert good.submitted - 60 <= ending.started <= ending.ended <= time.time() + 1
        logs = await driver.backend.logs(bad)
        assert "before\n" in logs.stdout
        assert "broken\n" in (logs.stdout if driver.site.one_log else logs.stderr)
        assert "fine" not in logs.stdout
        for _ in range(2):
            await driver.backend.clean_up([good.batch, bad.batch])

    async def test_the_last_report_of_each_ended_pilot_is_read_however_it_ended(self, driver):
        def report(jobs):
            times = "busy=1 lost=0 startup=0 waiting=0 draining=0"
            return f"echo pilot work: age=1 final=0 jobs={jobs} failed=0 {times} cpus=1"

        ending = await driver.submit(driver.batch(f"{report(1)}; seq 9999; {report(2)}; echo bye", count=2))
        killed = await driver.submit(driver.batch(f"{report(3)}; printf 'pilot work: age=2'; kill -9 $$"))
        silent = await driver.submit(driver.batch(f"{report(4)}; seq 9999"))
        pilots = [*ending, *killed, *silent]
        await driver.endings(pilots)
        found = await driver.backend.outputs([*pilots, replace(silent[0], batch="0" * 16)])
        works = {pilot: last_work(stdout) for pilot, stdout in found.items()}
        assert {pilot: work and work.jobs for pilot, work in works.items()} == dict(
            zip(pilots, [2, 2, 3, None], strict=True)
        )
        assert await Backend.outputs(driver.backend, pilots) == found  # What a plug-in inherits.

    async def test_the_record_of_another_batch_under_the_same_id_is_not_taken(self, driver):
        [pilot] = await driver.run(driver.batch("true"))
        assert await driver.backend.outcomes([replace(pilot, batch="0" * 16)]) == {}

    async def test_arguments_arrive_as_written_unless_they_are_refused_beforehand(self, driver):
        carried = [
            text for text in ODD_ARGUMENTS if not driver.backend.problems(driver.batch(arguments=[text]))
        ]
        assert {"two words", "it's", "größe"} <= set(carried)
        [logs] = (await driver.run(driver.batch("printf '<%s>' \"$@\"", arguments=carried))).values()
        assert "".join(f"<{text}>" for text in carried) in logs.stdout

    async def test_each_pilot_finds_its_files_and_its_own_id_and_no_secret_of_the_daemon(
        self, driver, scratch, monkeypatch
    ):
        monkeypatch.setenv("PGPASSWORD", "hunter2")
        secret = scratch / "pool.token"
        secret.touch(0o600)
        secret.write_text("s3cret\n")
        script = 'echo "id=$PILOT_JOB_ID."; cat "${PILOT_FILES:-.}/pool.token"; env'
        batch = driver.batch(script, count=2, files=(secret,))
        assert "s3cret" not in str(driver.backend.render(batch))
        for pilot, logs in (await driver.run(batch)).items():
            assert f"id={pilot.job_id}.\ns3cret\n" in logs.stdout
            assert "hunter2" not in logs.stdout

    async def test_a_queued_pilot_starts_with_its_renewed_token_and_never_with_anothers(
        self, driver, scratch
    ):
        if not driver.backend.renews(driver.site.options):
            pytest.skip("it does not claim to renew")
        files = {name: replace_file(scratch / name, token(name, exp=1)) for name in ("astro", "bio")}
        script = 'cat "${PILOT_FILES:-.}/$1"'
        batches = [driver.batch(script, 1, [name], files=(files[name],), held=True) for name in files]
        pilots = [pilot for batch in batches for pilot in await driver.submit(batch)]
        fresh = token("astro", exp=2000)
        replace_file(files["astro"], fresh)
        await driver.backend.renew({batch.id: Renewal([fresh]) for batch in batches})
        await driver.reach(pilots, State.HELD)
        await driver.backend.release(pilots)
        await driver.endings(pilots)
        renewed, other = [(await driver.backend.logs(pilot)).stdout.encode() for pilot in pilots]
        assert fresh in renewed
        assert token("bio", exp=1) in other


def _essentials(view):
    return {job_id: (seen.place, seen.batch, seen.state) for job_id, seen in view.items()}
