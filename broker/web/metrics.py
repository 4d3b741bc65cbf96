"""Prometheus metrics, read from the ledger at each scrape.

A label is a name or one of a few fixed words. No series is kept for each client at each entry.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import islice

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.metrics_core import Metric

from broker.engine.engine import Engine
from broker.model import scopes
from broker.model.controls import Closure, Override
from broker.model.pilots import Counts, Outcome
from broker.model.scopes import Scope
from broker.state.quotas import Quotas
from broker.web import status
from broker.web.routes import Call
from broker.web.selection import entry_names
from broker.web.warnings import stalled

PREFIX = "pilot_broker_"
MOST_UNDECLARED_CLIENTS = 100
OTHER_CLIENTS = "(other)"  # No client can have this name.
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# Name, labels and help. A name that ends in _total is a counter.
FAMILIES = {
    "info": ("name shadow", "Always 1."),
    "standby": ("", "1 while this daemon stands by, and does not lead."),
    "database_up": ("", "0 while the database cannot be written."),
    "source_up": ("source", "0 while a source of demand cannot be read."),
    "source_notices": ("source", "Notices of demand that became no request."),
    "backend_up": ("backend", "1 if the last listing succeeded."),
    "backend_cycles_total": ("backend", "Listings that succeeded."),
    "backend_cycle_seconds": ("backend", "How long the last cycle took."),
    "backend_listed_timestamp_seconds": ("backend", "When the last cycle ended."),
    "backend_pilots": ("backend state", "Live pilots at a back end."),
    "backend_in_doubt_pilots": ("backend", "Idle pilots that were perhaps submitted."),
    "pilots": ("entry sub_entry state", "Live pilots at a sub-entry."),
    "client_pilots": ("client state", "Live pilots of a client."),
    "requested_pilots": ("entry", "Idle pilots that requests ask for at an entry."),
    "client_requested_pilots": ("client", "Idle pilots that a client asks for."),
    "held_back_pilots": ("entry code", "Pilots that are wanted but not sent, by the reason's code."),
    "events_total": ("entry event", "Pilots that were submitted, refused, started or held."),
    "outcomes_total": ("entry outcome", "Pilots that have ended."),
    "backed_off_clients": ("entry sub_entry", "Clients for which a sub-entry is backed off."),
    "stalled_pilots": ("entry sub_entry", "Idle pilots at a sub-entry that starts none."),
    "closed": ("scope kind", "1 during a pause, drain or downtime."),
    "limit": ("scope key origin", "A limit as it binds now, from the file or from an override."),
    "limit_used": ("scope key", "What counts toward that limit."),
    "credential_usable": ("entry kind", "0 if a credential is missing, unreadable or expired."),
    "credential_expiry_timestamp_seconds": ("entry kind", "When the first credential expires."),
    "budget": ("scope unit period origin", "A budget for its period."),
    "budget_used": ("scope", "What is spent or reserved of it."),
    "budget_runs_out_timestamp_seconds": ("scope", "When it runs out at the pace so far."),
    "budget_renews_timestamp_seconds": ("scope", "When its next period begins."),
}

Row = tuple[
    str, tuple[str, ...], float | Decimal | None
]  # Family, label values, and the value if it has one.


async def get_metrics(call: Call) -> web.Response:
    found = list(rows(call.engine, call.now))
    # Writing the text takes longer than reading the ledger, and need not hold up the event loop.
    return web.Response(
        body=await asyncio.to_thread(exposition, found), headers={"Content-Type": _CONTENT_TYPE}
    )


def rows(engine: Engine, now: float) -> Iterator[Row]:
    names = entry_names(engine)
    yield from _parts(engine)
    yield from _entries(engine, names)
    yield from _clients(engine, names)
    yield from _faults(engine, names, now)
    yield from _controls(engine, now)


def exposition(found: Iterable[Row]) -> bytes:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_Collector(found))
    return generate_latest(registry)


class _Collector:
    def __init__(self, found: Iterable[Row]) -> None:
        self._rows = found

    def collect(self) -> Iterable[Metric]:
        labels = {name: keys.split() for name, (keys, _) in FAMILIES.items()}
        metrics = {
            name: Metric(
                PREFIX + name.removesuffix("_total"), text, "counter" if name.endswith("_total") else "gauge"
            )
            for name, (_, text) in FAMILIES.items()
        }
        for name, values, value in self._rows:
            if value is not None:
                metrics[name].add_sample(
                    PREFIX + name, dict(zip(labels[name], values, strict=True)), float(value)
                )
        return metrics.values()


def _states(counts: Counts) -> dict[str, int]:
    """They add up to the total."""
    named = {"idle": counts.idle, "running": counts.running, "held": counts.held}
    return named | {"other": counts.total - sum(named.values())}


def _parts(engine: Engine) -> Iterator[Row]:
    yield "info", (engine.config.broker.name, str(engine.shadow and not engine.standby).lower()), 1
    yield "standby", (), engine.standby
    yield "database_up", (), not engine.ledger.journal.error
    for name, source in engine.ledger.demand.sources.items():
        yield "source_up", (name,), not source.error
        yield "source_notices", (name,), len(source.reading.notices)
    for name, backend in status.backends(engine).items():
        counts = engine.ledger.pilots.counts(scopes.backend(name))
        yield "backend_up", (name,), backend.ok
        yield "backend_cycles_total", (name,), backend.cycles
        yield "backend_cycle_seconds", (name,), backend.cycle_seconds
        yield "backend_listed_timestamp_seconds", (name,), backend.listed_at
        yield "backend_in_doubt_pilots", (name,), counts.in_doubt
        for state, count in _states(counts).items():
            yield "backend_pilots", (name, state), count


def _entries(engine: Engine, names: list[str]) -> Iterator[Row]:
    census, happened, requests = (
        engine.ledger.pilots,
        engine.ledger.event_counts,
        engine.ledger.demand.by_entry(),
    )
    outcomes = [outcome.value for outcome in Outcome]
    for name in names:
        entry = engine.config.entries.get(name)
        subs = [*(entry.sub_entries if entry else ()), *(place.sub_entry for place in census.places(name))]
        for sub in dict.fromkeys(subs):
            for state, count in _states(census.counts(scopes.sub_entry(name, sub))).items():
                yield "pilots", (name, sub, state), count
        requested = sum(each.idle for own in requests.get(name, {}).values() for each in own)
        yield "requested_pilots", (name,), requested
        held_back: Counter[str] = Counter()
        for decision in engine.decisions.get(name, ()):
            held_back[decision.reason.code] += decision.wanted - decision.submit
        for code, count in (+held_back).items():
            yield "held_back_pilots", (name, code), count
        # Zeros too: Prometheus sees no increase in a counter's first value.
        for event in ("submitted", "refused", "started", "held"):
            yield "events_total", (name, event), happened[name, event]
        for outcome in outcomes:
            yield "outcomes_total", (name, outcome), happened[name, outcome]


def _clients(engine: Engine, names: list[str]) -> Iterator[Row]:
    """Anyone may be a client, so past a number those that the file does not declare share one name."""
    census, declared = engine.ledger.pilots, engine.config.clients
    requested: Counter[str] = Counter()
    for clients in engine.ledger.demand.by_entry().values():
        requested.update({client: sum(each.idle for each in own) for client, own in clients.items()})
    present = sorted(
        {*declared, *requested, *(place.client for name in names for place in census.places(name))}
    )
    named = {*declared, *islice((each for each in present if each not in declared), MOST_UNDECLARED_CLIENTS)}
    pilots: dict[str, Counter[str]] = defaultdict(Counter)
    asked: Counter[str] = Counter()
    for client in present:
        label = client if client in named else OTHER_CLIENTS
        pilots[label].update(_states(census.counts(scopes.client(client))))
        asked[label] += requested[client]
    for label, states in pilots.items():
        yield "client_requested_pilots", (label,), asked[label]
        for state, count in states.items():
            yield "client_pilots", (label, state), count


def _faults(engine: Engine, names: list[str], now: float) -> Iterator[Row]:
    for place, count in Counter(key[:2] for key, _ in status.backed_off(engine, now)).items():
        yield "backed_off_clients", place, count
    waiting: Counter[tuple[str, str]] = Counter()
    for key, idle in stalled(engine, now):
        waiting[key.entry, key.sub_entry] += idle
    for place, count in waiting.items():
        yield "stalled_pilots", place, count
    # By entry, not by file: requests bring files of their own, with ever new names.
    credentials: dict[tuple[str, str], list[status.Credential]] = defaultdict(list)
    for credential in status.credentials(engine, names, now):
        for entry in credential.entries:
            credentials[entry, credential.kind].append(credential)
    for labels, own in credentials.items():
        yield "credential_usable", labels, not any(each.problem for each in own)
        expiry = min((each.expires for each in own if each.expires is not None), default=None)
        yield "credential_expiry_timestamp_seconds", labels, expiry


def _controls(engine: Engine, now: float) -> Iterator[Row]:
    controls = engine.ledger.controls
    closures = (each for each in controls if isinstance(each, Closure) and each.start <= now)
    for labels in dict.fromkeys((each.scope, each.kind.value) for each in closures):
        yield "closed", labels, 1
    rooms = Quotas(engine.ledger, controls, now, [])
    for scope in dict.fromkeys(_named_scopes(engine)):
        for room in rooms.of(scope):
            if room.key != "budget":
                origin = "override" if rooms.limits(scope)[room.key].override else "file"
                yield "limit", (scope, room.key, origin), room.limit
                yield "limit_used", (scope, room.key), room.used
    for budget in status.budgets(engine, engine.config.budgets, now):
        origin = "override" if budget.override else "file"
        yield "budget", (budget.scope, budget.unit, budget.period, origin), budget.limit
        yield "budget_used", (budget.scope,), budget.used
        yield "budget_runs_out_timestamp_seconds", (budget.scope,), budget.runs_out
        yield "budget_renews_timestamp_seconds", (budget.scope,), budget.renews


def _named_scopes(engine: Engine) -> Iterator[Scope]:
    """Those that the file or an override names; so not every client that `client_limits` binds."""
    config = engine.config
    for name, entry in config.entries.items():
        yield scopes.entry(name)
        yield from (scopes.sub_entry(name, sub) for sub in entry.sub_entries)
        yield from (scopes.entry_client(name, client) for client in entry.limits_by_client)
    yield from map(scopes.client, config.clients)
    yield from map(scopes.group, config.groups)
    yield from map(scopes.backend, config.backends)
    yield from (each.scope for each in engine.ledger.controls if isinstance(each, Override))
