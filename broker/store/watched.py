"""Detects that the daemon's SQLite file was deleted or overwritten, which SQLite itself does not report."""

import asyncio
import os
import struct
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import Connection, delete

from broker.model.records import AuditRecord
from broker.store import database, tables
from broker.store.changes import Changes, Saved
from broker.store.database import StoreError
from broker.store.store import Store

T = TypeVar("T")

_EXPORT = "export"  # The only kind of note that is written without `commit`.
_INDEX_HEADER = struct.Struct("=16xI12x8s56xI28xI")  # See sqlite.org/walformat.html.


class _WalState(NamedTuple):
    """The header of the write-ahead log's index, which shows the checkpoints of every process."""

    frames: int
    salt: bytes  # New each time that the log starts over.
    copied: int  # Frames that are in the main file.
    copying: int  # The same, with those of a checkpoint under way.

    def has_checkpoint_since(self, earlier: "_WalState") -> bool:
        return self[1:] != earlier[1:] or self.copying > self.copied


def _apply(changes: dict[T, Any], kept: dict[T, Any]) -> None:
    for key, value in changes.items():
        if value is None:
            kept.pop(key, None)
        else:
            kept[key] = value


class WatchedStore(Store):
    """A write succeeds only if it went to the files that a restart would open."""

    def __init__(self, path: Path) -> None:
        super().__init__(database.open_engine(path))
        self.path = path
        self.lost: str | None = None  # What happened to the files. From then on every write fails.
        self._altered: set[Path] = set()  # Files that were changed in place, which loses their content.
        self._loaded = False
        self._settings = Changes()  # A copy of all notes and spending, for `rescue`.
        with database.store_errors():
            # This connection keeps the files readable after their deletion.
            self._held_open = self.engine.raw_connection()
            self._held_open.cursor().execute("SELECT count(*) FROM sqlite_master").fetchall()
            # After a crash, the index shows a checkpoint as under way until one has been made.
            self._held_open.cursor().execute("PRAGMA wal_checkpoint").fetchall()
            self._files = {file: file.stat() for file in database.files(path.resolve())}
            self._main, _, self._index = self._files
            # Opened once and closed last: closing any descriptor of a file drops SQLite's locks on it.
            self._index_file = self._index.open("rb")
            self._wal = self._read_wal()

    def load(self, now: float) -> Saved:
        saved = super().load(now)
        self._settings.spending = dict(saved.spending)
        self._settings.notes = {
            (kind, key): value
            for kind, notes in saved.notes.items()
            for key, value in notes.items()
            if kind != _EXPORT
        }
        self._loaded = True
        return saved

    async def commit(self, changes: Changes) -> None:
        write = self.transaction(changes)

        def write_and_keep(connection: Connection) -> None:
            write(connection)
            _apply(changes.notes, self._settings.notes)
            _apply(changes.spending, self._settings.spending)

        await self.write(write_and_keep)

    def _transact_write(self, work: Callable[[Connection], T]) -> T:
        self._check_files(after_write=False)
        try:
            return self.transact(work)
        finally:
            self._check_files(after_write=True)

    async def check(self) -> None:
        """Raises StoreError if the files are lost."""
        await asyncio.get_running_loop().run_in_executor(self._writer, self._check_files, False)

    def _check_files(self, after_write: bool) -> None:
        with database.store_errors():
            earlier, self._wal = self._wal, self._read_wal()
            for file, before in () if self.lost else self._files.items():
                try:
                    now = self._files[file] = file.stat()
                except (FileNotFoundError, NotADirectoryError):
                    self.lost = f"{file} was deleted"
                    break
                cut = now.st_size < before.st_size
                written = not after_write and file == self._main and now.st_mtime_ns != before.st_mtime_ns
                if not os.path.samestat(now, before):
                    self.lost = f"{file} was replaced"
                elif (cut or written) and not self._changed_by_sqlite(file, now.st_size, earlier):
                    self.lost = f"{file} was {'cut short' if cut else 'overwritten'}"
                    self._altered.add(file)
        if self.lost:
            raise StoreError(f"{self.lost} while the daemon ran")

    def _read_wal(self) -> _WalState:
        header = os.pread(self._index_file.fileno(), _INDEX_HEADER.size, 0)
        return _WalState(*_INDEX_HEADER.unpack(header.ljust(_INDEX_HEADER.size, b"\0")))

    def _changed_by_sqlite(self, file: Path, size: int, earlier: _WalState) -> bool:
        """An operator's checkpoint in sqlite3 writes the main file, and may shorten it or the log."""
        if file == self._index or (file == self._main and not size):
            return False
        if file == self._main:
            return self._read_wal().has_checkpoint_since(earlier)
        return not earlier.frames or self._read_wal().salt != earlier.salt

    def finish(self) -> None:
        """Wait for the last write, and check the files once more. Raises StoreError."""
        self._writer.shutdown()
        self._check_files(after_write=False)

    def rescue(self, target: Path) -> bool:
        """Save the state to a new database. Returns False if pilots and history may be missing."""
        whole = self._copy_open_files(target) and not self._altered
        if not whole and not self._loaded:
            target.unlink(missing_ok=True)
            raise StoreError("it had not been read yet")
        changes = Changes() if whole else self._settings
        detail: dict[str, object] = {"error": self.lost, "history": "whole" if whole else "not whole"}
        changes.audit = [AuditRecord(time.time(), "the daemon", "rescue database", "", detail)]

        def complete(connection: Connection) -> None:
            if not whole:
                connection.execute(delete(tables.notes).where(tables.notes.c.kind != _EXPORT))
                connection.execute(delete(tables.spending))
            store.transaction(changes)(connection)

        with closing(Store.open(target)) as store:
            store.transact(complete)
        return whole

    def _copy_open_files(self, target: Path) -> bool:
        if self._index in self._altered:  # It is memory-mapped: reading past its new end raises SIGBUS.
            return False
        try:
            with database.store_errors():
                target.touch(0o600)
                self._held_open.cursor().execute("VACUUM INTO ?", [str(target)])
            if self._altered:
                database.verify(target)
        except StoreError:
            target.unlink(missing_ok=True)
            return False
        return True

    def close(self) -> None:
        self._held_open.close()
        super().close()
        self._index_file.close()
