"""Requests: how many pilots a client wants kept at an entry."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum, StrEnum, auto
from pathlib import Path
from typing import Literal

from broker.model.orders import Order
from broker.model.slots import Learnt
from broker.model.work import Work

REST = "rest"  # The `source` of requests that are put over the API.

CredentialKind = Literal["scitoken", "proxy"]
CredentialFile = tuple[Path, CredentialKind]


def credential_files(scitoken: Path | None, proxy: Path | None) -> list[CredentialFile]:
    files: list[tuple[Path | None, CredentialKind]] = [(scitoken, "scitoken"), (proxy, "proxy")]
    return [(path, kind) for path, kind in files if path]


class Removal(IntEnum):
    """Which pilots beyond a request may be removed. Each level includes the one before."""

    NONE = 0
    UNSENT = 1  # Idle, and not yet forwarded to a site.
    IDLE = 2
    RUNNING = 3  # Only where an operator has allowed it.


class Supply(StrEnum):
    """What a request can give to a pilot that needs it to enter its site or to join a pool."""

    SCITOKEN = auto()
    PROXY = auto()
    COLLECTOR = auto()
    IDTOKEN = auto()  # Or another credential that goes along to the node.


@dataclass(frozen=True, slots=True)
class Request:
    """Keep `idle` pilots of `client` queued at `entry`, and at most `total` alive."""

    source: str
    key: str  # Unique within the source.
    client: str
    entry: str
    idle: int
    total: int | None = None
    expires: float | None = None
    removal: Removal = Removal.IDLE
    margin: int = 0  # Pilots beyond the request that are left alone.
    # Set only by a source that follows jobs: seconds for which idle pilots beyond the request are kept.
    grace: float | None = None
    # A request that brings its own credentials or parameters has a tag, which its pilots carry.
    tag: str = ""
    scitoken_file: Path | None = None
    proxy_file: Path | None = None
    parameters: Mapping[str, str] = field(default_factory=dict)
    supplies: frozenset[Supply] = frozenset()  # What those credentials and parameters amount to.

    @property
    def follows_jobs(self) -> bool:
        """Its source sees the jobs, and itself slows those whose pilots get no payload."""
        return self.grace is not None

    @property
    def credential_files(self) -> list[CredentialFile]:
        return credential_files(self.scitoken_file, self.proxy_file)

    def borrowing_from(self, lender: "Request") -> "Request":
        """With the lender's credentials and parameters, but still with pilots of its own."""
        return replace(
            self,
            scitoken_file=lender.scitoken_file,
            proxy_file=lender.proxy_file,
            parameters=lender.parameters,
            supplies=lender.supplies,
        )


def lender_among(requests: Iterable[Request]) -> Request | None:
    """Of the requests that bring credentials and parameters, the one that asks for most pilots."""
    lenders = (each for each in requests if each.tag and each.parameters)
    return min(lenders, key=lambda each: (-each.idle, -(each.total or 0), each.key), default=None)


def added_up(requests: Sequence[Request]) -> tuple[int, int | None]:
    """The `idle` and `total` of one client at one entry."""
    if len(requests) == 1:
        return requests[0].idle, requests[0].total
    totals = [request.total for request in requests if request.total is not None]
    total = sum(totals) if requests and len(totals) == len(requests) else None
    return sum(request.idle for request in requests), total


@dataclass(frozen=True, slots=True)
class Notice:
    """Demand that became no request, and why: jobs that fit no entry, a rejected ad.

    One with neither an entry nor an ad bears on every entry at which its source may ask.
    """

    text: str
    client: str | None = None
    entry: str | None = None
    ad: str | None = None  # The name of the rejected ad.


@dataclass(frozen=True, slots=True)
class Reading:
    """All that a source wants now. It replaces the last reading."""

    requests: Sequence[Request]
    notices: Sequence[Notice] = ()
    joined: frozenset[tuple[str, str]] = frozenset()  # Batch and job id of pilots that are in their pool.
    partial: bool = False  # Part of the demand could not be read, so no pilot counts as excess.
    # By back end and job id: what the client's live pilots report in their pool, and what to tell them.
    work: Mapping[tuple[str, str], Work] = field(default_factory=dict)
    orders: Mapping[tuple[str, str], Order] = field(default_factory=dict)
    needed: frozenset[tuple[str, str]] = frozenset()  # Pilots whose free room its waiting jobs would take.
    learnt: Mapping[tuple[str, str], Learnt] = field(default_factory=dict)  # By entry and client.
