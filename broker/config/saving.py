"""Writes configuration files atomically, since a daemon may reload at any time."""

import fcntl
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Of two commands that read and then write one configuration, the second waits."""
    descriptor = os.open(next(each for each in (folder, *folder.parents) if each.exists()), os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def save(texts: Mapping[Path, str], main: Path) -> None:
    """Unchanged files are not touched, and no file is replaced before all new ones are on disk.

    A file keeps its owner and mode. A new file or folder takes those of the main file or its folder.
    """
    partials: dict[Path, Path] = {}
    try:
        for name, text in texts.items():
            path, content = name.resolve(), text.encode()  # A link stays a link.
            if path.is_file() and path.read_bytes() == content:
                continue
            for folder in reversed([each for each in path.parents if not each.exists()]):
                folder.mkdir()
                _copy_access(main.parent, folder)
            partials[path] = path.with_name(f".{path.name}.partial")
            with partials[path].open("wb") as file:
                _copy_access(path if path.exists() else main, partials[path])
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        for path, partial in partials.items():
            partial.replace(path)
    finally:
        for partial in partials.values():
            partial.unlink(missing_ok=True)


def _copy_access(model: Path, path: Path) -> None:
    if model.exists():
        status = model.stat()
        for owner in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(PermissionError):  # Only root may give a file away.
                os.chown(path, *owner)
        path.chmod(status.st_mode)
