"""The facts that conditions and views are made from, read from the ledger once for each call."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Self, TypeVar

from broker.config.effective import ANY_CLIENT, Launch, SubEntry
from broker.engine import Broker
from broker.engine.commands.base import cooperatively
from broker.engine.commands.controls import limits_of
from broker.engine.commands.selection import entries_in
from broker.engine.credentials import files_of_requests
from broker.engine.engine import Engine
from broker.model import scopes
from broker.model.controls import Closure, ClosureKind, signature
from broker.model.decisions import Reason
from broker.model.health import HealthKey
from broker.model.pilots import Counts, Place, State
from broker.model.records import Pilot
from broker.model.requests import CredentialFile, CredentialKind, Notice
from broker.model.scopes import Scope
from broker.model.units import format_time
from broker.status.replies import BackendStatus, Backoff, Budget, Credential, PartStatus, SourceStatus

T = TypeVar("T")


def closure_reason(closure: Closure) -> Reason:
    text = f"{closure.scope} has a {closure.kind} from {format_time(closure.start)}, set {signature(closure)}"
    if closure.deadline is not None:
        text += f"; what still runs at {format_time(closure.deadline)} is removed"
    return Reason("downtime" if closure.kind is ClosureKind.DOWNTIME else "paused", closure.scope, text)


class EntryPicture:
    """Reads only this entry's part of the ledger. With `only`, it is as if there were no other clients."""

    def __init__(
        self, engine: Engine, name: str, own_scopes: Collection[Scope], now: float, only: set[str] | None
    ) -> None:
        ledger, plan = engine.ledger, engine.planner.plans.get(name)
        self.engine, self.name, self.now, self.only = engine, name, now, only
        self.scope = scopes.entry(name)
        self.scopes = own_scopes if only is None else ledger.scopes_at(name, sorted(only))
        self.settings = engine.config.entries.get(name)  # None once it has left the file.
        self.sub_entries = {scope.sub_entry: scope for scope in self.scopes if scope.sub_entry is not None}
        subs = self.settings.sub_entries.values() if self.settings and self.settings.enabled else ()
        self._enabled = {sub.name: sub for sub in subs if sub.enabled}
        self.requests = self._shown(ledger.demand.by_entry().get(name, {}))
        self.requested = sum(each.idle for own in self.requests.values() for each in own)
        self.clients = sorted(filter(self.shows, ledger.clients_at(name)))
        self.decisions = [each for each in engine.decisions.get(name, ()) if self.shows(each.client)]
        self.held_back = [each for each in self.decisions if each.submit < each.wanted]
        self.backed_off = list(self._backed_off())
        self.stalled = {  # Idle pilots, where none has started lately.
            HealthKey(name, sub_entry, client): idle
            for client, stalls in sorted(self._shown(plan.stalls).items() if plan else ())
            for sub_entry, idle in stalls.idle.items()
            if sub_entry not in stalls.in_downtime
        }

    def shows(self, client: str) -> bool:
        return self.only is None or client in self.only

    def allows(self, client: str) -> bool:
        return self.settings is None or self.settings.allows(client)

    def places(self) -> list[Place]:
        return [each for each in self.engine.ledger.pilots.places(self.name) if self.shows(each.client)]

    def pilots(self, state: State) -> list[Pilot]:
        return [pilot for place in self.places() for pilot in self.engine.ledger.pilots.at(place, state)]

    def counts(self, sub_entry: str | None = None) -> Counts:
        counts = self.engine.ledger.pilots.counts
        if self.only is None:
            return counts(self.scope if sub_entry is None else self.sub_entries[sub_entry])
        own = (counts(each) for each in self.places() if sub_entry in (None, each.sub_entry))
        return Counts(*map(sum, zip(*own, strict=True)))

    def last_seen(self) -> dict[str, float]:
        return self._shown(self.engine.ledger.demand.last_seen(self.name))

    def scope_of(self, sub_entry: str) -> Scope:
        """An entry's only sub-entry goes by the entry's name."""
        return self.scope if len(self.sub_entries) == 1 else scopes.sub_entry(self.name, sub_entry)

    def hosts(self, sub_entry: str) -> Sequence[str]:
        sub = self.settings.sub_entries.get(sub_entry) if self.settings else None
        runner = sub and self.engine.runners.get(sub.backends[0])
        return runner.backend.hosts(sub.options) if sub and runner else ()

    def collectors(self) -> set[str]:
        subs = self.settings.sub_entries.values() if self.settings else ()
        return {each.pilot.glidein.collector for each in self._launches(subs) if each.pilot.glidein}

    def closed(self) -> Reason | None:
        """A closure, if there is one on every way into the entry."""
        if not (self.settings and self._closures):
            return None
        found = [
            self._closure_at(Place(backend, self.name, sub.name, client))
            for sub in (self._enabled or self.settings.sub_entries).values()
            for backend in sub.backends
            for client in sorted(self.only or [ANY_CLIENT])
        ]
        return closure_reason(found[0]) if found[0] and all(found) else None

    def failing(self) -> list[str]:
        stalled = filter(self.wants_pilots, self.stalled)
        return sorted({each.sub_entry for each in self.backed_off} | {each.sub_entry for each in stalled})

    def wants_pilots(self, key: HealthKey) -> bool:
        """Only a new pilot can end a back-off or a stall. Where none is wanted, a warning would never end."""
        sub = self._enabled.get(key.sub_entry)
        if not (sub and any(each.idle for each in self.requests.get(key.client, ()))):
            return False
        return self._closure_at(Place(sub.backends[0], *key)) is None

    def credential_files(self) -> Iterator[CredentialFile]:
        """Those that the file gives to enabled sub-entries, and those that requests bring."""
        yield from (file for each in self._launches(self._enabled.values()) for file in each.credential_files)
        yield from files_of_requests((each for own in self.requests.values() for each in own), {})

    def _shown(self, by_client: Mapping[str, T]) -> dict[str, T]:
        return {client: each for client, each in by_client.items() if self.shows(client)}

    def _launches(self, subs: Iterable[SubEntry]) -> Iterator[Launch]:
        for sub in subs:
            yield from (
                sub.launches.values() if self.only is None else filter(None, map(sub.launch, self.only))
            )

    @cached_property
    def _closures(self) -> list[Closure]:
        """Those in force in any of the entry's scopes, downtimes first."""
        found = (each for scope in self.scopes for each in self.engine.ledger.controls.closures(scope))
        active = (each for each in found if each.start <= self.now)
        return sorted(active, key=lambda each: each.kind is not ClosureKind.DOWNTIME)

    def _closure_at(self, place: Place) -> Closure | None:
        return next(
            (each for each in self._closures if each.scope in self.engine.config.scopes_of(place)), None
        )

    def _backed_off(self) -> Iterator[Backoff]:
        for sub_entry in self._enabled:
            for client in self.requests:
                health = self.engine.ledger.health[key := HealthKey(self.name, sub_entry, client)]
                if health.until is not None and self.wants_pilots(key):
                    yield Backoff(**key._asdict(), until=health.until, reason=health.reason)


