"""APEL's individual job records."""

import asyncio
import re
import time
from collections.abc import Callable, Sequence

from broker.accounting.export.destination import Destination, ExportError
from broker.accounting.export.outgoing import Outgoing
from broker.accounting.export.runs import Run, runs_of
from broker.config.exports import ApelSettings
from broker.model.records import Pilot

_HEADER = "APEL-individual-job-message: v0.3\n"
_NOT_IN_VALUE = re.compile(r"[^ -~]|%")  # SSM decodes ASCII, and APEL splits records at any %%.
_LONGEST_QUEUE = 100
_LONGEST_VALUE = 255
_LATEST_END = 86400  # From now. APEL refuses a whole message for one end that lies two days ahead.


class Apel(Destination):
    def __init__(self, settings: ApelSettings, broker: str) -> None:
        self.subject = f"APEL at {settings.directory}"
        self._broker = broker
        self._outgoing = Outgoing(settings.directory, broker)

    async def check(self) -> None:
        await _in_thread(self._outgoing.check)

    async def open(self) -> None:
        await self.check()

    async def send(self, pilots: Sequence[Pilot]) -> dict[int, str]:
        runs, latest = runs_of(pilots), time.time() + _LATEST_END
        refused = {run.pilot.id: "its end lies in the future" for run in runs if run.end > latest}
        if runs := [run for run in runs if run.pilot.id not in refused]:
            records = {_value(run.id): record(run, self._broker) for run in runs}
            await _in_thread(lambda: self._outgoing.add(_HEADER, records))
        return refused


def record(run: Run, broker: str) -> str:
    place = run.pilot.place
    fields = {
        "Site": run.site,
        "SubmitHost": broker,
        "MachineName": place.backend,
        "Queue": place.entry[:_LONGEST_QUEUE],
        "LocalJobId": run.id,
        "LocalUserId": place.client,
        "VO": run.vo,
        "WallDuration": run.end - run.start,
        "CpuDuration": run.cpu_time,
        "Processors": run.cores,
        "NodeCount": 1,
        "StartTime": run.start,
        "EndTime": run.end,
        "InfrastructureDescription": "pilot-broker",
        "InfrastructureType": "grid",
        "ServiceLevelType": "HEPscore23",
        "ServiceLevel": f"{run.hepscore23:.3f}",
    }
    return "".join(f"{key}: {_value(value)}\n" for key, value in fields.items()) + "%%\n"


def _value(value: object) -> str:
    return _NOT_IN_VALUE.sub("_", str(value))[:_LONGEST_VALUE]


async def _in_thread(work: Callable[[], None]) -> None:
    try:
        await asyncio.to_thread(work)
    except OSError as error:
        raise ExportError(error.strerror or str(error)) from None
