"""Makes a report from the broker's pilots or from a sacct file."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import date
from decimal import Decimal
from typing import Literal

from broker.accounting.histograms import Histograms
from broker.accounting.jobs import Job
from broker.accounting.sacct.reader import SacctFile
from broker.accounting.sheets import Sheet, failure_sheet, sizing_sheet, use_sheet
from broker.accounting.sizing import right_size
from broker.accounting.totals import FAILURE_KEYS, add_up, count_failures


@dataclass(frozen=True, slots=True)
class Options:
    kind: Literal["use", "failures", "sizing"]
    by: list[str]  # Empty for the default of this kind of report.
    since: date | None
    until: date | None
    share: Decimal
    plots: bool


def of_sacct(file: SacctFile, options: Options) -> Sheet:
    for name in options.by:
        file.require(name, f"--by {name}")
    if options.kind != "use":
        file.require("outcome", "this report")
    if options.kind == "sizing":
        file.require("elapsed", "right-sizing")
    jobs: Iterable[Job] = file
    if options.since or options.until:
        file.require("day", "a span of days")
        first, last = options.since or date.min, options.until or date.max
        jobs = (job for job in file if job.day and first <= job.day <= last)
    sheet = of_jobs(jobs, options, file)
    return replace(sheet, summary=sheet.summary | {"steps": file.steps}, notes=file.notes + sheet.notes)


def of_jobs(jobs: Iterable[Job], options: Options, file: SacctFile | None = None) -> Sheet:
    """Without `file`, the jobs are the broker's pilots."""
    histograms, noun = Histograms(), "jobs" if file else "pilots"
    if options.plots:
        jobs = histograms.count(jobs)
    if options.kind == "failures":
        by = [*options.by, "message"] if options.by else FAILURE_KEYS
        sheet = failure_sheet(count_failures(jobs, by), by)
    elif options.kind == "sizing" and file:
        sizings = right_size(jobs, file.peaks, options.share, options.by)
        sheet = sizing_sheet(sizings, options.by, options.share, file.currency)
    else:
        by = options.by or (["entry"] if file is None or file.has("entry") else [])
        sheet = use_sheet(*add_up(jobs, by), by, noun, has_outcomes=file is None or file.has("outcome"))
    return replace(sheet, plots=histograms.draw(noun)) if options.plots else sheet
