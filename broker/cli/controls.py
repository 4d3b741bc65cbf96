"""`limits`, `pause`, `resume`, `drain` and `downtime`."""

import math
import sys
from datetime import UTC, datetime, timedelta
from typing import Annotated

import typer

from broker.cli.changes import print_change
from broker.cli.common import bad_usage, option, safe, say
from broker.cli.remote import Api, ChangeOptions, ForOption, Json, Where, command
from broker.cli.tables import print_limits
from broker.model.limits import NO_LIMIT, OVERRIDE_KEYS
from broker.model.units import parse_duration

app = typer.Typer()
limits = typer.Typer(no_args_is_help=True, help="Show limits, and override them while the daemon runs.")
app.add_typer(limits, name="limits")

EveryOption = Annotated[
    str | None,
    option("--every WINDOWS", 'Only in such windows: "Mon-Fri 18:00-08:00 Europe/Oslo", "Sat,Sun" (UTC).'),
]


@command(limits, "show")
def show_limits(api: Api, where: Where) -> None:
    """Show limits, how much of each is used, and where it comes from."""
    reply = api.get("/limits", where.query)
    found = reply["limits"]
    api.show(reply, lambda _: print_limits(found) if found else say("No limit is set there."))


@command(
    limits,
    "set",
    epilog=f"KEY is one of {', '.join(OVERRIDE_KEYS)}. "
    "VALUE is a number; none, which lifts the limit; or a change such as +20%, -20%, +5 or -5.",
)
def set_limits(
    api: Api,
    where: Where,
    how: ChangeOptions,
    at_least: Annotated[bool, option("--at-least", "Only raise: leave limits that are higher.")] = False,
    at_most: Annotated[bool, option("--at-most", "Only lower: leave limits that are lower.")] = False,
    every: EveryOption = None,
    ttl: ForOption = None,
    end: Annotated[str | None, option("--end/--until TIME", 'End at "2031-03-01 08:00" (UTC).')] = None,
) -> None:
    """Override limits: SCOPE... KEY=VALUE..."""
    words = where.scopes or []
    values = dict(_limit(word) for word in words if "=" in word)
    if not values:
        bad_usage("Give at least one limit, such as max_idle=20.")
    if at_least and at_most:
        bad_usage("Give --at-least or --at-most, not both.")
    where.scopes = [word for word in words if "=" not in word]
    body = {"at_least": at_least, "at_most": at_most, "every": every, "ttl": ttl, "until": _moment(end)}
    _show(api, "Overrode limits of", api.change("PATCH", "/limits", how, where.query, **body, **values))


@command(limits, "reset")
def reset_limits(
    api: Api,
    where: Where,
    how: ChangeOptions,
    every: Annotated[
        str | None, option("--every WINDOWS", "Only overrides that recur so; none for all others.")
    ] = None,
    redundant: Annotated[
        bool, option("--redundant", "Only overrides that the file repeats; without a SCOPE, everywhere.")
    ] = False,
) -> None:
    """Go back to the configured limits: SCOPE... [KEY...]"""
    words = where.scopes or []
    where.scopes = [word for word in words if _key(word) not in OVERRIDE_KEYS]
    keys = [key for key in map(_key, words) if key in OVERRIDE_KEYS]
    reply = api.change("DELETE", "/limits", how, where.query, key=keys, every=every, redundant=redundant)
    _show(api, "Reset limits of", reply)


@command(limits, "export")
def export_limits(api: Api, where: Where) -> None:
    """Print the standing overrides as TOML for an overlay."""
    # TOML is UTF-8, whatever the terminal takes.
    api.show(
        api.get("/limits/export", where.query), lambda reply: typer.echo(reply["toml"].encode(), nl=False)
    )
    if not api.as_json and not sys.stdout.isatty():
        say("Once that is an overlay, run `reload`, and then `limits reset --redundant`.", err=True)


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
    every: EveryOption = None,
    cancel: Annotated[
        bool, option("--cancel", "Lift the scopes' downtimes: all, or the one that --start or --every names.")
    ] = False,
) -> None:
    """Stop submission between two times, or in weekly windows."""
    which = {"start": _moment(start), "every": every}
    if not cancel:
        body = {"until": _moment(end), "ttl": ttl, "drain_ahead": ahead, **which}
        _show(api, "Set a downtime for", api.change("POST", "/downtime", how, where.query, **body))
    elif end or ttl or ahead:
        bad_usage("--cancel takes only --start or --every, to say which downtime.")
    else:
        _show(api, "Cancelled downtimes of", api.change("DELETE", "/downtime", how, where.query, **which))


def _key(word: str) -> str:
    return word.strip().lower().replace("-", "_")


def _limit(word: str) -> tuple[str, object]:
    key, _, value = word.partition("=")
    key, value = _key(key), value.strip().lower()
    if key not in OVERRIDE_KEYS:
        bad_usage(f"There is no limit {safe(key)}: use {', '.join(OVERRIDE_KEYS)}.")
    if value in NO_LIMIT:
        return key, None
    if value.startswith(("+", "-")):
        return key, value
    try:
        number = float(value) if key == "budget" else int(value)
    except ValueError:
        number = -1
    if not 0 <= number < math.inf:
        kind = "a number" if key == "budget" else "a whole number"
        ways = f"{kind} of 0 or more, none, or a change such as +20%"
        bad_usage(f"{key} needs {ways}; not {safe(value) or 'nothing'}.")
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
    api.show(reply, lambda _: print_change(action, reply))
