"""The two calls that the export makes, which OpenSearch and Elasticsearch answer alike."""

import asyncio
import json
import ssl
from base64 import b64encode
from collections.abc import Sequence

import aiohttp

from broker.accounting.export.documents import document, document_id, template
from broker.config.tables import ExportSettings
from broker.model.records import Pilot

_TIMEOUT = aiohttp.ClientTimeout(total=60)


class ExportError(Exception):
    """The call failed as a whole. The text holds no secret."""


async def install_template(settings: ExportSettings) -> None:
    body = json.dumps(template(settings.index)).encode()
    await _call(settings, "PUT", f"_index_template/{settings.index}", "application/json", body)


async def send(settings: ExportSettings, broker: str, pilots: Sequence[Pilot]) -> dict[int, str]:
    """Returns the pilots that were not stored, by id, with the server's reason."""
    body = await asyncio.to_thread(_bulk_body, broker, pilots)
    reply = await _call(settings, "POST", f"{settings.index}/_bulk", "application/x-ndjson", body)
    try:
        # Status 200 says nothing of the items, and may come from a proxy's page.
        results = zip(pilots, (item["index"] for item in json.loads(reply)["items"]), strict=True)
        return {
            pilot.id: f"status {result['status']}: {result.get('error')}"[:300]
            for pilot, result in results
            if result["status"] not in (200, 201)
        }
    except (ValueError, LookupError, TypeError):
        raise ExportError("the reply is not that of the bulk API") from None


def _bulk_body(broker: str, pilots: Sequence[Pilot]) -> bytes:
    # `index` replaces, so sending a pilot again makes no duplicate.
    pairs = (({"index": {"_id": document_id(broker, pilot)}}, document(broker, pilot)) for pilot in pilots)
    return "".join(json.dumps(line, default=float) + "\n" for pair in pairs for line in pair).encode()


def _credentials(settings: ExportSettings) -> tuple[dict[str, str], ssl.SSLContext | bool]:
    """Read for each call, so that a new password or certificate needs no reload."""
    headers = {}
    if settings.password_file:
        login = f"{settings.username}:".encode() + settings.password_file.read_bytes().strip()
        headers["Authorization"] = f"Basic {b64encode(login).decode()}"
    try:
        return headers, ssl.create_default_context(cafile=settings.ca_file) if settings.ca_file else True
    except OSError as error:
        raise ExportError(f"{settings.ca_file}: {error}") from None


async def _call(settings: ExportSettings, method: str, path: str, content_type: str, body: bytes) -> bytes:
    try:
        headers, tls = await asyncio.to_thread(_credentials, settings)
        headers["Content-Type"], url = content_type, f"{settings.url}/{path}"
        async with aiohttp.ClientSession(headers=headers, timeout=_TIMEOUT) as session:
            response = await session.request(method, url, data=body, ssl=tls, allow_redirects=False)
            reply = await response.read()
    except (aiohttp.ClientError, OSError) as error:
        raise ExportError(str(error) or "the server did not answer in time") from None
    if response.status != 200:
        raise ExportError(f"{method} /{path} got status {response.status}{_reason(reply)}")
    return reply


def _reason(reply: bytes) -> str:
    """Quotes only the server's JSON error, since a proxy's error page may repeat the password."""
    try:
        return f": {json.loads(reply)['error']['reason']}"[:300]
    except (ValueError, LookupError, TypeError):
        return ""
