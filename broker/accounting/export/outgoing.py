"""SSM's outgoing directory, which is a dirq `QueueSimple`: folders of 8 hex digits, with files of 14.

`ssmsend` deletes what it has sent, so the queue cannot tell whether a message was added before a crash.
Each is therefore made in three steps: a hidden folder with the message, a receipt with its records' ids, and
one rename of that folder into the queue. The dirq library has no such steps, and does not sync.
"""

import fcntl
import os
import pwd
import secrets
import shutil
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from broker.accounting.export.destination import ExportError

RECEIPTS_KEPT = 2000  # Enough for a backup of yesterday, at the default interval.


class Outgoing:
    """Its methods block, and raise OSError or ExportError."""

    def __init__(self, directory: Path, broker: str) -> None:
        self._directory = directory
        self._own = directory / f".pilot-broker-{broker}"

    def check(self) -> None:
        """That this account can add messages, and that the directory's owner can take them."""
        status = self._directory.stat()
        if not stat.S_ISDIR(status.st_mode):
            raise ExportError("it is not a directory")
        if not os.access(self._directory, os.R_OK | os.W_OK | os.X_OK):
            raise ExportError("this account cannot write to it: see its mode, and the unit's ReadWritePaths")
        may_give_group = os.geteuid() == 0 or status.st_gid in (os.getegid(), *os.getgroups())
        if status.st_mode & stat.S_IWGRP and not (status.st_mode & stat.S_ISGID or may_give_group):
            raise ExportError("messages cannot be given its group: run chmod g+s on it")
        if status.st_uid not in (0, os.geteuid()) and not _owner_can_take(status):
            raise ExportError(
                "its owner could not take messages: give it a group of the owner, and mode 2770"
            )

    def add(self, header: str, records: Mapping[str, str]) -> None:
        """Add one message with those of the records, by id, that no receipt has."""
        self._own.mkdir(0o700, exist_ok=True)
        with (self._own / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # The thread of an export that a reload ended may still run.
            self._finish()
            receipts = sorted(self._own.glob("*.receipt"))
            new = dict(records)
            for receipt in receipts:
                for sent in receipt.read_text().splitlines():
                    new.pop(sent, None)
            if not new:
                return
            name = f"{int(receipts[-1].stem) + 1 if receipts else 1:012}"
            self._stage(Path(f"{self._own}={name}"), header + "".join(new.values()))
            _write(self._own / "draft", "\n".join(new))
            _rename(self._own / "draft", self._own / f"{name}.receipt")
            self._finish()
            for receipt in receipts[::-1][RECEIPTS_KEPT - 1 :]:
                receipt.unlink()

    def _stage(self, folder: Path, text: str) -> None:
        """To lock a message, `ssmsend` links and touches it, so it needs more than the right to read."""
        status, message = self._directory.stat(), folder / secrets.token_hex(7)
        folder.mkdir(0o700)
        _write(message, text)
        for path, bits in ((message, 0o666), (folder, 0o777)):
            if status.st_mode & stat.S_IWGRP:
                os.chown(path, -1, status.st_gid)
            path.chmod((status.st_mode | 0o700) & bits)
        _sync(folder)
        _sync(self._directory)

    def _finish(self) -> None:
        """Move each message that has its receipt into the queue. One without will be made again."""
        for folder in self._directory.glob(f"{self._own.name}=*"):
            if (self._own / f"{folder.name.partition('=')[2]}.receipt").exists():
                _rename(folder, self._directory / secrets.token_hex(4))
            else:
                shutil.rmtree(folder)


def _owner_can_take(status: os.stat_result) -> bool:
    """Messages are ours, so the directory's owner has only the rights of its group or of others."""
    if status.st_mode & stat.S_IWOTH:
        return True
    with suppress(KeyError):
        owner = pwd.getpwuid(status.st_uid)
        return bool(status.st_mode & stat.S_IWGRP) and status.st_gid in os.getgrouplist(
            owner.pw_name, owner.pw_gid
        )
    return True  # An account of another machine or container, whose groups are not known here.


def _write(path: Path, text: str) -> None:
    with path.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def _rename(path: Path, target: Path) -> None:
    path.rename(target)
    _sync(target.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
