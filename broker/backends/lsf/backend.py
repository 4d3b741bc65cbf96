"""The back end."""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Annotated

from pydantic import Field

from broker.backends.cluster import tags
from broker.backends.cluster.backend import IDS_AT_ONCE, ClusterBackend, walltime_finding
from broker.backends.cluster.login import Command
from broker.backends.cluster.settings import ClusterSettings
from broker.backends.cluster.work_dir import chunks
from broker.backends.lsf import bjobs, bqueues, bsub
from broker.backends.lsf.bjobs import Job, Record
from broker.backends.lsf.bsub import LsfOptions
from broker.backends.protocol import BackendError, Batch, Finding
from broker.model.pilots import Ending, PilotRef
from broker.model.replies import Listing

# The arguments are the operator's, so the script itself sends the output where the broker looks for it.
_PREAMBLE = (
    'PILOT_JOB_ID="${LSB_JOBID}[$LSB_JOBINDEX]"',
    'exec >>"$batch/logs/${LSB_JOBID}_$LSB_JOBINDEX.out" 2>>"$batch/logs/${LSB_JOBID}_$LSB_JOBINDEX.err"',
)


class LsfSettings(ClusterSettings):
    sudo_user: Annotated[str, Field(pattern=r"^\w[\w.@-]*$")] | None = None


class LsfBackend(ClusterBackend[LsfSettings, LsfOptions]):
    Settings = LsfSettings
    Options = LsfOptions
    REFUSAL = bsub.REFUSAL
    COMMUNICATION_ERROR = bsub.COMMUNICATION_ERROR
    HARMLESS = re.compile(
        "already finished|No matching job|is not found|not suspended|Operation is in progress"
    )

    @property
    def _sudo_user(self) -> str | None:
        return self.settings.sudo_user

    async def list(self, *, everything: bool) -> Listing:
        jobs, now = self._ours(await self._bjobs()), time.time()
        if everything:
            with suppress(BackendError):  # The default is LSF's own.
                parameters = await self._login.output(Command(["bparams", "-a"]))
                if size := re.search(r"MAX_JOB_ARRAY_SIZE *= *(\d+)", parameters):
                    self._array_size = int(size[1])
        return Listing([job.seen(now) for job in jobs if not job.finished])

    async def _bjobs(self, *arguments: str) -> Sequence[Record]:
        call = Command(["bjobs", "-o", bjobs.FIELDS, "-json", *arguments], bjobs.VARIABLES)
        result = await self._login.run(call)
        if result.timed_out or (found := bjobs.records(result.stdout, result.stderr)) is None:
            raise BackendError(self._login.explain(call, result._replace(stdout=result.stdout[:200])))
        return found

    def _ours(self, found: Sequence[Record]) -> Sequence[Job]:
        try:
            return tuple(bjobs.ours(found, self.broker_name, self.name))
        except ValueError as error:
            raise BackendError(f"bjobs: {error}") from None

    async def _look_up(self, pilots: Sequence[PilotRef]) -> dict[PilotRef, Job]:
        """What LSF says of them now. An id that has passed to another job is left out."""
        found: dict[tuple[str, str], Job] = {}
        arrays = sorted({pilot.job_id.partition("[")[0] for pilot in pilots if pilot.job_id})
        for some in chunks(arrays, IDS_AT_ONCE):
            known = [record for record in await self._bjobs("-a", *some) if "ERROR" not in record]
            found |= {(job.job_id, job.batch): job for job in self._ours(known)}
        return {pilot: job for pilot in pilots if (job := found.get((pilot.job_id, pilot.batch)))}

    def _option_problems(self, batch: Batch[LsfOptions]) -> Iterable[str]:
        return bsub.problems(batch)

    def _submission(self, batch: Batch[LsfOptions]) -> Command:
        arguments = bsub.arguments(batch, tags.write(self.broker_name, batch))
        hide_the_id = ("BSUB_QUIET", "BSUB_STDERR")
        return Command(["bsub", *arguments], bsub.VARIABLES, without=hide_the_id)

    def _script(self, batch: Batch[LsfOptions]) -> bytes:
        own_directory = "-cwd" not in (batch.options.arguments or ())
        return self._work_dir.script(batch, _PREAMBLE, own_directory=own_directory)

    def _job_ids(self, answer: str, count: int) -> Sequence[str]:
        return bsub.job_ids(answer, count)

    async def remove(self, pilots: Sequence[PilotRef], *, spare_started: bool, force: bool = False) -> None:
        # Beside ids, bkill ignores -J and is not known to obey -stat. So a fresh look checks tags and state.
        jobs = (await self._look_up(pilots)).values()
        doomed = [job.job_id for job in jobs if job.unstarted or not (spare_started or job.finished)]
        await self._act(Command(["bkill", "-r"] if force else ["bkill"]), doomed)

    async def release(self, pilots: Sequence[PilotRef]) -> None:
        jobs = (await self._look_up(pilots)).values()
        held = [job.job_id for job in jobs if job.record["STAT"] in ("PSUSP", "USUSP")]
        await self._act(Command(["bresume"]), held)

    async def _records(self, pilots: Sequence[PilotRef]) -> dict[PilotRef, Ending]:
        jobs, now = await self._look_up(pilots), time.time()
        return {pilot: job.ending(now) for pilot, job in jobs.items() if job.finished}

    async def diagnose(self, batches: Sequence[Batch[LsfOptions]]) -> Sequence[Finding]:
        findings = [*await super().diagnose(batches)]
        by_queue = defaultdict(list)
        for batch in batches:
            words = self._submission(batch).words
            if queue := bsub.given(words, "-q"):
                by_queue[queue].append((batch.place, bsub.walltime(words)))
        for queue, walltimes in sorted(by_queue.items()):
            try:
                answer = await self._login.output(Command(["bqueues", "-l", *queue.split()]))
            except BackendError as error:
                findings.append(Finding(f"queue {queue}", str(error), "choose one that bqueues lists"))
                continue
            for place, walltime in walltimes:
                subject = f"queue {queue} for {place.entry}/{place.sub_entry}"
                limit = bqueues.longest_run_limit(answer)
                findings.append(walltime_finding(subject, walltime, limit, "its RUNLIMIT"))
        return tuple(dict.fromkeys(findings))
