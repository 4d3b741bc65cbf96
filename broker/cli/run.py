"""`run` and `plan`: the commands that make an engine of their own."""

from typing import Annotated

import typer

from broker.cli.common import (
    DEFAULT_CONFIG,
    FAILED,
    ConfigOption,
    JsonOption,
    fail,
    load,
    print_json,
    print_table,
    say,
)

app = typer.Typer()


@app.command()
def run(
    config: ConfigOption = DEFAULT_CONFIG,
    shadow: Annotated[bool, typer.Option("--shadow", help="Decide, but change nothing.")] = False,
) -> None:
    """Run the daemon. SIGHUP reloads; SIGTERM ends it and leaves pilots alone."""
    import asyncio

    from broker.daemon import main
    from broker.daemon.logs import configure_logs
    from broker.process.environment import conceal
    from broker.store.database import StoreError
    from broker.web.server import ServerError

    conceal()
    settings = load(config)
    configure_logs()
    try:
        asyncio.run(main.run(settings, shadow=shadow))
    except (StoreError, ServerError) as error:
        fail(str(error))


@app.command()
def plan(config: ConfigOption = DEFAULT_CONFIG, as_json: JsonOption = False) -> None:
    """List the back ends and print what a cycle would do, doing nothing."""
    import asyncio
    import logging
    from collections import Counter

    from broker.daemon.logs import configure_logs
    from broker.daemon.main import plan_once
    from broker.status import picture, views
    from broker.store.database import StoreError

    settings = load(config)
    configure_logs(logging.CRITICAL)
    try:
        engine = asyncio.run(plan_once(settings))
    except StoreError as error:
        fail(str(error))
    decisions = []
    for decision in (each for own in engine.decisions.values() for each in own):
        placements: Counter[str] = Counter()
        for place, count in decision.placements.items():
            placements[place.sub_entry] += count
        shown = views.Decision.model_validate(decision).model_dump(mode="json")
        decisions.append({"entry": decision.entry, **shown, "placements": dict(sorted(placements.items()))})
    backends, sources = picture.backends(engine), picture.sources(engine)
    errors = [
        f"The back end {name} cannot be listed: {each.error}" for name, each in backends.items() if each.error
    ]
    errors += [
        f"The source {name} cannot be read: {each.error}" for name, each in sources.items() if each.error
    ]

    if as_json:
        parts = {
            "backends": {name: each.model_dump(mode="json") for name, each in backends.items()},
            "sources": {name: each.model_dump(mode="json") for name, each in sources.items()},
        }
        print_json({"decisions": decisions, **parts})
    else:
        rows = [
            (
                *(each[key] for key in ("entry", "client", "wanted", "submit")),
                " ".join(f"{sub}={count}" for sub, count in each["placements"].items()) or None,
                each["reason"]["text"],
            )
            for each in decisions
        ]
        if rows:
            print_table(["ENTRY", "CLIENT", "WANTED", "SUBMIT", "WHERE", "REASON"], rows)
        else:
            say("There is no request, so a cycle would submit nothing.")
        for notice in (notice for source in sources.values() for notice in source.notices):
            say(f"Not served: {notice.text}")
    if errors:
        fail("\n".join(errors), FAILED)
