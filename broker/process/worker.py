"""A process that can be killed, for code that may hang with the GIL held."""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
from dataclasses import dataclass
from typing import Any, ClassVar

from broker.model.units import format_duration
from broker.process.environment import dies_with_parent, inherited
from broker.process.serve import HEADER, Reply, frame

_SERVE = "from broker.process.serve import serve; serve()"


class WorkerError(Exception):
    """A call gave no result. Its work may have been done, but has stopped."""


@dataclass(frozen=True, slots=True)
class _Child:
    process: subprocess.Popen[bytes]
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


class Worker:
    """Calls methods of an object that lives in a child process, one call at a time.

    `target` is "module:name". The child makes the object as `name(*arguments)`, so this process never
    imports the module. The first call starts the child; after one is killed, the next call starts another.
    """

    INHERITS: ClassVar[tuple[str, ...]] = ()  # Patterns of the environment variables that the child needs.

    def __init__(self, target: str, *arguments: object) -> None:
        self._target = (target, arguments)
        self._child: _Child | None = None
        self._lock = asyncio.Lock()

    async def call(self, method: str, *arguments: object, timeout: float) -> Any:
        """What the method returns. The lists that a generator yields come back joined into one.

        Arguments and results are pickled; yielding keeps a large result from stalling the event loop.
        `timeout` includes the wait for earlier calls. On a timeout or a cancellation, the child is dead
        before the error is raised.
        """
        request = frame((method, arguments))
        try:
            async with asyncio.timeout(timeout), self._lock:
                kind, value = await self._exchange(request)
        except TimeoutError:
            raise WorkerError(f"no answer within {format_duration(timeout)}") from None
        if kind is Reply.ERROR:
            raise WorkerError(value)
        return value

    async def close(self) -> None:
        """Kill the child. A call in progress fails."""
        if self._child:
            await self._end(self._child)

    async def _exchange(self, request: bytes) -> tuple[Reply, Any]:
        if self._child and self._child.process.poll() is not None:
            await self._end(self._child)
        try:
            child = self._child = self._child or await self._start()
        except OSError as error:
            raise WorkerError(f"cannot start a worker: {error}") from None
        try:
            child.writer.write(request)
            return await _receive(child.reader)
        except (EOFError, OSError):
            await self._end(child)
            raise WorkerError(f"the worker ended with status {child.process.returncode}") from None
        except BaseException:
            await self._end(child)
            raise

    async def _start(self) -> _Child:
        ours, theirs = socket.socketpair()
        with theirs:
            reader, writer = await asyncio.open_connection(sock=ours)
            try:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _SERVE, self._target[0]],  # The target shows in `ps`.
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    env=inherited(*self.INHERITS) | {"PYTHONPATH": os.pathsep.join(sys.path)},
                    start_new_session=True,  # Ctrl-C is for the daemon, which then ends its workers.
                    preexec_fn=dies_with_parent(),
                )
            except OSError:
                writer.close()
                raise
        writer.write(frame(self._target))
        return _Child(process, reader, writer)

    async def _end(self, child: _Child) -> None:
        if self._child is child:
            self._child = None
        child.process.kill()
        child.writer.transport.abort()
        try:
            while child.process.poll() is None:
                await asyncio.sleep(0.002)
        finally:
            child.process.wait()  # Even a second cancellation waits for its death.


async def _receive(reader: asyncio.StreamReader) -> tuple[Reply, Any]:
    joined: list[object] = []
    while True:
        (size,) = HEADER.unpack(await reader.readexactly(HEADER.size))
        kind, value = pickle.loads(await reader.readexactly(size))
        if kind is not Reply.PART:
            return kind, joined if kind is Reply.END else value
        joined += value
        await asyncio.sleep(0)
