"""The schemas of grid accounting: where records go, and what they say of an entry and a client."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, ClassVar, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from broker.config.fields import FilePath, Period, ServerUrl, Table, must_match
from broker.config.tables import ExportSettings

if TYPE_CHECKING:
    from broker.config.effective import Config, Entry


def _is_not_null(name: str) -> str:
    if name.lower() in ("none", "null"):
        raise ValueError(f"APEL takes {name!r} for no value")
    return name


GridName = Annotated[
    str,
    must_match(r"\w[\w.-]{0,99}", "{!r} is not a name of up to 100 letters, digits and ._-"),
    AfterValidator(_is_not_null),
]


class ApelSettings(Table):
    destination: ClassVar[str] = "apel"  # Names the cursor, so another directory gets nothing twice.

    directory: FilePath
    interval: Period = 60.0


class AuditorSettings(Table):
    destination: ClassVar[str] = "auditor"

    url: ServerUrl
    ca_file: FilePath | None = None
    cert_file: FilePath | None = None
    key_file: FilePath | None = None
    interval: Period = 10.0

    @model_validator(mode="after")
    def _has_whole_certificate(self) -> Self:
        if (self.cert_file is None) != (self.key_file is None):
            raise ValueError("give cert_file and key_file together")
        if (self.cert_file or self.ca_file) and urlsplit(self.url).scheme != "https":
            raise ValueError("certificates need an https url")
        return self


class AccountingSettings(Table):
    """`[accounting]`."""

    apel: ApelSettings | None = None
    auditor: AuditorSettings | None = None

    @property
    def destinations(self) -> list[ApelSettings | AuditorSettings]:
        return [each for each in (self.apel, self.auditor) if each]


DestinationSettings = ApelSettings | AuditorSettings | ExportSettings


def destinations(config: "Config") -> list[DestinationSettings]:
    """Those of grid accounting, and `[export]`."""
    return [*config.accounting.destinations, *filter(None, [config.export])]


class EntryAccounting(Table):
    """`accounting` of an entry or sub-entry."""

    enabled: bool = True
    site: GridName | None = None
    hepscore23: Annotated[float, Field(ge=0.001, le=1000)] | None = None  # Of one core.


def with_default(written: dict[str, object], options: Table) -> dict[str, object]:
    """A CE reports its own jobs, so a record of ours would count them twice."""
    return {"enabled": False} | written if getattr(options, "behind_ce", False) else written


def gaps(entry: "Entry") -> Iterator[tuple[tuple[str, ...], str]]:
    """What the entry must still say before its pilots can be accounted, by key."""
    for name, sub_entry in entry.sub_entries.items():
        own = sub_entry.accounting or EntryAccounting()
        if not own.enabled:
            continue
        where = () if list(entry.sub_entries) == ["default"] else ("sub_entries", name)
        for key, what in (("site", "the site's name"), ("hepscore23", "the score of one core")):
            if getattr(own, key) is None:
                text = f"is missing: give {what}, or set accounting.enabled = false"
                yield (*where, "accounting", key), text
        if any(launch.pilot.cores_unknown for launch in sub_entry.launches.values()):
            yield where, "takes whole nodes, which would be accounted as one core: set pilot.cpus"
