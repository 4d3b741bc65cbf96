"""Opens the state: for the one daemon that acts on it, or as a copy for `plan` and a shadow."""

import asyncio
import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

import structlog

from broker.config.effective import Config
from broker.engine.commands.tokens import ADMIN_TOKEN_FILE
from broker.store import database, hosts
from broker.store.database import DATABASE_FILE, StoreError
from broker.store.lease import SharedStore
from broker.store.store import Store
from broker.store.watched import WatchedStore

log = structlog.get_logger()

_WATCH_EVERY = 1


@contextmanager
def locked(state_dir: Path) -> Iterator[os.stat_result]:
    """The lock is on the folder itself, so deleting a file in it cannot let a second daemon in."""
    try:
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = os.open(state_dir, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise StoreError(f"the state directory {state_dir} cannot be used: {error.strerror}") from None
    try:
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StoreError(f"another pilot-broker is already running on {state_dir}") from None
        yield os.fstat(folder)
    finally:
        os.close(folder)


@contextmanager
def own_store(config: Config) -> Iterator[Store]:
    """With PostgreSQL it is a SharedStore, which only the lease's holder may write."""
    location = database.locate(config.broker)
    with locked(config.broker.state_dir) as folder:
        if not isinstance(location, Path):
            with closing(SharedStore.open(location)) as shared:
                shared.check_name(config.broker.name)
                yield shared
            return
        with database.store_errors():
            if why := hosts.claim(location):
                raise StoreError(why)
            if not location.exists() and location.with_name(ADMIN_TOKEN_FILE).exists():
                log.warning(
                    "the database is gone, so this daemon starts without its overrides, pauses and history",
                    path=str(location),
                    fix="if that is not meant, stop the daemon and `restore` a backup",
                )
        with closing(WatchedStore(location)) as store:
            try:
                yield store
            finally:
                try:
                    store.finish()
                except StoreError as error:
                    if store.lost:
                        raise StoreError(f"{error}. {_rescue(store, folder)}") from None


def _rescue(store: WatchedStore, locked_folder: os.stat_result) -> str:
    """Write a lost database anew from what the daemon holds. Returns what to tell the operator."""
    state_dir, rescued = store.path.parent, Path(f"{store.path}.rescued-{database.stamp()}")
    try:
        with database.store_errors():
            state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            whole = store.rescue(rescued)
    except StoreError as error:
        return f"It could not be saved ({error}). Restore a backup before you start the daemon again"
    saved = "All of it was saved" if whole else "History may be lost, but settings and spending were saved"
    try:
        # A folder that was made anew is not the one that this daemon has locked.
        with nullcontext() if _is_same_folder(state_dir, locked_folder) else locked(state_dir):
            replaced = database.put_in_place(rescued, store.path)
    except (StoreError, OSError) as error:
        return f"{saved} as {rescued}, but {error}. Stop any daemon there, and `restore` that file"
    found = f"; the file that was there is now {replaced}" if replaced else ""
    return (
        f"{saved} and put back{found}. Start the daemon again. "
        "To replace or delete the database on purpose, stop the daemon first"
    )


def _is_same_folder(folder: Path, before: os.stat_result) -> bool:
    try:
        return os.path.samestat(folder.stat(), before)
    except (FileNotFoundError, NotADirectoryError):
        return False


async def keep_watching(state_dir: Path, store: Store) -> None:
    """Raises StoreError once a restart, or a second daemon, would open another state than this one."""
    folder = state_dir.stat()
    while await asyncio.to_thread(_is_same_folder, state_dir, folder):
        if isinstance(store, WatchedStore):
            await store.check()
        await asyncio.sleep(_WATCH_EVERY)
    raise StoreError(f"{state_dir} was deleted or replaced while the daemon ran. Start the daemon again")


@contextmanager
def scratch_store(config: Config) -> Iterator[Store]:
    """A store for an engine that must not change the real database."""
    real = database.locate(config.broker)
    if not isinstance(real, Path):
        with closing(SharedStore(database.connect(real))) as shared:
            if database.has_schema(shared.engine):
                shared.check_name(config.broker.name)
                yield shared
                return
    with tempfile.TemporaryDirectory(prefix="pilot-broker-") as folder:
        scratch = Path(folder) / DATABASE_FILE
        with database.store_errors():
            if isinstance(real, Path) and real.exists():
                database.copy(real, scratch)
        with closing(Store.open(scratch)) as store:
            yield store
