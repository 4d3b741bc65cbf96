"""`backup`, `restore` and `copy-state`."""

from pathlib import Path
from typing import Annotated

import typer

from broker.cli.common import (
    BAD_USAGE,
    DEFAULT_CONFIG,
    ConfigOption,
    argument,
    bad_usage,
    failing_on,
    load,
    say,
)

app = typer.Typer()


@app.command()
def backup(
    target: Annotated[Path, argument("FILE|FOLDER", "A new file, or a folder for one.", readable=False)],
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Copy the database to a new file. The daemon may be running."""
    from broker.daemon import StoreError, backup

    with failing_on(StoreError):
        say(f"Wrote {backup.back_up(_sqlite_folder(config), target)}")


@app.command()
def restore(
    source: Annotated[Path, argument("FILE", "A file that `backup` wrote.", readable=False)],
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Replace the database with a backup. Stop the daemon first."""
    from broker.daemon import StoreError, backup

    with failing_on(StoreError):
        replaced, revoked, unknown = backup.restore(_sqlite_folder(config), source)
    say(f"Restored {source}." + (f" The database that it replaced is now {replaced}." if replaced else ""))
    say(
        "The daemon will find newer pilots in their queues. Overrides, pauses, requests and history\n"
        "are those of the backup."
    )
    if revoked:
        say(f"These tokens were revoked after the backup, and stay so: {', '.join(revoked)}.")
    if unknown:
        say(
            f"These tokens were left out, as nothing here shows that they still hold: {', '.join(unknown)}.\n"
            "Create them anew; or copy tokens.log from the old state directory, and restore again."
        )


@app.command()
def copy_state(config: ConfigOption = DEFAULT_CONFIG) -> None:
    """Copy the SQLite state into the empty PostgreSQL database of broker.database. Stop the daemon first."""
    from broker.daemon import StoreError, backup

    settings = load(config).broker
    if settings.database is None:
        bad_usage('First set database = "postgresql://..." in [broker]: that is where the copy goes.')
    with failing_on(StoreError):
        source, pilots = backup.copy_state(settings.state_dir, settings.database.get_secret_value())
    say(f"Copied {pilots:,} pilots and the rest of {source}. The daemon no longer uses that file.")


def _sqlite_folder(config: Path) -> Path:
    """Reads only [broker], so that a mistake in an entry does not stop a backup."""
    from broker.config.address import load_address
    from broker.config.errors import ConfigError

    with failing_on(ConfigError, BAD_USAGE):
        settings, _ = load_address(config)
    if settings.database:
        bad_usage("The state is in PostgreSQL: use pg_dump and pg_restore.")
    return settings.state_dir
