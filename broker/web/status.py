"""The state of the broker, and of one entry."""

from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path

from aiohttp import web

from broker.engine.engine import Engine
from broker.engine.snapshot import SnapshotBuilder
from broker.model import scopes
from broker.model.controls import Closure as StoredClosure
from broker.model.controls import Override as StoredOverride
from broker.model.health import Health, HealthKey
from broker.model.pilots import Place
from broker.model.scopes import Scope
from broker.state.credentials import WARN_AHEAD, Kind, files_of
from broker.state.quotas import Quotas
from broker.web.models import (
    Budget,
    Closure,
    Counts,
    Decision,
    Limit,
    Number,
    Override,
    Reason,
    Reply,
    Request,
    Time,
)
from broker.web.routes import Call, Problem
from broker.web.selection import (
    Selection,
    clients_at,
    entries_in,
    entry_names,
    known_entry,
    scopes_at,
    select,
)


class Condition(Reply):
    ok: bool
    error: str | None


class BackendStatus(Condition):
    cycles: int
    cycle_seconds: float | None
    listed_at: Time | None


class Notice(Reply):
    """Demand that became no request."""

    text: str
    client: str | None
    entry: str | None


class SourceStatus(Condition):
    notices: list[Notice]


class Credential(Reply):
    file: str
    kind: Kind
    expires: Time | None
    expires_soon: bool
    problem: str | None
    entries: list[str]


class Backoff(Reply):
    """Closed until `until`, and afterwards open to one probe pilot at a time."""

    entry: str
    sub_entry: str
    client: str
    until: Time
    reason: str


class EntryStatus(Counts):
    """`requested` is the idle pilots that all clients ask for; `held_back` is why some are not sent."""

    sub_entries: dict[str, Counts]
    clients: dict[str, Counts]
    requested: int
    enabled: bool
    in_file: bool
    held_back: Reason | None


class EntryDetail(EntryStatus):
    """`limits` has the entry's own values; `all_limits` has those of every scope that binds it."""

    name: str
    limits: dict[str, Number | None]
    decisions: list[Decision]
    all_limits: list[Limit]
    derived_limits: list[Limit]
    budgets: list[Budget]
    closures: list[Closure]
    requests: list[Request]
    credentials: list[Credential]


class Status(Reply):
    name: str
    shadow: bool
    standby: bool
    leader: str | None
    ready: bool
    database: Condition
    backends: dict[str, BackendStatus]
    sources: dict[str, SourceStatus]
    entries: dict[str, EntryStatus]
    overrides: list[Override]
    closures: list[Closure]
    backed_off: list[Backoff]
    credentials: list[Credential]
    budgets: list[Budget]


async def alive(call: Call) -> web.Response:
    return web.Response(text="ok\n")


async def ready(call: Call) -> web.Response:
    if not call.engine.ready:
        waiting = [name for name, runner in call.engine.runners.items() if not runner.tried]
        raise Problem(503, f"back ends that have not been listed yet: {len(waiting)}")
    return web.Response(text="ready\n")


async def get_status(call: Call, query: Selection) -> Status:
    """Counts for every entry, and the condition of all that they depend on."""
    engine, ledger = call.engine, call.ledger
    names, changes, budgeted = entry_names(engine), list(ledger.controls), list(engine.config.budgets)
    if query.selects:
        selected = select(engine, query)
        names = entries_in(engine, selected)
        within = {*selected, *(scope for name in names for scope in scopes_at(engine, name))}
        changes = [change for change in changes if change.scope in within]
        budgeted = [scope for scope in budgeted if scope in within]
    entries = {name: entry_status(engine, name) for name in names}
    return Status(
        name=engine.config.broker.name,
        shadow=engine.shadow and not engine.standby,
        standby=engine.standby,
        leader=engine.leader,
        ready=engine.ready,
        database=Condition(ok=not ledger.journal.error, error=ledger.journal.error),
        backends=backends(engine),
        sources=sources(engine),
        entries=entries,
        overrides=[Override.model_validate(each) for each in changes if isinstance(each, StoredOverride)],
        closures=[Closure.model_validate(each) for each in changes if isinstance(each, StoredClosure)],
        backed_off=[
            Backoff(**key._asdict(), until=health.until or 0, reason=health.reason)
            for key, health in backed_off(engine, call.now)
            if key.entry in entries
        ],
        credentials=credentials(engine, names, call.now),
        budgets=budgets(engine, budgeted, call.now),
    )


