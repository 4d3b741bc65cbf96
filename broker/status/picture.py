"""The facts that conditions and views are made from, read from the ledger once for each call."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Self

from broker.engine import Broker, Reply
from broker.engine.commands.base import cooperatively
from broker.engine.commands.controls import limits_of
from broker.engine.commands.models import Limit, Time
from broker.engine.commands.selection import entries_in
from broker.engine.credentials import files_of_entries, files_of_requests
from broker.engine.engine import Engine
from broker.model import scopes
from broker.model.health import HealthKey
from broker.model.pilots import Place
from broker.model.requests import CredentialFile, CredentialKind, Notice
from broker.model.scopes import Scope
from broker.state.credentials import WARN_AHEAD


class PartStatus(Reply):
    ok: bool
    error: str | None


class BackendStatus(PartStatus):
    cycles: int = 0
    cycle_seconds: float | None = None
    listed_at: Time | None = None


class SourceStatus(PartStatus):
    notices: list[Notice]


class Credential(Reply):
    file: str
    kind: CredentialKind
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


class Budget(Limit):
    """`used` includes what live pilots have reserved. `runs_out` assumes the pace so far."""

    unit: str
    period: str
    runs_out: Time | None
    renews: Time | None


class EntryPicture:
    """Reads only this entry's part of the ledger."""

    def __init__(self, engine: Engine, name: str, own_scopes: Collection[Scope], now: float) -> None:
        ledger, plan = engine.ledger, engine.planner.plans.get(name)
        self.engine, self.name, self.now = engine, name, now
        self.scope, self.scopes = scopes.entry(name), own_scopes
        self.settings = engine.config.entries.get(name)  # None once it has left the file.
        self.sub_entries = {scope.sub_entry: scope for scope in own_scopes if scope.sub_entry is not None}
        subs = self.settings.sub_entries.values() if self.settings and self.settings.enabled else ()
        self._enabled = {sub.name: sub for sub in subs if sub.enabled}
        self.requests = dict(ledger.demand.by_entry().get(name, {}))  # By client.
        self.requested = sum(each.idle for own in self.requests.values() for each in own)
        self.clients = sorted(ledger.clients_at(name))
        self.decisions = engine.decisions.get(name, ())
        self.backed_off = list(self._backed_off())
        self.stalled = {  # Idle pilots, where none has started lately.
            HealthKey(name, sub_entry, client): idle
            for client, stalls in sorted(plan.stalls.items() if plan else ())
            for sub_entry, idle in stalls.idle.items()
        }

    def wants_pilots(self, key: HealthKey) -> bool:
        """Only a new pilot can end a back-off or a stall. Where none is wanted, a warning would never end."""
        sub = self._enabled.get(key.sub_entry)
        if not (sub and any(each.idle for each in self.requests.get(key.client, ()))):
            return False
        within = self.engine.config.scopes_of(Place(sub.backends[0], *key))
        closures = (each for scope in within for each in self.engine.ledger.controls.closures(scope))
        return all(each.start > self.now for each in closures)

    def credential_files(self) -> Iterator[CredentialFile]:
        """Those that the file gives to enabled sub-entries, and those that requests bring."""
        yield from files_of_entries([self.settings] if self.settings else [])
        yield from files_of_requests((each for own in self.requests.values() for each in own), {})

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
    sources: dict[str, SourceStatus]
    scopes: set[Scope] | None  # Those selected, and those of their entries. None stands for all.
    entries: list[EntryPicture] = field(default_factory=list)
    credentials: list[Credential] = field(default_factory=list)
    budgets: list[Budget] = field(default_factory=list)

    @classmethod
    async def take(cls, broker: Broker, selected: list[Scope] | None = None) -> Self:
        engine, now, error = broker.engine, broker.now, broker.engine.ledger.journal.error
        database, within = PartStatus(ok=not error, error=error), set(selected) if selected else None
        picture = cls(engine, now, database, backends(engine), sources(engine), within)
        users: dict[CredentialFile, list[str]] = {}
        async for name, own_scopes in cooperatively((await entries_in(engine, selected)).items()):
            picture.entries.append(entry := EntryPicture(engine, name, own_scopes, now))
            for file in dict.fromkeys(entry.credential_files()):
                users.setdefault(file, []).append(name)
            if within:
                within.update(own_scopes)
        async for (path, kind), names in cooperatively(users.items()):
            picture.credentials.append(_credential(engine, path, kind, names, now))
        async for scope in cooperatively(filter(picture.includes, engine.config.budgets)):
            picture.budgets += _budget(engine, scope, now)
        return picture

    def includes(self, scope: Scope) -> bool:
        return self.scopes is None or scope in self.scopes

    def entries_under(self, scope: str) -> list[str]:
        if not isinstance(scope, Scope):
            return []
        return [scope.entry] if scope.entry else [each.name for each in self.entries if scope in each.scopes]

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
    soon = known.expires is not None and 0 < known.expires - now < WARN_AHEAD
    return Credential(
        file=str(path),
        kind=kind,
        expires=known.expires,
        expires_soon=soon,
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
