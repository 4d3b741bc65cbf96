"""Reads pilots' output, which may be huge, missing or not text."""

import os
from dataclasses import replace
from pathlib import Path

from broker.backends.protocol import Logs
from broker.model.pilots import Ending

LOG_BYTES = 1024**2


def tail(path: Path, size: int = LOG_BYTES) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - size, 0))
            return file.read(size).decode(errors="replace")
    except OSError:
        return ""


def read_logs(stdout: Path, stderr: Path) -> Logs:
    return Logs(tail(stdout), tail(stderr))


def with_last_line(ending: Ending, stderr: str) -> Ending:
    """Add the last line of a pilot's standard error to the message."""
    line = stderr.strip().rpartition("\n")[2]
    return replace(ending, message=": ".join(filter(None, (ending.message, line))))
