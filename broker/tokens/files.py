"""The token files that pilots name. Each function blocks."""

import asyncio
import errno
import os
from collections.abc import Callable, Container, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar, TypeVarTuple

from broker.state.credentials import claims_of, time_claim

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_PATIENCE = 10


class FileThread:
    """One thread, so that a file system that hangs blocks no more than that."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "tokens")

    async def run(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Raises OSError."""
        try:
            async with asyncio.timeout(_PATIENCE):
                return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)
        except TimeoutError:
            raise OSError(errno.EIO, "its file system does not answer") from None


class Stored(NamedTuple):
    written: float
    issued: float | None
    expires: float | None


def write(path: Path, token: str, now: float) -> float:
    """The gridmanager may open the file at any time, so it is replaced whole. Returns its `written`."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    new = path.with_suffix(".new")
    new.unlink(missing_ok=True)
    with os.fdopen(os.open(new, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(f"{token}\n")
    os.utime(new, (now, now))  # A file server has a clock of its own.
    return new.replace(path).stat().st_mtime


def changed(known: dict[Path, float | None]) -> dict[Path, Stored | None]:
    """The files whose `written` is not the known one. None stands for one that holds no token."""
    found = {}
    for path, written in known.items():
        with suppress(OSError):
            if path.stat().st_mtime == written:
                continue
        found[path] = _read(path)
    return found


def _read(path: Path) -> Stored | None:
    try:
        written, claims = path.stat().st_mtime, claims_of(path.read_text(errors="replace").strip())
    except OSError:
        return None
    return Stored(written, time_claim(claims, "iat"), time_claim(claims, "exp")) if claims else None


def delete(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()


def delete_strays(folder: Path, known: Container[Path], now: float) -> None:
    """A pilot that a lost database knew may still name such a file, so it stays while its token lasts."""
    with suppress(OSError):
        for path in folder.iterdir():
            if path.suffix in (".token", ".new") and path.with_suffix(".token") not in known:
                stored = _read(path)
                if stored is None or (stored.expires or 0) < now:
                    delete([path])
