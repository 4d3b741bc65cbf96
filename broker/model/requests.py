"""Requests: how many pilots a client wants kept at an entry."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path


class Removal(IntEnum):
    """Which pilots beyond a request may be removed. Each level includes the one before."""

    NONE = 0
    UNSENT = 1  # Idle, and not yet forwarded to a site.
    IDLE = 2
    RUNNING = 3  # Only where an operator has allowed it.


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
    # A request that brings its own credentials or parameters has a tag, which its pilots carry.
    tag: str = ""
    scitoken_file: Path | None = None
    proxy_file: Path | None = None
    parameters: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Notice:
    """Demand that became no request, and why: jobs that fit no entry, a rejected ad."""

    text: str
    client: str | None = None
    entry: str | None = None


@dataclass(frozen=True, slots=True)
class Reading:
    """All that a source wants now. It replaces the last reading."""

    requests: Sequence[Request]
    notices: Sequence[Notice] = ()
    joined: frozenset[tuple[str, str]] = frozenset()  # Batch and job id of pilots that are in their pool.
    partial: bool = False  # Part of the demand could not be read, so no pilot counts as excess.
