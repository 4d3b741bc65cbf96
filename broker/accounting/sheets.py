"""The result of each kind of report, and its output as a table, JSON, CSV or HTML."""

import csv
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, timedelta
from decimal import Decimal
from typing import Any, TextIO

from broker.accounting.plots import Plot, page
from broker.accounting.sizing import Saving, Sizing
from broker.accounting.totals import Faults, Key, Totals, sum_of
from broker.model.text import listed
from broker.model.units import format_duration, iso_duration, megabytes
from broker.policy.usage import USES, Usage

Record = dict[str, Any]
Figures = Mapping[str, Callable[[Record], str]]  # By the table's heading: formats one cell of a row.
UNKNOWN = "-"
_NODES_NAMED = 2


@dataclass(frozen=True, slots=True)
class Sheet:
    title: str
    keys: Sequence[str]  # The fields that name a row.
    blank: Record  # Has every other field of a row, so that an empty report has a header too.
    rows: list[Record]
    figures: Figures
    summary: Record = field(default_factory=dict)  # The top level of the JSON.
    total: Record | None = None
    notes: list[str] = field(default_factory=list)
    plots: Sequence[Plot] = ()
    more: Mapping[str, Figures] = field(default_factory=dict)  # Further tables of the same rows, by title.
    table_rows: list[Record] | None = None  # Where a table shows fewer than `rows`.

    def tables(self) -> dict[str, list[list[str]]]:
        """By title: the headings, then the formatted rows."""
        return {title: self._table(each) for title, each in {self.title: self.figures, **self.more}.items()}

    def _table(self, figures: Figures) -> list[list[str]]:
        rows = self.rows if self.table_rows is None else self.table_rows
        named = [([_truncated(row[key] or UNKNOWN) for key in self.keys] or ["all"], row) for row in rows]
        if self.total is not None and (self.keys or not named):
            named.append((["total", *[""] * (len(self.keys) - 1)], self.total))
        body = [[*names, *(show(row) for show in figures.values())] for names, row in named]
        return [[*(self.keys or [""]), *figures], *body]

    def json(self) -> str:
        data = {**self.summary, "by": list(self.keys), "groups": self.rows, "notes": self.notes}
        # A double holds fifteen digits, enough to print an amount exactly.
        return json.dumps(data, indent=2, default=float)

    def page(self, origin: str) -> str:
        tables = self.tables()
        first, keys = tables.pop(self.title), len(self.keys)
        for word, bound in (("from", "since"), ("until", "until")):
            origin += f", {word} {self.summary[bound].replace('T', ' ')}" if self.summary[bound] else ""
        return page(self.title, origin, self.plots, first, tables=tables, notes=self.notes, text_columns=keys)

    def write_csv(self, stream: TextIO) -> None:
        writer = csv.DictWriter(stream, [*self.keys, *self.blank], lineterminator="\n")
        writer.writeheader()
        writer.writerows({name: _escaped(value) for name, value in row.items()} for row in self.rows)


def _truncated(name: str) -> str:
    """A large job's list of nodes would fill the screen."""
    return name if len(name) <= 200 else f"{name[:197]}..."


