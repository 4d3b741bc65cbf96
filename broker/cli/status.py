"""`status` and `why`."""

from collections.abc import Iterable
from typing import Annotated

import typer

from broker.cli import tables
from broker.cli.common import bad_usage, fail, option, safe, say
from broker.cli.remote import Api, Json, Where, command
from broker.cli.tables import named_items, or_none, table

app = typer.Typer()

_COUNTS = ("requested", "idle", "running", "held", "total")


@command(app)
def status(
    api: Api,
    where: Where,
    parts: Annotated[bool, option("--parts", "Also count each sub-entry and client.")] = False,
) -> None:
    """Show pilots by entry, warnings, and what operators have set."""
    parts = parts or any(where.query.values())
    api.show(api.get("/status", where.query), lambda reply: _status(api, reply, parts))


@command(app)
def why(api: Api, where: Where) -> None:
    """Explain why an entry has the pilots that it has, and no more."""
    if not any(where.query.values()):
        bad_usage("Give an entry, --host or --where.")
    entries = api.get("/status", where.query | {"why": True})["why"]
    if not entries:
        fail("No entry has a request, a pilot or a setting in that scope.")
    # The shape follows from what was typed, never from how many entries happen to match.
    typed = [scope.removeprefix("entries/") for scope in where.scopes or ()]
    one = typed == list(entries) and len(typed) == 1
    api.show(entries[typed[0]] if one else {"entries": entries}, lambda _: _why(entries.values()))


def _status(api: Api, reply: Json, parts: bool) -> None:
    role = ": a shadow, which changes nothing" if reply["shadow"] else ""
    if reply["standby"]:
        role = f": a standby; the leader is {safe(reply['leader'] or 'not known')}"
    say(reply["name"] + role)
    for each in api.get("/warnings")["warnings"]:
        if not each["entries"] or reply["entries"].keys() & each["entries"]:
            say(safe(f"! {each['where']}: {each['text']}"))
    rows, entries = [], named_items(reply["entries"])
    for entry in entries:
        rows.append(entry | {"note": _note(entry)})
        for kind, key in (("sub-entry", "sub_entries"), ("client", "clients")) if parts else ():
            for name, counts in entry[key].items():
                rows.append(counts | {"name": f"  {kind} {name}", "requested": None, "note": ""})
    if len(entries) > 1:
        rows.append(
            {key: sum(each[key] for each in entries) for key in _COUNTS} | {"name": "(all)", "note": ""}
        )
    table(rows, f"entry {' '.join(_COUNTS)} note", entry="name")
    table(
        named_items(reply["backends"]),
        "back_end state listed cycle",
        back_end="name",
        state=lambda each: "ok" if each["ok"] else "failing" if each["error"] else "not listed yet",
        listed="listed_at",
        cycle=lambda each: None if each["cycle_seconds"] is None else f"{each['cycle_seconds']:.2f}s",
    )
    overrides = [each | {"value": or_none(each["value"])} for each in reply["overrides"]]
    table(overrides, "override limit value by until reason", override="scope", limit="key", by="who")
    tables.print_closures(reply["closures"])
    tables.print_budgets(reply["budgets"])


def _note(entry: Json) -> str:
    reason = entry["held_back"]
    if not entry["enabled"]:
        return "disabled" if entry["in_file"] else "no longer in the file"
    notes = [f"{entry['in_doubt']} in doubt"] if entry["in_doubt"] else []
    if reason:
        where = "" if reason["scope"] == f"entries/{entry['name']}" else f" at {reason['scope']}"
        notes.append(f"held back: {reason['code']}{where}")
    elif not entry["requested"]:
        notes.append("no request")
    return "; ".join(notes)


def _why(entries: Iterable[Json]) -> None:
    for index, entry in enumerate(entries):
        counts = ", ".join(f"{entry[key]} {key}" for key in ("idle", "running", "held"))
        say("\n" * bool(index) + f"{entry['name']}: {counts}; {entry['requested']} idle requested\n")
        for each in sorted(entry["findings"], key=lambda each: not each["problem"]):
            client = f"{each['client']}: " if each["client"] else ""
            say(f"{'!' if each['problem'] else ' '} {safe(client + each['text'])}")
        tables.print_requests(entry["requests"])
        limits = [*entry["all_limits"], *entry["derived_limits"]]
        tables.print_limits([each for each in limits if each["key"] != "budget"])
        tables.print_budgets(entry["budgets"])
