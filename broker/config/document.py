"""The schemas of a file and of its layers: the defaults, templates, entries, sub-entries and clients."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from broker.config import tables
from broker.config.credentials import CredentialsTable
from broker.config.exports import AccountingSettings, EntryAccounting, GridName
from broker.config.feeds import DowntimeFeed
from broker.config.fields import Items, Liftable, Name, Scalar, Table
from broker.config.glideinwms import Downtime, Factory
from broker.config.tables import Budget, Limits

Raw = dict[str, Any]  # A table as TOML gives it.

_OneOrMore = Annotated[
    Items[Name],
    Field(min_length=1),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class LaunchTable(Table):
    pilot: tables.PilotSettings = tables.PilotSettings()
    credentials: CredentialsTable = CredentialsTable()


class EntryClientTable(LaunchTable):
    limits: Limits = Limits()


class ClientTable(EntryClientTable):
    weight: Annotated[float, Field(ge=1e-6, le=1e6)] = 1
    account: str | None = None
    vo: GridName | None = None
    budget: Liftable[Budget] = None


class GroupTable(Table):
    limits: Limits = Limits()
    budget: Liftable[Budget] = None


class SubEntryTable(LaunchTable):
    """A sub-entry may also hold a table named after a type of back end, such as `slurm`."""

    backend: _OneOrMore | None = None
    enabled: bool = True
    limits: Limits = Limits()
    groups: Items[Name] = ()
    cluster: str | None = None
    accounting: EntryAccounting = EntryAccounting()


class TemplateTable(SubEntryTable, tables.Upkeep):
    """A template, or `[defaults]`."""

    selection: Literal["depth-fill", "glideinwms"] = "depth-fill"
    client_limits: Limits = Limits()
    allowed_clients: Items[Name] | None = None
    attributes: dict[str, Scalar] = Field(default_factory=dict)
    gpu_properties: dict[str, Scalar] = Field(default_factory=dict)
    priority: Annotated[int, Field(ge=-(10**6), le=10**6)] = 0
    budget: Liftable[Budget] = None
    drain_ahead: bool = False
    sub_entries: dict[Name, Any] = Field(default_factory=dict)
    clients: dict[Name, Any] = Field(default_factory=dict)


class EntryTable(TemplateTable):
    use: Items[Name] = ()
    former_names: Items[Name] = ()


class Document(Table):
    """The top level of one file. Layers, and tables whose keys depend on a `type`, are checked later."""

    broker: tables.BrokerSettings | None = None
    api: tables.ApiSettings = tables.ApiSettings()
    pricing: tables.Pricing = tables.Pricing()
    export: tables.ExportSettings | None = None
    accounting: AccountingSettings = AccountingSettings()
    defaults: Raw = Field(default_factory=dict)
    templates: dict[Name, Raw] = Field(default_factory=dict)
    backends: dict[Name, Raw] = Field(default_factory=dict)
    entries: dict[Name, Raw] = Field(default_factory=dict)
    clients: dict[Name, Raw] = Field(default_factory=dict)
    groups: dict[Name, Raw] = Field(default_factory=dict)
    demand: Items[Raw] = ()
    downtimes: Items[Downtime] = ()
    downtime_feeds: Items[DowntimeFeed] = ()
    glideinwms: Factory | None = None