def _escaped(value: object) -> object:
    """A spreadsheet would run text that starts like a formula, and a terminal would obey an escape."""
    if not isinstance(value, str):
        return value
    text = "".join(letter if letter.isprintable() else " " for letter in value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def use_sheet(
    groups: Mapping[Key, Totals], faults: Faults, by: Sequence[str], noun: str, has_outcomes: bool
) -> Sheet:
    def record(totals: Totals, currency: str) -> Record:
        figures = _use_record(totals, currency)
        return figures if has_outcomes else figures | {"failed": None, "timed_out": None}

    currencies = sorted({key[-1] for key, each in groups.items() if each.with_reserved or each.with_used})
    overall = sum_of(groups.values())
    if len(currencies) > 1:
        overall.with_reserved = overall.with_used = 0
    total = record(overall, currencies[0] if len(currencies) == 1 else "")
    rows = [_key_fields(by, key) | record(groups[key], key[-1]) for key in sorted(groups, key=_sort_key)]
    unpriced, notes = [], []
    for (step, cluster), count in sorted(faults.items()):
        unpriced.append({"step": step, "cluster": cluster or None, "jobs": count})
        if cluster:
            notes.append(f"Unpriced: {step} for {count:,} of the {noun} on {cluster}.")
    if (left_out := overall.without_cpu_seconds) and overall.with_cpu_seconds:
        notes.append(f"Core hours leave out {left_out:,} of the {noun}: cpus or time run unknown.")
    if len(currencies) > 1:
        notes.append(f"Costs are in {' and '.join(currencies)}, so they have no total.")
    figures = {
        noun: _column("jobs"),
        "core hours": _column("core_hours", "{:,.1f}".format),
        "reserved": _cost_column("cost_reserved"),
        "used": _cost_column("cost_used"),
        "mean wait": _column("mean_wait_seconds", format_duration),
        "failed": _column("failed"),
        "timed out": _column("timed_out"),
        "limit used": _column("time_limit_used", "{:.0%}".format),
    }
    summary = total | {"pricing_faults": unpriced}
    more = (
        {"Work and waste, in core hours": _work_figures(overall.cpu_seconds / 3600)}
        if overall.usage.reported
        else {}
    )
    notes += _work_notes(overall)
    return Sheet("Use and cost", by, total, rows, figures, summary, total, notes, more=more)


def _work_figures(core_hours: float) -> Figures:
    hours = f"{{:,.{2 if core_hours < 100 else 1 if core_hours < 10_000 else 0}f}}".format
    return {
        "payloads": _column("payload_jobs"),
        "failed": _column("payload_failed"),
        "empty": _column("empty_pilots"),
        "efficiency": _column("efficiency", "{:.0%}".format),
        **{heading: _column(f"{use}_core_hours", hours) for heading, use in USES.items()},
    }


def _work_notes(totals: Totals) -> list[str]:
    usage = totals.usage
    if _is_unknown(usage):
        why = "no pilot has reported its work" if any(totals.pilots) else "sacct does not see payloads"
        return [f"Efficiency is unknown: {why}."]
    if not usage.unreported:
        return []
    return [f"Payloads and efficiency leave out {usage.unreported:,} of the pilots: no report of their work."]


def _is_unknown(usage: Usage) -> bool:
    """A pilot without a report is counted where it ends, so elsewhere only its hours show it."""
    return not usage.reported and bool(usage.unreported or usage.unmeasured)


def _use_record(totals: Totals, currency: str) -> Record:
    def known(name: str) -> Any:
        is_empty = not (totals.jobs or totals.later_parts)
        return getattr(totals, name) if is_empty or getattr(totals, f"with_{name}") else None

    def mean(name: str) -> float | None:
        count = getattr(totals, f"with_{name}")
        return round(getattr(totals, name) / count, 4) if count else None

    cpu_seconds, usage = known("cpu_seconds"), totals.usage
    return {
        "jobs": totals.jobs,
        **_duration("elapsed", known("elapsed")),
        **_duration("cpu", cpu_seconds),
        **_duration("total_cpu", known("total_cpu_seconds")),
        "core_hours": None if cpu_seconds is None else round(cpu_seconds / 3600, 3),
        "cost_reserved": totals.reserved if totals.with_reserved else None,
        "cost_used": totals.used if totals.with_used else None,
        "currency": currency or None,
        "unpriced": totals.unpriced,
        **_duration("mean_wait", mean("wait")),
        "failed": totals.failed,
        "timed_out": totals.timed_out,
        "time_limit_used": mean("limit_used"),
        **usage._replace(unreported=_is_unknown(usage)).figures(),
        "unmeasured_pilots": usage.unreported,
        **({"unmeasured_core_hours": None} if cpu_seconds is None else {}),
        "fully_priced": not totals.unpriced_parts,
    }


def failure_sheet(failures: Counter[Key], by: Sequence[str], *, fold_nodes: bool) -> Sheet:
    """With `fold_nodes`, the last key is the node, and a table has one row for all the nodes of a cause."""

    def rows(counts: Counter[Key]) -> list[Record]:
        return [_key_fields(by, key) | {"failed": counts[key]} for key in _commonest_first(counts)]

    total, figures = {"failed": failures.total()}, {"failed": _column("failed")}
    folded = rows(_with_nodes_folded(failures)) if fold_nodes else None
    return Sheet("Failures", by, total, rows(failures), figures, total, total, table_rows=folded)


def _commonest_first(counts: Counter[Key]) -> list[Key]:
    return sorted(counts, key=lambda key: (-counts[key], _sort_key(key)))


def _with_nodes_folded(failures: Counter[Key]) -> Counter[Key]:
    causes: defaultdict[Key, dict[str, int]] = defaultdict(dict)
    for key in _commonest_first(failures):
        causes[key[:-1]][key[-1] or UNKNOWN] = failures[key]
    folded = Counter[Key]()
    for cause, nodes in causes.items():
        named = listed((f"{node} ({count:,})" for node, count in nodes.items()), _NODES_NAMED)
        folded[*cause, named if len(nodes) > 1 else next(iter(nodes))] = sum(nodes.values())
    return folded


def sizing_sheet(sizings: Mapping[Key, Sizing], by: Sequence[str], share: Decimal, currency: str) -> Sheet:
    rows = [
        _key_fields(by, key) | _sizing_record(sizings[key], currency)
        for key in sorted(sizings, key=_sort_key)
    ]
    figures = {
        "completed": _column("completed"),
        # To the minute, since it is copied into a configuration.
        "walltime": _column("walltime", lambda iso: iso.lower().replace("p", "").replace("t", "")),
        "memory": _column("memory_mb", "{}MB".format),
        "covered": _column("covered"),
        "core hours saved": _column("core_hours_saved", "{:,.1f}".format),
        "GB hours saved": _column("gb_hours_saved", "{:,.1f}".format),
        "cost saved": lambda row: _cost_column("cost_saved")(row) if row["covered"] else UNKNOWN,
        "timed out": _column("timed_out"),
        "out of memory": _column("out_of_memory"),
    }
    notes = [] if any(row["completed"] for row in rows) else ["No job has completed, so there is no shape."]
    if unmeasured := sum(row["completed"] - row["with_memory"] for row in rows):
        notes.append(
            f"{unmeasured:,} of the completed jobs have no MaxRSS, which only steps carry: avoid sacct -X."
        )
    title = f"The shape that covers {(share * 100).normalize():f}% of completed jobs"
    return Sheet(title, by, _sizing_record(Sizing(), ""), rows, figures, {"share": share}, notes=notes)


def _sizing_record(sizing: Sizing, currency: str) -> Record:
    return {
        "completed": sizing.completed,
        **_duration("walltime", sizing.walltime),
        "memory_mb": None if sizing.memory is None else megabytes(sizing.memory),
        "with_memory": sizing.with_memory,
        "covered": sizing.covered,
        **_saving("core_hours", sizing.core_hours),
        **_saving("gb_hours", sizing.memory_hours),
        **_saving("cost", sizing.cost),
        "currency": currency or None,
        "timed_out": sizing.timed_out,
        "out_of_memory": sizing.out_of_memory,
    }


def _saving(name: str, saving: Saving) -> Record:
    figures = {f"{name}_reserved": saving.before, f"{name}_saved": saving.before - saving.after}
    return {key: round(value, 3) if saving.before else None for key, value in figures.items()}


def _duration(name: str, seconds: float | None) -> Record:
    if seconds is None:
        return {name: None, f"{name}_seconds": None}
    seconds = round(seconds, 3)
    whole = int(seconds) if seconds == int(seconds) else seconds
    # A large centre's cpu time can be more days than a timedelta holds.
    days, rest = divmod(seconds, 86400)
    time = iso_duration(timedelta(seconds=round(rest, 3))).removeprefix("P")
    return {name: f"P{days:.0f}D{time if rest else ''}" if days else f"P{time}", f"{name}_seconds": whole}


def _key_fields(by: Sequence[str], key: Key) -> Record:
    values = [value.isoformat() if isinstance(value, date) else value or None for value in key]
    return dict(zip(by, values, strict=False))


def _sort_key(key: Key) -> list[str]:
    return [str(value or "") for value in key]


def _column(name: str, show: Callable[[Any], str] = "{:,}".format) -> Callable[[Record], str]:
    return lambda row: UNKNOWN if row[name] is None else show(row[name])


def _cost_column(name: str) -> Callable[[Record], str]:
    def show(row: Record) -> str:
        if row[name] is None:
            return UNKNOWN if row.get("fully_priced") else "unpriced"
        return f"{row[name]:,} {row['currency']}" + ("" if row.get("fully_priced", True) else " + unpriced")

    return show
