"""glidein_startup.sh makes no report, so only the message of its ending says that it ran no job."""

from dataclasses import replace

import pytest

from broker.model.work import NO_PAYLOAD
from broker.simulator.standins import ModelBackend
from tests.engine.rig import simulated


@pytest.mark.parametrize(("message", "reasons"), [(NO_PAYLOAD, ["pilots leave without a payload"]), ("", [])])
@simulated
async def test_pilots_whose_output_says_that_they_ran_no_job_slow_their_request(rig, message, reasons):
    class Explained(ModelBackend):
        async def outcomes(self, pilots):
            endings = await super().outcomes(pilots)
            return {pilot: replace(ending, message=message) for pilot, ending in endings.items()}

    rig.backend_type = Explained
    await rig.start("[entries.e]\n")
    rig.site(slots=5, runtime=1200)
    await rig.ask(5)
    await rig.wait(1300)
    assert [health.reason for _, health in rig.ledger.health.backed_off()] == reasons
