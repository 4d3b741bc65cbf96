"""Submission, output and clean-up, which differ between Slurm and LSF only in their commands' words."""

import asyncio
import re
import secrets
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, TypeVar

from broker.backends.cluster.login import Command, Login
from broker.backends.cluster.settings import ClusterSettings
from broker.backends.cluster.work_dir import WorkDir, chunks, log_name
from broker.backends.output import read_logs
from broker.backends.protocol import Backend, BackendError, Batch, Finding, Logs, OptionsT
from broker.model.pilots import Ending, Outcome, PilotRef
from broker.model.replies import Accepted, InDoubt, Refused
from broker.model.units import format_duration
from broker.process.command import Result

ClusterT = TypeVar("ClusterT", bound=ClusterSettings)

IDS_AT_ONCE = 500  # They may be one word, and BSD's csh takes none over 8 kB.
_LARGEST_BATCH = 10_000
_OWN_FAILURES = range(1, 124)  # Other statuses may come from `timeout`, a signal or ssh.
_NO_OUTPUT = "it left no output in work_dir; check that the nodes mount that folder"


class ClusterBackend(Backend[ClusterT, OptionsT]):
    # What the commands say when: nothing was submitted; a reply may have been lost; a job was past acting on.
    REFUSAL: ClassVar[re.Pattern[str]]
    COMMUNICATION_ERROR: ClassVar[re.Pattern[str]]
    HARMLESS: ClassVar[re.Pattern[str]]
    SUBMIT_WRAPPER: ClassVar[Sequence[str]] = ()  # Words that come before the submission's own.

    _array_size = 1000

    @abstractmethod
    def _submission(self, batch: Batch[OptionsT]) -> Command: ...

    @abstractmethod
    def _script(self, batch: Batch[OptionsT]) -> bytes: ...

    @abstractmethod
    def _job_ids(self, answer: str, count: int) -> Sequence[str]:
        """Empty unless the answer to a submission names one job."""

    @abstractmethod
    def _option_problems(self, batch: Batch[OptionsT]) -> Iterable[str]: ...

    @abstractmethod
    async def _records(self, pilots: Sequence[PilotRef]) -> dict[PilotRef, Ending]: ...

    @property
    def _sudo_user(self) -> str | None:
        return None

    @cached_property
    def _login(self) -> Login:
        return Login(self.settings.ssh, self.settings.timeout, self._sudo_user)

    @cached_property
    def _work_dir(self) -> WorkDir:
        return WorkDir(self.settings.work_dir, self._login, self.state_dir)

    @property
    def queue(self) -> str:
        arguments = [word for word in self.settings.ssh or () if word != "ssh"]
        return " ".join([*arguments, self._sudo_user or ""])

    @property
    def max_batch(self) -> int:
        return min(max(self._array_size, 1), _LARGEST_BATCH)

    def hosts(self, options: OptionsT) -> Sequence[str]:
        return [self._login.host] if self._login.host else []

    def account(self, options: OptionsT) -> str:
        return self._login.account

    def problems(self, batch: Batch[OptionsT]) -> Sequence[str]:
        found = [f"{self.settings.type}: {problem}" for problem in self._option_problems(batch)]
        if any("\0" in text for text in batch.pilot.arguments):
            found.append("an argument cannot hold a NUL character")
        return tuple(dict.fromkeys(found))

    def render(self, batch: Batch[OptionsT]) -> Mapping[str, object]:
        words = self._login.spelled(self._submission(batch).words)
        return {"command": words, "script": self._script(batch).decode()}

    async def submit(self, batch: Batch[OptionsT]) -> Accepted | Refused | InDoubt:
        if problems := self.problems(batch):
            return Refused("; ".join(problems))
        try:
            await self._work_dir.stage(batch)
        except BackendError as error:
            return Refused(f"its files cannot be staged: {error}")
        call = self._submission(batch)
        result = await self._login.run(self._wrapped(call), self._script(batch))
        job_ids = self._job_ids(result.stdout, batch.count)
        if job_ids and result.status == 0:
            return Accepted(job_ids)
        reason = self._login.explain(call, result)
        return Refused(reason) if not job_ids and self._is_refusal(result) else InDoubt(reason)

    def _wrapped(self, call: Command) -> Command:
        return call._replace(words=[*self.SUBMIT_WRAPPER, *call.words])

    def _is_refusal(self, result: Result) -> bool:
        """Sites word their refusals freely, so any complaint is one, unless the reply may have been lost."""
        said = f"{result.stderr}\n{result.stdout}".strip()
        if result.never_started:
            return True
        if not result.status or result.timed_out or not said or self.COMMUNICATION_ERROR.search(said):
            return False
        return result.status in _OWN_FAILURES or bool(self.REFUSAL.search(said))

    async def outcomes(self, pilots: Sequence[PilotRef]) -> Mapping[PilotRef, Ending]:
        endings = await self._records(pilots) if pilots else {}
        failed = {self._log(p, "err"): p for p, end in endings.items() if end.outcome is Outcome.FAILED}
        with suppress(BackendError):  # The outcomes stand without these.
            texts = await self._work_dir.tails(list(failed), 500)
            for path, pilot in failed.items():
                words = [endings[pilot].message, texts.get(path, "").strip().rpartition("\n")[2]]
                message = ": ".join(filter(None, words)) or ("" if path in texts else _NO_OUTPUT)
                endings[pilot] = replace(endings[pilot], message=message)
        return endings

    async def logs(self, pilot: PilotRef) -> Logs:
        copies = [self.log_dir(pilot.batch) / log_name(pilot.job_id, stream) for stream in ("out", "err")]
        paths = [self._log(pilot, "out"), self._log(pilot, "err")]
        kept = await asyncio.to_thread(read_logs, *copies)
        if kept == Logs() and (found := await self._work_dir.tails(paths)):
            return Logs(*(found.get(path, "") for path in paths))
        return await asyncio.to_thread(read_logs, *copies)  # A clean-up may have come between.

    async def clean_up(self, batches: Sequence[str]) -> None:
        await self._work_dir.clean_up({batch: self.log_dir(batch) for batch in batches})

    async def diagnose(self, batches: Sequence[Batch[OptionsT]]) -> Sequence[Finding]:
        trial = secrets.token_hex(8)
        fix = "set work_dir to a folder that the pilots' account can write to and that the nodes mount"
        finding = await self._try(f"work_dir {self._work_dir.path}", self._work_dir.making(trial), fix)
        if not finding.problem:
            await self._work_dir.delete([trial])
        return [finding]

    async def close(self) -> None:
        await self._login.close()

    def _log(self, pilot: PilotRef, stream: str) -> str:
        return self._work_dir.log(pilot.batch, log_name(pilot.job_id, stream))

    async def _act(self, call: Command, job_ids: Sequence[str]) -> None:
        """Never without an id: `scancel` and `bkill` would take that for other jobs."""
        for some in chunks(job_ids, IDS_AT_ONCE):
            result = await self._login.run(call._replace(words=[*call.words, *some]))
            if result.status and (
                result.timed_out or not self.HARMLESS.search(result.stderr + result.stdout)
            ):
                raise BackendError(self._login.explain(call, result))

    async def _try(self, subject: str, call: Command, fix: str) -> Finding:
        try:
            await self._login.output(call)
        except BackendError as error:
            return Finding(subject, str(error), fix)
        return Finding(subject)


def walltime_finding(subject: str, walltime: float, limit: float, limit_name: str) -> Finding:
    if walltime <= limit:
        return Finding(subject)
    problem = f"{format_duration(walltime)} is more than {limit_name}, {format_duration(limit)}"
    return Finding(subject, problem, "shorten the pilot's walltime, or send it where the limit is longer")