@dataclass
class Picture:
    """Some or all entries, and what they depend on. Other tasks run while a large picture is taken."""

    engine: Engine
    now: float
    database: PartStatus
    backends: dict[str, BackendStatus]
    sources: dict[str, SourceStatus]  # With the notices that bear on the selection.
    scopes: set[Scope] | None  # Those selected, and those of their entries. None stands for all.
    only: set[str] | None  # The clients, if nothing but clients' scopes are selected.
    entries: list[EntryPicture] = field(default_factory=list)
    credentials: list[Credential] = field(default_factory=list)
    budgets: list[Budget] = field(default_factory=list)

    @classmethod
    async def take(cls, broker: Broker, selected: list[Scope] | None = None) -> Self:
        engine, now, error = broker.engine, broker.now, broker.engine.ledger.journal.error
        database, within = PartStatus(ok=not error, error=error), set(selected) if selected else None
        only = {each.client for each in selected or () if each.client}
        of_clients = selected and all(each.client for each in selected)
        picture = cls(
            engine, now, database, backends(engine), sources(engine), within, only if of_clients else None
        )
        users: dict[CredentialFile, list[str]] = {}
        async for name, own_scopes in cooperatively((await entries_in(engine, selected)).items()):
            picture.entries.append(entry := EntryPicture(engine, name, own_scopes, now, picture.only))
            for file in dict.fromkeys(entry.credential_files()):
                users.setdefault(file, []).append(name)
            if within:
                within.update(entry.scopes)
        for name, source in picture.sources.items() if selected else ():
            source.notices = picture._bearing_on(selected or (), name, source.notices)
        async for (path, kind), names in cooperatively(users.items()):
            picture.credentials.append(_credential(engine, path, kind, names, now))
        async for scope in cooperatively(filter(picture.includes, engine.config.budgets)):
            picture.budgets += _budget(engine, scope, now)
        return picture

    def split(self) -> Iterator[tuple[str, Self]]:
        """A picture of each entry, with its name."""
        notices, credentials = defaultdict(list), defaultdict(list)
        for name, source in self.sources.items():
            for notice in source.notices:
                notices[name, notice.entry].append(notice)
        for credential in self.credentials:
            for name in credential.entries:
                credentials[name].append(credential.model_copy(update={"entries": [name]}))
        budgets = {each.scope: each for each in self.budgets}
        for entry in self.entries:
            own = replace(
                self,
                sources={},
                scopes=set(entry.scopes),
                entries=[entry],
                credentials=credentials[entry.name],
                budgets=[budgets[scope] for scope in entry.scopes if scope in budgets],
            )
            for name, source in self.sources.items():
                bearing = own._bearing_on((), name, notices[name, entry.name] + notices[name, None])
                own.sources[name] = source.model_copy(update={"notices": bearing})
            yield entry.name, own

    def includes(self, scope: Scope) -> bool:
        return self.scopes is None or scope in self.scopes

    def depends_on(self, source: str) -> bool:
        """Whether the source may hold demand for what is selected."""
        reader, state = self.engine.readers.get(source), self.engine.ledger.demand.sources.get(source)
        if self.scopes is None or state is None:
            return True
        if self.only is not None and not any(map(state.speaks_for, self.only)):
            return False
        entries = [each.settings for each in self.entries if each.settings]
        return reader is None or not entries or any(map(reader.source.may_ask_at, entries))

    def entries_of(self, scope: str, named: Sequence[str] = ()) -> Sequence[str]:
        """The entries that are named, or else those under the scope."""
        if named or not isinstance(scope, Scope):
            return named
        return [scope.entry] if scope.entry else self._under.get(scope, [])

    def shortest(self, scope: str) -> str:
        """The entry's scope, in place of that of its only sub-entry."""
        if isinstance(scope, Scope) and scope.sub_entry is not None and scope.entry in self.by_name:
            return self.by_name[scope.entry].scope_of(scope.sub_entry)
        return scope

    @cached_property
    def by_name(self) -> dict[str, EntryPicture]:
        return {each.name: each for each in self.entries}

    @cached_property
    def _under(self) -> dict[Scope, list[str]]:
        found = defaultdict(list)
        for entry in self.entries:
            for scope in (each for each in entry.scopes if each.entry is None):
                found[scope].append(entry.name)
        return found

    def _bearing_on(self, selected: Iterable[Scope], source: str, notices: list[Notice]) -> list[Notice]:
        everywhere = {each.client for each in selected if each.client and each.entry is None}
        general = bool(notices) and self.depends_on(source)

        def bears(notice: Notice) -> bool:
            if notice.client in everywhere:
                return True
            if self.only is not None and (notice.client or notice.ad) and notice.client not in self.only:
                return False
            if notice.entry or notice.ad:
                return notice.entry in self.by_name
            return general and (not notice.client or any(each.allows(notice.client) for each in self.entries))

        return list(filter(bears, notices))

    def scopes_limited_by(self, code: str) -> set[Scope]:
        """The scopes in which the last plan held back a request for this reason."""
        reasons = (decision.reason for entry in self.entries for decision in entry.decisions)
        return {reason.scope for reason in reasons if reason.code == code}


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
            found[name] = BackendStatus(ok=False, error=error)
    return found


