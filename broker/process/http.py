"""One bounded HTTP call, for every outside service that the daemon talks to."""

import asyncio
import os
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import aiohttp

from broker.model.units import format_duration


class HttpError(Exception):
    """The call got no whole answer. The text is for an operator, and holds nothing that the server sent."""


class Reply(NamedTuple):
    status: int
    body: bytes


class ClientCertificate(NamedTuple):
    cert_file: Path
    key_file: Path


async def call(
    method: str,
    url: str,
    *,
    timeout: float,
    limit: int,
    ca_file: Path | None = None,
    certificate: ClientCertificate | None = None,
    headers: Mapping[str, str] | None = None,
    data: bytes | str | None = None,
    follow_redirects: bool = False,
) -> Reply:
    """`limit` is the most bytes of the answer, once decompressed. Any status is an answer."""
    async with bounded(timeout):
        tls = await asyncio.to_thread(_tls, ca_file, certificate) if ca_file or certificate else True
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session,
            session.request(
                method, url, headers=headers, data=data, ssl=tls, allow_redirects=follow_redirects
            ) as response,
        ):
            body = bytearray()
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > limit:
                    raise HttpError(f"its answer is longer than {limit:,} bytes")
            return Reply(response.status, bytes(body))


@asynccontextmanager
async def bounded(timeout: float) -> AsyncIterator[None]:
    """Ends the aiohttp calls within it in time, and makes each of their faults an HttpError."""
    try:
        async with asyncio.timeout(timeout):
            yield
    except TimeoutError:
        raise HttpError(f"it did not answer within {format_duration(timeout)}") from None
    except (OSError, UnicodeError) as error:  # The second is for a malformed host name.
        raise HttpError(_in_words(error)) from None
    except aiohttp.ClientError as error:
        # Its text may quote the answer, and an answer may repeat a secret of the request.
        raise HttpError(f"its answer broke off or is not HTTP ({type(error).__name__})") from None


def _in_words(error: Exception) -> str:
    """The library's own text for a refused connection speaks of SSL, and leaves out the cause."""
    if type(error) is aiohttp.ClientConnectorError and error.errno and error.errno > 0:
        return f"Cannot connect to {error.host}:{error.port}: {os.strerror(error.errno)}"
    return str(error)


def _tls(ca_file: Path | None, certificate: ClientCertificate | None) -> ssl.SSLContext:
    """Made for each call, so that a new certificate needs no reload."""
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise HttpError(f"{ca_file}: {error}") from None
    try:
        if certificate:
            context.load_cert_chain(*certificate, password="")
    except OSError as error:
        raise HttpError(f"{' and '.join(map(str, certificate or ()))}: {error}") from None
    return context
