"""The replies of `status`, `why` and `warnings`. They filter the picture and its conditions."""

from collections import Counter
from functools import lru_cache
from typing import Any, get_args

from pydantic_core import to_jsonable_python

from broker.engine import Broker, Reply
from broker.engine.commands.base import cooperatively
from broker.engine.commands.controls import limits_of
from broker.engine.commands.models import Closure, Limit, Number, Override, Request
from broker.engine.commands.selection import Selection, known_entry, select
from broker.engine.engine import Engine
from broker.model import controls, pilots, scopes
from broker.model.decisions import Reason
from broker.policy.candidates import Candidates
from broker.policy.selection import derived_quotas, find_impaired
from broker.state.snapshot import SnapshotBuilder
from broker.status.conditions import FaultCode, FaultLevel, explanation, faults
from broker.status.picture import (
    BackendStatus,
    Backoff,
    Budget,
    Credential,
    EntryPicture,
    PartStatus,
    Picture,
    SourceStatus,
    backends,
    sources,
)
from broker.store import queries

_LATEST_ENDINGS = 20


class Counts(Reply):
    """`idle` includes `in_doubt`; `total` includes every state."""

    idle: int
    running: int
    held: int
    in_doubt: int
    total: int


class Decision(Reply):
    """`wanted` is the shortfall; `reason` says why `submit` is no more; `blocked` is by sub-entry."""

    client: str
    wanted: int
    submit: int
    reason: Reason
    blocked: dict[str, Reason]


class EntryStatus(Counts):
    """`requested` is the idle pilots that all clients ask for; `held_back` is why some are not sent."""

    sub_entries: dict[str, Counts]
    clients: dict[str, Counts]
    requested: int
    enabled: bool
    in_file: bool
    held_back: Reason | None


class EntryDetail(EntryStatus):
    """`limits` has the entry's own limits; `all_limits` has those of every scope that its pilots count in."""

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
    database: PartStatus
    backends: dict[str, BackendStatus]
    sources: dict[str, SourceStatus]
    entries: dict[str, EntryStatus]
    overrides: list[Override]
    closures: list[Closure]
    backed_off: list[Backoff]
    credentials: list[Credential]
    budgets: list[Budget]


class Fault(Reply):
    """An `error` stops pilots from being sent. `where` is a scope, a source, a file or `database`."""

    level: FaultLevel
    code: FaultCode
    where: str
    text: str
    entries: list[str]


class Warnings(Reply):
    """Errors come first, and forecasts last."""

    warnings: list[Fault]


class Finding(Reply):
    """`code` is a decision's, or one of:

    no_request, not_served, source, refused, waiting, stalled, held, at_site, leaving, ended, learnt,
    retiring, orders.
    """

    code: str
    scope: str
    client: str | None
    text: str
    problem: bool


class Why(Reply):
    entry: str
    findings: list[Finding]


async def status(broker: Broker, where: Selection) -> Status:
    """Counts for every entry, and the state of all that the entries depend on."""
    engine = broker.engine
    picture = await Picture.take(broker, await select(engine, where) if where.selects else None)
    changed = [each for each in engine.ledger.controls if picture.includes(each.scope)]
    overrides = cooperatively(each for each in changed if isinstance(each, controls.Override))
    closures = cooperatively(each for each in changed if isinstance(each, controls.Closure))
    return Status(
        name=engine.config.broker.name,
        shadow=broker.is_shadow,
        standby=engine.standby,
        leader=engine.leader,
        ready=engine.ready,
        database=picture.database,
        backends=picture.backends,
        sources=picture.sources,
        entries={each.name: _entry_status(each) async for each in cooperatively(picture.entries)},
        overrides=[Override.model_validate(each) async for each in overrides],
        closures=[Closure.model_validate(each) async for each in closures],
        backed_off=[each for entry in picture.entries for each in entry.backed_off],
        credentials=picture.credentials,
        budgets=picture.budgets,
    )


