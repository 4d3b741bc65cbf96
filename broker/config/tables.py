"""The schemas of the tables that are used as written, with their defaults."""

import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    SecretStr,
    create_model,
    field_validator,
    model_validator,
)

from broker.config.credentials import Credentials as Credentials  # Back ends import it from here.
from broker.config.fields import (
    Amount,
    Count,
    Duration,
    DurationOrNever,
    FilePath,
    Items,
    Liftable,
    Name,
    Period,
    Scalar,
    ServerUrl,
    Size,
    Table,
    must_match,
    one_of,
)
from broker.config.glideinwms import Startup
from broker.model.addresses import is_loopback
from broker.model.limits import LIMITS
from broker.model.recurrence import Recurrence


class BrokerSettings(Table):
    name: Name
    state_dir: FilePath = Path("/var/lib/pilot-broker")
    interval: Period = 30.0
    include: Items[str] = ()
    overlay: Items[str] = ()
    retention: Period = 90 * 86400.0
    database: Annotated[SecretStr, Field(strict=False)] | None = None

    @field_validator("database")
    @classmethod
    def _is_postgresql(cls, url: SecretStr | None) -> SecretStr | None:
        if url and not url.get_secret_value().startswith(("postgresql://", "postgres://")):
            raise ValueError('must start with "postgresql://"; leave it out for SQLite in state_dir')
        return url


class ApiSettings(Table):
    listen: str = "127.0.0.1:8618"
    tls_cert_file: FilePath | None = None
    tls_key_file: FilePath | None = None

    @field_validator("listen")
    @classmethod
    def _is_an_address(cls, listen: str) -> str:
        match = re.fullmatch(r"(?:[A-Za-z0-9][\w.-]*|\[[0-9A-Fa-f:.]+\]):(\d{1,5})", listen, re.ASCII)
        if not match or int(match[1]) > 65535:
            raise ValueError('is not an address and a port: write "127.0.0.1:8618" or "[::1]:8618"')
        return listen

    @model_validator(mode="after")
    def _is_private_or_encrypted(self) -> Self:
        if (self.tls_cert_file is None) != (self.tls_key_file is None):
            raise ValueError("give tls_cert_file and tls_key_file together")
        if not self.loopback and self.tls_cert_file is None:
            raise ValueError(
                "listen is not a loopback address, so TLS is required: give tls_cert_file and tls_key_file"
            )
        return self

    @property
    def host(self) -> str:
        return self.listen.rpartition(":")[0].strip("[]")

    @property
    def port(self) -> int:
        return int(self.listen.rpartition(":")[2])

    @property
    def loopback(self) -> bool:
        return is_loopback(self.host)


def with_limit_fields(base: type[BaseModel], value: object) -> Any:
    """A base class with one optional field for each row of the table of limits."""
    fields: dict[str, Any] = {
        kind.key: (value, Field(None, description=kind.summary)) for kind in LIMITS.values()
    }
    return create_model("LimitFields", __base__=base, **fields)


def _checked_window(text: str) -> str:
    """It stays as written: layers may spell one window in two ways, and must still merge key by key."""
    Recurrence.parse(text)
    return text


_Window = Annotated[str, AfterValidator(_checked_window)]
_LimitKey = Annotated[str, one_of(LIMITS)]


class Limits(with_limit_fields(Table, Liftable[Count])):  # type: ignore[misc]
    """None means no limit; 0 blocks."""

    every: dict[_Window, dict[_LimitKey, Liftable[Count]]] | None = None

    @property
    def recurring(self) -> dict[tuple[Recurrence, str], int | None]:
        """By window and key."""
        windows = self.every.items() if self.every else ()
        return {(Recurrence.parse(text), key): each for text, own in windows for key, each in own.items()}

    def ever_sets(self, key: str) -> bool:
        tables = [dict(self), *(self.every or {}).values()]
        return any(table.get(key) is not None for table in tables)


class Budget(Table):
    amount: Amount | None = None
    core_hours: Amount | None = None
    gpu_hours: Amount | None = None
    period: Literal["day", "week", "month", "total"]

    @model_validator(mode="after")
    def _has_one_measure(self) -> Self:
        if [self.amount, self.core_hours, self.gpu_hours].count(None) != 2:
            raise ValueError("give exactly one of amount, core_hours and gpu_hours")
        return self

    @property
    def measure(self) -> str:
        return next(key for key in ("amount", "core_hours", "gpu_hours") if getattr(self, key) is not None)

    @property
    def limit(self) -> Decimal:
        limit: Decimal = getattr(self, self.measure)
        return limit


