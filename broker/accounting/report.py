"""Makes a report from the broker's pilots or from a sacct file."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from decimal import Decimal
from typing import Literal

from broker.accounting.failures import FAILURE_KEYS, count_failures
from broker.accounting.histograms import Histograms
from broker.accounting.jobs import Job
from broker.accounting.periods import ALL_TIME, Cutter, Period, Step, next_day, next_month
from broker.accounting.sacct.reader import SacctFile
from broker.accounting.sheets import Sheet, failure_sheet, sizing_sheet, use_sheet
from broker.accounting.sizing import right_size
from broker.accounting.totals import add_up


@dataclass(frozen=True, slots=True)
class Options:
    kind: Literal["use", "failures", "sizing"]
    by: list[str]  # Empty for the default of this kind of report.
    period: Period
    share: Decimal
    plots: bool

    @property
    def step(self) -> Step | None:
        return next_day if self.plots or "day" in self.by else next_month if "month" in self.by else None

    @property
    def dated(self) -> bool:
        """Whether it matters when each job ran."""
        return self.period != ALL_TIME or self.step is not None


def of_sacct(file: SacctFile, options: Options) -> Sheet:
    for name in options.by:
        file.require(name, f"--by {name}")
    if options.kind != "use":
        file.require("outcome", "this report")
    if options.kind == "sizing":
        file.require("elapsed", "right-sizing")
    if options.period != ALL_TIME:
        file.require("day", "a span of time")
    sheet = _of_jobs(file, options, file)
    if "client" in options.by and not file.has_tags:
        sheet.notes.append("The file has no JobName, so pilots count for their User, not for their clients.")
    return replace(sheet, summary=sheet.summary | {"steps": file.steps}, notes=file.notes + sheet.notes)


def of_pilots(pilots: Iterable[Job], options: Options, deleted_until: Callable[[], datetime | None]) -> Sheet:
    """`deleted_until` is asked last, since retention may delete pilots while they are read."""
    sheet, deleted = _of_jobs(pilots, options), deleted_until()
    if deleted is None or deleted < options.period.since:
        return replace(sheet, summary=sheet.summary | {"deleted_until": None})
    note = f"Incomplete: broker.retention has deleted pilots that ended until {deleted:%Y-%m-%d %H:%M} UTC."
    summary = sheet.summary | {"deleted_until": _iso(deleted)}
    return replace(sheet, summary=summary, notes=[note, *sheet.notes])


def _of_jobs(jobs: Iterable[Job], options: Options, file: SacctFile | None = None) -> Sheet:
    """Without `file`, the jobs are the broker's pilots."""
    histograms, cutter = Histograms(), Cutter(options.period, options.step)
    noun = "jobs" if file else "pilots"
    if options.dated:
        jobs = cutter.parts(jobs)
    if options.plots:
        jobs = histograms.count(jobs)
    if options.kind == "failures":
        by = [*options.by, "message"] if options.by else FAILURE_KEYS
        sheet = failure_sheet(count_failures(jobs, by), by, fold_nodes=not options.by)
    elif options.kind == "sizing" and file:
        sizings = right_size(jobs, file.peaks, options.share, options.by)
        sheet = sizing_sheet(sizings, options.by, options.share, file.currency)
    else:
        by = options.by or (["entry"] if file is None or file.has("entry") else [])
        sheet = use_sheet(*add_up(jobs, by), by, noun, has_outcomes=file is None or file.has("outcome"))
        if count := cutter.carried_over:
            sheet.notes.append(
                f"{count:,} more {noun} were submitted before the period: only what they did in it counts."
            )
    if cutter.undated:
        sheet.notes.append(
            f"The period leaves out {cutter.undated:,} of the {noun}: their times are unknown."
        )
    bounds = {name: None if at in ALL_TIME else _iso(at) for name, at in options.period._asdict().items()}
    plots = histograms.draw(noun) if options.plots else ()
    return replace(sheet, summary=sheet.summary | bounds, plots=plots)


def _iso(time: datetime) -> str:
    return time.isoformat(timespec="seconds")
