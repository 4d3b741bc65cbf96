"""`simulate`: what a configuration would do against modelled sites."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from broker.cli import common
from broker.cli.common import BAD_USAGE, argument, bad_usage, failing_on, load, option, say

if TYPE_CHECKING:
    from broker.config.effective import Config

app = typer.Typer()


@app.command()
def simulate(
    scenario: Annotated[Path, argument("SCENARIO", "A file on how sites behave and demand changes.")],
    versus: Annotated[Path | None, option("--versus FILE", "Compare with this configuration.")] = None,
    versus_overlay: Annotated[
        Path | None, option("--versus-overlay FILE", "Compare with this overlay laid over the configuration.")
    ] = None,
    versus_selection: Annotated[
        Literal["depth-fill", "glideinwms"] | None,
        option("--versus-selection", "Compare with this selection at every entry."),
    ] = None,
    seed: Annotated[int, option("--seed N", "The same seed gives the same result.")] = 1,
    html: Annotated[Path | None, option("--html FILE", "Also write a page with plots.")] = None,
    as_json: common.JsonOption = False,
    config: common.ConfigOption = common.DEFAULT_CONFIG,
) -> None:
    """Play a scenario against the configuration in virtual time. Nothing is submitted."""
    from dataclasses import asdict, replace

    from rich.console import Console
    from rich.progress import Progress

    from broker.config.errors import ConfigError
    from broker.daemon import silence_logs
    from broker.simulator import comparison, run
    from broker.simulator.scenario import load_scenario

    if html and html.resolve() in [
        path.resolve() for path in (scenario, config, versus, versus_overlay) if path
    ]:
        bad_usage(f"--html would overwrite {html}.")
    sides = {str(config): load(config)}
    if differences := [str(each) for each in (versus, versus_overlay, versus_selection) if each]:
        other = load(versus) if versus else sides[str(config)]
        if versus_overlay:
            with failing_on(ConfigError, BAD_USAGE):
                other = _with_overlay(other, versus_overlay)
        if versus_selection:
            entries = {
                name: replace(entry, selection=versus_selection) for name, entry in other.entries.items()
            }
            other = replace(other, entries=entries)
        sides[" ".join(["versus", *differences])] = other
    with failing_on(ConfigError, BAD_USAGE):
        played = load_scenario(scenario, sides.values())

    silence_logs()
    results = {}
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("Simulating", total=len(sides))
        for name, side in sides.items():
            results[name] = run.simulate(side, played, seed, lambda share: bar.advance(task, share))

    if as_json:
        common.print_json({"seed": seed, "results": [{"name": k, **asdict(v)} for k, v in results.items()]})
    else:
        common.print_table(["", *results], comparison.rows(results))
    if html:
        html.write_text(comparison.page(f"{scenario}, seed {seed}", results), "utf-8", "replace")
        say(f"Wrote {html}.", err=True)


def _with_overlay(config: "Config", overlay: Path) -> "Config":
    import glob

    import tomlkit

    from broker.parts import load_checked

    if not overlay.is_file():
        bad_usage(f"{overlay} does not exist, or is not a file.")
    main = tomlkit.parse(config.path.read_text("utf-8-sig")).unwrap()
    main.setdefault("broker", {})["overlay"] = [*config.broker.overlay, glob.escape(str(overlay.absolute()))]
    return load_checked(config.path, {config.path: tomlkit.dumps(main)}).config