async def get_entry(call: Call) -> EntryDetail:
    """One entry's part of the status, with its limits and the last plan's decisions."""
    engine, name = call.engine, known_entry(call.engine, call.path["entry"])
    requests = call.ledger.demand.by_entry().get(name, {})
    within = scopes_at(engine, name)
    all_limits = limits(engine, within, call.now)
    return EntryDetail(
        **dict(entry_status(engine, name)),
        name=name,
        limits={each.key: each.limit for each in all_limits if each.scope == scopes.entry(name)},
        decisions=[Decision.model_validate(each) for each in engine.decisions.get(name, ())],
        all_limits=all_limits,
        derived_limits=derived_limits(engine, name),
        budgets=budgets(engine, within, call.now),
        closures=closures(engine, within),
        requests=[Request.model_validate(each) for own in requests.values() for each in own],
        credentials=credentials(engine, [name], call.now),
    )


def entry_status(engine: Engine, name: str) -> EntryStatus:
    census, entry = engine.ledger.pilots, engine.config.entries.get(name)

    def counts(scope: Scope) -> Counts:
        return Counts.model_validate(census.counts(scope))

    subs = [*(entry.sub_entries if entry else ()), *(place.sub_entry for place in census.places(name))]
    requests = engine.ledger.demand.by_entry().get(name, {})
    short = next((each for each in engine.decisions.get(name, ()) if each.submit < each.wanted), None)
    return EntryStatus(
        **census.counts(scopes.entry(name))._asdict(),
        sub_entries={sub: counts(scopes.sub_entry(name, sub)) for sub in dict.fromkeys(subs)},
        clients={client: counts(scopes.entry_client(name, client)) for client in clients_at(engine, name)},
        requested=sum(each.idle for own in requests.values() for each in own),
        enabled=entry is not None and entry.enabled,
        in_file=entry is not None,
        held_back=Reason.model_validate(short.reason) if short else None,
    )


def backends(engine: Engine) -> dict[str, BackendStatus]:
    found = {
        name: BackendStatus(
            ok=bool(runner.cycles) and not runner.error,
            error=runner.error,
            cycles=runner.cycles,
            cycle_seconds=runner.cycle_seconds,
            listed_at=runner.listed_at,
        )
        for name, runner in engine.runners.items()
    }
    for name in engine.ledger.trackers.keys() - engine.config.backends.keys():
        if count := engine.ledger.pilots.counts(scopes.backend(name)).total:
            error = (
                f"it is not in the file, but its {count} pilots still count; `remove --force` forgets them"
            )
            found[name] = BackendStatus(ok=False, error=error, cycles=0, cycle_seconds=None, listed_at=None)
    return found


def sources(engine: Engine) -> dict[str, SourceStatus]:
    return {
        name: SourceStatus(
            ok=not state.error,
            error=state.error,
            notices=[Notice.model_validate(notice) for notice in state.reading.notices],
        )
        for name, state in engine.ledger.demand.sources.items()
    }


def backed_off(engine: Engine, now: float) -> list[tuple[HealthKey, Health]]:
    return [(key, health) for key, health in engine.ledger.health.backed_off() if in_use(engine, key, now)]


