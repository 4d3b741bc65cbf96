"""Reads pilots' output, which may be huge, missing or not text."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from broker.backends.protocol import OUTPUT_BYTES, BackendError, Logs
from broker.model.pilots import Ending, Outcome, PilotRef

LOG_BYTES = 1024**2
MESSAGE_BYTES = 500


def file_name(job_id: str, kind: str) -> str:
    """The job id `12[3]` becomes `12_3`."""
    return f"{job_id.replace('[', '_').replace(']', '')}.{kind}"


def log_files(log_dir: Path, job_id: str) -> tuple[Path, Path]:
    return log_dir / file_name(job_id, "out"), log_dir / file_name(job_id, "err")


def tail(path: Path, size: int = LOG_BYTES) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - size, 0))
            return file.read(size).decode(errors="replace")
    except OSError:
        return ""


def save(texts: Mapping[Path, str]) -> None:
    """Keep output that is about to be deleted at its site. Each file is whole or absent."""
    try:
        for path, text in texts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_suffix(".part").write_text(text, encoding="utf-8")
            path.with_suffix(".part").replace(path)
    except OSError as error:
        raise BackendError(f"cannot keep pilots' output: {error}") from None


def read_logs(stdout: Path, stderr: Path) -> Logs:
    return Logs(tail(stdout), tail(stderr))


def read_outputs(files: Mapping[PilotRef, Sequence[Path]]) -> dict[PilotRef, str]:
    """As `Backend.outputs`, from each pilot's standard output and error on this machine."""
    return {pilot: text for pilot, (stdout, _) in files.items() if (text := tail(stdout, OUTPUT_BYTES))}


def with_last_line(ending: Ending, stderr: str) -> Ending:
    """Add the last line of a pilot's standard error to the message."""
    line = stderr.strip().rpartition("\n")[2]
    return replace(ending, message=": ".join(filter(None, (ending.message, line))))


def add_error_lines(
    endings: Mapping[PilotRef, Ending], log_dir: Callable[[str], Path]
) -> dict[PilotRef, Ending]:
    """Apply `with_last_line` to each failed pilot, from its output on this machine."""
    found = dict(endings)
    for pilot, ending in endings.items():
        if ending.outcome is Outcome.FAILED:
            _, stderr = log_files(log_dir(pilot.batch), pilot.job_id)
            found[pilot] = with_last_line(ending, tail(stderr, MESSAGE_BYTES))
    return found
