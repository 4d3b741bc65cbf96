"""Restricts a SQLite file on a shared file system to one host.

SQLite coordinates its write-ahead log through shared memory, which does not span hosts. Neither does
the lock on the state directory.
"""

import os
import re
import socket
from contextlib import suppress
from pathlib import Path

# Any other type is taken to be shared: NFS, Lustre, GPFS, CephFS, SMB, FUSE and whatever comes next.
_LOCAL = {"btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}


def file_system(folder: Path) -> str:
    """The type of the folder's file system, as `mount` prints it."""
    # Before Linux 5.14, a non-dumpable process such as the daemon cannot read /proc/self/fdinfo.
    folder, kinds = folder.resolve(), {0: "unknown"}
    for line in Path("/proc/self/mounts").read_bytes().splitlines():
        point, mounted = line.split(b" ")[1:3]
        point = re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), point)
        if folder.is_relative_to(os.fsdecode(point)):
            kinds[len(point)] = os.fsdecode(mounted)  # A later mount covers an earlier one.
    return kinds[max(kinds)]


def _host_file(database: Path) -> Path:
    return Path(f"{database}.host")


def claim(database: Path) -> str | None:
    """Record that this host uses the database, or return why this host may not."""
    record = f"{socket.gethostname()} {file_system(database.parent)}\n"
    # Of two hosts that start at once, one makes the file and the other is refused.
    with suppress(FileExistsError), _host_file(database).open("x") as file:
        file.write(record)
    if why := objection(database):
        return why
    if _host_file(database).read_text(errors="replace") != record:
        _host_file(database).write_text(record)
    return None


def objection(database: Path) -> str | None:
    """Why this host may not open the database, even to read it; None if it may."""
    try:
        host, _, its_file_system = _host_file(database).read_text(errors="replace").strip().partition(" ")
    except FileNotFoundError:
        return None
    if host in ("", socket.gethostname()):
        return None
    # A file server sees as local what its clients see as NFS. Where both see a local disk, the host has
    # only changed its name, as a container does.
    if shared := {its_file_system, file_system(database.parent)} - _LOCAL:
        return (
            f"{database} is on a shared file system ({max(shared)}) and belongs to the host {host}; "
            f"SQLite is not safe across hosts. Run this on {host}. To move the broker here, stop its "
            f"daemon there and delete {_host_file(database)}"
        )
    return None
