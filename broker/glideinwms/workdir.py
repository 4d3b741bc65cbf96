"""The files in the factory's work directory and staging area."""

import ast
import secrets
from functools import lru_cache
from pathlib import Path

from broker.model.staging import StagingError


class NotLiteral(StagingError, ValueError):
    """A problem of the configuration as that is loaded, and a local fault later."""


def read(path: Path) -> bytes:
    """The file's content, cached until the file changes."""
    status = path.stat()
    return _read(path, status.st_ino, status.st_ctime_ns, status.st_size)


@lru_cache(maxsize=256)
def _read(path: Path, *version: int) -> bytes:
    return path.read_bytes()


def write(path: Path, content: bytes, mode: int) -> None:
    """Replace the file atomically, with this mode whatever the umask."""
    partial = path.with_name(f".{secrets.token_hex(8)}")
    try:
        partial.touch(0o600, exist_ok=False)
        partial.write_bytes(content)
        partial.chmod(mode)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_pairs(path: Path) -> dict[str, str]:
    """The `KEY value` lines of a file; none if it cannot be read."""
    try:
        return pairs_in(read(path))
    except OSError:
        return {}


def pairs_in(content: bytes) -> dict[str, str]:
    lines = content.decode(errors="replace").splitlines()
    pairs = (line.split(None, 1) for line in lines if line.strip() and not line.startswith("#"))
    return {key: "".join(value).strip() for key, *value in pairs}


def read_literals(path: Path) -> dict[str, str | int]:
    """The `KEY value` lines of a file whose values are Python literals."""
    try:
        return {key: ast.literal_eval(value) for key, value in read_pairs(path).items()}
    except (ValueError, SyntaxError):
        raise NotLiteral(path, f"{path} has a value that is not a Python literal") from None
