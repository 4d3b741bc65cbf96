"""Asks PBS about its jobs, queues and settings. An answer is whole, or it is an error."""

import asyncio
import re
from collections.abc import Collection, Sequence

from broker.backends import BackendError, Command, Login, chunks
from broker.backends.pbs import qstat
from broker.backends.pbs.jobs import JOB_ID, has_finished, number
from broker.backends.pbs.qstat import Record

_IDS_AT_ONCE = 500
_FOLLOWED_AT_ONCE = 100
_FOR_EACH = ("xargs", "-n", "1", "sh", "-c", '"$@" || true', "sh")  # xargs would stop at the status 255.
_UNKNOWN_JOB, _FINISHED_JOB = 153, 35  # Exit statuses.
_NO_HISTORY = "not configured to maintain job history"
# An error can come with the exit status 0, and qstat then still prints JSON: that of an empty queue.
_ERROR = re.compile(rf"^(qstat|qselect): (?!.*(Unknown Job Id|Job has finished|{_NO_HISTORY}))", re.MULTILINE)
_GONE = re.compile(r"^qstat: (?:Unknown Job Id (\d+)|(\d+)\S* Job has finished)", re.MULTILINE)


class Queries:
    def __init__(self, login: Login) -> None:
        self.has_history = True  # As the last answer showed.
        self._login = login
        self._user = ""
        self._finished_elsewhere: set[str] = set()  # qselect names them for as long as history lasts.

    async def user(self) -> str:
        if not self._user:
            name = (await self._login.output(Command(["id", "-un"]))).strip().rpartition("\n")[2]
            if not re.fullmatch(r"\w[^\s@,]*", name):  # qselect would split it, and find no job.
                raise BackendError(f"id -un gave {name[:100]!r}, which PBS does not take as a user's name")
            self._user = name
        return self._user

    async def live_jobs(self) -> dict[str, Record]:
        """The account's, and perhaps some that have just finished. qstat alone cannot select by account."""
        selected = await self._select()
        found = await self.jobs(selected - self._finished_elsewhere)
        # qstat passes in silence over a job that it cannot show, which is right only if that job has gone.
        missing = selected - self._finished_elsewhere - found.keys()
        if missing and (missing := missing & await self._select()):
            raise BackendError(f"qstat does not show {min(missing)}, though qselect names it")
        self._finished_elsewhere &= selected
        self._finished_elsewhere |= {
            job_id
            for job_id, record in found.items()
            if record.get("job_state") == "M" and has_finished(record)
        }
        return found

    async def _select(self) -> set[str]:
        """Those that have moved to another server come second, so one that moves meanwhile is not missed."""
        selected = set()
        for options in ([], ["-x", "-s", "M"]):
            call = Command(["qselect", "-u", await self.user(), *options])
            result = await self._login.run(call)
            if result.status or _ERROR.search(result.stderr):
                raise BackendError(self._login.explain(call, result))
            selected |= set(JOB_ID.findall(result.stdout))
        self.has_history = _NO_HISTORY not in result.stderr
        return selected

    async def jobs(self, job_ids: Collection[str]) -> dict[str, Record]:
        """With their subjobs. Those that PBS has forgotten are left out."""
        found: dict[str, Record] = {}
        for some in chunks(sorted(job_ids), _IDS_AT_ONCE):
            history = ["-x"] if self.has_history else []
            found |= await self._qstat(*history, "-t", "-E", *some, ok=(0, _UNKNOWN_JOB, _FINISHED_JOB))
        return found

    async def follow(self, job_ids: Sequence[str]) -> tuple[dict[str, Record], dict[str, str]]:
        """Jobs on whatever server has them now; and for each that qstat says nothing of, why.

        Each takes a qstat of its own: with -E it follows no job, and without -E its JSON has only the first.
        They are asked for in order, until a server hangs.
        """
        found: dict[str, Record] = {}
        gone, why = set(), ""
        call = Command(["qstat", "-f", "-F", "json", "-t"], {"TZ": "UTC0"}, wrapper=_FOR_EACH)
        for some in chunks(job_ids, _FOLLOWED_AT_ONCE):
            result = await self._login.run(call, "\n".join(some).encode())
            records = await asyncio.to_thread(qstat.records, result.stdout)
            found |= records or {}
            # By number, since qstat may spell the server's name in its own way.
            gone |= {unknown or finished for unknown, finished in _GONE.findall(result.stderr)}
            errors = "\n".join(line for line in result.stderr.splitlines() if not _GONE.match(line))
            if errors or result.status or not why:
                why = self._login.explain(call, result._replace(stdout="", stderr=errors))
            if result.timed_out:
                break
        return found, {each: why for each in job_ids if each not in found and number(each) not in gone}

    async def server(self) -> Record:
        return next(iter((await self._qstat("-B")).values()), {})

    async def queues(self) -> dict[str, Record]:
        return await self._qstat("-Q")

    async def _qstat(self, *arguments: str, ok: Collection[int] = (0,)) -> dict[str, Record]:
        call = Command(["qstat", "-f", "-F", "json", *arguments], {"TZ": "UTC0"})
        result = await self._login.run(call)
        if _NO_HISTORY in result.stderr and arguments[0] == "-x":
            self.has_history = False
            return await self._qstat(*arguments[1:], ok=ok)
        found = await asyncio.to_thread(qstat.records, result.stdout)
        if found is None or result.status not in ok or _ERROR.search(result.stderr):
            # The output has the environments of the account's jobs.
            raise BackendError(self._login.explain(call, result._replace(stdout="")))
        return found
