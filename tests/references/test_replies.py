"""Holds the API to recorded replies. To record them anew: python -m tests.references.test_replies"""

import asyncio
import base64
import json
import re
import tempfile
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import structlog

from broker.demand.protocol import SourceError
from broker.engine import Broker
from broker.model.pilots import Outcome, Place, State
from broker.model.requests import Notice, Reading
from broker.web.server import serve
from tests.engine.rig import SECOND_BACKEND, Rig
from tests.engine.seeded import FixedTies

RECORDED = Path(__file__).with_name("replies.txt")

CONFIG = f"""{SECOND_BACKEND}
[api]
listen = "127.0.0.1:0"
[groups.g]
limits = {{ max_total = 40 }}
[clients.b]
budget = {{ core_hours = 200, period = "month" }}
[entries.full]
limits = {{ max_idle = 8 }}
attributes = {{ Site = "Oslo" }}
sub_entries = {{ s = {{ groups = ["g"] }}, t = {{}} }}
[entries]
held = {{ limits = {{ max_held = 3, max_idle = 1 }}, credentials = {{ scitoken_file = "expiring.token" }} }}
stalled = {{ stall_after = "5m", allowed_clients = ["a"] }}
failing = {{}}
cut-off = {{ backend = "two", credentials = {{ scitoken_file = "expired.token" }} }}
spent = {{ budget = {{ core_hours = 25, period = "month" }} }}
paused = {{}}
disabled = {{ enabled = false }}
"""
# Entry, sub-entry, client, number, and what the queue says of them.
HELD = {"state": State.HELD, "reason": "no proxy", "passing": True}
PILOTS = [
    ("full", "s", "a", 3, {"reason": "Priority"}),
    ("full", "t", "b", 2, {"at_site": True}),
    ("full", "t", "b", 2, {"state": State.RUNNING}),
    ("held", "default", "a", 3, HELD),
    ("stalled", "default", "a", 2, {}),
    ("failing", "default", "a", 6, {"state": State.RUNNING}),
    ("cut-off", "default", "a", 1, {}),
    ("spent", "default", "a", 2, {"state": State.RUNNING}),
    ("deleted", "default", "b", 1, {"state": State.UNKNOWN, "native_state": "Odd"}),
]
ASKED = {"full": 20, "held": 2, "stalled": 2, "failing": 2, "cut-off": 3, "spent": 2, "paused": 1}
CHANGES = [
    ("PUT /requests", {"requests": [{"client": "a", "entry": e, "idle": n} for e, n in ASKED.items()]}),
    ("PUT /requests/b/full", {"idle": 1, "total": 9, "ttl": "2h"}),
    ("PUT /requests/b/paused", {"idle": 0}),
    ("PATCH /entries/full/limits", {"max_total": 12, "ttl": "1d", "reason": "ticket 7"}),
    ("POST /pause?scope=paused", {"reason": "upgrade"}),
    ("POST /downtime?scope=groups/g", {"start": "2026-02-01T08:00:00Z", "ttl": "4h"}),
]
ENTRIES = [*ASKED, "disabled", "deleted"]
QUESTIONS = [
    ("GET /status", None),
    ("GET /status?where=site=oslo", None),
    ("GET /warnings", None),
    ("GET /entries/full", None),
    *((f"GET /entries/{name}/why", None) for name in ENTRIES),
    ("GET /limits?scope=clients/b", None),
    ("GET /groups/g/limits", None),
    ("GET /requests?entry=full", None),
    ("GET /pilots?scope=held&limit=1", None),
    ("GET /pilots?outcome=failed&limit=1", None),
    ("GET /pilots/14", None),
    ("PATCH /limits?scope=fu*&dry_run", {"max_idle": 6, "max_per_hour": None}),
    ("DELETE /entries/full/limits?dry_run", None),
    ("POST /drain?scope=full&scope=clients/nobody&dry_run", {}),
    ("POST /resume?scope=paused&dry_run", {}),
    ("POST /remove?scope=*&dry_run", {}),
    ("POST /remove?scope=groups/g&client=a&dry_run", {"running": True}),
    ("POST /release?scope=held&dry_run", {}),
    ("GET /entries/ful", None),
    ("GET /limits?scope=entries/full/sub_entries/u", None),
    ("PUT /requests/b/stalled", {"idle": 1}),
    ("PATCH /entries/full/limits", {"budget": 5}),
    ("GET /audit?who=admin&limit=10", None),
    ("GET /metrics", None),
]
# These depend on how often the engine lists, and on its random numbers.
UNSTEADY = ("batch", "cycles", "cycle_seconds")


