"""The replies of `status`, `why` and `warnings`. They filter the picture and its conditions."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from operator import attrgetter
from typing import Any, TypeVar

from pydantic import Field
from pydantic_core import to_jsonable_python

from broker.engine import Broker
from broker.engine.commands.base import cooperatively
from broker.engine.commands.controls import limits_of
from broker.engine.commands.models import Closure, Flag, Limit, Override, Request
from broker.engine.commands.selection import Selection, known_entry, select
from broker.engine.engine import Engine
from broker.model import controls, pilots, scopes
from broker.model.decisions import Reason
from broker.policy.candidates import Candidates
from broker.policy.selection import derived_quotas, find_impaired
from broker.state.snapshot import SnapshotBuilder
from broker.status.conditions import faults
from broker.status.explanation import explanation
from broker.status.picture import EntryPicture, Picture, backends, sources
from broker.status.problems import problems, rank
from broker.status.replies import (
    Counts,
    Decision,
    EntryDetail,
    EntryStatus,
    ExplainedEntry,
    Fault,
    Finding,
    Requested,
    Served,
    Status,
    Summary,
    Warnings,
    Why,
)
from broker.store import queries
from broker.store.rows import Rows

T = TypeVar("T")

_LATEST_ENDINGS = 20


class StatusQuery(Selection):
    findings: Flag = Field(False, description="Also give each entry's findings.")
    why: Flag = Field(False, description="Also give each entry's findings with its detail, which is slower.")


async def status(broker: Broker, where: StatusQuery) -> Status:
    """A summary and the problems, counts for every entry, and the state of all that the entries depend on."""
    engine = broker.engine
    picture = await Picture.take(broker, await select(engine, where) if where.selects else None)
    changed = [each for each in engine.ledger.controls if picture.includes(each.scope)]
    overrides = cooperatively(each for each in changed if isinstance(each, controls.Override))
    closures = cooperatively(each for each in changed if isinstance(each, controls.Closure))
    entries = {each.name: _entry_status(each) async for each in cooperatively(picture.entries)}
    return Status(
        name=engine.config.broker.name,
        shadow=broker.is_shadow,
        standby=engine.standby,
        leader=engine.leader,
        ready=engine.ready,
        only_clients=sorted(picture.only or ()),
        summary=_summary(entries.values()),
        problems=await problems(picture),
        clients=_clients(entries.values()),
        database=picture.database,
        backends=picture.backends,
        sources=picture.sources,
        entries=entries,
        overrides=[Override.model_validate(each) async for each in overrides],
        closures=[Closure.model_validate(each) async for each in closures],
        backed_off=[each for entry in picture.entries for each in entry.backed_off],
        credentials=picture.credentials,
        budgets=picture.budgets,
        findings=await _each_entry(broker, picture, _findings) if where.findings else None,
        why=await _each_entry(broker, picture, _explained) if where.why else None,
    )


async def entry_detail(broker: Broker, entry: str) -> EntryDetail:
    """One entry's part of the status, with its limits and the last plan's decisions."""
    return _detail(await _picture_of(broker, entry))


async def warnings(broker: Broker) -> Warnings:
    """What is wrong now, and at which entries. Limits and closures are intended, so they are not listed."""
    picture, found = await Picture.take(broker), []
    async for each in cooperatively(sorted(await faults(picture), key=rank)):
        entries = picture.entries_of(each.scope, each.entries)
        found.append(
            Fault(level=each.level, code=each.code, where=each.scope, text=each.text, entries=entries)
        )
    return Warnings(warnings=found)


async def why(broker: Broker, entry: str) -> Why:
    """Why an entry has the pilots that it has, and no more."""
    endings = await broker.read(lambda db: queries.latest_endings(db, entry, _LATEST_ENDINGS))
    return Why(entry=entry, findings=_findings(await _picture_of(broker, entry), endings))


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


@lru_cache(maxsize=4096)
def _served(counts: pilots.Counts, requested: int, held_back: Reason | None) -> Served:
    return Served(**counts._asdict(), requested=requested, held_back=held_back)


def _entry_status(entry: EntryPicture) -> EntryStatus:
    held_back = {each.client: each.reason for each in entry.held_back}
    clients = {
        name: _served(
            entry.engine.ledger.pilots.counts(scopes.entry_client(entry.name, name)),
            sum(each.idle for each in entry.requests.get(name, ())),
            held_back.get(name),
        )
        for name in entry.clients
    }
    return EntryStatus(
        **entry.counts()._asdict(),
        sub_entries={name: _shown(entry.counts(name)) for name in entry.sub_entries},
        clients=clients,
        requested=entry.requested,
        enabled=bool(entry.settings and entry.settings.enabled),
        in_file=entry.settings is not None,
        held_back=next(iter(held_back.values()), None),
        closed=entry.closed(),
        failing=entry.failing(),
    )


def _added_up(parts: Collection[Requested]) -> dict[str, int]:
    return {key: sum(map(attrgetter(key), parts)) for key in Requested.model_fields}


def _summary(entries: Collection[EntryStatus]) -> Summary:
    enabled, asked = sum(each.enabled for each in entries), sum(each.requested > 0 for each in entries)
    return Summary(entries=len(entries), enabled=enabled, with_requests=asked, **_added_up(entries))


def _clients(entries: Iterable[EntryStatus]) -> dict[str, Requested]:
    parts = defaultdict(list)
    for entry in entries:
        for name, own in entry.clients.items():
            parts[name].append(own)
    return {name: Requested(**_added_up(parts[name])) for name in sorted(parts)}


def _detail(picture: Picture) -> EntryDetail:
    engine, [own] = picture.engine, picture.entries
    limits = [each for scope in own.scopes for each in limits_of(engine, scope)]
    closures = [each for scope in own.scopes for each in engine.ledger.controls.closures(scope)]
    return EntryDetail(
        **dict(_entry_status(own)),
        name=own.name,
        limits={each.key: each.limit for each in limits if each.scope == own.scope},
        decisions=[Decision.model_validate(each) for each in own.decisions],
        all_limits=limits,
        derived_limits=_derived_limits(own),
        budgets=picture.budgets,
        closures=[Closure.model_validate(each) for each in closures],
        requests=[Request.model_validate(each) for requests in own.requests.values() for each in requests],
        credentials=picture.credentials,
    )


def _findings(picture: Picture, endings: Rows) -> list[Finding]:
    return [
        Finding(
            code=each.code,
            scope=each.scope,
            client=next(iter(each.clients), None),
            text=each.text,
            problem=each.level != "info",
        )
        for each in explanation(picture, endings)
    ]


async def _each_entry(broker: Broker, whole: Picture, view: Callable[[Picture, Rows], T]) -> dict[str, T]:
    """`view` gets the picture of one entry, and its latest pilots to end."""
    names = list(whole.by_name)
    endings = await broker.read(
        lambda db: {name: queries.latest_endings(db, name, _LATEST_ENDINGS) for name in names}
    )
    return {name: view(each, endings[name]) async for name, each in cooperatively(whole.split())}


def _explained(picture: Picture, endings: Rows) -> ExplainedEntry:
    detail = _detail(picture)
    return ExplainedEntry(**dict(detail), entry=detail.name, findings=_findings(picture, endings))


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
