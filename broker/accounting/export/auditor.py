"""AUDITOR's records, and the two calls that add them."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from broker.accounting.export.destination import Destination, ExportError
from broker.accounting.export.runs import Run, runs_of
from broker.config.exports import AuditorSettings
from broker.model.records import Pilot
from broker.process import http
from broker.process.http import Reply

_STORED = Reply(200, b"")
_INVALID = 400
_LONGEST_NAME = 256


class Auditor(Destination):
    def __init__(self, settings: AuditorSettings, broker: str) -> None:
        self.subject = f"AUDITOR at {settings.url}"
        self._settings = settings
        self._broker = broker

    async def check(self) -> None:
        """Adds no records. Unlike /health_check, that tries the right to write, and needs no other."""
        if (reply := await self._post("records", [])) != _STORED:
            raise _failure("records", reply)

    async def open(self) -> None:
        await self.check()

    async def send(self, pilots: Sequence[Pilot]) -> dict[int, str]:
        runs, refused = runs_of(pilots), dict[int, str]()
        reply = await self._post("records", [record(run, self._broker) for run in runs]) if runs else _STORED
        if _is_duplicate(reply) or reply.status == _INVALID:
            # For one such record the server has stored none, even where it answers 200.
            for run in runs:
                reply = await self._post("record", record(run, self._broker))
                if reply.status == _INVALID:
                    refused[run.pilot.id] = f"status {_INVALID}: {reply.body[:200].decode(errors='replace')}"
                elif reply != _STORED and not _is_duplicate(reply):
                    raise _failure("record", reply)
        elif reply != _STORED:
            raise _failure("records", reply)
        return refused

    async def _post(self, path: str, content: object) -> Reply:
        settings = self._settings
        cert, key = settings.cert_file, settings.key_file
        try:
            return await http.call(
                "POST",
                f"{settings.url}/{path}",
                timeout=60,
                limit=2**20,
                ca_file=settings.ca_file,
                certificate=http.ClientCertificate(cert, key) if cert and key else None,
                headers={"Content-Type": "application/json"},
                data=json.dumps(content),
            )
        except http.HttpError as error:
            raise ExportError(str(error)) from None


def record(run: Run, broker: str) -> dict[str, Any]:
    place = run.pilot.place
    meta = {
        "site_id": run.site,
        "group_id": run.vo,
        "voms": f"/{run.vo}",
        "headnode": broker,
        "user_id": place.client,
        "entry": place.entry,
        "cpu_time": run.cpu_time_is,
    }
    # AUDITOR's own collectors and plugins are shipped with both spellings.
    scores = [{"name": name, "value": run.hepscore23} for name in ("HEPscore23", "hepscore23")]
    return {
        "record_id": run.id,
        "meta": {key: [value[:_LONGEST_NAME]] for key, value in meta.items() if value},
        "components": [
            {"name": "Cores", "amount": run.cores, "scores": scores},
            {"name": "TotalCPU", "amount": run.cpu_time, "scores": []},
            {"name": "NNodes", "amount": 1, "scores": []},
        ],
        "start_time": datetime.fromtimestamp(run.start, UTC).isoformat(),
        "stop_time": datetime.fromtimestamp(run.end, UTC).isoformat(),
    }


def _is_duplicate(reply: Reply) -> bool:
    """The second answer is that of a server with `ignore_record_exists_error`."""
    return reply == (500, b"RECORD_EXISTS") or (reply.status == 200 and b"already exist" in reply.body)


def _failure(path: str, reply: Reply) -> ExportError:
    hints = {200: ", but not AUDITOR's answer", 403: ": give the certificate's common name write access"}
    return ExportError(f"POST /{path} got status {reply.status}{hints.get(reply.status, '')}")
