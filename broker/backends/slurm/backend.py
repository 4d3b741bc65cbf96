"""The back end."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from math import inf

from pydantic import field_validator

from broker.backends.cluster import tags
from broker.backends.cluster.backend import IDS_AT_ONCE, ClusterBackend, walltime_finding
from broker.backends.cluster.login import Command
from broker.backends.cluster.settings import ClusterSettings
from broker.backends.cluster.work_dir import chunks
from broker.backends.protocol import BackendError, Batch, Finding
from broker.backends.slurm import partitions, records, sbatch
from broker.backends.slurm.commands import Commands
from broker.backends.slurm.sbatch import SlurmOptions
from broker.backends.slurm.squeue import Queue
from broker.model.pilots import Ending, Outcome, PilotRef
from broker.model.replies import Listing

_SAFE_CTLD = (23, 11, 7)  # Before it, `scancel --ctld` of one pending task cancels its whole array.
_NO_ACCOUNTING = "accounting storage is disabled"
_SET_JOB_ID = "PILOT_JOB_ID=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
_SACCT = ("--allocations", "--duplicates", "--noheader", "--noconvert", "--parsable2")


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
    REFUSAL = sbatch.REFUSAL
    COMMUNICATION_ERROR = sbatch.COMMUNICATION_ERROR
    SUBMIT_WRAPPER = sbatch.WITHOUT_RETRIES
    HARMLESS = re.compile("Invalid job id|already (completing|finished)|no longer pending")

    _version: tuple[int, ...] = ()

    @cached_property
    def _slurm(self) -> Commands:
        return Commands(self.settings.cluster)

    @cached_property
    def _queue(self) -> Queue:
        return Queue(self._login, self._slurm, self.name, self.broker_name)

    @property
    def queue(self) -> str:
        cluster = self.settings.cluster
        return f"{super().queue} -M {cluster.lower()}" if cluster else super().queue

    async def list(self, *, everything: bool) -> Listing:
        listing = await self._queue.list(everything=everything)
        if everything:
            with suppress(BackendError):  # The defaults are safe.
                await self._read_configuration()
        return listing

    async def _read_configuration(self) -> None:
        text = await self._login.output(self._slurm("scontrol", "show", "config"))
        if sizes := re.findall(r"(?:^MaxArraySize += |\bmax_array_tasks=)(\d+)", text, re.MULTILINE):
            self._array_size = min(map(int, sizes))
        if version := re.search(r"^SLURM_VERSION += (\d+)\.(\d+)\.(\d+)", text, re.MULTILINE):
            self._version = tuple(map(int, version.groups()))

    def _option_problems(self, batch: Batch[SlurmOptions]) -> Iterable[str]:
        yield from sbatch.problems(batch, tags.write(self.broker_name, batch))
        if sbatch.gives(batch.options, "chdir", "D") and not self._work_dir.path.is_absolute():
            yield "the argument --chdir (-D) needs a work_dir that is an absolute path"

    def _submission(self, batch: Batch[SlurmOptions]) -> Command:
        name = tags.write(self.broker_name, batch)
        return self._slurm("sbatch", *sbatch.arguments(batch, name, self._work_dir.log(batch.id, "")))

    def _script(self, batch: Batch[SlurmOptions]) -> bytes:
        own_directory = not sbatch.gives(batch.options, "chdir", "D")
        return self._work_dir.script(batch, [_SET_JOB_ID], own_directory=own_directory)

    def _job_ids(self, answer: str, count: int) -> Sequence[str]:
        return sbatch.job_ids(answer, count)

    async def remove(self, pilots: Sequence[PilotRef], *, spare_started: bool, force: bool = False) -> None:
        condition = ["--state=PENDING"] if spare_started else []
        if self._version >= _SAFE_CTLD:
            condition.append("--ctld")  # The controller checks it, so none can start in between.
        for name, job_ids in (await self._still_ours(pilots)).items():
            await self._act(self._slurm("scancel", f"--name={name}", *condition), job_ids)

    async def release(self, pilots: Sequence[PilotRef]) -> None:
        # scontrol takes a name or ids, not both, and by name it would release the whole batch.
        job_ids = [job_id for some in (await self._still_ours(pilots)).values() for job_id in some]
        await self._act(self._slurm("scontrol", "release"), job_ids)

    async def _still_ours(self, pilots: Sequence[PilotRef]) -> Mapping[str, Sequence[str]]:
        """Their ids by their jobs' names. A controller that lost its queue gives old ids to other jobs."""
        names = await self._queue.job_names() if pilots else {}
        by_name = defaultdict(list)
        for pilot in pilots:
            if name := names.get((pilot.job_id, pilot.batch)):
                by_name[name].append(pilot.job_id)
        return by_name

    async def _records(self, pilots: Sequence[PilotRef]) -> dict[PilotRef, Ending]:
        endings = _of_pilots(await self._queue.endings(), pilots)
        # Accounting remembers for longer, and knows who cancelled a job. But it may be absent, late or down.
        unclear = [p for p in pilots if p not in endings or endings[p].outcome is Outcome.REMOVED]
        try:
            return endings | _of_pilots(await self._accounted(unclear), unclear)
        except BackendError:
            if not endings:
                raise
            return endings

    async def _accounted(self, pilots: Sequence[PilotRef]) -> dict[tuple[str, str], Ending]:
        # Tasks that were cancelled while they waited share one record, which only the array's id finds.
        arrays = {pilot.job_id.partition("_")[0] for pilot in pilots}
        found: dict[tuple[str, str], Ending] = {}
        for some in chunks(sorted(arrays), IDS_AT_ONCE):
            call = self._slurm(
                "sacct", *_SACCT, f"--format={records.SACCT_FORMAT}", f"--jobs={','.join(some)}"
            )
            result = await self._login.run(call)
            if _NO_ACCOUNTING in result.stderr:
                break
            if result.status:
                raise BackendError(self._login.explain(call, result))
            found |= records.endings(result.stdout)
        return found

    async def diagnose(self, batches: Sequence[Batch[SlurmOptions]]) -> Sequence[Finding]:
        findings = [*await super().diagnose(batches)]
        sacct = await self._try("accounting", self._slurm("sacct", *_SACCT, "--starttime=now"), "")
        note = f"outcomes are known only while squeue shows them (MinJobAge), as {sacct.problem}"
        findings.append(Finding(sacct.subject, fix=note if sacct.problem else None))
        shown = await self._login.output(self._slurm("scontrol", "--all", "--oneliner", "show", "partition"))
        tried: dict[tuple[str, ...], Finding] = {}  # A site's throttle counts each try as a submission.
        for batch in batches:
            arguments = tuple(sbatch.arguments(batch, "pilot-broker-check", "/tmp"))
            if arguments not in tried:
                tried[arguments] = await self._try_sbatch(arguments, partitions.max_times(shown))
            subject = f"sbatch for {batch.place.entry}/{batch.place.sub_entry}"
            findings.append(replace(tried[arguments], subject=subject))
        return tuple(dict.fromkeys(findings))

    async def _try_sbatch(self, arguments: Sequence[str], max_times: Mapping[str, float]) -> Finding:
        call = self._slurm("sbatch", "--test-only", "--wrap=true", *arguments)
        result = await self._login.run(self._wrapped(call))
        if result.status:
            fix = "compare the entry's partition, account and pilot with what sinfo shows"
            return Finding("sbatch", self._login.explain(call, result), fix)
        # Unless the site sets EnforcePartLimits, Slurm accepts a job that is too long, and never starts it.
        names = partitions.of_job(arguments, result.stderr)
        limit = max((max_times.get(name, inf) for name in names), default=inf)
        limit_name = f"the MaxTime of partition {','.join(names)}"
        return walltime_finding("sbatch", partitions.shortest_walltime(arguments), limit, limit_name)


def _of_pilots(found: Mapping[tuple[str, str], Ending], pilots: Sequence[PilotRef]) -> dict[PilotRef, Ending]:
    return {pilot: ending for pilot in pilots if (ending := found.get((pilot.job_id, pilot.batch)))}
