"""Lists the account's jobs, and checks that each answer is complete."""

import re
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass

from broker.backends import BackendError, Command, Ending, Listing, Seen
from broker.backends.cluster.login import Login
from broker.backends.cluster.tags import Tags
from broker.backends.slurm import records
from broker.backends.slurm.records import Row

_OUR_JOBS = ("--me", "--all", "--local", "--noheader")
# --verbose prints the number of records first, which reveals an answer that was cut off or filtered.
_ARGUMENTS = (*_OUR_JOBS, "--states=all", "--verbose")
_COUNT = re.compile(r"^last_update_time=\d+ records=(\d+)\n", re.MULTILINE)
# For root, squeue fetches everyone's records and filters them itself, so their number proves nothing.
_AS_ROOT = re.compile(r"^users += (0|root)$", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class _Parsed:
    record: str
    pilots: Mapping[str, Seen]  # Only this broker's live pilots.
    name: str = ""
    pending_in: str = ""  # The array's id, if the row is pending.
    whole: bool = True


class Queue:
    """Parses only the rows that the last listing lacked, so a steady cycle costs little beyond squeue."""

    def __init__(self, login: Login, slurm: Callable[..., Command], tags: Tags) -> None:
        self.pilots: dict[str, Seen] = {}
        self._login, self._slurm, self._tags = login, slurm, tags
        self._rows: dict[str, _Parsed] = {}
        self._answer = ""  # The text that `_rows` came from.
        self._task_by_task = self._as_root = False
        self._read_comments = False  # Comments slow squeue down, so they wait for a name without tags.

    async def job_names(self) -> dict[tuple[str, str], str]:
        """The name of each live pilot as of now, by job id and batch. It does not disturb `list`."""
        fresh = copy(self)
        fresh.pilots = {}
        await fresh.list(everything=False)
        return {(k, seen.batch): row.name for row in fresh._rows.values() for k, seen in row.pilots.items()}

    async def endings(self) -> dict[tuple[str, str], Ending]:
        """The ended jobs that the controller still has. It keeps them for MinJobAge."""
        ended = f"--states={','.join(records.OUTCOMES)}"
        call = self._slurm("squeue", *_OUR_JOBS, ended, f"--Format={records.SQUEUE_ENDINGS_FORMAT}")
        return records.endings(await self._login.output(call))

    async def list(self, *, everything: bool) -> Listing:
        # Ranges are far cheaper. But squeue merges an array's pending records into one, held or not.
        rows = None if self._task_by_task else await self._ask()
        if rows is None and (rows := await self._ask("--array")) is None:
            raise BackendError("squeue's answer lacks jobs that it announced: it was cut off or filtered")
        differences = Listing((), ()) if rows is self._rows else self._update(rows)
        return Listing(tuple(self.pilots.values())) if everything else differences

    def _update(self, rows: dict[str, _Parsed]) -> Listing:
        pending = {row.record: row.pending_in for row in rows.values() if row.pending_in}
        self._task_by_task = self._as_root or len(pending) > len(set(pending.values()))
        before, self._rows = self._rows, rows
        fresh = {k: seen for row in rows.keys() - before.keys() for k, seen in rows[row].pilots.items()}
        gone = [k for row in before.keys() - rows.keys() for k in before[row].pilots if k not in fresh]
        changed = [seen for job_id, seen in fresh.items() if self.pilots.get(job_id) != seen]
        self.pilots |= fresh
        for job_id in gone:
            self.pilots.pop(job_id, None)
        return Listing(changed, gone)

    async def _ask(self, *more: str) -> dict[str, _Parsed] | None:
        """None unless the rows account for every record."""
        with_comments = self._read_comments
        fields = records.SQUEUE_FORMAT_WITH_COMMENT if with_comments else records.SQUEUE_FORMAT
        call = self._slurm("squeue", *_ARGUMENTS, *more, f"--Format={fields}")
        result = await self._login.run(call)
        if result.status or not (count := _COUNT.search(result.stdout)):
            raise BackendError(self._login.explain(call, result._replace(stdout="")))
        if (answer := result.stdout[count.start(1) :]) == self._answer:
            return self._rows
        *texts, rest = result.stdout[count.end() :].split(records.END)
        known = self._rows.get
        rows = {text: known(text) or self._read(text) for text in texts}
        if self._read_comments and not with_comments:
            return await self._ask(*more)
        self._as_root = bool(_AS_ROOT.search(result.stdout, endpos=count.start()))
        if self._as_root:
            whole = bool(more)
        else:
            whole = len({row.record for row in rows.values() if row.whole}) == int(count[1])
        # A cut within the last array's tasks loses no record, but leaves a piece of a row.
        if not whole or re.match(r"\d", rest):
            return None
        self._answer = answer
        return rows

    def _read(self, text: str) -> _Parsed:
        cells = text.split("|", len(Row._fields) - 1)
        if len(cells) < len(Row._fields) - 1:  # A piece of a row whose job has `records.END` in its name.
            return _Parsed(cells[0], {}, whole=cells[0].isdecimal())
        row = Row(*cells)
        pending_in = row.ids.partition("_")[0] if row.state == "PENDING" else ""
        if not (ours := self._tags.read(row.name)):
            self._read_comments = True  # The site may have rewritten the name.
            ours = self._tags.read(row.comment)
        if not ours or row.state in records.OUTCOMES:
            return _Parsed(row.record, {}, pending_in=pending_in)
        job_ids = records.job_ids(row.ids)
        _, *alike = row.seen(*ours)
        pilots = {job_id: Seen._make((job_id, *alike)) for job_id in job_ids or ()}
        return _Parsed(row.record, pilots, row.name, pending_in=pending_in, whole=job_ids is not None)
