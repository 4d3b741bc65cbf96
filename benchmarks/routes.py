"""How long each route takes in a large broker, and the longest that it keeps the event loop from other work.

Usage: python -m benchmarks.routes [ENTRIES]. Each entry has 4 sub-entries, 10 clients with a request each,
and 20 pilots at modelled sites. The engine lists and plans once, so the figures are the routes' own.
"""

import asyncio
import gc
import logging
import sys
import tempfile
import time
from pathlib import Path

import aiohttp

from broker.cli import GC_THRESHOLDS
from broker.daemon.logs import configure_logs
from broker.engine import Broker
from broker.model.pilots import Place
from broker.store.store import Store
from broker.web.server import serve
from tests.engine.rig import Rig

CLIENTS, SUB_ENTRIES = [f"client{n}" for n in range(10)], "abcd"


def requests(entries, idle):
    return {"requests": [{"client": c, "entry": e, "idle": idle} for e in entries for c in CLIENTS]}


def calls(entries):
    yield "PUT /requests/client0/entry1", {"idle": 7}
    for path in ("entries/entry1", "entries/entry1/why", "status?scope=entry1", "requests?entry=entry1"):
        yield f"GET /{path}", None
    yield "GET /entries/entri1", None
    yield "PATCH /entries/entry1/clients/client0/limits", {"max_idle": 9}
    yield "POST /drain?scope=entry1&dry_run", {}
    for path in ("status", "status?scope=clients/client0", "warnings", "metrics", "limits", "requests"):
        yield f"GET /{path}", None
    yield "PUT /requests", requests(entries[:1000], 9)
    for line in ("remove?scope=*&dry_run", "drain?scope=*&dry_run", "pause?scope=*", "resume?scope=*"):
        yield f"POST /{line}", {}


async def longest_gap(done):
    longest, last = 0, time.perf_counter()
    while not done.done():
        await asyncio.sleep(0.001)
        longest, last = max(longest, time.perf_counter() - last), time.perf_counter()
    return longest


async def main(folder, count):
    rig, entries = Rig(folder), [f"entry{n}" for n in range(count)]
    rig.store = Store.open(folder / "broker.db")
    (folder / "state").mkdir()
    subs = "".join(f"sub_entries.{sub} = {{}}\n" for sub in SUB_ENTRIES)
    text = "".join(f"[entries.{name}]\nlimits.max_idle = 20\n{subs}" for name in entries)
    rig.make_engine(rig.load(f'[api]\nlisten = "127.0.0.1:0"\n{text}'))
    for entry in entries:
        for n in range(20):
            rig.world.arrive(Place("one", entry, SUB_ENTRIES[n % 4], CLIENTS[n % 10]), f"{entry}-{n}", None)
    broker = await Broker.open(rig.engine, None)
    headers = {"Authorization": f"Bearer {(folder / 'state/admin.token').read_text().strip()}"}

    async def call(line, body):
        method, path = line.split()
        began, prefix = time.perf_counter(), "" if path == "/metrics" else "/api/v1"
        async with session.request(method, url + prefix + path, json=body) as response:
            await response.read()
        return response.status, time.perf_counter() - began

    async with serve(rig.engine.config.api, lambda: broker) as url, aiohttp.ClientSession() as session:
        session.headers.update(headers)
        for start in range(0, count, 1000):
            await call("PUT /requests", requests(entries[start : start + 1000], 5))
        await rig.engine.run_once()
        await rig.ledger.journal.flush()
        print(f"{'':46} status  answered in  longest stretch")
        for line, body in calls(entries):
            answered = asyncio.create_task(call(line, body))
            gap, (status, seconds) = await longest_gap(answered), answered.result()
            print(f"{line:46} {status:6} {seconds * 1000:9.0f} ms {gap * 1000:13.0f} ms", flush=True)


if __name__ == "__main__":
    gc.set_threshold(*GC_THRESHOLDS)
    configure_logs(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 5000))
