"""The two calls that the export makes, which OpenSearch and Elasticsearch answer alike."""

import asyncio
import json
from base64 import b64encode
from collections.abc import Container, Sequence

from broker.accounting.export.destination import Destination, ExportError
from broker.accounting.export.documents import document, document_id, template
from broker.config.tables import ExportSettings
from broker.model.records import Pilot
from broker.process import http


class OpenSearch(Destination):
    def __init__(self, settings: ExportSettings, broker: str) -> None:
        self.subject = f"OpenSearch at {settings.destination}"
        self._settings = settings
        self._broker = broker

    async def check(self) -> None:
        """With 403 the login is good: the export does not need the right to read that page."""
        await self._call("GET", "", accepted=(200, 403))

    async def open(self) -> None:
        """After a failure too, since the server may have come back empty."""
        index = self._settings.index
        await self._call("PUT", f"_index_template/{index}", json.dumps(template(index)).encode())

    async def send(self, pilots: Sequence[Pilot]) -> dict[int, str]:
        body = await asyncio.to_thread(_bulk_body, self._broker, pilots)
        reply = await self._call("POST", f"{self._settings.index}/_bulk", body, "application/x-ndjson")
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

    async def _call(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        content_type: str = "application/json",
        accepted: Container[int] = (200,),
    ) -> bytes:
        settings, headers = self._settings, {"Content-Type": content_type}
        try:
            if settings.password_file:  # Read for each call, so that a new one needs no reload.
                password = await asyncio.to_thread(settings.password_file.read_bytes)
                login = f"{settings.username}:".encode() + password.strip()
                headers["Authorization"] = f"Basic {b64encode(login).decode()}"
            url = f"{settings.url}/{path}"
            reply = await http.call(
                method, url, timeout=60, limit=2**25, ca_file=settings.ca_file, headers=headers, data=body
            )
        except (http.HttpError, OSError) as error:
            raise ExportError(str(error)) from None
        if reply.status not in accepted:
            raise ExportError(f"{method} /{path} got status {reply.status}{_reason(reply.body)}")
        return reply.body


def _bulk_body(broker: str, pilots: Sequence[Pilot]) -> bytes:
    # `index` replaces, so sending a pilot again makes no duplicate.
    pairs = (({"index": {"_id": document_id(broker, pilot)}}, document(broker, pilot)) for pilot in pilots)
    return "".join(json.dumps(line, default=float) + "\n" for pair in pairs for line in pair).encode()


def _reason(reply: bytes) -> str:
    """Quotes only the server's JSON error, since a proxy's error page may repeat the password."""
    try:
        return f": {json.loads(reply)['error']['reason']}"[:300]
    except (ValueError, LookupError, TypeError):
        return ""
