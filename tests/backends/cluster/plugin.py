"""A small command-line back end that imports only `broker.backends`. It drives the stand-ins for LSF."""

import json
import re
import time

from broker import backends
from broker.backends import BackendError, Command, Ending, Listing, Outcome, Seen, State

STATES = {"PEND": State.IDLE, "RUN": State.RUNNING, "PSUSP": State.HELD}
FIELDS = "jobid jobindex job_name stat run_time exit_code exit_reason"


class SmallOptions(backends.Table):
    arguments: backends.Items[str] = ()


class SmallBackend(backends.ClusterBackend):
    Options = SmallOptions
    PREAMBLE = (
        'PILOT_JOB_ID="${LSB_JOBID}[$LSB_JOBINDEX]" log="$batch/logs/${LSB_JOBID}_$LSB_JOBINDEX"',
        'exec >"$log.out" 2>"$log.err"',
    )
    COMMUNICATION_ERROR = re.compile("End of file")
    REFUSAL = re.compile("Job not submitted")
    HARMLESS = re.compile("already finished")
    ESCAPE_NAMES = True

    def option_problems(self, batch):
        return backends.templates.problems(batch.options.arguments, batch)

    def submit_command(self, batch):
        words = ["bsub", "-J", f"{self.tags.write(batch)}[1-{batch.count}]", *(["-H"] if batch.held else [])]
        return Command([*words, *backends.templates.expand(batch.options.arguments, batch)])

    def job_ids(self, answer, count):
        job = re.search(r"Job <(\d+)>", answer)
        return [f"{job[1]}[{index + 1}]" for index in range(count)] if job else []

    async def list_pilots(self, *, everything):
        return Listing([seen for seen, _ in await self._jobs()])

    async def read_endings(self, pilots):
        jobs = await self._look_up(pilots)
        return {pilot: _ending(job) for pilot, (_, job) in jobs.items() if job["STAT"] in ("DONE", "EXIT")}

    async def remove(self, pilots, *, spare_started, force=False):
        jobs = (await self._look_up(pilots)).values()
        await self.act(Command(["bkill"]), [s.job_id for s, _ in jobs if not (spare_started and s.started)])

    async def release(self, pilots):
        jobs = (await self._look_up(pilots)).values()
        await self.act(Command(["bresume"]), [seen.job_id for seen, _ in jobs if seen.state is State.HELD])

    async def _look_up(self, pilots):
        jobs = [job for ids in backends.array_ids(pilots) for job in await self._jobs("-a", *ids)]
        return backends.match_pilots(pilots, {(seen.job_id, seen.batch): (seen, job) for seen, job in jobs})

    async def _jobs(self, *arguments):
        call = Command(["bjobs", "-json", "-o", FIELDS, *arguments])
        result = await self.login.run(call)
        if "No unfinished job found" in result.stderr:
            return []
        if result.status:
            raise BackendError(self.login.explain(call, result))
        found = []
        for job in json.loads(result.stdout)["RECORDS"]:
            if tags := self.tags.read(job.get("JOB_NAME", "").partition("[")[0]):
                job_id, state = f"{job['JOBID']}[{job['JOBINDEX']}]", STATES.get(job["STAT"], State.UNKNOWN)
                found.append((Seen(job_id, *tags, state, started=_started(job)), job))
        return found


def _started(job):
    return time.time() - int(job["RUN_TIME"].split()[0]) if job["RUN_TIME"] else None


def _ending(job):
    code = int(job["EXIT_CODE"] or 0)
    outcome = Outcome.REMOVED if job["EXIT_REASON"] else Outcome.FAILED if code else Outcome.COMPLETED
    return Ending(outcome, _started(job), time.time(), code)
