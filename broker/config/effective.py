"""The configuration after defaults, templates and includes have been applied."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Literal

from broker.config.credentials import Credentials, Grant
from broker.config.document import Raw
from broker.config.errors import Problem
from broker.config.exports import AccountingSettings, EntryAccounting
from broker.config.feeds import DowntimeFeed
from broker.config.fields import Scalar, Table
from broker.config.glideinwms import Factory
from broker.config.tables import (
    ApiSettings,
    BackendSettings,
    BrokerSettings,
    Budget,
    ExportSettings,
    Limits,
    PilotSettings,
    Pricing,
    SourceSettings,
    Upkeep,
)
from broker.model import scopes
from broker.model.controls import Closure
from broker.model.pilots import Place
from broker.model.recurrence import Recurrence
from broker.model.requests import CredentialFile, credential_files
from broker.model.scopes import Scope

ANY_CLIENT = "*"
NO_LIMITS = Limits()


@dataclass(frozen=True, slots=True)
class Launch:
    """What one client's pilot at one sub-entry is, with every layer applied."""

    pilot: PilotSettings
    credentials: Credentials = field(default_factory=Credentials)
    oauth: Grant | None = None  # If set, the broker itself writes `credentials.scitoken_file`.

    @property
    def credential_files(self) -> list[CredentialFile]:
        pool_token = self.pilot.glidein.token_file if self.pilot.glidein else None
        own = credential_files(self.credentials.scitoken_file, self.credentials.proxy_file)
        return own + credential_files(pool_token, None)


@dataclass(frozen=True, slots=True)
class SubEntry:
    name: str
    backends: tuple[str, ...]  # Several, all of one type, act as one pool.
    options: Table  # The table named after that type.
    # By client; ANY_CLIENT stands for those that add nothing. A client with no pilot to run is absent.
    launches: Mapping[str, Launch]
    enabled: bool = True
    limits: Limits = NO_LIMITS
    groups: tuple[str, ...] = ()  # With the entry's.
    cluster: str | None = None  # For prices; None means the back end's name.
    accounting: EntryAccounting | None = None
    options_by_client: Mapping[str, Table] = field(default_factory=dict)  # Of those that have their own.

    def options_for(self, client: str) -> Table:
        return self.options_by_client.get(client, self.options)

    def launch(self, client: str) -> Launch | None:
        return self.launches.get(client) or self.launches.get(ANY_CLIENT)


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    limits: Limits
    sub_entries: Mapping[str, SubEntry]
    enabled: bool = True
    selection: Literal["depth-fill", "glideinwms"] = "depth-fill"
    client_limits: Limits = NO_LIMITS
    limits_by_client: Mapping[str, Limits] = field(default_factory=dict)  # Laid over `client_limits`.
    allowed_clients: tuple[str, ...] | None = None
    former_names: tuple[str, ...] = ()
    attributes: Mapping[str, Scalar] = field(default_factory=dict)
    gpu_properties: Mapping[str, Scalar] = field(default_factory=dict)
    priority: int = 0  # Pool demand uses the highest first.
    budget: Budget | None = None
    upkeep: Upkeep = field(default_factory=Upkeep)
    drain_ahead: bool = False  # Of the downtimes that feeds announce.

    def allows(self, client: str) -> bool:
        return self.allowed_clients is None or client in self.allowed_clients


@dataclass(frozen=True, slots=True)
class Client:
    limits: Limits = NO_LIMITS
    weight: float = 1
    account: str | None = None
    budget: Budget | None = None
    vo: str | None = None


@dataclass(frozen=True, slots=True)
class Group:
    limits: Limits = NO_LIMITS
    budget: Budget | None = None


_UNDECLARED = Client()
_NO_LAUNCH = Launch(PilotSettings())