class Pool:
    name, settings, speaks_for, may_ask_at, error = "pool", None, bool, bool, None

    async def read(self, view):
        if self.error:
            raise SourceError(self.error)
        return Reading((), [Notice("7 jobs fit no entry", "b"), Notice("an ad is refused", entry="held")])

    async def close(self):
        pass


async def make_trouble(rig, clock, call):
    """The engine only lists and plans, so the order in which it would send batches cannot matter."""
    await rig.engine.run_once()
    lines = [line for change in CHANGES for line in await call(*change)]
    await rig.engine.run_once()
    clock.now += 60
    lines += await call("DELETE /requests/b/paused", None)
    for job in rig.jobs(entry="failing"):
        rig.world.end(job, Outcome.FAILED, "the node is broken")
    rig.world.queues["two"].down, Pool.error = 1, "no collector"
    for seconds in (0, 340):
        clock.now += seconds
        await rig.engine.run_once()
    return lines


def fill_queues(rig):
    now = rig.clock.time()
    for name, expires in (("expired", now - 60), ("expiring", now + 7200)):
        claims = base64.urlsafe_b64encode(json.dumps({"exp": int(expires)}).encode()).decode()
        (rig.path.parent / f"{name}.token").write_text(f"e30.{claims}.c2ln")
    for batch, (entry, sub_entry, client, count, facts) in enumerate(PILOTS):
        place = Place("two" if entry == "cut-off" else "one", entry, sub_entry, client)
        started = now if facts.get("state") is State.RUNNING else None
        for _ in range(count):
            rig.world.change(rig.world.arrive(place, f"{batch:016x}", None), started=started, **facts)


def brief(value):
    """One line, with less punctuation than JSON has."""
    if isinstance(value, dict):
        return "{" + " ".join(f"{k}={brief(v)}" for k, v in value.items() if k not in UNSTEADY) + "}"
    return "[" + " ".join(map(brief, value)) + "]" if isinstance(value, list) else json.dumps(value)


def lines_of(reply):
    """A line for each item of a collection, after one for all the rest."""
    rest, lines = {}, []
    for key, value in reply.items():
        items = value.items() if isinstance(value, dict) else enumerate(value) if type(value) is list else ()
        own = [f"{key}.{name} {brief(each)}" for name, each in items if isinstance(each, dict)]
        lines += own
        rest |= {} if own else {key: value}
    return [brief(rest), *lines] if rest else lines


def series_of(text):
    """A line for each metric. The many counts that are 0 are only counted."""
    by_name = {}
    for name, labels, value in re.findall(r"^pilot_broker_(\w+)(\S*) (\S+)$", text, re.MULTILINE):
        by_name.setdefault(name, []).append(re.sub(r'\w+="|"', "", labels) + value.removesuffix(".0"))
    lines = []
    for name, series in by_name.items():
        shown = [each for each in series if len(series) < 10 or not each.endswith("}0")]
        lines += [] if "cycle" in name else [f"{name} ({len(series)}) {' '.join(sorted(shown))}"]
    return lines


async def play(folder):
    rig, clock, Pool.error = Rig(folder, FixedTies(1)), SimpleNamespace(now=0), None
    rig.clock.monotonic = lambda: clock.now
    rig.sources = lambda config: [Pool()]
    (folder / "state").mkdir()
    fill_queues(rig)
    rig.make_engine(rig.load(CONFIG))
    broker = await Broker.open(rig.engine, None)
    headers = {"Authorization": f"Bearer {(folder / 'state/admin.token').read_text().strip()}"}

    async def call(line, body):
        method, path = line.split()
        prefix = "" if path == "/metrics" else "/api/v1"
        async with session.request(method, url + prefix + path, json=body) as response:
            text = (await response.text()).replace(str(folder), "")
        assert response.status != 500, line
        lines = lines_of(json.loads(text)) if prefix else series_of(text)
        return [f"{line}: {response.status}", *(f"  {each}" for each in lines)]

    server = serve(rig.engine.config.api, lambda: broker)
    async with server as url, aiohttp.ClientSession(headers=headers) as session:
        lines = await make_trouble(rig, clock, call)
        lines += [line for question in QUESTIONS for line in await call(*question)]
    await rig.engine.close()
    return lines


def replies(folder):
    with structlog.testing.capture_logs():
        return asyncio.run(play(folder))


def test_replies_are_as_recorded(tmp_path):
    assert replies(tmp_path) == RECORDED.read_text().splitlines()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        RECORDED.write_text("\n".join(replies(Path(scratch))) + "\n")
