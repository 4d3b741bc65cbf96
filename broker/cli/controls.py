"""`limits`, `pause`, `resume`, `drain` and `downtime`."""

import math
from datetime import UTC, datetime, timedelta
from typing import Annotated

import typer

from broker.cli.common import BAD_USAGE, fail, safe, say
from broker.cli.remote import (
    Api,
    DryRunOption,
    ForOption,
    Json,
    ReasonOption,
    Where,
    with_groups,
)
from broker.cli.status import print_closures, print_limits, section
from broker.model.limits import OVERRIDE_KEYS
from broker.model.units import parse_duration

app = typer.Typer()
limits = typer.Typer(no_args_is_help=True, help="Show limits, and override them while the daemon runs.")
app.add_typer(limits, name="limits")

_NAMED_AT_MOST = 5


@limits.command("show")
@with_groups
def show_limits(api: Api, where: Where) -> None:
    """Show limits, how much of each is used, and where it comes from."""
    reply = api.get("/limits", where.query)
    api.show(
        reply, lambda _: print_limits(reply["limits"]) if reply["limits"] else say("No limit is set there.")
    )


@limits.command("set", epilog=f"KEY is one of {', '.join(OVERRIDE_KEYS)}. KEY=none lifts the limit.")
@with_groups
def set_limits(
    api: Api, where: Where, ttl: ForOption = None, reason: ReasonOption = "", dry_run: DryRunOption = False
) -> None:
    """Override limits: SCOPE... KEY=N..."""
    words = where.scopes or []
    values = dict(_limit(word) for word in words if "=" in word)
    if not values:
        fail("Give at least one limit, such as max_idle=20.", BAD_USAGE)
    where.scopes = [word for word in words if "=" not in word]
    body = values | {"ttl": ttl, "reason": reason}
    _tell(api, "Overrode limits of", api.call("PATCH", "/limits", where.query | {"dry_run": dry_run}, body))


@limits.command("reset")
@with_groups
def reset_limits(api: Api, where: Where, reason: ReasonOption = "", dry_run: DryRunOption = False) -> None:
    """Go back to the file's limits: SCOPE... [KEY...]"""
    words = where.scopes or []
    where.scopes = [word for word in words if _key(word) not in OVERRIDE_KEYS]
    query = {
        "key": [key for key in map(_key, words) if key in OVERRIDE_KEYS],
        "reason": reason,
        "dry_run": dry_run,
    }
    _tell(api, "Reset limits of", api.call("DELETE", "/limits", where.query | query))


@app.command()
@with_groups
def pause(
    api: Api, where: Where, ttl: ForOption = None, reason: ReasonOption = "", dry_run: DryRunOption = False
) -> None:
    """Stop submission. Pilots stay."""
    body = {"ttl": ttl, "reason": reason}
    _tell(api, "Paused", api.call("POST", "/pause", where.query | {"dry_run": dry_run}, body))


@app.command()
@with_groups
def drain(
    api: Api,
    where: Where,
    running: Annotated[bool, typer.Option("--running", help="Also remove pilots that have started.")] = False,
    ttl: ForOption = None,
    reason: ReasonOption = "",
    dry_run: DryRunOption = False,
) -> None:
    """Stop submission, and remove idle pilots."""
    body = {"ttl": ttl, "reason": reason, "running": running}
    _tell(api, "Draining", api.call("POST", "/drain", where.query | {"dry_run": dry_run}, body))


@app.command()
@with_groups
def resume(api: Api, where: Where, reason: ReasonOption = "", dry_run: DryRunOption = False) -> None:
    """Lift a pause, a drain, or a downtime that has begun."""
    _tell(api, "Resumed", api.call("POST", "/resume", where.query | {"dry_run": dry_run}, {"reason": reason}))


