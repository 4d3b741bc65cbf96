"""Results side by side, as a table and as a page with plots."""

from collections.abc import Callable, Mapping

from broker.accounting import plots
from broker.model.units import format_duration
from broker.simulator.run import Result

_PLOTTED = {"running": "Running", "idle": "Idle", "unmet": "Requested, but not queued"}


def rows(results: Mapping[str, Result]) -> list[list[str]]:
    def row(title: str, figure: Callable[[Result], str]) -> list[str]:
        return [title, *map(figure, results.values())]

    def wait(seconds: float | None) -> str:
        return "-" if seconds is None else format_duration(round(seconds))

    clients = sorted({client for result in results.values() for client in result.started_by_client})
    return [
        row("pilots started", lambda result: f"{result.started:,}"),
        *(
            [f"  of {client}", *(f"{each.started_by_client.get(client, 0):,}" for each in results.values())]
            for client in clients
            if len(clients) > 1
        ),
        row("pilots failed", lambda result: f"{result.failed:,}"),
        row("median wait", lambda result: wait(result.median_wait_seconds)),
        row("90th percentile wait", lambda result: wait(result.p90_wait_seconds)),
        row("unmet pilot hours", lambda result: f"{result.unmet_pilot_hours:,.1f}"),
        row("core hours", lambda result: f"{result.core_hours:,.1f}"),
        row("cost", lambda r: "unpriced" if r.cost is None else f"{r.cost:,.3f} {r.currency}"),
    ]


def page(subtitle: str, results: Mapping[str, Result]) -> str:
    hours = next(iter(results.values())).series["hours"]
    drawn = [
        plots.lines(title, hours, {name: r.series[key] for name, r in results.items()}, "hours", "pilots")
        for key, title in _PLOTTED.items()
    ]
    return plots.page("Simulation", subtitle, drawn, [["", *results], *rows(results)])
