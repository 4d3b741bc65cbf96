"""glidein_startup.sh makes no report, so only the message of its ending says that it ran no job."""

from dataclasses import replace

import pytest

from broker.model.pilots import State
from broker.model.requests import Reading, Removal
from broker.model.work import NO_PAYLOAD
from broker.simulator.standins import ModelBackend
from tests.engine.rig import simulated
from tests.engine.test_upkeep import Scripted, wants


def ending_with(message):
    class Explained(ModelBackend):
        async def outcomes(self, pilots):
            endings = await super().outcomes(pilots)
            return {pilot: replace(ending, message=message) for pilot, ending in endings.items()}

    return Explained


@pytest.mark.parametrize(("message", "reasons"), [(NO_PAYLOAD, ["pilots leave without a payload"]), ("", [])])
@simulated
async def test_pilots_whose_output_says_that_they_ran_no_job_slow_their_request(rig, message, reasons):
    rig.backend_type = ending_with(message)
    await rig.start("[entries.e]\n")
    rig.site(slots=5, runtime=1200)
    await rig.ask(5)
    await rig.wait(1300)
    assert [health.reason for _, health in rig.ledger.health.backed_off()] == reasons


@simulated
async def test_spare_pilots_slow_a_request_only_once_its_older_ones_have_no_jobs(rig):
    rig.backend_type = ending_with(NO_PAYLOAD)
    await rig.start("[entries.e]\n")
    rig.site(slots=20, runtime=10_000)
    await rig.ask(5)
    await rig.wait(600)
    rig.site(slots=30, runtime=1200)
    for _ in range(8):
        await rig.wait(1000)
        assert not rig.ledger.health.backed_off()
    assert rig.ledger.event_counts["e", "completed"] >= 50 and len(rig.jobs(State.RUNNING)) > 20
    await rig.wait(5000)
    assert rig.ledger.health.backed_off()


@simulated
async def test_the_leftover_pilots_of_one_group_do_not_slow_another(rig):
    source = Scripted("scripted", None)
    source.reading = Reading([wants(5, tag="done")])
    rig.backend_type, rig.sources = ending_with(NO_PAYLOAD), lambda _: [source]
    await rig.start("[entries.e]\n")
    rig.site(slots=5, runtime=1200)
    source.reading = Reading([wants(0, total=0, tag="done", removal=Removal.NONE), wants(1, tag="busy")])
    await rig.wait(1300)
    assert rig.ledger.event_counts["e", "completed"] == 5 and not rig.ledger.health.backed_off()
