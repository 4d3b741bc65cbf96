"""Reads the recorded pilots for `report`."""

import time
from collections.abc import Iterator
from datetime import UTC, date, datetime
from pathlib import Path

from broker.accounting.jobs import Job, as_job
from broker.config.effective import Config
from broker.store.database import StoreError, locate
from broker.store.history import read_pilots


def read_jobs(config: Config, since: date | None, until: date | None) -> Iterator[Job]:
    def midnight(day: date) -> float:
        return datetime(day.year, day.month, day.day, tzinfo=UTC).timestamp()

    path, now = locate(config.broker), time.time()
    if isinstance(path, Path) and not path.exists():
        raise StoreError(
            f"There is no history at {path}: the daemon has not run yet. To read Slurm's, use --sacct FILE."
        )
    try:
        for pilot in read_pilots(path, midnight(since or date.min), midnight(until or date.max) + 86400):
            job = as_job(pilot, now)
            yield job._replace(entry=config.renames[job.entry]) if job.entry in config.renames else job
    except StoreError as error:
        raise StoreError(f"The history cannot be read: {error}.") from None