def in_use(engine: Engine, key: HealthKey, now: float) -> bool:
    """Only a new pilot can end a back-off; where none is to be sent, a warning would never go away."""
    config, ledger = engine.config, engine.ledger
    sub = config.sub_entry(Place("", *key))
    if not (sub and sub.enabled and config.entries[key.entry].enabled):
        return False
    within = config.scopes_of(Place(sub.backends[0], *key))
    closed = any(closure.start <= now for scope in within for closure in ledger.controls.closures(scope))
    return not closed and any(request.idle for request in ledger.demand.of(key.entry, key.client))


def closures(engine: Engine, within: Iterable[Scope]) -> list[Closure]:
    return [
        Closure.model_validate(each) for scope in within for each in engine.ledger.controls.closures(scope)
    ]


def limits(engine: Engine, within: Iterable[Scope], now: float, rooms: Quotas | None = None) -> list[Limit]:
    rooms = rooms or Quotas(engine.ledger, engine.ledger.controls, now, [])
    found = []
    for scope in within:
        used = {room.key: round(room.used, 3) for room in rooms.of(scope)}
        found += [
            Limit(
                scope=scope,
                key=key,
                limit=limit.value,
                used=used.get(key),
                origin=limit.origin,
                in_file=limit.in_file,
                override=Override.model_validate(limit.override) if limit.override else None,
            )
            for key, limit in rooms.limits(scope).items()
        ]
    return found


def derived_limits(engine: Engine, name: str) -> list[Limit]:
    """What the entry's selection makes of its limits for each sub-entry."""
    entry, decisions = engine.config.entries.get(name), engine.decisions.get(name, ())
    if entry is None or len(entry.sub_entries) == 1:
        return []
    outlook, demand = SnapshotBuilder(engine.ledger), engine.ledger.demand
    clients = [each.client for each in decisions if each.wanted] or [each.client for each in decisions]
    ways = [way for client in clients for way in outlook.ways(entry, client, demand.of(name, client))]
    return [
        Limit(scope=room.scope, key=room.key, limit=room.limit, used=room.used, origin=room.note)
        for rooms in outlook.derived(entry, ways).values()
        for room in rooms
    ]


def budgets(engine: Engine, within: Iterable[Scope], now: float) -> list[Budget]:
    config, found = engine.config, []
    for limit in limits(engine, [scope for scope in within if scope in config.budgets], now):
        if limit.key != "budget":
            continue
        budget = config.budgets[scope := Scope.parse(limit.scope)]
        standing = engine.ledger.budgets.standing(scope, Decimal(limit.limit or 0), now)
        found.append(
            Budget(
                **dict(limit) | {"used": round(standing.spent, 3)},
                unit=config.pricing.currency
                if budget.measure == "amount"
                else budget.measure.replace("_", " "),
                period=budget.period,
                runs_out=None if limit.limit is None else standing.runs_out,
                renews=standing.renews,
            )
        )
    return found


def credentials(engine: Engine, names: Iterable[str], now: float) -> list[Credential]:
    """Those that the file gives enabled entries, and those that requests bring."""
    users: dict[tuple[Path, Kind], dict[str, None]] = {}
    for name in names:
        entry = engine.config.entries.get(name)
        subs = entry.sub_entries.values() if entry and entry.enabled else ()
        files = [
            file for sub in subs if sub.enabled for each in sub.launches.values() for file in files_of(each)
        ]
        for requests in engine.ledger.demand.by_entry().get(name, {}).values():
            files += [(each.scitoken_file, "scitoken") for each in requests if each.scitoken_file]
            files += [(each.proxy_file, "proxy") for each in requests if each.proxy_file]
        for file in files:
            users.setdefault(file, {})[name] = None
    found = []
    for (path, kind), entries in users.items():
        known = engine.ledger.credentials.look(path, kind, now)
        found.append(
            Credential(
                file=str(path),
                kind=kind,
                expires=known.expires,
                expires_soon=known.expires is not None and 0 < known.expires - now < WARN_AHEAD,
                problem=known.problem,
                entries=list(entries),
            )
        )
    return found
