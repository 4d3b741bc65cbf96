"""Prometheus metrics, made from a new picture at each scrape.

A label is a name or one of a few fixed words. No series is kept for each client at each entry.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain, islice
from typing import get_args

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.metrics_core import Metric

from broker.engine import Broker
from broker.engine.commands.base import cooperatively
from broker.engine.commands.controls import limits_of
from broker.engine.commands.selection import shared_scopes
from broker.model import scopes
from broker.model.controls import Closure, Override
from broker.model.pilots import Counts, Outcome
from broker.model.scopes import Scope
from broker.policy.usage import Usage
from broker.state.faults import Code
from broker.status.conditions import Condition, faults
from broker.status.picture import EntryPicture, Picture
from broker.status.replies import Credential

PREFIX = "pilot_broker_"
MOST_UNDECLARED_CLIENTS = 100
OTHER_CLIENTS = "(other)"  # No client can have this name.

# Name, labels and help. A name that ends in _total is a counter.
FAMILIES = {
    "info": ("name shadow", "Always 1."),
    "standby": ("", "1 while this daemon stands by, and does not lead."),
    "database_up": ("", "0 while the database cannot be written."),
    "source_up": ("source", "0 while a source of demand cannot be read."),
    "source_notices": ("source", "Notices of demand that became no request."),
    "service_faults": (
        "code",
        "Failing issuers, renewals, downtime feeds and exports, and faults in staging.",
    ),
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
    "payload_jobs_total": ("entry", "Payloads that ended pilots had started."),
    "payload_failed_total": ("entry", "Those of the payloads that failed."),
    "empty_pilots_total": ("entry", "Pilots that ended without having started a payload."),
    "unmeasured_pilots_total": ("entry", "Pilots that ran and ended without a report of their work."),
    "core_seconds_total": ("entry use", "The core time allocated to ended pilots, by what it went to."),
    "backed_off_clients": ("entry sub_entry", "Clients for which a sub-entry is backed off."),
    "stalled_pilots": ("entry sub_entry", "Idle pilots at a sub-entry that starts none."),
    "closed": ("scope kind", "1 during a pause, drain or downtime."),
    "limit": ("scope key origin", "A limit as it binds now, from the file or from an override."),
    "limit_used": ("scope key", "What counts toward that limit."),
    "credential_usable": ("entry kind", "0 if a credential is missing, unreadable or expired."),
    "credential_expires_soon": ("entry kind", "1 if a credential should have been renewed by now."),
    "credential_expiry_timestamp_seconds": ("entry kind", "When the first credential expires."),
    "budget": ("scope unit period origin", "A budget for its period."),
    "budget_used": ("scope", "What is spent or reserved of it."),
    "budget_runs_out_timestamp_seconds": ("scope", "When it runs out at the pace so far."),
    "budget_renews_timestamp_seconds": ("scope", "When its next period begins."),
}

_BY_FAULT_CODE = {"backoff": "backed_off_clients", "stall": "stalled_pilots"}

# Family, label values, and the value if there is one.
Rows = Iterator[tuple[str, tuple[str, ...], float | Decimal | None]]


@dataclass(eq=False)
class _Collector:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


async def exposition(broker: Broker) -> bytes:
    families = await collect(broker)
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_Collector(families))
    return await asyncio.to_thread(generate_latest, registry)


async def collect(broker: Broker) -> Iterable[Metric]:
    picture = await Picture.take(broker)
    rows = chain(
        _parts(picture, broker.is_shadow),
        chain.from_iterable(map(_entry, picture.entries)),
        _services(picture),
        _clients(picture),
        _faults(await faults(picture)),
        _credentials(picture),
        _controls(picture),
    )
    labels = {name: keys.split() for name, (keys, _) in FAMILIES.items()}
    families = {
        name: Metric(
            PREFIX + name.removesuffix("_total"), text, "counter" if name.endswith("_total") else "gauge"
        )
        for name, (_, text) in FAMILIES.items()
    }
    async for name, values, value in cooperatively(rows):
        if value is not None:
            families[name].add_sample(
                PREFIX + name, dict(zip(labels[name], values, strict=True)), float(value)
            )
    return families.values()


def _states(counts: Counts) -> dict[str, int]:
    """The four states add up to the total."""
    named = {"idle": counts.idle, "running": counts.running, "held": counts.held}
    return named | {"other": counts.total - sum(named.values())}


def _parts(picture: Picture, shadow: bool) -> Rows:
    yield "info", (picture.engine.config.broker.name, str(shadow).lower()), 1
    yield "standby", (), picture.engine.standby
    yield "database_up", (), picture.database.ok
    for name, source in picture.sources.items():
        yield "source_up", (name,), source.ok
        yield "source_notices", (name,), len(source.notices)
    for name, backend in picture.backends.items():
        counts = picture.engine.ledger.pilots.counts(scopes.backend(name))
        yield "backend_up", (name,), backend.ok
        yield "backend_cycles_total", (name,), backend.cycles
        yield "backend_cycle_seconds", (name,), backend.cycle_seconds
        yield "backend_listed_timestamp_seconds", (name,), backend.listed_at
        yield "backend_in_doubt_pilots", (name,), counts.in_doubt
        for state, count in _states(counts).items():
            yield "backend_pilots", (name, state), count


def _entry(entry: EntryPicture) -> Rows:
    name, ledger = entry.name, entry.engine.ledger
    for sub_entry, scope in entry.sub_entries.items():
        for state, count in _states(ledger.pilots.counts(scope)).items():
            yield "pilots", (name, sub_entry, state), count
    yield "requested_pilots", (name,), entry.requested
    held_back: Counter[str] = Counter()
    for decision in entry.decisions:
        held_back[decision.reason.code] += decision.wanted - decision.submit
    for code, count in (+held_back).items():
        yield "held_back_pilots", (name, code), count
    # Zeros too: Prometheus sees no increase in a counter's first value.
    for event in ("submitted", "refused", "started", "held"):
        yield "events_total", (name, event), ledger.event_counts[name, event]
    for outcome in map(str, Outcome):
        yield "outcomes_total", (name, outcome), ledger.event_counts[name, outcome]
    usage = ledger.work.since_start.get(name, Usage())
    yield "payload_jobs_total", (name,), usage.jobs
    yield "payload_failed_total", (name,), usage.failed
    yield "empty_pilots_total", (name,), usage.empty
    yield "unmeasured_pilots_total", (name,), usage.unreported
    for use, seconds in usage.core_seconds.items():
        yield "core_seconds_total", (name, use), seconds


def _clients(picture: Picture) -> Rows:
    """Anyone may be a client, so past a number the clients that the file does not declare share one label."""
    ledger, declared = picture.engine.ledger, picture.engine.config.clients
    requested: Counter[str] = Counter()
    for request in (each for at in ledger.demand.by_entry().values() for own in at.values() for each in own):
        requested[request.client] += request.idle
    present = sorted(
        {*declared, *requested, *(client for entry in picture.entries for client in entry.clients)}
    )
    named = {*declared, *islice((each for each in present if each not in declared), MOST_UNDECLARED_CLIENTS)}
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for client in present:
        states = _states(ledger.pilots.counts(scopes.client(client)))
        totals[client if client in named else OTHER_CLIENTS].update(states, requested=requested[client])
    for label, counts in totals.items():
        yield "client_requested_pilots", (label,), counts.pop("requested")
        for state, count in counts.items():
            yield "client_pilots", (label, state), count


def _services(picture: Picture) -> Rows:
    counts = Counter(fault.code for fault in picture.engine.ledger.faults)
    for code in get_args(Code):
        yield "service_faults", (code,), counts[code]


def _faults(found: list[Condition]) -> Rows:
    counts: Counter[tuple[str, tuple[str, ...]]] = Counter()
    for fault in found:
        if fault.code in _BY_FAULT_CODE and isinstance(fault.scope, Scope):
            counts[_BY_FAULT_CODE[fault.code], tuple(fault.scope.names.values())] += fault.count
    for (family, labels), count in counts.items():
        yield family, labels, count


def _credentials(picture: Picture) -> Rows:
    """By entry, not by file: requests bring files of their own, with ever new names."""
    credentials: dict[tuple[str, str], list[Credential]] = defaultdict(list)
    for credential in picture.credentials:
        for entry in credential.entries:
            credentials[entry, credential.kind].append(credential)
    for labels, own in credentials.items():
        yield "credential_usable", labels, not any(each.problem for each in own)
        yield "credential_expires_soon", labels, any(each.expires_soon for each in own)
        expiry = min((each.expires for each in own if each.expires is not None), default=None)
        yield "credential_expiry_timestamp_seconds", labels, expiry


def _controls(picture: Picture) -> Rows:
    controls = list(picture.engine.ledger.controls)
    closures = (each for each in controls if isinstance(each, Closure) and each.start <= picture.now)
    for labels in dict.fromkeys((each.scope, each.kind.value) for each in closures):
        yield "closed", labels, 1
    overridden = (each.scope for each in controls if isinstance(each, Override))
    for scope in dict.fromkeys([*_scopes_in_file(picture), *overridden]):
        for limit in limits_of(picture.engine, scope):
            if limit.key != "budget":
                yield "limit", (scope, limit.key, "override" if limit.override else "file"), limit.limit
                yield "limit_used", (scope, limit.key), limit.used
    for budget in picture.budgets:
        origin = "override" if budget.override else "file"
        yield "budget", (budget.scope, budget.unit, budget.period, origin), budget.limit
        yield "budget_used", (budget.scope,), budget.used
        yield "budget_runs_out_timestamp_seconds", (budget.scope,), budget.runs_out
        yield "budget_renews_timestamp_seconds", (budget.scope,), budget.renews


def _scopes_in_file(picture: Picture) -> Iterator[Scope]:
    """Only those that the file names, and so not every client that `client_limits` applies to."""
    for name, entry in picture.engine.config.entries.items():
        yield scopes.entry(name)
        yield from (scopes.sub_entry(name, sub) for sub in entry.sub_entries)
        yield from (scopes.entry_client(name, client) for client in entry.limits_by_client)
    yield from shared_scopes(picture.engine)
