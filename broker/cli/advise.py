"""`advise`."""

from functools import partial
from typing import Annotated

import typer

from broker.cli.common import bad_usage, config_option, option, say
from broker.cli.remote import Api, Json, Where, command

app = typer.Typer()


@command(app)
def advise(
    api: Api,
    where: Where,
    within: Annotated[
        str | None, option("--within DURATION", "How much history to read. Default: 7d.")
    ] = None,
    as_toml: Annotated[bool, option("--toml", "Print the changes as an overlay.")] = False,
) -> None:
    """Propose changes to settings, from the history. It changes nothing."""
    if as_toml and api.as_json:
        bad_usage("Give --toml or --json, not both.")
    reply = api.get("/advice", where.query | {"within": within})
    api.show(reply, _as_overlay if as_toml else partial(_in_words, api))


def _how_to_apply(api: Api, advice: Json) -> str:
    if api.url and not advice["change"]:
        return f"In the daemon's configuration, set {advice['setting']} and reload."
    *on_files, last = advice["command"].split(" && ")  # Only the last calls the daemon.
    commands = [*(each + config_option(api.config) for each in on_files), last + api.address_options]
    return f"$ {' && '.join(commands)}"


def _in_words(api: Api, reply: Json) -> None:
    for number, each in enumerate(reply["advice"], 1):
        say(f"{number}. {each['scope'].removeprefix('entries/')}: {each['summary']}")
        say(f"   {each['evidence']}\n   {each['effect']}\n   {_how_to_apply(api, each)}\n")
    if others := reply["judged"] - len({each["entry"] for each in reply["advice"]}):
        kind = ("other " if reply["advice"] else "") + ("entry" if others == 1 else "entries")
        say(f"Nothing to change at {others:,} {kind}.")
    if reply["note"] or not reply["judged"]:
        say(reply["note"] or "There is no open entry to judge.")


def _as_overlay(reply: Json) -> None:
    for each in reply["advice"]:
        say(f"# {each['evidence']}\n{each['setting']}")
    if reply["note"]:
        say(reply["note"], err=True)
