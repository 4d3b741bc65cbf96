"""`limits`, `pause`, `resume`, `drain` and `downtime`."""

import math
from datetime import UTC, datetime, timedelta
from typing import Annotated

import typer

from broker.cli.common import bad_usage, option, safe, say
from broker.cli.remote import Api, ChangeOptions, ForOption, Json, Where, command
from broker.cli.tables import print_closures, print_limits, table
from broker.model.limits import OVERRIDE_KEYS
from broker.model.units import parse_duration

app = typer.Typer()
limits = typer.Typer(no_args_is_help=True, help="Show limits, and override them while the daemon runs.")
app.add_typer(limits, name="limits")

_NAMED_AT_MOST = 5


@command(limits, "show")
def show_limits(api: Api, where: Where) -> None:
    """Show limits, how much of each is used, and where it comes from."""
    reply = api.get("/limits", where.query)
    found = reply["limits"]
    api.show(reply, lambda _: print_limits(found) if found else say("No limit is set there."))


@command(limits, "set", epilog=f"KEY is one of {', '.join(OVERRIDE_KEYS)}. KEY=none lifts the limit.")
def set_limits(api: Api, where: Where, how: ChangeOptions, ttl: ForOption = None) -> None:
    """Override limits: SCOPE... KEY=N..."""
    words = where.scopes or []
    values = dict(_limit(word) for word in words if "=" in word)
    if not values:
        bad_usage("Give at least one limit, such as max_idle=20.")
    where.scopes = [word for word in words if "=" not in word]
    _show(api, "Overrode limits of", api.change("PATCH", "/limits", how, where.query, ttl=ttl, **values))


@command(limits, "reset")
def reset_limits(api: Api, where: Where, how: ChangeOptions) -> None:
    """Go back to the configured limits: SCOPE... [KEY...]"""
    words = where.scopes or []
    where.scopes = [word for word in words if _key(word) not in OVERRIDE_KEYS]
    keys = [key for key in map(_key, words) if key in OVERRIDE_KEYS]
    _show(api, "Reset limits of", api.change("DELETE", "/limits", how, where.query, key=keys))


@command(app)
def pause(api: Api, where: Where, how: ChangeOptions, ttl: ForOption = None) -> None:
    """Stop submission, and leave pilots in their queues."""
    _show(api, "Paused", api.change("POST", "/pause", how, where.query, ttl=ttl))


@command(app)
def drain(
    api: Api,
    where: Where,
    how: ChangeOptions,
    running: Annotated[bool, option("--running", "Also remove pilots that have started.")] = False,
    retire: Annotated[
        bool, option("--retire", "Running glideins finish their payloads, start none, and leave.")
    ] = False,
    deadline: Annotated[
        str | None,
        option("--deadline WHEN", 'With --retire: end what still runs after 2h, or at "2031-03-01 08:00".'),
    ] = None,
    ttl: ForOption = None,
) -> None:
    """Stop submission, and remove idle pilots."""
    if retire and running:
        bad_usage(
            "--retire lets payloads finish, and --running ends them. For both, use --retire --deadline."
        )
    if deadline is not None and not retire:
        bad_usage("--deadline needs --retire.")
    body = {"ttl": ttl, "running": running, "retire": retire, "deadline": _duration_or_moment(deadline)}
    _show(api, "Draining", api.change("POST", "/drain", how, where.query, **body))


@command(app)
def resume(api: Api, where: Where, how: ChangeOptions) -> None:
    """Lift a pause, a drain, or a downtime that has begun."""
    _show(api, "Resumed", api.change("POST", "/resume", how, where.query))


@command(app)
def downtime(
    api: Api,
    where: Where,
    how: ChangeOptions,
    start: Annotated[
        str | None, option("--start TIME", '"2031-03-01 08:00" (UTC) or +2h. Default: now.')
    ] = None,
    end: Annotated[str | None, option("--end/--until TIME", "As --start. Default: no end.")] = None,
    ttl: ForOption = None,
    ahead: Annotated[
        bool,
        option("--drain-ahead", "Send no pilot that would run into it, and retire glideins ahead of it."),
    ] = False,
    cancel: Annotated[bool, option("--cancel", "Lift the scopes' downtimes instead.")] = False,
) -> None:
    """Stop submission between two times."""
    if not cancel:
        body = {"start": _moment(start), "until": _moment(end), "ttl": ttl, "drain_ahead": ahead}
        _show(api, "Set a downtime for", api.change("POST", "/downtime", how, where.query, **body))
    elif start or end or ttl or ahead:
        bad_usage("--cancel lifts all of a scope's downtimes, so it takes no times.")
    else:
        _show(api, "Cancelled downtimes of", api.change("DELETE", "/downtime", how, where.query))


def _key(word: str) -> str:
    return word.strip().lower().replace("-", "_")


def _limit(word: str) -> tuple[str, object]:
    key, _, value = word.partition("=")
    key, value = _key(key), value.strip().lower()
    if key not in OVERRIDE_KEYS:
        bad_usage(f"There is no limit {safe(key)}: use {', '.join(OVERRIDE_KEYS)}.")
    if value in ("none", "unlimited"):
        return key, None
    try:
        number = float(value) if key == "budget" else int(value)
    except ValueError:
        number = -1
    if not 0 <= number < math.inf:
        kind = "a number" if key == "budget" else "a whole number"
        bad_usage(f"{key} needs {kind} of 0 or more, or none; not {safe(value) or 'nothing'}.")
    return key, number


def _duration_or_moment(text: str | None) -> str | None:
    try:
        parse_duration(text or "")
    except ValueError:
        return _moment(text, "a duration such as 2h")
    return text


def _moment(text: str | None, relative: str = "+2h") -> str | None:
    if text is None:
        return None
    try:
        if text.startswith("+") or text == "now":
            ahead = timedelta(seconds=0 if text == "now" else parse_duration(text[1:]))
            return (datetime.now(UTC) + ahead).isoformat()
        moment = datetime.fromisoformat(text.strip().upper().removesuffix("UTC").strip())
    except (ValueError, OverflowError):
        ways = f'"2031-03-01 08:00" (in UTC), "2031-03-01 09:00+01:00", or {relative}'
        bad_usage(f"{safe(text)} is not a time: write {ways}.")
    return moment.replace(tzinfo=moment.tzinfo or UTC).isoformat()


def _show(api: Api, action: str, reply: Json) -> None:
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
    if reply["retires"]:
        say(f"Glideins told to retire: {reply['retires']}.")
    for warning in reply["warnings"]:
        say(f"! {warning}.")
    if "limits" in action:
        print_limits(reply["limits"])
    print_closures(reply["closures"])
    effects = [each | {"reason": each["reason"]["text"]} for each in reply["effects"]]
    table(
        effects,
        "entry client wanted submits_now would_submit reason",
        submits_now="before",
        would_submit="after",
    )
    if reply["dry_run"] and not effects:
        say("\nThe next cycle would submit the same.")
