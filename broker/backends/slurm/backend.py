"""The Slurm back end."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from math import inf

from pydantic import field_validator

from broker.backends import BackendError, Batch, ClusterSettings, Command, Ending, Finding, Listing, PilotRef
from broker.backends.cluster.backend import ClusterBackend, array_ids, match_pilots, walltime_finding
from broker.backends.cluster.work_dir import chunks
from broker.backends.slurm import commands, records, sbatch
from broker.backends.slurm.sbatch import SlurmOptions
from broker.backends.slurm.squeue import Queue
from broker.model.pilots import Outcome

_SAFE_CTLD = (23, 11, 7)  # Before this version, `scancel --ctld` of one pending task cancels its whole array.
_TASKS_AT_ONCE = 400  # Their ids form one word, and BSD's csh takes no word over 8 kB.
_NO_ACCOUNTING = "accounting storage is disabled"
_SACCT = ("sacct", "--duplicates", "--noheader", "--noconvert", "--parsable2")


class SlurmSettings(ClusterSettings):
    cluster: str | None = None

    @field_validator("cluster")
    @classmethod
    def _names_one(cls, name: str | None) -> str | None:
        if name is not None and (name.lower() == "all" or not re.fullmatch(r"\w[\w.-]*", name)):
            raise ValueError("needs the name of one cluster, as `sacctmgr list clusters` shows it")
        return name


class SlurmBackend(ClusterBackend[SlurmSettings, SlurmOptions]):
    Settings = SlurmSettings
    Options = SlurmOptions
    LISTING_FIX = "check that {user} can run squeue with no prompt, through any ssh of [backends.{name}]"
    STARTER_OPTIONS = (
        '# slurm = { partition = "batch", account = "astro" }  # Default: the cluster\'s own.',
    )
    PREAMBLE = (
        "PILOT_JOB_ID=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}",
    )
    COMMUNICATION_ERROR = sbatch.COMMUNICATION_ERROR
    REFUSAL = sbatch.REFUSAL
    HARMLESS = re.compile("Invalid job id|already (completing|finished)|no longer pending")
    INHERITS = (
        *ClusterBackend.INHERITS,
        *("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET", "SLURM_UMASK"),
    )

    _version: tuple[int, ...] = ()

    def _slurm(self, name: str, *arguments: str) -> Command:
        return commands.command(self.settings.cluster, name, *arguments)

    @cached_property
    def _queue(self) -> Queue:
        return Queue(self.login, self._slurm, self.tags)

    @property
    def queue(self) -> str:
        cluster = self.settings.cluster
        return f"{super().queue} -M {cluster.lower()}" if cluster else super().queue

    def option_problems(self, batch: Batch[SlurmOptions]) -> Iterable[str]:
        yield from sbatch.problems(batch, self.tags.write(batch))
        if self.sets_directory(batch.options) and not self.work_dir.path.is_absolute():
            yield "the argument --chdir (-D) needs a work_dir that is an absolute path"

    def sets_directory(self, options: SlurmOptions) -> bool:
        return sbatch.given(options.arguments, "chdir", "D") is not None

    def submit_command(self, batch: Batch[SlurmOptions]) -> Command:
        log_folder = self.work_dir.log(batch.id, "")
        return self._slurm("sbatch", *sbatch.arguments(batch, self.tags.write(batch), log_folder))

    def job_ids(self, answer: str, count: int) -> Sequence[str]:
        found = sbatch.JOB_ID.findall(answer)
        if len(found) != 1:  # A login banner may come first, and a line of it may be a number too.
            return []
        return found if count == 1 else [f"{found[0]}_{index}" for index in range(count)]

    async def list_pilots(self, *, everything: bool) -> Listing:
        return await self._queue.list(everything=everything)

    async def read_configuration(self) -> None:
        text = await self.login.output(self._slurm("scontrol", "show", "config"))
        if sizes := re.findall(r"(?:^MaxArraySize += |\bmax_array_tasks=)(\d+)", text, re.MULTILINE):
            self.max_array_size = min(map(int, sizes))
        if version := re.search(r"^SLURM_VERSION += (\d+)\.(\d+)\.(\d+)", text, re.MULTILINE):
            self._version = tuple(map(int, version.groups()))

    async def remove(self, pilots: Sequence[PilotRef], *, spare_started: bool, force: bool = False) -> None:
        condition = ["--state=PENDING"] if spare_started else []
        if self._version >= _SAFE_CTLD:
            condition.append("--ctld")  # The controller checks the state, so no pilot can start in between.
        by_name = defaultdict(list)
        for pilot, name in (await self._job_names(pilots)).items():
            by_name[name].append(pilot.job_id)
        for name, job_ids in by_name.items():
            await self.act(self._slurm("scancel", f"--name={name}", *condition), job_ids)

    async def release(self, pilots: Sequence[PilotRef]) -> None:
        # scontrol takes a name or ids, not both, and by name it would release the whole batch.
        await self.act(self._slurm("scontrol", "release"), [p.job_id for p in await self._job_names(pilots)])

    async def _job_names(self, pilots: Sequence[PilotRef]) -> dict[PilotRef, str]:
        """Of the pilots that are still queued. A controller that lost its queue reuses their ids."""
        return match_pilots(pilots, await self._queue.job_names()) if pilots else {}

    async def read_endings(self, pilots: Sequence[PilotRef]) -> dict[PilotRef, Ending]:
        endings = match_pilots(pilots, await self._queue.endings())
        # Accounting remembers for longer, and knows who cancelled a job. But it may be absent, late or down.
        unclear = [p for p in pilots if p not in endings or endings[p].outcome is Outcome.REMOVED]
        try:
            # Tasks that were cancelled while they waited share one record, which only the array's id finds.
            answer = await self._sacct(
                array_ids(unclear), "--allocations", f"--format={records.SACCT_FORMAT}"
            )
        except BackendError:
            if not endings:
                raise
            answer = None
        for pilot, accounted in match_pilots(unclear, records.endings(answer or "")).items():
            # So far accounting may have only the run before a requeue.
            if pilot not in endings or accounted.outcome is Outcome.REMOVED:
                endings[pilot] = accounted
        return {pilot: replace(end, provisional=end.started is not None) for pilot, end in endings.items()}

    async def cpu_times(self, endings: Mapping[PilotRef, Ending]) -> Mapping[PilotRef, float | None]:
        ids = chunks(sorted({pilot.job_id for pilot in endings}), _TASKS_AT_ONCE)
        if (answer := await self._sacct(ids, f"--format={records.SACCT_FORMAT_WITH_CPU}")) is None:
            return dict.fromkeys(endings)
        found = match_pilots(endings, records.endings_with_cpu_time(answer))
        # A record with another start is that of a run before a requeue.
        return {pilot: end.cpu_time for pilot, end in found.items() if end.started == endings[pilot].started}

    async def _sacct(self, groups_of_ids: Iterable[Sequence[str]], *arguments: str) -> str | None:
        """None if the cluster keeps no accounts."""
        answers = []
        for ids in groups_of_ids:
            call = self._slurm(*_SACCT, *arguments, f"--jobs={','.join(ids)}")
            result = await self.login.run(call)
            if _NO_ACCOUNTING in result.stderr:
                return None
            if result.status:
                raise BackendError(self.login.explain(call, result))
            answers.append(result.stdout)
        return "\n".join(answers)

    async def _accounting_note(self) -> str | None:
        try:
            await self.login.output(self._slurm(*_SACCT, "--allocations", "--starttime=now"))
        except BackendError as error:
            return f"cpu time is unknown, and outcomes are known only for MinJobAge, as {error}"
        text = await self.login.output(self._slurm("scontrol", "show", "config"))
        if re.search(r"^JobAcctGatherType += (\(null\)|\S*none)", text, re.MULTILINE):
            return "Slurm has no JobAcctGatherType, so it counts no cpu time for grid accounting"
        return None

    async def diagnose(self, batches: Sequence[Batch[SlurmOptions]]) -> Sequence[Finding]:
        findings = [
            *await super().diagnose(batches),
            Finding("accounting", fix=await self._accounting_note()),
        ]
        shown = await self.login.output(self._slurm("scontrol", "--all", "--oneliner", "show", "partition"))
        tried: dict[tuple[str, ...], Finding] = {}  # A site's throttle counts each try as a submission.
        for batch in batches:
            arguments = tuple(sbatch.arguments(batch, "pilot-broker-check", "/tmp"))
            if arguments not in tried:
                tried[arguments] = await self._try_sbatch(arguments, sbatch.max_times(shown))
            account = sbatch.given(arguments, "account", "A")
            subject = f"sbatch for {batch.place.entry}/{batch.place.sub_entry}"
            subject += f" under the account {account}" if account else ""
            findings.append(replace(tried[arguments], subject=subject))
        return tuple(dict.fromkeys(findings))

    async def _try_sbatch(self, arguments: Sequence[str], max_times: Mapping[str, float]) -> Finding:
        call = self._slurm("sbatch", "--test-only", "--wrap=true", *arguments)
        result = await self.login.run(call)
        if result.status:
            fix = "compare the entry's partition, account and pilot with what sinfo shows"
            return Finding("sbatch", self.login.explain(call, result), fix)
        # Unless the site sets EnforcePartLimits, Slurm accepts a job that is too long, and never starts it.
        names = sbatch.partitions(arguments, result.stderr)
        limit = max((max_times.get(name, inf) for name in names), default=inf)
        limit_name = f"the MaxTime of partition {','.join(names)}"
        return walltime_finding("sbatch", sbatch.shortest_walltime(arguments), limit, limit_name)
