"""Results side by side, as a table and as a page with plots."""

from collections.abc import Callable, Mapping

from broker.accounting import plots
from broker.model.units import format_duration
from broker.policy.usage import USES
from broker.simulator.run import JobsResult, Result

_PLOTTED = {
    "running": ("Running", "pilots"),
    "idle": ("Idle", "pilots"),
    "unmet": ("Requested, but not queued", "pilots"),
    "running_jobs": ("Running jobs", "jobs"),
    "waiting_jobs": ("Waiting jobs", "jobs"),
}


def rows(results: Mapping[str, Result]) -> list[list[str]]:
    def row(title: str, figure: Callable[[Result], str]) -> list[str]:
        return [title, *map(figure, results.values())]

    clients = sorted({client for result in results.values() for client in result.started_by_client})
    return [
        row("pilots started", lambda result: f"{result.started:,}"),
        *(
            [f"  of {client}", *(f"{each.started_by_client.get(client, 0):,}" for each in results.values())]
            for client in clients
            if len(clients) > 1
        ),
        row("pilots failed", lambda result: f"{result.failed:,}"),
        row("median wait", lambda result: _wait(result.median_wait_seconds)),
        row("90th percentile wait", lambda result: _wait(result.p90_wait_seconds)),
        row("unmet pilot hours", lambda result: f"{result.unmet_pilot_hours:,.1f}"),
        row("core hours", lambda result: f"{result.core_hours:,.1f}"),
        row("cost", lambda r: "unpriced" if r.cost is None else f"{r.cost:,.3f} {r.currency}"),
        *_job_rows(results),
    ]


def _job_rows(results: Mapping[str, Result]) -> list[list[str]]:
    columns = [_job_figures(each.work, each.jobs) for each in results.values() if each.work and each.jobs]
    return [[title, *(column[title] for column in columns)] for title in (columns[0] if columns else ())]


def _job_figures(work: Mapping[str, float | None], jobs: JobsResult) -> dict[str, str]:
    def known(key: str, form: str) -> str:
        return "-" if work[key] is None else format(work[key], form)

    return {
        "efficiency": known("efficiency", ".1%"),
        **{f"  {title} core hours": known(f"{use}_core_hours", ",.1f") for title, use in USES.items()},
        "empty pilots": known("empty_pilots", ","),
        "jobs finished": f"{jobs.finished:,}",
        "jobs restarted": f"{jobs.restarted:,}",
        "jobs left running": f"{jobs.running:,}",
        "jobs left waiting": f"{jobs.waiting:,}",
        "jobs' mean wait": _wait(jobs.mean_wait_seconds),
        "jobs' 95th percentile wait": _wait(jobs.p95_wait_seconds),
    }


def _wait(seconds: float | None) -> str:
    return "-" if seconds is None else format_duration(round(seconds))


def page(subtitle: str, results: Mapping[str, Result]) -> str:
    series = next(iter(results.values())).series
    drawn = [
        plots.lines(
            title, series["hours"], {name: r.series[key] for name, r in results.items()}, "hours", unit
        )
        for key, (title, unit) in _PLOTTED.items()
        if key in series
    ]
    return plots.page("Simulation", subtitle, drawn, [["", *results], *rows(results)])
