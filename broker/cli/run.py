"""`run` and `plan`: the commands that make an engine of their own."""

from typing import Annotated

import typer

from broker.cli.common import (
    DEFAULT_CONFIG,
    ConfigOption,
    JsonOption,
    fail,
    failing_on,
    load,
    option,
    print_json,
    say,
)
from broker.cli.remote import Json
from broker.cli.tables import table

app = typer.Typer()


@app.command()
def run(
    config: ConfigOption = DEFAULT_CONFIG,
    shadow: Annotated[bool, option("--shadow", "List and plan, but change nothing.")] = False,
) -> None:
    """Run the daemon. SIGHUP reloads; SIGTERM ends the daemon and leaves pilots in their queues."""
    import asyncio

    from broker.daemon import StoreError, configure_logs, main
    from broker.process.environment import conceal
    from broker.web.problems import ServerError

    conceal()
    settings = load(config)
    configure_logs()
    main.log_warnings(settings)
    with failing_on(StoreError), failing_on(ServerError):
        asyncio.run(main.run(settings, shadow=shadow))


@app.command()
def plan(config: ConfigOption = DEFAULT_CONFIG, as_json: JsonOption = False) -> None:
    """List the back ends and print what a cycle would submit, without submitting."""
    import asyncio

    from broker.daemon import StoreError, main, silence_logs

    settings = load(config)
    silence_logs()
    with failing_on(StoreError):
        reply = asyncio.run(main.plan_once(settings))
    (print_json if as_json else _show)(reply)
    failures = (("back end", "listed", reply["backends"]), ("source", "read", reply["sources"]))
    if errors := [
        f"The {kind} {name} cannot be {verb}: {each['error']}"
        for kind, verb, parts in failures
        for name, each in parts.items()
        if each["error"]
    ]:
        fail("\n".join(errors))


def _show(reply: Json) -> None:
    table(
        reply["decisions"],
        "entry client wanted submit where reason",
        gap=False,
        where=lambda each: " ".join(f"{sub}={count}" for sub, count in each["placements"].items()) or None,
        reason=lambda each: each["reason"]["text"],
    )
    if not reply["decisions"]:
        say("There is no request, so a cycle would submit nothing.")
    for notice in (notice for source in reply["sources"].values() for notice in source["notices"]):
        say(f"Not served: {notice['text']}")
