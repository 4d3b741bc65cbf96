"""A broker with one of each fault, in virtual time."""

import base64
import json
from decimal import Decimal
from types import SimpleNamespace

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from broker.engine import Broker
from broker.model.controls import Closure, ClosureKind, Override
from broker.model.requests import Notice, Reading
from broker.model.scopes import Scope
from broker.status import metrics
from tests.engine.rig import SECOND_BACKEND

CONFIG = f"""{SECOND_BACKEND}
[entries]
well = {{ limits = {{ max_idle = 4, max_total = 6 }} }}
held = {{ limits = {{ max_held = 9 }} }}
stalled = {{ stall_after = "5m" }}
refusing = {{}}
cut-off = {{ backend = "two" }}
expired = {{ credentials = {{ scitoken_file = "expired.token" }} }}
expiring = {{ credentials = {{ scitoken_file = "expiring.token" }} }}
spent = {{ budget = {{ core_hours = 25, period = "month" }} }}
spending = {{ budget = {{ core_hours = 100, period = "month" }} }}
paused = {{}}
"""


def broker_of(rig):
    rig.engine.config.broker.state_dir.mkdir(exist_ok=True)
    return Broker(rig.engine, None, {})


async def scrape(rig):
    """Without the thread of `exposition`, which virtual time would not wait for."""
    families = [*ProcessCollector(registry=None).collect(), *await metrics.collect(broker_of(rig))]
    return generate_latest(SimpleNamespace(collect=lambda: families)).decode()


def values(text, name):
    """By label values, in the order of the labels' names."""
    return {
        tuple(value for _, value in sorted(sample.labels.items())): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == metrics.PREFIX + name
    }


async def make_trouble(rig):
    now = rig.clock.time()
    for name, expires in (("expired", now - 60), ("expiring", now + 7200)):
        claims = base64.urlsafe_b64encode(json.dumps({"exp": int(expires)}).encode()).decode()
        (rig.path.parent / f"{name}.token").write_text(f"e30.{claims}.c2ln")
    await rig.start(CONFIG)
    rig.site(entry="well", slots=3)
    rig.site(entry="refusing").down = 1
    await rig.control(Closure(Scope.parse("entries/paused"), ClosureKind.PAUSE, "ops", now))
    await rig.control(Override(Scope.parse("entries/well"), "max_idle", Decimal(5), "ops", now))
    for entry in rig.engine.config.entries:
        await rig.ask(4, entry)
    rig.hold(rig.jobs(entry="held")[:2], "no proxy")
    rig.world.queues["two"].down = 1
    notice = Notice("7 jobs fit no entry", "c")
    rig.ledger.demand.add_source("pool", bool)
    rig.ledger.demand.read("pool", Reading((), [notice]), "no collector")
    await rig.wait(400)
