"""What all command-line batch systems share: staging, submission, output and clean-up."""

import asyncio
import re
import secrets
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, TypeVar

from broker.backends.cluster.login import Command, Login
from broker.backends.cluster.settings import ClusterSettings
from broker.backends.cluster.tags import Tags
from broker.backends.cluster.work_dir import WorkDir, chunks
from broker.backends.output import MESSAGE_BYTES, log_files, read_logs, with_last_line
from broker.backends.protocol import OUTPUT_BYTES, Backend, BackendError, Batch, Finding, Logs, OptionsT
from broker.backends.renewal import Renewal
from broker.model.pilots import Ending, Outcome, PilotRef
from broker.model.replies import Accepted, InDoubt, Listing, Refused
from broker.model.units import format_duration
from broker.process.command import Result

ClusterT = TypeVar("ClusterT", bound=ClusterSettings)
T = TypeVar("T")

_IDS_AT_ONCE = 500  # The ids may form one word, and BSD's csh takes no word over 8 kB.
_LARGEST_BATCH = 10_000
_OWN_FAILURES = range(1, 124)  # Other exit statuses may come from `timeout`, a signal or ssh.
_NO_OUTPUT = "it left no output in work_dir; check that the nodes mount that folder"


class ClusterBackend(Backend[ClusterT, OptionsT]):
    """A back end whose queue is driven by commands. docs/plugins.md says what a subclass fills in."""

    Settings: ClassVar[type[ClusterSettings]] = ClusterSettings
    STARTER_SETTINGS = (
        '# ssh = "pilot@login.example.org"  # Default: the commands run on this machine.',
        '# work_dir = "/scratch/pilot/broker"  # For pilots\' files and output. '
        "The nodes must mount it, but not state_dir.",
    )

    PREAMBLE: ClassVar[Sequence[str]]  # Lines of the job script. They must set PILOT_JOB_ID.
    RUN: ClassVar[Sequence[str]] = ('exec "$@"',)  # Its last lines. "$@" is the pilot's command.
    COMMUNICATION_ERROR: ClassVar[re.Pattern[str]]  # A failed submission that may have made a job.
    REFUSAL: ClassVar[re.Pattern[str]]  # A failed submission that made no job, whatever its exit status.
    HARMLESS: ClassVar[re.Pattern[str]]  # A removal or release that came too late.
    ESCAPE_NAMES: ClassVar[bool] = False  # Job names may have only letters, digits and `._-`.
    # Patterns of the daemon's environment variables that the commands get on this machine.
    INHERITS: ClassVar[Sequence[str]] = ("KRB5*",)

    def __init__(self, name: str, settings: ClusterT, broker_name: str, state_dir: Path) -> None:
        super().__init__(name, settings, broker_name, state_dir)
        self.login = Login(settings.ssh, settings.timeout, self.INHERITS, self.sudo_user)
        self.work_dir = WorkDir(settings.work_dir, self.login, state_dir)
        self.tags = Tags(broker_name, name, self.ESCAPE_NAMES)
        self.max_array_size = 1000

    @abstractmethod
    def submit_command(self, batch: Batch[OptionsT]) -> Command:
        """The command that submits the batch. It gets the job script on standard input."""

    @abstractmethod
    def job_ids(self, answer: str, count: int) -> Sequence[str]:
        """Each pilot's id, from the submit command's output. Empty unless that names exactly one job."""

    @abstractmethod
    async def list_pilots(self, *, everything: bool) -> Listing:
        """As `Backend.list`."""

    @abstractmethod
    async def read_endings(self, pilots: Sequence[PilotRef]) -> dict[PilotRef, Ending]:
        """As `Backend.outcomes`, for at least one pilot."""

    async def read_configuration(self) -> None:
        """Learn the cluster's settings, such as `max_array_size`. It follows each full listing."""

    def option_problems(self, batch: Batch[OptionsT]) -> Iterable[str]:
        return ()

    def one_by_one(self, batch: Batch[OptionsT]) -> bool:
        """Whether no array can express this batch, so that each pilot needs its own submit command."""
        return False

    def sets_directory(self, options: OptionsT) -> bool:
        """Whether the options choose a pilot's starting directory. If not, each gets an empty one."""
        return False

    @property
    def sudo_user(self) -> str | None:
        return None

    @property
    def queue(self) -> str:
        arguments = [word for word in self.settings.ssh or () if word != "ssh"]
        return " ".join([*arguments, self.sudo_user or ""])

    @property
    def max_batch(self) -> int:
        return min(max(self.max_array_size, 1), _LARGEST_BATCH)

    def hosts(self, options: OptionsT) -> Sequence[str]:
        return [self.login.host] if self.login.host else []

    def account(self, options: OptionsT) -> str:
        return self.login.account

    def renews(self, options: OptionsT) -> bool:
        return True

    def problems(self, batch: Batch[OptionsT]) -> Sequence[str]:
        found = [f"{self.settings.type}: {problem}" for problem in self.option_problems(batch)]
        return tuple(dict.fromkeys([*found, *super().problems(batch)]))

    def render(self, batch: Batch[OptionsT]) -> Mapping[str, object]:
        sent = replace(batch, count=1) if self.one_by_one(batch) else batch
        words = [*self.login.sudo, *self.submit_command(sent).words]
        return {"command": words, "script": self._script(batch)}

    def _script(self, batch: Batch[OptionsT]) -> str:
        own_directory = not self.sets_directory(batch.options)
        return self.work_dir.script(batch, self.PREAMBLE, self.RUN, own_directory=own_directory)

    async def list(self, *, everything: bool) -> Listing:
        listing = await self.list_pilots(everything=everything)
        if everything:
            with suppress(BackendError):  # The defaults are safe.
                await self.read_configuration()
        return listing

    async def submit(self, batch: Batch[OptionsT]) -> Accepted | Refused | InDoubt:
        if problems := self.problems(batch):
            return Refused("; ".join(problems))
        try:
            await self.work_dir.stage(batch)
        except BackendError as error:
            return Refused(f"its files cannot be staged: {error}")
        return await (self._send_each(batch) if self.one_by_one(batch) else self._send(batch))

    async def _send_each(self, batch: Batch[OptionsT]) -> Accepted | Refused | InDoubt:
        """It stops well within the timeout: the last command may use all of it, and other entries wait."""
        taken, deadline = list[str](), time.monotonic() + self.settings.timeout / 4
        while len(taken) < batch.count:
            if taken and time.monotonic() > deadline:
                return Refused("the rest goes in the next batch", taken, out_of_time=True)
            answer = await self._send(replace(batch, count=1))
            if not isinstance(answer, Accepted):
                return replace(answer, taken=taken) if isinstance(answer, Refused) else answer
            taken += answer.job_ids
        return Accepted(taken)

    async def _send(self, batch: Batch[OptionsT]) -> Accepted | Refused | InDoubt:
        call = self.submit_command(batch)
        result = await self.login.run(call, self._script(batch).encode())
        job_ids = self.job_ids(result.stdout, batch.count)
        if job_ids and result.status == 0:
            return Accepted(job_ids)
        reason = self.login.explain(call, result)
        return Refused(reason) if not job_ids and self._is_refusal(result) else InDoubt(reason)

    def _is_refusal(self, result: Result) -> bool:
        """Sites word refusals freely, so any error message counts, unless the reply may have been lost."""
        said = f"{result.stderr}\n{result.stdout}".strip()
        if result.never_started:
            return True
        if not result.status or result.timed_out or not said or self.COMMUNICATION_ERROR.search(said):
            return False
        return result.status in _OWN_FAILURES or bool(self.REFUSAL.search(said))

    async def act(self, call: Command, job_ids: Sequence[str]) -> None:
        """Run a command on these jobs. With no id nothing runs, since it might act on other jobs."""
        for some in chunks(job_ids, _IDS_AT_ONCE):
            result = await self.login.run(call._replace(words=[*call.words, *some]))
            harmless = self.HARMLESS.search(result.stderr + result.stdout)
            if result.timed_out or (result.status and not harmless):
                raise BackendError(self.login.explain(call, result))

    async def outcomes(self, pilots: Sequence[PilotRef]) -> Mapping[PilotRef, Ending]:
        endings = await self.read_endings(pilots) if pilots else {}
        failed = {self._log_paths(p)[1]: p for p, end in endings.items() if end.outcome is Outcome.FAILED}
        with suppress(BackendError):  # An outcome is valid without its message.
            texts = await self.work_dir.tails(list(failed), MESSAGE_BYTES)
            for path, pilot in failed.items():
                if path in texts:
                    endings[pilot] = with_last_line(endings[pilot], texts[path])
                elif not endings[pilot].message:
                    endings[pilot] = replace(endings[pilot], message=_NO_OUTPUT)
        return endings

    async def logs(self, pilot: PilotRef) -> Logs:
        copies = log_files(self.log_dir(pilot.batch), pilot.job_id)
        paths = self._log_paths(pilot)
        kept = await asyncio.to_thread(read_logs, *copies)
        if kept == Logs() and (found := await self.work_dir.tails(paths)):
            return Logs(*(found.get(path, "") for path in paths))
        return await asyncio.to_thread(read_logs, *copies)  # A clean-up may have copied them meanwhile.

    async def outputs(self, pilots: Sequence[PilotRef]) -> Mapping[PilotRef, str]:
        by_path = {self._log_paths(pilot)[0]: pilot for pilot in pilots if pilot.batch}
        texts = await self.work_dir.tails(list(by_path), OUTPUT_BYTES)
        return {by_path[path]: text for path, text in texts.items() if text}

    def _log_paths(self, pilot: PilotRef) -> Sequence[str]:
        return [self.work_dir.pilot_file(pilot, kind) for kind in ("out", "err")]

    async def renew(self, renewals: Mapping[str, Renewal]) -> None:
        await self.work_dir.renew(renewals)

    async def clean_up(self, batches: Sequence[str]) -> None:
        await self.work_dir.clean_up({batch: self.log_dir(batch) for batch in batches})

    async def diagnose(self, batches: Sequence[Batch[OptionsT]]) -> Sequence[Finding]:
        subject, trial = f"work_dir {self.work_dir.path}", secrets.token_hex(8)
        try:
            await self.work_dir.make(trial)
        except BackendError as error:
            fix = "set work_dir to a folder that the pilots' account can write to and that the nodes mount"
            return [Finding(subject, str(error), fix)]
        await self.work_dir.delete([trial])
        return [Finding(subject)]

    async def close(self) -> None:
        await self.login.close()


def array_ids(pilots: Iterable[PilotRef]) -> Iterator[Sequence[str]]:
    """The numbers that the pilots' ids begin with, in groups that each fit on a command line."""
    return chunks(sorted({m[0] for pilot in pilots if (m := re.match(r"\d+", pilot.job_id))}), _IDS_AT_ONCE)


def match_pilots(pilots: Iterable[PilotRef], found: Mapping[tuple[str, str], T]) -> dict[PilotRef, T]:
    """Look pilots up by job id and batch id, since a queue may give an old id to another job."""
    return {pilot: found[key] for pilot in pilots if (key := (pilot.job_id, pilot.batch)) in found}


def walltime_finding(subject: str, walltime: float, limit: float, limit_name: str) -> Finding:
    if walltime <= limit:
        return Finding(subject)
    problem = f"{format_duration(walltime)} is more than {limit_name}, {format_duration(limit)}"
    return Finding(subject, problem, "shorten the pilot's walltime, or send it where the limit is longer")