async def entry_detail(broker: Broker, entry: str) -> EntryDetail:
    """One entry's part of the status, with its limits and the last plan's decisions."""
    engine, picture = broker.engine, await _picture_of(broker, entry)
    [own] = picture.entries
    limits = [each for scope in own.scopes for each in limits_of(engine, scope)]
    closures = [each for scope in own.scopes for each in engine.ledger.controls.closures(scope)]
    return EntryDetail(
        **dict(_entry_status(own)),
        name=entry,
        limits={each.key: each.limit for each in limits if each.scope == own.scope},
        decisions=[Decision.model_validate(each) for each in own.decisions],
        all_limits=limits,
        derived_limits=_derived_limits(own),
        budgets=picture.budgets,
        closures=[Closure.model_validate(each) for each in closures],
        requests=[Request.model_validate(each) for requests in own.requests.values() for each in requests],
        credentials=picture.credentials,
    )


async def warnings(broker: Broker) -> Warnings:
    """What is wrong now, and at which entries. Limits and closures are intended, so they are not listed."""
    picture, found = await Picture.take(broker), []
    async for each in cooperatively(await faults(picture)):
        entries = each.entries or picture.entries_under(each.scope)
        found.append(
            Fault(level=each.level, code=each.code, where=each.scope, text=each.text, entries=entries)
        )
    levels, codes = get_args(FaultLevel), get_args(FaultCode)
    found.sort(key=lambda each: (levels.index(each.level), codes.index(each.code)))
    return Warnings(warnings=found)


async def why(broker: Broker, entry: str) -> Why:
    """Why an entry has the pilots that it has, and no more."""
    endings = await broker.read(lambda db: queries.latest_endings(db, entry, _LATEST_ENDINGS))
    findings = [
        Finding(
            code=each.code, scope=each.scope, client=each.client, text=each.text, problem=each.level != "info"
        )
        for each in explanation(await _picture_of(broker, entry), endings)
    ]
    return Why(entry=entry, findings=findings)


def last_plan(engine: Engine) -> dict[str, Any]:
    """The JSON of the command `plan`."""
    decisions = []
    for decision in (each for own in engine.decisions.values() for each in own):
        placements: Counter[str] = Counter()
        for place, count in decision.placements.items():
            placements[place.sub_entry] += count
        shown = dict(Decision.model_validate(decision))
        decisions.append({"entry": decision.entry, **shown, "placements": dict(sorted(placements.items()))})
    plan = {"decisions": decisions, "backends": backends(engine), "sources": sources(engine)}
    return dict(to_jsonable_python(plan))


async def _picture_of(broker: Broker, entry: str) -> Picture:
    return await Picture.take(broker, [scopes.entry(known_entry(broker.engine, entry))])


@lru_cache(maxsize=4096)  # A large broker's status has the same counts thousands of times.
def _shown(counts: pilots.Counts) -> Counts:
    return Counts.model_validate(counts)


def _entry_status(entry: EntryPicture) -> EntryStatus:
    counts = entry.engine.ledger.pilots.counts
    return EntryStatus(
        **counts(entry.scope)._asdict(),
        sub_entries={name: _shown(counts(scope)) for name, scope in entry.sub_entries.items()},
        clients={name: _shown(counts(scopes.entry_client(entry.name, name))) for name in entry.clients},
        requested=entry.requested,
        enabled=bool(entry.settings and entry.settings.enabled),
        in_file=entry.settings is not None,
        held_back=next((each.reason for each in entry.decisions if each.submit < each.wanted), None),
    )


def _derived_limits(entry: EntryPicture) -> list[Limit]:
    """Each sub-entry's share of the entry's limits."""
    snapshot = SnapshotBuilder(entry.engine.ledger).add_counts(entry.name, entry.requests).build()
    [state], candidates = snapshot.entries, Candidates(snapshot)
    short = [each.client for each in entry.decisions if each.wanted]
    clients = [client for client in state.clients if client.name in short or not short]
    found = [each for client in clients for each in candidates.of_entry(entry.name, client, client.requests)]
    return [
        Limit(scope=quota.scope, key=quota.key, limit=quota.limit, used=quota.used, origin=quota.note)
        for quota in derived_quotas(snapshot, state, find_impaired(found))
    ]
