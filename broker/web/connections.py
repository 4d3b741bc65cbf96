"""Bounds the API's connections in number, time and size.

aiohttp accepts without limit, and does not see a connection before the TLS handshake is over.
"""

import asyncio
import os
import resource
import socket
import ssl
import traceback
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress

from aiohttp import web
from aiohttp.http_exceptions import LineTooLong

from broker.config.tables import ApiSettings
from broker.web.problems import ServerError, document

MOST_CONNECTIONS = 128
LONGEST_URL = 64 * 1024
LARGEST_BODY = 1024**2
SECONDS_TO_SEND = 10  # For the handshake and the headers; and again for the body.
_SECONDS_TO_RECEIVE = 60
_LARGEST_HEAD = LONGEST_URL + 32 * 1024
_LARGEST_REST = LARGEST_BODY + 256 * 1024  # With the lengths of its chunks.
_LONGEST_HEADER = 8190
_GRACE = 0.5  # Seconds before a slow caller may be dropped for a new one.
_BACKLOG = 4096  # Connections that wait in the kernel cost the daemon no descriptor.


def _now() -> float:
    return asyncio.get_running_loop().time()


def free_frames(error: BaseException) -> None:
    """aiohttp's frames and their error form a cycle, which would keep the data read until a collection."""
    traceback.clear_frames(error.__traceback__)


class Connection(web.RequestHandler):
    """Carries one call, so that no caller keeps it idle or piles up answers without reading them."""

    def __init__(self, server: web.Server) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            max_line_size=LONGEST_URL,
            max_field_size=_LONGEST_HEADER,
        )
        self.waiting_since: float | None = None  # For the caller; None while the route works.
        self._deadline = asyncio.timeout(SECONDS_TO_SEND)
        self._allowed_bytes = _LARGEST_HEAD  # That aiohttp may still be given.
        self._held_back: bytes | None = b""  # None once the body may be read.
        self._closed = asyncio.Event()
        self._idle = asyncio.Event()
        self._idle.set()
        self._serving = True

    async def serve(self, accepted: socket.socket, tls: ssl.SSLContext | None) -> None:
        """Returns when the connection is closed and its route has ended."""
        transport, self.waiting_since = None, _now()
        loop = asyncio.get_running_loop()
        try:
            with suppress(OSError):  # A timeout, a failed handshake, or a caller that has gone.
                async with self._deadline:
                    transport, _ = await loop.connect_accepted_socket(lambda: self, accepted, ssl=tls)
                    await self._closed.wait()
        finally:
            self._serving = False
            if transport and not self._closed.is_set():
                transport.abort()
        await self._idle.wait()

    def set_deadline(self, seconds: float | None) -> None:
        """Drop the connection after this long."""
        if self._serving and not self._deadline.expired():
            self._deadline.reschedule(None if seconds is None else _now() + seconds)

    @contextmanager
    def working(self) -> Iterator[None]:
        """While the route works, the connection is not dropped."""
        self.waiting_since = None
        self._idle.clear()
        self.set_deadline(None)
        try:
            yield
        finally:
            self.waiting_since = _now()
            self._idle.set()
            self.set_deadline(_SECONDS_TO_RECEIVE)

    def data_received(self, data: bytes) -> None:
        allowed, beyond = data[: self._allowed_bytes], data[self._allowed_bytes :]
        self._allowed_bytes -= len(allowed)
        super().data_received(allowed)
        if beyond and self._held_back is not None and self.transport:
            self._held_back += beyond
            self.transport.pause_reading()

    def read_body(self) -> None:
        """Accept what follows the headers, which was left with the kernel. Any excess is discarded."""
        held_back, self._held_back = self._held_back, None
        if held_back is not None and self.transport:
            self._allowed_bytes += _LARGEST_REST
            if held_back:
                self.transport.resume_reading()
                self.data_received(held_back)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._held_back = None
        self._closed.set()
        super().connection_lost(exc)

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if exc:
            free_frames(exc)
        if not isinstance(exc, LineTooLong):
            return super().handle_error(request, status, exc, message)
        response = document(414, f"a URL may have {LONGEST_URL} bytes, and a header {_LONGEST_HEADER}")
        response.force_close()
        return response


class _Acceptor:
    def __init__(self, server: web.Server, tls: ssl.SSLContext | None) -> None:
        self._server = server
        self._tls = tls
        # Back ends, credentials and the database need the other descriptors.
        self._most = min(MOST_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8)
        self.open: dict[asyncio.Task[None], Connection] = {}

    async def keep_accepting(self, listener: socket.socket) -> None:
        while True:
            try:
                accepted, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # Such as no free descriptor.
                await asyncio.sleep(_GRACE)
                continue
            while len(self.open) >= self._most:
                self._drop_slowest()
                await asyncio.wait(self.open, timeout=_GRACE / 5, return_when=asyncio.FIRST_COMPLETED)
            connection = Connection(self._server)
            task = asyncio.create_task(connection.serve(accepted, self._tls))
            self.open[task] = connection
            task.add_done_callback(self.open.pop)

    def _drop_slowest(self) -> None:
        """So that silent connections cannot keep an operator or a health probe out."""
        latest = _now() - _GRACE
        slow = [each for each in self.open.values() if (each.waiting_since or latest) < latest]
        if slow:
            min(slow, key=lambda each: each.waiting_since or latest).set_deadline(0)


@asynccontextmanager
async def listening(app: web.Application, api: ApiSettings, tls: ssl.SSLContext | None) -> AsyncIterator[int]:
    """Yields the port. Raises ServerError."""
    loop = asyncio.get_running_loop()
    with ExitStack() as stack:
        try:
            # asyncio binds every address that the host stands for.
            bound = await loop.create_server(asyncio.Protocol, api.host, api.port, start_serving=False)
            listeners = [stack.enter_context(each.dup()) for each in bound.sockets]
            bound.close()
            for listener in listeners:
                listener.listen(_BACKLOG)
        except OSError as error:
            why = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise ServerError(f"the API cannot listen on {api.listen}: {why}") from None
        # aiohttp waits for open calls twice: before it cancels them, and after.
        runner = web.AppRunner(app, shutdown_timeout=0.4)
        await runner.setup()
        assert runner.server
        acceptor = _Acceptor(runner.server, tls)
        tasks = [asyncio.create_task(acceptor.keep_accepting(listener)) for listener in listeners]
        try:
            yield listeners[0].getsockname()[1]
        finally:
            await _cancel(tasks)
            await runner.cleanup()
            await _cancel(list(acceptor.open))


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
