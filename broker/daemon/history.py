"""Reads the recorded pilots for `report`."""

import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from broker.accounting.jobs import EPOCH, Job, as_job, utc
from broker.accounting.periods import Period
from broker.accounting.report import Options, of_pilots
from broker.accounting.sheets import Sheet
from broker.config.effective import Config, Entry
from broker.store import history
from broker.store.database import Location, StoreError, locate, reading

_SITE_ATTRIBUTES = ("glidein_site", "glidein_resourcename")  # The best first.


def report(config: Config, options: Options) -> Sheet:
    path = locate(config.broker)
    if isinstance(path, Path) and not path.exists():
        raise StoreError(
            f"There is no history at {path}: the daemon has not run yet. To read Slurm's, use --sacct FILE."
        )

    def deleted_until() -> datetime | None:
        with reading(path) as engine, engine.begin() as connection:
            return utc(until) if (until := history.deleted_until(connection)) else None

    try:
        return of_pilots(_jobs(config, path, options.period), options, deleted_until)
    except StoreError as error:
        raise StoreError(f"The history cannot be read: {error}.") from None


def _jobs(config: Config, path: Location, period: Period) -> Iterator[Job]:
    now, sites = time.time(), {name: _site_of(entry) for name, entry in config.entries.items()}
    for pilot in history.read_pilots(path, *((bound - EPOCH).total_seconds() for bound in period)):
        if (entry := pilot.place.entry) in config.renames:
            pilot.place = pilot.place._replace(entry=(entry := config.renames[entry]))
        yield as_job(pilot, now, sites.get(entry, entry))


def _site_of(entry: Entry) -> str:
    attributes = {name.lower(): str(value).strip() for name, value in entry.attributes.items()}
    return next(filter(None, map(attributes.get, _SITE_ATTRIBUTES)), entry.name)
