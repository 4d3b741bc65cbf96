"""`status` and `why`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Annotated

import typer

from broker.cli import problems, tables
from broker.cli.common import bad_usage, fail, option, safe, say
from broker.cli.problems import first_few, wrapped
from broker.cli.remote import Api, Json, Where, command
from broker.cli.tables import named_items, or_none, table

app = typer.Typer()

_COUNTS = ("requested", "idle", "running", "held", "total")
_FIRST_SCREEN = 25  # Lines, within which the problems end.
_MOST_ROWS = 25  # Of a table, unless there is a selection.
_FEW = 3
_NO_REQUEST = "no request"


@command(app)
def status(
    api: Api,
    where: Where,
    only_problems: Annotated[bool, option("--problems", "Show all problems, and nothing else.")] = False,
    parts: Annotated[bool, option("--parts", "Count every entry, sub-entry and client.")] = False,
) -> None:
    """Show what is wrong, the pilots by entry, and what operators have set."""
    reply = api.get("/status", where.query)
    if only_problems:
        api.show({"problems": reply["problems"]}, lambda _: _problems(reply))
    else:
        api.show(reply, lambda _: _status(reply, where, parts))


@command(app)
def why(api: Api, where: Where) -> None:
    """Explain why an entry has the pilots that it has, and no more."""
    if not any(where.query.values()):
        bad_usage("Give an entry, --host or --where.")
    brief = None if api.as_json else api.get("/status", where.query | {"findings": True})
    if brief and len(brief["entries"]) > _FEW:
        for name, findings in brief["findings"].items():
            _print_findings(name, brief["entries"][name], findings)
            say()
        return
    if not (entries := api.get("/status", where.query | {"why": True})["why"]):
        fail("No entry has a request, a pilot or a setting in that scope.")
    # The shape follows from what was typed, never from how many entries happen to match.
    typed = [scope.removeprefix("entries/") for scope in where.scopes or ()]
    one = typed == list(entries) and len(typed) == 1
    api.show(entries[typed[0]] if one else {"entries": entries}, lambda _: _why(entries.values()))


def _problems(reply: Json) -> None:
    problems.print_all(reply)
    if not reply["problems"]:
        say("No problems.")


def _status(reply: Json, where: Where, parts: bool) -> None:
    head = [line for text in _summary(reply) for line in wrapped(safe(text), "  ")]
    say("\n".join(head) + "\n" * bool(reply["problems"]))
    problems.print_worst(reply, _FIRST_SCREEN - len(head) - 1)

    selects = any(where.query.values())
    most = None if parts or selects else _MOST_ROWS

    def first(items: list[Json], what: str, show: Callable[[list[Json]], None]) -> None:
        show(items[:most])
        if most and len(items) > most:
            say(f"{len(items) - most} more {what}: see `status '*'`")

    entries = _entries(reply, where)
    parts = parts or (selects and len(entries) <= _MOST_ROWS)
    first(entries, "entries", lambda some: _print_entries(some, parts, len(reply["only_clients"]) == 1))
    if len(reply["clients"]) > 1:
        clients = sorted(named_items(reply["clients"]), key=lambda each: -each["total"])
        first(clients, "clients", lambda some: table(some, f"client {' '.join(_COUNTS)}", client="name"))
    _print_backends(reply["backends"])
    first(_merged(reply["overrides"], _override_cause), "overrides", _print_overrides)
    tables.print_closures(_merged(reply["closures"], _closure_cause))
    first(reply["budgets"], "budgets", tables.print_budgets)


def _summary(reply: Json) -> Iterator[str]:
    summary, entries = reply["summary"], reply["entries"].values()
    title = reply["name"] + (f", for {first_few(reply['only_clients'])}" if reply["only_clients"] else "")
    if reply["standby"]:
        title += f" (a standby; the leader is {reply['leader'] or 'not known'})"
    elif reply["shadow"]:
        title += " (a shadow, which changes nothing)"
    closed = Counter(each["closed"]["code"] for each in entries if each["closed"] and each["enabled"])
    kinds = {"with requests": summary["with_requests"], "in downtime": closed["downtime"]}
    kinds |= {"paused": closed["paused"], "disabled": summary["entries"] - summary["enabled"]}
    counted = [f"{summary['entries']} {'entry' if summary['entries'] == 1 else 'entries'}"]
    yield f"{title}: {', '.join(counted + [f'{count} {kind}' for kind, count in kinds.items() if count])}"
    levels = Counter(each["level"] for each in reply["problems"])
    found = ", ".join(f"{count} {level}" for level, count in levels.items())
    yield f"pilots: {_counts(summary)}"
    yield f"problems: {found or 'none'}"


def _counts(counts: Json) -> str:
    states = ", ".join(f"{counts[key]} {key}" for key in ("idle", "running", "held"))
    return f"{states}; {counts['requested']} idle requested"


def _entries(reply: Json, where: Where) -> list[Json]:
    """Those that get a row. Of many, the ones in the rarest state come first, and then the largest."""
    named = {scope.strip("/").removeprefix("entries/").partition("/")[0] for scope in where.scopes or ()}
    entries: list[Json] = [
        each | {"note": _note(each)}
        for each in named_items(reply["entries"])
        if each["enabled"] or each["total"] or each["name"] in named
    ]
    if len(entries) > _MOST_ROWS:
        alike = Counter(each["note"] for each in entries)
        entries.sort(key=lambda each: (each["note"] == _NO_REQUEST, alike[each["note"]], -each["total"]))
    return entries


def _print_entries(entries: Sequence[Json], parts: bool, one_client: bool) -> None:
    rows = []
    for entry in entries:
        rows.append(entry)
        for name, counts in entry["sub_entries"].items() if parts and len(entry["sub_entries"]) > 1 else ():
            note = "failing" * (name in entry["failing"])
            rows.append(counts | {"name": f"  sub-entry {name}", "requested": None, "note": note})
        for name, own in entry["clients"].items() if parts and not one_client else ():
            rows.append(own | {"name": f"  client {name}", "note": _held_back(entry, own["held_back"])})
    table(rows, f"entry {' '.join(_COUNTS)} note", entry="name")


def _note(entry: Json) -> str:
    if not entry["enabled"]:
        return "disabled" if entry["in_file"] else "no longer in the file"
    closed, failing = entry["closed"], entry["failing"]
    notes = [
        closed and ("in downtime" if closed["code"] == "downtime" else "paused"),
        failing and (f"failing at {first_few(failing)}" if len(entry["sub_entries"]) > 1 else "failing"),
        entry["in_doubt"] and f"{entry['in_doubt']} in doubt",
        not closed and _held_back(entry, entry["held_back"]),
        not entry["requested"] and _NO_REQUEST,
    ]
    return "; ".join(str(each) for each in notes if each)


def _held_back(entry: Json, reason: Json | None) -> str:
    if reason is None or (reason["code"] == "backoff" and entry["failing"]):
        return ""
    scope = reason["scope"].removeprefix(f"entries/{entry['name']}").lstrip("/")
    return f"held back: {reason['code']}" + f" at {scope}" * (scope not in ("", "sub_entries/default"))


def _print_backends(backends: Json) -> None:
    table(
        named_items(backends),
        "back_end state listed cycle",
        back_end="name",
        state=lambda each: "ok" if each["ok"] else "failing" if each["error"] else "not listed yet",
        listed="listed_at",
        cycle=lambda each: None if each["cycle_seconds"] is None else f"{each['cycle_seconds']:.2f}s",
    )


def _print_overrides(overrides: Sequence[Json]) -> None:
    def value(override: Json) -> object:
        values = sorted({each["value"] for each in override["all"]}, key=lambda each: (each is None, each))
        return or_none(values[0]) if len(values) == 1 else f"{values[0]} to {or_none(values[-1])}"

    every = " every" if any(each["every"] for each in overrides) else ""
    headings = f"override limit value{every} by until reason"
    table(overrides, headings, override="scope", limit="key", value=value, by="who")


def _override_cause(override: Json) -> Hashable:
    return tuple(value for key, value in override.items() if key not in ("scope", "value", "at"))


def _closure_cause(closure: Json) -> Hashable:
    own = ("scope",) if closure["kind"] == "downtime" else ("scope", "start")
    return tuple(value for key, value in closure.items() if key not in own)


def _merged(controls: Sequence[Json], cause: Callable[[Json], Hashable]) -> list[Json]:
    """One row for many overrides or closures with one cause. `all` has those that a row stands for."""
    groups = defaultdict(list)
    for each in controls:
        groups[cause(each)].append(each)
    rows = []
    for group in groups.values():
        if len(group) <= _FEW:
            rows += [each | {"all": [each]} for each in group]
        else:
            names = [each["scope"].removeprefix("entries/") for each in group]
            what = "scopes" if any("/" in name for name in names) else "entries"
            rows.append(group[0] | {"scope": f"{len(group)} {what}: {first_few(names)}", "all": group})
    return rows


def _why(entries: Iterable[Json]) -> None:
    for index, entry in enumerate(entries):
        if index:
            say()
        _print_findings(entry["name"], entry, entry["findings"])
        tables.print_requests(entry["requests"])
        limits = [*entry["all_limits"], *entry["derived_limits"]]
        tables.print_limits([each for each in limits if each["key"] != "budget"])
        tables.print_budgets(entry["budgets"])


def _print_findings(name: str, counts: Json, findings: Iterable[Json]) -> None:
    say(f"{name}: {_counts(counts)}\n")
    for each in sorted(findings, key=lambda each: not each["problem"]):
        client = f"{each['client']}: " if each["client"] else ""
        say(f"{'!' if each['problem'] else ' '} {safe(client + each['text'])}")
