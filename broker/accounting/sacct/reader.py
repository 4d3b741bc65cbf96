"""Turns rows into jobs, a column at a time, since `map` is far faster than a loop."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from decimal import Decimal
from functools import lru_cache, partial
from itertools import chain, compress, repeat
from operator import contains, not_
from typing import Any

from broker.accounting.jobs import FAILURES, Job
from broker.accounting.sacct import values
from broker.accounting.sacct.layout import SacctError
from broker.accounting.sacct.repeats import Repeats
from broker.accounting.sacct.rows import MAKE_PARSABLE, Row, Rows, bad_cell
from broker.backends.cluster.tags import Tags
from broker.config.tables import Pricing
from broker.model.pilots import Outcome
from broker.policy.prices import price_of, tier_of

# The columns that can give each field of a job, the best first.
SOURCES = {
    "client": ("User", "JobName"),
    "entry": ("Partition",),
    "account": ("Account",),
    "submitted": ("Submit",),
    "outcome": ("State",),
    "elapsed": ("Elapsed", "ElapsedRaw"),
    "limit": ("Timelimit", "TimelimitRaw"),
    "cpus": ("AllocCPUS", "NCPUS", "AllocTRES"),
}
# A truncated value in these columns stops the report. Elsewhere it is left unknown, with a note.
_ESSENTIAL = {*SOURCES["elapsed"], "AllocCPUS", "NCPUS", "CPUTime", "CPUTimeRAW"}
_REPETITIVE = {"State", "Timelimit", "TimelimitRaw", "AllocTRES", "ReqTRES", "ReqMem"}
_REPETITIVE |= {"AllocCPUS", "NCPUS", "ReqCPUS", "NNodes", "NTasks"}
_TAGGED = ("Comment", "JobName")  # The comment keeps the tags where a site rewrites the name.
_SIGNS_OF_A_RUN = {"NodeList", "AllocTRES", "AllocCPUS", "State", "Start", "End"}
# Fields that only `--by` or a period needs, so that no note is made of their absence.
_FURTHER_SOURCES = {
    "site": ("Cluster",),
    "node": ("NodeList",),
    **dict.fromkeys(("day", "month"), ("Submit", "Start", "End")),
}
_HOUR = timedelta(hours=1)
_NO_TRES = values.Tres()
_cached = lru_cache(maxsize=50_000)


class SacctFile:
    """Yields each job once, as the file is read. `steps`, `peaks` and `notes` are complete at the end."""

    def __init__(
        self,
        lines: Iterable[str],
        *,
        delimiter: str | None = None,
        columns: Sequence[str] | None = None,
        pricing: Pricing | None = None,
        cluster: str = "",
        broker: str | None = None,
        memory: bool = False,
        dated: bool = False,
    ) -> None:
        """`cluster` is for a file without that column.

        `broker` names the broker whose pilots count for their clients; None stands for any.
        With `memory`, requests and peaks are read too. With `dated`, jobs say when they ran.
        """
        self._rows = Rows(lines, delimiter, columns)
        self._index = {name: at for at, name in reversed(list(enumerate(self._rows.columns)))}
        self._parsers = {
            name: _cached(parse) if name in _REPETITIVE else parse for name, parse in values.PARSERS.items()
        }
        self._run_columns = _SIGNS_OF_A_RUN & self._index.keys()
        self._pricing, self._cluster, self._memory, self._dated = pricing, cluster, memory, dated
        self._price = _cached(self._look_up_price)
        self._client_in = _cached(partial(_client_in, broker))
        self._truncated: Counter[str] = Counter()
        self._ranges = 0
        self._repeats = Repeats()
        self._numbers: Sequence[int] = ()
        self._cells: list[Sequence[str]] = []
        self.currency = pricing.currency if pricing else ""
        self.steps = 0
        self.peaks: dict[str, int] = {}  # By job id: the most memory that a step used on a node.

    def has(self, field: str) -> bool:
        given = field == "site" and bool(self._cluster)
        return given or any(name in self._index for name in (SOURCES | _FURTHER_SOURCES)[field])

    def require(self, field: str, purpose: str) -> None:
        if not self.has(field):
            column = (SOURCES | _FURTHER_SOURCES)[field][0]
            raise SacctError(f"{purpose} needs the column {column}, which the file lacks")

    @property
    def has_tags(self) -> bool:
        return not self._index.keys().isdisjoint(_TAGGED)

    def __iter__(self) -> Iterator[Job]:
        return chain.from_iterable(self._blocks())

    def _blocks(self) -> Iterator[Iterable[Job]]:
        at, has_jobs = self._rows.id_index, False
        for numbers, rows in self._rows:
            if self._memory and rows and "MaxRSS" in self._index:
                self._load(numbers, rows)
                self._note_peaks()
            is_job = ["." not in row[at] for row in rows]
            self.steps += is_job.count(False)
            if any(is_job):
                self._load(list(compress(numbers, is_job)), compress(rows, is_job))
                has_jobs = True
                yield self._jobs()
        yield self._repeats.live()
        if self.steps and not has_jobs:
            raise SacctError(f"every {self._rows.id_column} has a dot, so the file has only steps and no job")

    def _load(self, numbers: Sequence[int], rows: Iterable[Row]) -> None:
        self._numbers, self._cells = numbers, list(zip(*rows, strict=True))

    def _jobs(self) -> Iterable[Job]:
        ids = self._text(self._rows.id_column)
        self._ranges += "".join(ids).count("[")
        accounts, clusters = self._text("Account"), self._text("Cluster", self._cluster)
        submitted, outcomes = self._column("Submit"), self._column("State")
        elapsed = self._column(*SOURCES["elapsed"])
        starts = self._starts(outcomes, elapsed)
        allocated = self._column("AllocTRES", absent=_NO_TRES)
        if "AllocCPUS" in self._index or "NCPUS" in self._index:
            cpus = self._column("AllocCPUS", "NCPUS")
        else:
            cpus = [0 if time == 0 else tres.cpus for tres, time in zip(allocated, elapsed, strict=True)]
        cpu_seconds = self._cpu_seconds(elapsed, cpus)
        lengths = elapsed if self.has("elapsed") else map(_length, cpu_seconds, cpus)
        fields = zip(
            ids,
            self._clients(),
            self._text("Partition"),
            accounts,
            clusters,
            self._messages(outcomes),
            self._text("NodeList"),
            outcomes,
            self._waits(submitted, starts),
            elapsed,
            self._column(*SOURCES["limit"]),
            cpu_seconds,
            self._column("TotalCPU"),
            cpus,
            self._requested_memory(cpus) if self._memory else repeat(None),
            self._billings(allocated, cpus),
            map(self._price, accounts, clusters) if self._pricing else repeat(None),
            repeat(self.currency),
            repeat(None),
            clusters,
            *(self._times(submitted, starts, lengths) if self._dated else [repeat(None)] * 3),
            repeat(None),
            strict=False,
        )
        jobs = map(partial(tuple.__new__, Job), fields)
        if not (self.has("submitted") and self.has("outcome")):
            return jobs  # An id alone may be that of a requeued job, or have wrapped around.
        runs = list(zip(clusters, ids, submitted, starts, strict=True))
        return self._repeats.unique(jobs, runs, None not in outcomes)

    def _clients(self) -> list[str]:
        """All pilots are jobs of one user, and only their tags tell whose they are."""
        clients = self._text("User")
        for name in filter(self._index.__contains__, _TAGGED):
            texts = self._text(name)
            if self._rows.layout.delimiter is None:
                self._truncated[name] += sum(text.endswith("+") and "/" in text for text in texts)
            for at in compress(range(len(texts)), map(contains, texts, repeat("/"))):
                clients[at] = self._client_in(texts[at]) or clients[at]
        return clients

    def _text(self, name: str, absent: str = "") -> list[str]:
        if name not in self._index:
            return [absent] * len(self._numbers)
        texts = list(map(str.strip, self._cells[self._index[name]]))
        if self._rows.layout.delimiter is None and name in ("User", "Partition", "Account", "Cluster"):
            self._truncated[name] += sum(map(str.endswith, texts, repeat("+")))
        return texts

    def _column(self, *names: str, absent: object = None) -> list[Any]:
        """The values of the first of these columns that the file has."""
        name = next((name for name in names if name in self._index), None)
        if name is None:
            return [absent] * len(self._numbers)
        parse, cells = self._parsers[name], self._cells[self._index[name]]
        try:
            return list(map(parse, cells))
        except ValueError:
            return list(map(partial(self._cell, name, parse), self._numbers, cells))

    def _cell(self, name: str, parse: Callable[[str], object], number: int, text: str) -> object:
        try:
            return parse(text)
        except ValueError as error:
            if isinstance(error, values.Truncated) and name not in _ESSENTIAL:
                self._truncated[name] += 1
                return None
            raise bad_cell(number, name, text, error) from None

    def _messages(self, outcomes: list[Any]) -> list[str]:
        messages = [""] * len(outcomes)
        columns = [self._cells[self._index[name]] for name in ("State", "ExitCode") if name in self._index]
        for at in compress(range(len(outcomes)), map(FAILURES.__contains__, outcomes)):
            messages[at] = ", exit code ".join(filter(None, [column[at].strip() for column in columns]))
        return messages

    def _starts(self, outcomes: list[Any], elapsed: list[Any]) -> list[Any]:
        starts = self._column("Start")
        for at in compress(range(len(starts)), map(not_, elapsed)):
            if starts[at] and self._never_ran(at, outcomes[at], elapsed[at]):
                starts[at] = None
        return starts

    def _waits(self, submitted: list[Any], starts: list[Any]) -> list[float | None]:
        # A start can seem to come before its submission when the clocks go back.
        waits = [
            ((start - submit).total_seconds() if start > submit else 0) if submit and start else None
            for submit, start in zip(submitted, starts, strict=True)
        ]
        for at, wait in enumerate(waits):
            # A long one may span a change of the clocks, unless it is in seconds since the epoch.
            if wait and wait >= 3600 and not self._cells[self._index["Submit"]][at].strip().isdecimal():
                with suppress(ValueError):  # At the calendar's ends.
                    waits[at] = max(starts[at].timestamp() - submitted[at].timestamp(), 0)
        return waits

    def _times(self, submitted: list[Any], starts: list[Any], lengths: Iterable[Any]) -> Iterable[Any]:
        ends = self._column("End")
        try:
            return zip(*map(_in_order, submitted, starts, ends, lengths), strict=True)
        except (OverflowError, ValueError, OSError):
            lines = f"{self._numbers[0]} to {self._numbers[-1]}"
            raise SacctError(f"a job in lines {lines} ran for longer than the calendar lasts") from None

    def _never_ran(self, at: int, outcome: Outcome | None, elapsed: float | None) -> bool:
        """For a row with no elapsed time. Slurm may set Start to End for a job that ends in the queue."""
        cells = {name: self._cells[self._index[name]][at].strip() for name in self._run_columns}
        if "NodeList" in cells:
            return cells["NodeList"].startswith("None ")  # None assigned, perhaps truncated.
        if cells.get("AllocTRES") or cells.get("AllocCPUS") == "0":
            return not cells.get("AllocTRES")
        instant = elapsed == 0 or cells["Start"] == cells.get("End")
        return instant and (outcome is Outcome.REMOVED or cells.get("State") in (None, "DEADLINE"))

    def _cpu_seconds(self, elapsed: list[Any], cpus: list[Any]) -> list[float | None]:
        if "CPUTime" in self._index or "CPUTimeRAW" in self._index:
            return self._column("CPUTime", "CPUTimeRAW")
        return [None if t is None or n is None else t * n for t, n in zip(elapsed, cpus, strict=True)]

    def _billings(self, allocated: list[Any], cpus: list[Any]) -> list[Decimal | None]:
        billings = [tres.billing for tres in allocated]
        if not any(billing is None for billing in billings):
            return billings
        requested = self._column("ReqTRES", absent=_NO_TRES)
        for name, column in (("AllocTRES", allocated), ("ReqTRES", requested)):
            if self._rows.layout.delimiter is None:
                self._truncated[name] += sum(tres.cut for tres in column)
        return list(map(_billing, allocated, requested, cpus, self._column("ReqCPUS")))

    def _look_up_price(self, account: str, cluster: str) -> Decimal | None:
        # A truncated account must not be priced as an unknown account.
        if self._pricing is None or (self._rows.layout.delimiter is None and account.endswith("+")):
            return None
        return price_of(self._pricing, tier_of(self._pricing, account), cluster)

    def _requested_memory(self, cpus: list[Any]) -> Iterator[int | None]:
        for request, count, nodes in zip(self._column("ReqMem"), cpus, self._column("NNodes"), strict=True):
            size, per = request or (None, "")
            if size is None or (per == "c" and not count):
                yield None
            else:
                yield size if per == "n" else size * (count if per == "c" else 1) // (nodes or 1)

    def _note_peaks(self) -> None:
        ids = self._cells[self._rows.id_index]
        columns = map(self._column, ("MaxRSS", "NTasks", "NNodes"))
        for step, peak, tasks, nodes in zip(ids, *columns, strict=True):
            if peak:
                # MaxRSS is one task's, and every task on the node may have needed as much.
                job = step.partition(".")[0].strip()
                self.peaks[job] = max(self.peaks.get(job, 0), peak * -(-(tasks or 1) // (nodes or 1)))

    @property
    def notes(self) -> list[str]:
        """What the figures leave out, and why."""
        notes = [
            f"{name} is truncated in {count} rows and is not guessed: {MAKE_PARSABLE}."
            for name, count in self._truncated.items()
            if count
        ]
        missing = [names[0] for field, names in SOURCES.items() if not self.has(field)]
        also_needed = ("Start", "MaxRSS", "ReqMem") if self._memory else ("Start",)
        missing += [name for name in also_needed if name not in self._index]
        if missing:
            notes.append(f"The file has no {', '.join(missing)}: what needs them is left empty.")
        if self._dated and not {"Start", "End"} & self._index.keys():
            notes.append("Without Start or End, each job is taken to have run from its submission on.")
        if self._pricing is None:
            notes.append("There is no configuration, so every job is unpriced.")
        else:
            if "Cluster" not in self._index and not self._cluster:
                notes.append("The file has no Cluster, so every job is unpriced: name it with --cluster.")
            if "AllocTRES" not in self._index and "ReqTRES" not in self._index:
                notes.append("The file has no AllocTRES or ReqTRES, so each cpu is one billing unit.")
        if ranges := self._ranges:
            notes.append(f"{ranges} ranges of pending tasks count as one job each: run sacct with --array.")
        if self._repeats.dropped:
            notes.append(f"{self._repeats.dropped} rows repeat a job, which counts once.")
        if skipped := self._rows.skipped:
            notes.append(f"Skipped {skipped} lines that are not rows, from line {self._rows.first_skipped}.")
        return notes


def _client_in(broker: str | None, job_name: str) -> str | None:
    tags = Tags(broker or job_name.partition("/")[0], "").read(job_name)
    return tags[0].client if tags else None


def _in_order(
    submit: datetime | None, start: datetime | None, end: datetime | None, elapsed: float | None
) -> tuple[datetime | None, ...]:
    """A job's submission, start and end. Time suspended lies between the last two, but is not elapsed."""
    run = timedelta(0, elapsed or 0)
    if start is None and run:
        start = _after(end, -run) if end else submit
    if start and end is None:
        end = _after(start, run)
    elif start and end and run and abs(end - start - run) == _HOUR:
        # The clocks changed. Unless this machine's did too, it is not known when.
        end = local if (local := _after(start, run)) == end else start + run
    if (end := end or submit) is None:
        return None, None, None
    start = start and min(start, end)
    return min(submit or end, start or end), start, end


def _after(time: datetime, span: timedelta) -> datetime:
    """By this machine's clocks, with their summer time."""
    return datetime.fromtimestamp(time.timestamp() + span.total_seconds())


def _length(cpu_seconds: float | None, cpus: int | None) -> float | None:
    return cpu_seconds / cpus if cpu_seconds and cpus else None


@_cached
def _billing(
    allocated: values.Tres, requested: values.Tres, cpus: int | None, requested_cpus: int | None
) -> Decimal | None:
    for tres in (allocated, requested):
        if tres.billing is not None or tres.cut:
            return tres.billing
    count = cpus or requested_cpus or requested.cpus
    return None if count is None else Decimal(count)