def sources(engine: Engine) -> dict[str, SourceStatus]:
    return {
        name: SourceStatus(ok=not state.error, error=state.error, notices=list(state.reading.notices))
        for name, state in engine.ledger.demand.sources.items()
    }


def _credential(
    engine: Engine, path: Path, kind: CredentialKind, entries: list[str], now: float
) -> Credential:
    known = engine.ledger.credentials[path, kind]
    return Credential(
        file=str(path),
        kind=kind,
        expires=known.expires,
        expires_soon=known.expires_soon(now),
        problem=engine.ledger.credentials.problems.get((path, kind)),
        entries=entries,
    )


def _budget(engine: Engine, scope: Scope, now: float) -> Iterator[Budget]:
    """Yields nothing if a reload has just dropped the budget."""
    for limit in (each for each in limits_of(engine, scope) if each.key == "budget"):
        budget, currency = engine.config.budgets[scope], engine.config.pricing.currency
        use = engine.ledger.budgets.use(scope, Decimal(limit.limit or 0), now)
        yield Budget(
            **dict(limit) | {"used": round(use.spent, 3)},
            unit=currency if budget.measure == "amount" else budget.measure.replace("_", " "),
            period=budget.period,
            runs_out=None if limit.limit is None else use.runs_out,
            renews=use.renews,
        )
