"""The far ends of grid accounting: `ssmsend`'s own queue library, and a stand-in for AUDITOR's server."""

from aiohttp import web
from dirq.QueueSimple import QueueSimple


def ssmsend(directory):
    """Takes every message as `ssmsend` does, and returns their records as APEL splits them."""
    queue, records = QueueSimple(str(directory)), []
    for name in queue:
        assert queue.lock(name)
        header, *lines = queue.get(name).decode("ascii").splitlines()
        assert (header, lines[-1]) == ("APEL-individual-job-message: v0.3", "%%")
        for text in "\n".join(lines).split("%%")[:-1]:
            pairs = [line.split(": ", 1) for line in text.strip().splitlines()]
            assert len(dict(pairs)) == len(pairs)
            records.append(dict(pairs))
        queue.remove(name)
    queue.purge()
    return records


class AuditorServer:
    """As in AUDITOR 0.11, a list is stored whole or not at all. `faults` meet the next calls with records."""

    def __init__(self):
        self.records = {}
        self.faults = []
        self.ignores_duplicates = False
        self.invalid = set()
        self.app = web.Application(client_max_size=2**21)
        self.app.router.add_post("/{path:records?}", self._add)
        self.app.router.add_get("/records", self._list)

    async def _list(self, request):
        return web.json_response(list(self.records.values()))

    async def _add(self, request):
        assert request.content_type == "application/json"
        content = await request.json()
        new = {each["record_id"]: each for each in (content if request.path == "/records" else [content])}
        fault = self.faults.pop(0) if self.faults and new else None
        if isinstance(fault, int):
            return web.Response(status=fault, text="A proxy's page")
        if new.keys() & self.invalid:
            return web.Response(status=400, text="Json deserialize error")
        if new.keys() & self.records.keys():
            if self.ignores_duplicates:
                return web.json_response({"warning": "One or more records already exist"})
            return web.Response(status=500, text="RECORD_EXISTS")
        self.records |= new
        if fault == "reply lost":
            request.transport.abort()
        return web.Response()
