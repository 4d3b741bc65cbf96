"""The LSF back end."""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import inf
from typing import Annotated

from pydantic import Field

from broker.backends import BackendError, Batch, ClusterSettings, Command, Ending, Finding, Listing, PilotRef
from broker.backends.cluster.backend import ClusterBackend, array_ids, match_pilots, walltime_finding
from broker.backends.lsf import bjobs, bsub
from broker.backends.lsf.bjobs import Job, Record
from broker.backends.lsf.bsub import LsfOptions


class LsfSettings(ClusterSettings):
    sudo_user: Annotated[str, Field(pattern=r"^\w[\w.@-]*$")] | None = None


class LsfBackend(ClusterBackend[LsfSettings, LsfOptions]):
    Settings = LsfSettings
    Options = LsfOptions
    LISTING_FIX = (
        "check that {user} can run bjobs with no prompt, through any ssh or sudo of [backends.{name}]"
    )
    STARTER_OPTIONS = ('# lsf = { queue = "normal" }  # Default: the cluster\'s own.',)
    # The operator writes all arguments, so the script itself sends the output where the broker looks for it.
    PREAMBLE = (
        'PILOT_JOB_ID="${LSB_JOBID}[$LSB_JOBINDEX]"',
        'exec >>"$batch/logs/${LSB_JOBID}_$LSB_JOBINDEX.out" 2>>"$batch/logs/${LSB_JOBID}_$LSB_JOBINDEX.err"',
    )
    COMMUNICATION_ERROR = bsub.COMMUNICATION_ERROR
    REFUSAL = bsub.REFUSAL
    HARMLESS = re.compile(
        "already finished|No matching job|is not found|not suspended|Operation is in progress"
    )
    ESCAPE_NAMES = True
    INHERITS = (*ClusterBackend.INHERITS, "LSF_*", "LSB_*", "EGO_*")

    @property
    def sudo_user(self) -> str | None:
        return self.settings.sudo_user

    def option_problems(self, batch: Batch[LsfOptions]) -> Iterable[str]:
        return bsub.problems(batch)

    def sets_directory(self, options: LsfOptions) -> bool:
        return "-cwd" in (options.arguments or ())

    def submit_command(self, batch: Batch[LsfOptions]) -> Command:
        arguments = bsub.arguments(batch, self.tags.write(batch))
        # Without LSB_NTRIES, bsub retries for ever at MAX_PEND_JOBS. The other two would hide the job's id.
        return Command(["bsub", *arguments], {"LSB_NTRIES": "1"}, unset=("BSUB_QUIET", "BSUB_STDERR"))

    def job_ids(self, answer: str, count: int) -> Sequence[str]:
        jobs = set(re.findall(r"Job <(\d+)> is submitted", answer))
        return [f"{job}[{index}]" for job in jobs for index in range(1, count + 1)] if len(jobs) == 1 else []

    async def list_pilots(self, *, everything: bool) -> Listing:
        jobs, now = bjobs.ours(await self._bjobs(), self.tags), time.time()
        return Listing([job.seen(now) for job in jobs if not job.finished])

    async def read_configuration(self) -> None:
        parameters = await self.login.output(Command(["bparams", "-a"]))
        if size := re.search(r"MAX_JOB_ARRAY_SIZE *= *(\d+)", parameters):
            self.max_array_size = int(size[1])

    async def _bjobs(self, *arguments: str) -> Sequence[Record]:
        call = Command(["bjobs", "-o", bjobs.FIELDS, "-json", *arguments], bjobs.VARIABLES)
        result = await self.login.run(call)
        if result.timed_out or (found := bjobs.records(result.stdout, result.stderr)) is None:
            raise BackendError(self.login.explain(call, result._replace(stdout=result.stdout[:200])))
        return found

    async def _look_up(self, pilots: Sequence[PilotRef]) -> dict[PilotRef, Job]:
        found: dict[tuple[str, str], Job] = {}
        for ids in array_ids(pilots):
            known = [record for record in await self._bjobs("-a", *ids) if "ERROR" not in record]
            found |= {(job.job_id, job.batch): job for job in bjobs.ours(known, self.tags)}
        return match_pilots(pilots, found)

    async def remove(self, pilots: Sequence[PilotRef], *, spare_started: bool, force: bool = False) -> None:
        # Given ids, bkill ignores -J and is not known to obey -stat. So bjobs checks tags and state first.
        jobs = (await self._look_up(pilots)).values()
        chosen = [job.job_id for job in jobs if job.unstarted or not (spare_started or job.finished)]
        await self.act(Command(["bkill", "-r"] if force else ["bkill"]), chosen)

    async def release(self, pilots: Sequence[PilotRef]) -> None:
        jobs = (await self._look_up(pilots)).values()
        held = [job.job_id for job in jobs if job.record["STAT"] in ("PSUSP", "USUSP")]
        await self.act(Command(["bresume"]), held)

    async def read_endings(self, pilots: Sequence[PilotRef]) -> dict[PilotRef, Ending]:
        jobs, now = await self._look_up(pilots), time.time()
        return {pilot: job.ending(now) for pilot, job in jobs.items() if job.finished}

    async def diagnose(self, batches: Sequence[Batch[LsfOptions]]) -> Sequence[Finding]:
        findings = [*await super().diagnose(batches)]
        by_queue = defaultdict(list)
        for batch in batches:
            words = self.submit_command(batch).words
            if queue := bsub.given(words, "-q"):
                by_queue[queue].append((batch.place, bsub.walltime(words)))
        for queue, walltimes in sorted(by_queue.items()):
            try:
                answer = await self.login.output(Command(["bqueues", "-l", *queue.split()]))
            except BackendError as error:
                findings.append(Finding(f"queue {queue}", str(error), "choose one that bqueues lists"))
                continue
            # A job that names several queues goes to one that accepts it.
            limit = max(map(_run_limit, answer.split("QUEUE: ")[1:]), default=inf)
            for place, walltime in walltimes:
                subject = f"queue {queue} for {place.entry}/{place.sub_entry}"
                findings.append(walltime_finding(subject, walltime, limit, "its RUNLIMIT"))
        return tuple(dict.fromkeys(findings))


def _run_limit(queue: str) -> float:
    """In seconds, from one queue's part of `bqueues -l`."""
    # Values stand below their headings, CPULIMIT's first. Default limits come before the maximum ones.
    match = re.search(r"RUNLIMIT.*\n.* (\d+\.\d+) min", queue.rpartition("MAXIMUM LIMITS:")[2])
    return float(match[1]) * 60 if match else inf
