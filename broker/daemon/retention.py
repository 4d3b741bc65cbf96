"""Bounds the database and the state directory by `broker.retention`."""

import asyncio
import shutil
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

import structlog

from broker.config.exports import destinations
from broker.engine.engine import Engine
from broker.store.database import StoreError
from broker.store.retention import Expiry, unknown_batches
from broker.store.tables import batches

log = structlog.get_logger()

ROWS_AT_ONCE = 500  # A submission waits for at most one such transaction.
_PAUSE = 3600.0


async def keep_pruning(engine: Engine) -> None:
    """Not for a shadow: the files are the real daemon's."""
    while True:
        # Hourly, from a minute after the start, so that a daemon that is often restarted prunes too.
        await asyncio.sleep(min(60, engine.config.broker.retention))
        try:
            await prune(engine)
        except (StoreError, OSError) as error:
            log.warning("old history could not be deleted; it will be tried again", error=str(error))
        await asyncio.sleep(min(_PAUSE, engine.config.broker.retention))


async def prune(engine: Engine) -> None:
    config, ledger, now = engine.config, engine.ledger, engine.ledger.clock.proven()
    store, logs = ledger.journal.store, config.broker.state_dir / "logs"
    expiry = Expiry(now, config.broker.retention, [each.destination for each in destinations(config)])
    ledger.prune(expiry.cutoff)
    await ledger.journal.flush()

    counts: Counter[str] = Counter()
    for table in Expiry.TABLES:
        while ids := await store.read(partial(expiry.find, table=table, most=ROWS_AT_ONCE)):
            deleted = await store.write(partial(expiry.delete, table=table, ids=ids))
            counts[table.name] += len(deleted)
            if table is batches:
                await asyncio.to_thread(_remove_logs, logs, deleted)
    # Until then, a file that the database does not account for may belong to a live pilot.
    if all(runner.cycles for runner in engine.runners.values()):
        old = [path.name for path in await asyncio.to_thread(_untouched, logs, expiry.cutoff)]
        for start in range(0, len(old), ROWS_AT_ONCE):
            strays = await store.read(partial(unknown_batches, ids=old[start : start + ROWS_AT_ONCE]))
            await asyncio.to_thread(_remove_logs, logs, strays)
        _remove_scripts(engine, expiry.cutoff)
    if counts:
        log.info("deleted old history", **counts)


def _remove_scripts(engine: Engine, cutoff: float) -> None:
    """Each submission touches its script. This runs in the event loop, so no submission comes between."""
    oldest = min((pilot.submitted for pilot in engine.ledger.pilots.by_id.values()), default=cutoff)
    # A day's margin, as an adopted pilot's time of submission is by its queue's clock.
    for path in _untouched(engine.config.broker.state_dir / "glideins", min(cutoff, oldest) - 86400):
        path.unlink()


def _untouched(folder: Path, since: float) -> list[Path]:
    found = []
    for path in folder.glob("*"):
        with suppress(FileNotFoundError):
            if path.lstat().st_mtime < since:
                found.append(path)
    return found


def _remove_logs(logs: Path, batch_ids: Iterable[str]) -> None:
    for batch in batch_ids:
        if "/" not in batch and batch != "..":  # An adopted pilot's batch is whatever its tag says.
            shutil.rmtree(logs / batch, ignore_errors=True)  # The next pass tries again.
