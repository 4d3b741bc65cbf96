"""Pilots that a site moves out of the listing's sight, and that the back end follows."""

import asyncio
from dataclasses import replace

import pytest

from broker.backends import BackendError
from broker.model.pilots import State
from broker.simulator.standins import ModelBackend
from tests.engine.rig import simulated

ENTRY = "[entries.e]\nlimits.max_total = 3\n"


class Hiding(ModelBackend):
    """Once `hides` is set, it lists nothing, and returns each pilot that it follows as last seen."""

    hides, fault = False, None

    async def list(self, *, everything):
        listing = await super().list(everything=True)
        return replace(listing, pilots=[]) if self.hides else listing

    async def follow(self, pilots):
        await asyncio.sleep(5)
        if self.fault:
            raise BackendError(self.fault)
        live = {job.seen.job_id for job in self.world.jobs()}
        return [seen for pilot, seen in pilots.items() if pilot.job_id in live]


@pytest.fixture(autouse=True)
def hiding(rig):
    rig.backend_type = Hiding


@simulated
async def test_one_that_moves_before_any_listing_has_shown_it_counts(rig):
    await rig.start(ENTRY)
    rig.engine.runners["one"].backend.hides = True
    await rig.ask(9)
    await rig.wait(3600)
    assert (len(rig.jobs()), rig.counts().idle, len(rig.rows())) == (3, 3, 3)


@simulated
async def test_they_stay_as_they_were_while_they_are_followed_and_if_that_fails(rig):
    await rig.start(ENTRY)
    rig.site(slots=1)
    await rig.ask(9)
    await rig.wait(30)
    rig.hold(rig.jobs(State.IDLE)[:1])
    await rig.wait(30)
    runner, known = rig.engine.runners["one"], rig.ledger.tracker("one").by_job
    before = {job_id: pilot.seen for job_id, pilot in known.items()}
    assert {seen.state for seen in before.values()} == {State.IDLE, State.RUNNING, State.HELD}
    runner.backend.hides = True
    for runner.backend.fault in (None, "no answer", None):
        for _ in range(30):
            await rig.wait(1)
            assert {job_id: pilot.seen for job_id, pilot in known.items()} == before
        assert runner.error == runner.backend.fault
    assert len(rig.rows()) == 3
