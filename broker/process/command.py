"""Runs a command from an argument list, with a timeout, so that nothing of it outlives the daemon."""

import asyncio
import os
import signal
from asyncio.subprocess import PIPE, Process
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from broker.process.environment import dies_with_parent

_GRACE = 1  # Seconds between SIGTERM and SIGKILL.
_TIMED_OUT = (124, 128 + signal.SIGKILL, -signal.SIGKILL)
_NOT_STARTED = (126, 127)


class Result(NamedTuple):
    status: int
    stdout: str = ""
    stderr: str = ""

    @property
    def timed_out(self) -> bool:
        return self.status in _TIMED_OUT

    @property
    def never_started(self) -> bool:
        return self.status in _NOT_STARTED


def with_timeout(command: Sequence[str], timeout: float) -> list[str]:
    """`timeout` passes a signal on to the whole process group, so it also ends what a wrapper started."""
    return ["timeout", "-k", str(_GRACE), f"{timeout:.10g}", *command]


async def start(command: Sequence[str], **options: Any) -> Process:
    """In its own session, so it has no terminal to prompt on and does not get the daemon's Ctrl-C."""
    tie = dies_with_parent(signal.SIGTERM)
    return await asyncio.create_subprocess_exec(
        *command, cwd="/", start_new_session=True, preexec_fn=tie, **options
    )


async def run(
    command: Sequence[str],
    *,
    timeout: float,
    stdin: bytes = b"",
    environment: Mapping[str, str] | None = None,
) -> Result:
    """The command is dead by the time this returns or is cancelled."""
    try:
        words = with_timeout(command, timeout)
        process = await start(words, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=environment)
    except OSError as error:
        return Result(_NOT_STARTED[0], stderr=f"cannot start {command[0]}: {error}")
    try:
        async with asyncio.timeout(timeout + 2 * _GRACE):
            stdout, stderr = await process.communicate(stdin)
    except TimeoutError:  # A child of the command still holds the output open.
        await end(process)
        return Result(_TIMED_OUT[0])
    except BaseException:
        await end(process)
        raise
    return Result(await process.wait(), stdout.decode(errors="replace"), stderr.decode(errors="replace"))


async def end(process: Process) -> None:
    """Ends a session's leader and its group. SIGTERM comes first, as sudo cannot pass SIGKILL on."""
    try:
        _signal(process, signal.SIGTERM)
        with suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), _GRACE)
    finally:
        _signal(process, signal.SIGKILL)


def _signal(process: Process, number: signal.Signals) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
