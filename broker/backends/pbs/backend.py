"""The PBS back end."""

import asyncio
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from broker.backends import (
    Accepted,
    BackendError,
    Batch,
    ClusterBackend,
    ClusterSettings,
    Command,
    Ending,
    Finding,
    InDoubt,
    Listing,
    Outcome,
    PilotRef,
    Refused,
    Seen,
    match_pilots,
)
from broker.backends.pbs import jobs, marks, qsub
from broker.backends.pbs.jobs import Job
from broker.backends.pbs.limits import Server
from broker.backends.pbs.moves import Moves
from broker.backends.pbs.qsub import PbsOptions
from broker.backends.pbs.queries import Queries

_DEFAULT_ARRAY_SIZE = 10_000
_SOME_FAILED = 123  # The exit status of xargs, if it has run every command.


class PbsBackend(ClusterBackend[ClusterSettings, PbsOptions]):
    Options = PbsOptions
    PREAMBLE = marks.PREAMBLE
    RUN = marks.RUN
    COMMUNICATION_ERROR = qsub.COMMUNICATION_ERROR
    REFUSAL = qsub.REFUSAL
    HARMLESS = re.compile("Unknown Job Id|Job has finished|invalid for (state of job|finished array subjob)")
    ESCAPE_NAMES = True
    INHERITS = (*ClusterBackend.INHERITS, "PBS_*")
    LISTING_FIX = "check that {user} can run qselect with no prompt, through any ssh of [backends.{name}]"
    STARTER_OPTIONS = ('# pbs = { queue = "workq", project = "astro" }  # Default: the cluster\'s own.',)

    _server = Server({}, {})

    @cached_property
    def _ask(self) -> Queries:
        return Queries(self.login)

    @cached_property
    def _marks(self) -> marks.Marks:
        return marks.Marks(self)

    @cached_property
    def _moves(self) -> Moves:
        return Moves(self._ask, self._marks, self._ours)

    def option_problems(self, batch: Batch[PbsOptions]) -> Iterable[str]:
        return qsub.problems(batch, self.tags.write(batch))

    def one_by_one(self, batch: Batch[PbsOptions]) -> bool:
        """An array can be released only as a whole, and cannot shrink to fit or go to another server."""
        return batch.held or batch.options.shrinks_to_fit or bool(self._server.routes_away(batch.options))

    def submit_command(self, batch: Batch[PbsOptions]) -> Command:
        return Command(["qsub", *qsub.arguments(batch, self.tags.write(batch))])

    def job_ids(self, answer: str, count: int) -> Sequence[str]:
        found = jobs.JOB_ID.findall(answer)
        if len(found) != 1 or ("[]" in found[0]) != (count > 1):
            return []
        return [found[0].replace("[]", f"[{index}]") for index in range(1, count + 1)]

    async def submit(self, batch: Batch[PbsOptions]) -> Accepted | Refused | InDoubt:
        if problem := self._server.loses_track(batch.options, self._ask.has_history):
            return Refused(problem, taken=())
        return await super().submit(batch)

    async def list_pilots(self, *, everything: bool) -> Listing:
        found = await self._ours(await self._ask.live_jobs())
        return Listing([job.seen() for job in found if not job.finished])

    async def read_configuration(self) -> None:
        self._server = Server(await self._ask.server(), await self._ask.queues())
        size = self._server.settings.get("max_array_size", "")
        self.max_array_size = int(size) if size.isdecimal() else _DEFAULT_ARRAY_SIZE

    async def _ours(self, records: Mapping[str, Mapping[str, str]]) -> Sequence[Job]:
        found = jobs.ours(records, await self._ask.user(), self.tags.read)
        return await asyncio.to_thread(list, found)

    async def _arrays_of(self, pilots: Sequence[PilotRef]) -> Sequence[Job]:
        """These pilots, and the others of their arrays."""
        found = await self._ask.jobs(jobs.whole_ids(pilots))
        away = jobs.whole_ids(self._moves.away.intersection(pilots))
        moved, _ = await self._ask.follow([each for each in away if each not in found])
        return await self._ours(found | moved)

    async def follow(self, pilots: Mapping[PilotRef, Seen]) -> Sequence[Seen]:
        return await self._moves.follow(pilots)

    async def _look_up(self, pilots: Sequence[PilotRef]) -> dict[PilotRef, Job]:
        return match_pilots(pilots, {(job.job_id, job.batch): job for job in await self._arrays_of(pilots)})

    async def remove(self, pilots: Sequence[PilotRef], *, spare_started: bool, force: bool = False) -> None:
        if force:  # With the mark, `follow` no longer waits for a server that does not answer.
            await self._marks.stop(self._moves.away.intersection(pilots))
        if spare_started:
            waiting = list(await self._waiting(pilots))
            await self._marks.stop(waiting)
            chosen = await self._waiting(waiting)  # One that still waits now can never run.
        else:
            chosen = {pilot: job for pilot, job in (await self._look_up(pilots)).items() if not job.finished}
        words = ["qdel", "-W", "force"] if force else ["qdel"]
        await self._act_on_each(words, list(jobs.ranges(job.job_id for job in chosen.values())))

    async def _waiting(self, pilots: Sequence[PilotRef]) -> dict[PilotRef, Job]:
        """A job that has moved keeps its state while it runs, so only its mark shows that."""
        found = await self._look_up(pilots)
        waiting = {p: job for p, job in found.items() if job.waits and (job.state != "M" or p.at_site)}
        started = await self._marks.runs(pilot for pilot, job in waiting.items() if job.state == "M")
        return {pilot: job for pilot, job in waiting.items() if pilot not in started}

    async def _act_on_each(self, words: Sequence[str], job_ids: Sequence[str]) -> None:
        """One id to a command, since a list can crash OpenPBS's server. xargs saves a login for each."""
        if not job_ids:
            return
        call = Command(words, wrapper=["xargs", "-n", "1"])
        result = await self.login.run(call, "\n".join(job_ids).encode())
        errors = re.findall(rf"{words[0]}: .{{,600}}", result.stderr)
        if serious := [error for error in errors if not self.HARMLESS.search(error)]:
            raise BackendError(serious[0])
        if result.timed_out:
            raise BackendError(f"{words[0]} did not get through {len(job_ids)} job ids within the timeout")
        if result.status and not (errors and result.status == _SOME_FAILED):
            raise BackendError(self.login.explain(call, result))

    async def release(self, pilots: Sequence[PilotRef]) -> None:
        asked, chosen, problems = {(pilot.job_id, pilot.batch) for pilot in pilots}, {}, {}
        held = [job for job in await self._arrays_of(pilots) if job.state in ("H", "S", "U")]
        # The limits have admitted only the pilots that were asked for.
        partly = {jobs.whole_id(j.job_id) for j in held if j.waits and (j.job_id, j.batch) not in asked}
        for job in (job for job in held if (job.job_id, job.batch) in asked):
            whole = jobs.whole_id(job.job_id)
            if not job.waits or job.whole.get("Hold_Types") != "u":
                problems[whole] = f"only an operator of PBS can release {job.job_id}"
            elif whole in partly:
                problems[whole] = f"PBS can release {whole} only as a whole, so name all of its held pilots"
            else:
                chosen[whole] = job
        await self._act_on_each(["qrls"], list(chosen))
        if problems:
            raise BackendError(next(iter(problems.values())))

    async def read_endings(self, pilots: Sequence[PilotRef]) -> dict[PilotRef, Ending]:
        known = await self._look_up(pilots)
        gone = [pilot for pilot in pilots if pilot not in known or known[pilot].finished]
        texts = await self._marks.runs(gone)
        stopped = await self._marks.stopped(pilot for pilot in gone if pilot not in texts)
        endings = {}
        for pilot in gone:
            job = known.get(pilot)
            if pilot in stopped:  # Even if PBS started its script.
                endings[pilot] = Ending(Outcome.REMOVED, by_operator=True)
            elif ending := (job and job.ending()) or marks.ending(texts.get(pilot, "")):
                endings[pilot] = ending
            elif job and pilot not in texts and self._ask.has_history and job.state != "M":
                # History has a record of each subjob that ran.
                endings[pilot] = Ending(Outcome.REMOVED, message=jobs.NEVER_RAN)
        return endings

    async def diagnose(self, batches: Sequence[Batch[PbsOptions]]) -> Sequence[Finding]:
        await self.read_configuration()
        note = "job_history_enable is off, so cpu times are unknown"
        findings = [
            *await super().diagnose(batches),
            Finding("history", fix=None if self._ask.has_history else note),
            *self._server.findings(batches, await self._ask.user(), self._ask.has_history),
        ]
        return tuple(dict.fromkeys(findings))