@app.command()
@with_groups
def downtime(
    api: Api,
    where: Where,
    start: Annotated[
        str | None,
        typer.Option("--start", metavar="TIME", help='"2031-03-01 08:00" (UTC) or +2h. Default: now.'),
    ] = None,
    end: Annotated[
        str | None, typer.Option("--end", "--until", metavar="TIME", help="Default: open.")
    ] = None,
    ttl: ForOption = None,
    drain_ahead: Annotated[
        bool, typer.Option("--drain-ahead", help="Hold back pilots whose wall time would run into it.")
    ] = False,
    cancel: Annotated[bool, typer.Option("--cancel", help="Lift the scope's downtimes instead.")] = False,
    reason: ReasonOption = "",
    dry_run: DryRunOption = False,
) -> None:
    """Stop submission between two times."""
    query = where.query | {"dry_run": dry_run}
    if not cancel:
        times = {"start": _moment(start), "until": _moment(end), "ttl": ttl}
        body = times | {"drain_ahead": drain_ahead, "reason": reason}
        _tell(api, "Set a downtime for", api.call("POST", "/downtime", query, body))
    elif start or end or ttl or drain_ahead:
        fail("--cancel lifts all of a scope's downtimes, so it takes no times.", BAD_USAGE)
    else:
        _tell(api, "Cancelled downtimes of", api.call("DELETE", "/downtime", query | {"reason": reason}))


def _key(word: str) -> str:
    return word.strip().lower().replace("-", "_")


def _limit(word: str) -> tuple[str, object]:
    key, _, value = _key(word).partition("=")
    key, value = key.strip(), word.partition("=")[2].strip().lower()
    if key not in OVERRIDE_KEYS:
        fail(f"There is no limit {safe(key)}: use {', '.join(OVERRIDE_KEYS)}.", BAD_USAGE)
    if value in ("none", "unlimited"):
        return key, None
    try:
        number = float(value) if key == "budget" else int(value)
    except ValueError:
        number = -1
    if not 0 <= number < math.inf:
        kind = "a number" if key == "budget" else "a whole number"
        fail(f"{key} needs {kind} of 0 or more, or none; not {safe(value) or 'nothing'}.", BAD_USAGE)
    return key, number


def _moment(text: str | None) -> str | None:
    if text is None:
        return None
    try:
        if text.startswith("+") or text == "now":
            ahead = timedelta(seconds=0 if text == "now" else parse_duration(text[1:]))
            return (datetime.now(UTC) + ahead).isoformat()
        moment = datetime.fromisoformat(text.strip().upper().removesuffix("UTC").strip())
    except (ValueError, OverflowError):
        ways = '"2031-03-01 08:00" (in UTC), "2031-03-01 09:00+01:00", or +2h'
        fail(f"{safe(text)} is not a time: write {ways}.", BAD_USAGE)
    return moment.replace(tzinfo=moment.tzinfo or UTC).isoformat()


def _tell(api: Api, action: str, reply: Json) -> None:
    api.show(reply, lambda _: _in_words(action, reply))


def _in_words(action: str, reply: Json) -> None:
    scopes = list(dict.fromkeys(each["scope"] for each in (*reply["set"], *reply["lifted"])))
    # A dry run is there to check a selection, so it names every scope.
    names = (
        ", ".join(scopes) if reply["dry_run"] or len(scopes) <= _NAMED_AT_MOST else f"{len(scopes)} scopes"
    )
    if reply["dry_run"]:
        say("A dry run, so nothing has changed. The result would be:\n")
    say(f"{action} {names}." if scopes else "There was nothing to lift.")
    if reply["removes"]:
        say(f"Pilots to be removed: {reply['removes']}.")
    for warning in reply["warnings"]:
        say(f"! {warning}.")
    if "limits" in action:
        print_limits(reply["limits"])
    print_closures(reply["closures"])
    keys = ("entry", "client", "wanted", "before", "after")
    effects = [(*map(each.get, keys), each["reason"]["text"]) for each in reply["effects"]]
    section(["ENTRY", "CLIENT", "WANTED", "SUBMITS NOW", "WOULD SUBMIT", "REASON"], effects)
    if reply["dry_run"] and not effects:
        say("\nThe next cycle would submit the same.")