@dataclass(frozen=True)
class Config:
    path: Path
    broker: BrokerSettings
    api: ApiSettings = field(default_factory=ApiSettings)
    backends: Mapping[str, BackendSettings] = field(default_factory=dict)
    entries: Mapping[str, Entry] = field(default_factory=dict)
    clients: Mapping[str, Client] = field(default_factory=dict)
    groups: Mapping[str, Group] = field(default_factory=dict)
    demand: tuple[SourceSettings, ...] = ()
    pricing: Pricing = field(default_factory=Pricing)
    export: ExportSettings | None = None
    accounting: AccountingSettings = field(default_factory=AccountingSettings)
    glideinwms: Factory | None = None
    downtimes: tuple[Closure, ...] = ()
    downtime_feeds: tuple[DowntimeFeed, ...] = ()
    upkeep: Upkeep = field(default_factory=Upkeep)  # From `[defaults]`, for pilots of deleted entries.
    secret_files: frozenset[Path] = field(default=frozenset(), compare=False)  # Of OAuth clients.
    # The files that define something, each with the `include` that names it. The main file has "".
    files: Mapping[Path, str] = field(default_factory=dict, compare=False)
    # As they were read, so that an export can restore one that it is written over.
    overlays: Mapping[Path, Raw] = field(default_factory=dict, compare=False, repr=False)
    warnings: tuple[Problem, ...] = field(default=(), compare=False)  # What overlays set in vain.

    @cached_property
    def has_credentials(self) -> bool:
        subs = (sub for entry in self.entries.values() for sub in entry.sub_entries.values())
        return any(launch.credential_files for sub in subs for launch in sub.launches.values())

    def client(self, name: str) -> Client:
        return self.clients.get(name, _UNDECLARED)

    def sub_entry(self, place: Place) -> SubEntry | None:
        entry = self.entries.get(place.entry)
        return entry.sub_entries.get(place.sub_entry) if entry else None

    def launch(self, place: Place) -> Launch:
        """An empty one where the file has no pilot for the place."""
        sub_entry = self.sub_entry(place)
        return (sub_entry and sub_entry.launch(place.client)) or _NO_LAUNCH

    def upkeep_of(self, entry: str) -> Upkeep:
        return self.entries[entry].upkeep if entry in self.entries else self.upkeep

    @cached_property
    def renames(self) -> dict[str, str]:
        """Each former name, with the entry that now has its pilots."""
        return {old: entry.name for entry in self.entries.values() for old in entry.former_names}

    def renamed(self, place: Place) -> Place:
        return place._replace(entry=self.renames[place.entry]) if place.entry in self.renames else place

    def scopes_of(self, place: Place) -> tuple[Scope, ...]:
        """Every scope that a pilot at this place counts in, the narrowest first."""
        if place not in self._scopes:
            self._scopes[place] = self._find_scopes(place)
        return self._scopes[place]

    @cached_property
    def _scopes(self) -> dict[Place, tuple[Scope, ...]]:
        return {}

    def _find_scopes(self, place: Place) -> tuple[Scope, ...]:
        sub_entry = self.sub_entry(place)
        if sub_entry:
            groups = sub_entry.groups
        elif entry := self.entries.get(place.entry):
            # Its sub-entry has left the file, so any of the entry's groups may hold it.
            groups = tuple({group: None for sub in entry.sub_entries.values() for group in sub.groups})
        else:
            groups = ()
        return (
            scopes.entry_client(place.entry, place.client),
            scopes.sub_entry(place.entry, place.sub_entry),
            scopes.entry(place.entry),
            *map(scopes.group, groups),
            scopes.client(place.client),
            scopes.backend(place.backend),
        )

    def includes(self, scope: Scope, backend: str) -> bool:
        """Whether the file can send pilots of the scope through the back end."""
        if scope.client is not None:
            any_client = Scope.of(**scope.names | {"client": ANY_CLIENT})
            return not self._scopes_by_backend[backend].isdisjoint((scope, any_client))
        return scope in self._scopes_by_backend[backend]

    @cached_property
    def _scopes_by_backend(self) -> dict[str, set[Scope]]:
        found: dict[str, set[Scope]] = {name: set() for name in self.backends}
        for entry in self.entries.values():
            for sub in entry.sub_entries.values():
                for backend, client in product(sub.backends, entry.allowed_clients or [ANY_CLIENT]):
                    found[backend].update(self._find_scopes(Place(backend, entry.name, sub.name, client)))
        return found

    def limits_of(self, scope: Scope) -> Limits | None:
        """The file's limits for a scope; None if the file has no such scope."""
        if scope.entry is not None:
            entry = self.entries.get(scope.entry)
            if entry and scope.sub_entry is not None:
                sub_entry = entry.sub_entries.get(scope.sub_entry)
                return sub_entry.limits if sub_entry else None
            if entry and scope.client is not None:
                return entry.limits_by_client.get(scope.client, entry.client_limits)
            return entry.limits if entry else None
        if scope.client is not None:
            return self.client(scope.client).limits
        table = self.groups.get(scope.group or "") or self.backends.get(scope.backend or "")
        return table.limits if table else None

    @property
    def recurrences(self) -> set[Recurrence]:
        """The windows of all recurring limits."""
        tables = [
            each.limits for kind in (self.backends, self.clients, self.groups) for each in kind.values()
        ]
        for entry in self.entries.values():
            tables += [entry.limits, entry.client_limits, *entry.limits_by_client.values()]
            tables += [sub.limits for sub in entry.sub_entries.values()]
        return {every for table in tables for every, _ in table.recurring}

    @cached_property
    def budgets(self) -> dict[Scope, Budget]:
        """By scope."""
        found = {
            **{scopes.entry(name): entry.budget for name, entry in self.entries.items()},
            **{scopes.client(name): client.budget for name, client in self.clients.items()},
            **{scopes.group(name): group.budget for name, group in self.groups.items()},
        }
        return {scope: budget for scope, budget in found.items() if budget}
