"""The HTCondor back end. Every call to the schedd goes through a worker process."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from broker.backends.htcondor import description, gridmanager
from broker.backends.htcondor.audience import audience_of
from broker.backends.htcondor.description import HTCondorOptions, grid_type_of
from broker.backends.htcondor.worker import Worker
from broker.backends.output import add_error_lines, log_files, read_logs, read_outputs
from broker.backends.protocol import Backend, BackendError, Batch, Finding, Logs
from broker.config.tables import BackendSettings
from broker.model.pilots import Ending, PilotRef, Seen
from broker.model.replies import Accepted, InDoubt, Listing, Refused
from broker.model.staging import Clutter
from broker.process.worker import WorkerError

_SCHEDD = "broker.backends.htcondor.schedd:Schedd"
_LISTER = "broker.backends.htcondor.listing:Lister"


class HTCondorSettings(BackendSettings):
    schedd: str | None = Field(None, min_length=1)  # None means this machine's.
    collector: str | None = Field(None, min_length=1)  # None means the one in HTCondor's configuration.


class HTCondorBackend(Backend[HTCondorSettings, HTCondorOptions]):
    Settings = HTCondorSettings
    Options = HTCondorOptions
    renews_through_collector = True
    LISTING_FIX = (
        "check schedd and collector in [backends.{name}], that the schedd runs, and that {user} has "
        "an IDTOKEN for it in ~/.condor/tokens.d"
    )
    STARTER_SETTINGS = ('# schedd = "schedd.example.org"  # Default: this machine\'s.',)
    STARTER_OPTIONS = (
        "# Without these two, pilots are vanilla jobs in the schedd's own pool.",
        '# htcondor = { grid_resource = "condor ce.example.org ce.example.org:9619" }',
        '# credentials = { scitoken_file = "credentials/{entry}.token" }',
    )

    def __init__(self, name: str, settings: HTCondorSettings, broker_name: str, state_dir: Path) -> None:
        super().__init__(name, settings, broker_name, state_dir)
        schedd = (settings.schedd, settings.collector, broker_name)
        self._lister = Worker(_LISTER, name, *schedd)
        self._submitter = Worker(_SCHEDD, *schedd)
        self._helper = Worker(_SCHEDD, *schedd)  # Separate, so that killing it puts no batch in doubt.
        self._submitted: list[int] = []  # Clusters that were accepted since the last listing began.
        self._read_everything = False  # After a call with no answer.

    @property
    def queue(self) -> str:
        """A schedd's name includes its host, so the collector adds nothing."""
        return (self.settings.schedd or "").lower()

    def problems(self, batch: Batch[HTCondorOptions]) -> Sequence[str]:
        return tuple(description.problems(batch, self.broker_name, self.log_dir(batch.id)))

    def local_files(self, batch: Batch[HTCondorOptions]) -> Mapping[Path, int]:
        return dict.fromkeys(description.local_files(batch), os.F_OK)

    def sends_with_token(self, options: HTCondorOptions, clutter: Clutter) -> bool:
        """An HTCondor-CE gets the first line that is no comment, and ARC the whole file."""
        return options.behind_ce if clutter == "a byte order mark" else grid_type_of(options) == "arc"

    def hosts(self, options: HTCondorOptions) -> Sequence[str]:
        return description.hosts(options)

    @classmethod
    def audience(cls, options: HTCondorOptions) -> str | None:
        return audience_of(options)

    def account(self, options: HTCondorOptions) -> str | None:
        return description.account(options)

    def renews(self, options: HTCondorOptions) -> bool:
        """Files are read as a job starts, unless the gridmanager has sent them to another machine."""
        return description.grid_type_of(options) in (None, "batch") and not description.hosts(options)

    def render(self, batch: Batch[HTCondorOptions]) -> Mapping[str, object]:
        return {"submit": self._describe(batch)}

    def _describe(self, batch: Batch[HTCondorOptions]) -> dict[str, str]:
        return description.describe(batch, self.broker_name, self.log_dir(batch.id))

    async def _call(self, worker: Worker, method: str, *arguments: object) -> Any:
        try:
            return await worker.call(method, *arguments, timeout=self.settings.timeout)
        except WorkerError as error:
            raise BackendError(self._about_schedd(str(error))) from None

    def _about_schedd(self, text: str) -> str:
        return f"{self.settings.schedd or 'the local schedd'}: {text}"

    async def list(self, *, everything: bool) -> Listing:
        everything, self._read_everything = everything or self._read_everything, False
        submitted, self._submitted = self._submitted, []
        try:
            whole, *changes = await self._call(self._lister, "list", everything, submitted)
        except BaseException:
            self._read_everything = True
            raise
        pilots: list[Seen] = []
        gone: list[str] = []
        for seen, job_ids in changes:
            if seen is None:
                gone += job_ids
            else:
                rest = seen[1:]  # `Seen(...)` takes several times as long.
                pilots += [tuple.__new__(Seen, (job_id, *rest)) for job_id in job_ids]
        return Listing(pilots, None if whole else gone)

    async def submit(self, batch: Batch[HTCondorOptions]) -> Accepted | Refused | InDoubt:
        if problems := self.problems(batch):
            return Refused("; ".join(problems))
        keys = self._describe(batch)
        keys |= description.cancelled_defaults(batch.options, keys)
        try:
            answer = await self._call(self._submitter, "submit", keys, batch.count)
        except BaseException as error:
            self._read_everything = True
            if isinstance(error, BackendError):
                return InDoubt(str(error))
            raise
        if isinstance(answer, str):
            return Refused(self._about_schedd(answer))
        self._submitted.append(answer)
        return Accepted([f"{answer}.{process}" for process in range(batch.count)])

    async def remove(self, pilots: Sequence[PilotRef], *, spare_started: bool, force: bool = False) -> None:
        if pilots:
            await self._call(self._helper, "remove", pilots, spare_started, force)

    async def release(self, pilots: Sequence[PilotRef]) -> None:
        if pilots:
            await self._call(self._helper, "release", pilots)

    async def outcomes(self, pilots: Sequence[PilotRef]) -> Mapping[PilotRef, Ending]:
        endings = await self._call(self._lister, "outcomes", pilots) if pilots else {}
        return await asyncio.to_thread(add_error_lines, endings, self.log_dir)

    async def logs(self, pilot: PilotRef) -> Logs:
        files = (await self._output_files([pilot])).get(pilot)
        return await asyncio.to_thread(read_logs, *files) if files else Logs()

    async def outputs(self, pilots: Sequence[PilotRef]) -> Mapping[PilotRef, str]:
        return await asyncio.to_thread(read_outputs, await self._output_files(pilots))

    async def _output_files(self, pilots: Sequence[PilotRef]) -> dict[PilotRef, tuple[Path, Path]]:
        files = {pilot: log_files(self.log_dir(pilot.batch), pilot.job_id) for pilot in pilots if pilot.batch}
        # Another factory submitted these, and chose where their output goes.
        if adopted := [pilot for pilot in pilots if not pilot.batch]:
            files |= await self._call(self._helper, "output_files", adopted)
        return files

    async def diagnose(self, batches: Sequence[Batch[HTCondorOptions]]) -> Sequence[Finding]:
        findings = [Finding("job history")]
        if not await self._call(self._helper, "keeps_history"):
            problem = "the schedd keeps none, so every pilot's outcome will be unknown"
            findings = [Finding("job history", problem, "set HISTORY in the schedd's configuration")]
        for batch in batches:
            subject = f"submit keys of {batch.place.entry}/{batch.place.sub_entry}"
            if wrong := await self._call(self._helper, "unparsable", self._describe(batch)):
                fix = """write a string with its quotes, as in "+Project" = '"astro"'"""
                findings.append(Finding(subject, f"not a ClassAd expression: {', '.join(wrong)}", fix))
            else:
                findings.append(Finding(subject))
        settings = await self._call(self._helper, "settings", gridmanager.SETTING)
        return (*dict.fromkeys(findings), *gridmanager.limits(batches, settings))

    async def close(self) -> None:
        await asyncio.gather(*(worker.close() for worker in (self._lister, self._submitter, self._helper)))
