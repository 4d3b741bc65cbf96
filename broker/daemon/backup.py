"""Backs up, restores and copies the database."""

import os
import tempfile
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection

from broker.daemon.state import locked
from broker.engine.commands.tokens import stored_tokens
from broker.store import database, hosts, rows
from broker.store.changes import Changes
from broker.store.database import DATABASE_FILE, Damaged, StoreError
from broker.store.store import Store
from broker.store.token_log import TokenLog
from broker.store.transfer import transfer


def back_up(state_dir: Path, target: Path) -> Path:
    """If the target is a folder, the file is named after the time. Raises StoreError."""
    source = state_dir / DATABASE_FILE
    if not source.exists():
        raise StoreError(f"there is no {source}: the daemon has not run on this configuration")
    if target.is_dir():
        target /= f"broker-{database.stamp()}.db"
    if target.exists():
        raise StoreError(f"{target} exists: name a new file, or a folder")
    if not os.access(target.parent, os.W_OK):
        raise StoreError(f"{target.parent} does not exist, or this account cannot write to it")
    database.copy(source, target)
    return target


def copy_state(state_dir: Path, url: str) -> tuple[Path, int]:
    """From SQLite to PostgreSQL. Returns the file, and its number of pilots. Raises StoreError."""
    source = state_dir / DATABASE_FILE
    if not source.exists():
        raise StoreError(f"There is no {source} to copy.")
    try:
        with locked(state_dir):
            return source, transfer(source, url)
    except StoreError as error:
        raise StoreError(f"{source} was not copied: {error}") from None


class Restored(NamedTuple):
    replaced: Path | None  # Where the replaced database went.
    revoked: list[str]  # Tokens of the backup that have been revoked since.
    unknown: list[str]  # Tokens that may have been revoked. Neither kind is restored.


def restore(state_dir: Path, source: Path) -> Restored:
    """Raises StoreError, and then nothing has changed."""
    current = state_dir / DATABASE_FILE
    source.open("rb").close()  # SQLite would not say why it cannot be read.
    if why := hosts.objection(current):
        raise StoreError(why)
    with locked(state_dir), tempfile.TemporaryDirectory(prefix="restoring-", dir=state_dir) as folder:
        fresh, log = Path(folder) / DATABASE_FILE, TokenLog(state_dir)
        try:
            database.verify(source)
            database.copy(source, fresh)
            with closing(Store.open(fresh)) as store:
                store.transact(rows.check_all)
                digests = store.transact(_token_digests)
                valid = (log.issued | _digests_in(current)) - log.revoked
                dropped = sorted(name for name, digest in digests.items() if digest not in valid)
                store.transact(store.transaction(Changes(notes={("token", name): None for name in dropped})))
        except StoreError as error:
            why = error.fault if isinstance(error, Damaged) else str(error)
            raise StoreError(f"{source} cannot be restored: {why}") from None
        if os.geteuid() == 0:
            owner = state_dir.stat()
            os.chown(fresh, owner.st_uid, owner.st_gid)
        replaced = database.put_in_place(fresh, current)
    revoked = [name for name in dropped if digests[name] in log.revoked]
    return Restored(replaced, revoked, [name for name in dropped if name not in revoked])


def _token_digests(connection: Connection) -> dict[str, str]:
    return {name: token.digest for name, token in stored_tokens(connection).items()}


def _digests_in(path: Path) -> set[str]:
    """The tokens of a database that may be corrupt or gone."""
    try:
        with closing(Store(database.connect(path, read_only=True))) as store:
            return set(store.transact(_token_digests).values())
    except StoreError:
        return set()
