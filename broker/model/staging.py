"""The error for a pilot's file that cannot be read or written on this machine."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

Clutter = Literal["a byte order mark", "more than the token"]  # What an editor leaves in a token's file.


class StagingError(OSError):
    """`path` is the file or folder to mend. The text is for an operator, and the same on each try."""

    def __init__(self, path: Path, text: str) -> None:
        super().__init__(text)
        self.path = path


@contextmanager
def blamed_on(path: Path, what: str) -> Iterator[None]:
    """An OSError names a batch's own folder or a temporary file, and would look new each time."""
    try:
        yield
    except StagingError:
        raise
    except OSError as error:
        raise StagingError(path, f"{path} {what}: {error.strerror or error}") from None