class Pricing(Table):
    currency: str = "CHF"
    default_tier: str = "U0"
    accounts: dict[str, str] = Field(default_factory=dict)  # Account to tier.
    tiers: dict[str, dict[str, Amount]] = Field(default_factory=dict)  # Tier, cluster, price.


class Glidein(Table):
    collector: str
    token_file: FilePath
    idle_timeout: Period = 1200.0
    setup: Items[str] = ()
    validate_scripts: Items[FilePath] = Field((), alias="validate")
    settings: dict[str, Scalar] = Field(default_factory=dict)
    tarball: str | None = None  # A URL, or a path on the node. Without it, the node's own HTCondor runs.
    tarball_sha256: str | None = None

    @model_validator(mode="after")
    def _can_be_sent(self) -> Self:
        if not re.fullmatch(r"[\w.:,?&=\[\]<>+ -]+", self.collector, re.ASCII):
            raise ValueError('collector is not an address: write "host" or "host:port"')
        if (self.tarball is None) != (self.tarball_sha256 is None):
            raise ValueError("give tarball and tarball_sha256 together")
        if self.tarball is not None and not self.tarball.startswith(("/", "http://", "https://")):
            raise ValueError("tarball is an http or https URL, or an absolute path on the node")
        if self.tarball_sha256 is not None and not re.fullmatch("[0-9a-fA-F]{64}", self.tarball_sha256):
            raise ValueError("tarball_sha256 is 64 hexadecimal digits, as sha256sum prints them")
        names = [path.name for path in (self.token_file, *self.validate_scripts)]
        if len(set(names)) < len(names):
            raise ValueError("token_file and the validate scripts go to one folder: their names must differ")
        for name, value in self.settings.items():
            if not re.fullmatch(r"[A-Za-z_][\w.]*", name, re.ASCII):
                raise ValueError(f"settings: {name!r} is not the name of an HTCondor setting")
            if re.search(r"[\0\r\n]|\\\s*$", str(value)):
                raise ValueError(f"settings: {name} must be one line that does not end in a backslash")
        return self


class PilotSettings(Table):
    """What runs, and its shape. `cpus`, `memory` and `disk` are the whole pilot's."""

    executable: FilePath | None = None
    arguments: Items[str] = ()
    glidein: Glidein | None = None
    glideinwms: Startup | None = None  # Used only if neither `executable` nor `glidein` is set.
    cpus: Annotated[Count, Field(gt=0)] = 1
    gpus: Count = 0
    memory: Size | None = None
    disk: Size | None = None
    walltime: Period | None = None
    whole_node: bool = False
    request: bool = True
    billing: Amount | None = None

    @property
    def cores_unknown(self) -> bool:
        return self.whole_node and "cpus" not in self.model_fields_set

    @property
    def payload(self) -> str:
        """The key that says what runs; empty if no layer has one."""
        return next((key for key in ("executable", "glidein", "glideinwms") if getattr(self, key)), "")


class BackoffSettings(Table):
    first: Period = 10.0
    ceiling: Period = 1800.0
    proven_after: Period = 60.0  # A probe that has run this long reopens its sub-entry.


class HeldSettings(Table):
    releases: Count = 3
    release_after: Duration = 300.0
    remove_after: DurationOrNever = 3600.0


class Upkeep(Table):
    """When an entry's pilots are released, removed or backed off."""

    excess_grace: DurationOrNever = 300.0
    stall_after: DurationOrNever = 1800.0
    idle_lifetime: DurationOrNever = None
    remove_at_site: bool = False  # A grid pilot that shows as idle at its site may be running.
    held: HeldSettings = HeldSettings()
    backoff: BackoffSettings = BackoffSettings()


class BackendSettings(Table):
    """`[backends.X]`. Each type of back end adds its own keys in a subclass."""

    type: str
    timeout: Period = 60.0
    settle: Duration = 5.0
    shared_account: bool = False  # Accepts that one client's pilots can read another's secrets.
    limits: Limits = Limits()


class SourceSettings(Table):
    """One `[[demand]]`. Each type of source adds its own keys in a subclass."""

    type: str


_INDEX = must_match(r"[a-z0-9][a-z0-9._-]*", "must be lower-case letters, digits and ._-, with no sign first")


class ExportSettings(Table):
    url: ServerUrl
    index: Annotated[str, _INDEX] = "pilots"
    username: str | None = None
    password_file: FilePath | None = None
    ca_file: FilePath | None = None
    interval: Period = 10.0

    @model_validator(mode="after")
    def _has_whole_login(self) -> Self:
        if (self.username is None) != (self.password_file is None):
            raise ValueError("give both username and password_file, or neither")
        return self

    @property
    def destination(self) -> str:
        """Names the export's cursor, so a new destination is sent the whole history."""
        return f"{self.url}/{self.index}"
