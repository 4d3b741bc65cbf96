"""The tables that let the broker replace a GlideinWMS Factory."""

import re
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from broker.config.fields import Duration, FilePath, Items, Name, Table, must_match
from broker.model.controls import IN_FILE, Closure, ClosureKind
from broker.model.recurrence import Recurrence
from broker.model.scopes import Scope

# Safe without quotes among a pilot's arguments.
Word = Annotated[str, must_match(r"[\w.,:;/@%+=~$-]+", "{!r} must be one word, without quotes or brackets")]
Flag = Literal["slot", "job", "expression", "parameter", "unpublished"]


class Frontend(Table):
    identity: str  # As the collector authenticates it.
    classes: dict[Name, Name]  # Security class to user name.


class Factory(Table):
    """`[glideinwms]`. The factory's name is `broker.name`."""

    instance: Name = "gfactory_instance"
    work_dir: FilePath = Path("/var/lib/gwms-factory/work-dir")
    stage_dir: FilePath = Path("/var/lib/gwms-factory/web-area/stage")
    stage_url: Word = "http://localhost/factory/stage"
    credentials_dir: FilePath = Path("/var/lib/gwms-factory/client-proxies")
    collector: str | None = None
    frontends: dict[Name, Frontend] = Field(default_factory=dict)


class StagedFile(Table):
    """One of an entry's own files, which the pilot downloads."""

    path: FilePath
    name: str | None = None
    kind: Literal["regular", "exec", "wrapper", "untar"] = "regular"
    period: Duration = 0.0
    prefix: Word = "GLIDEIN_PS_"
    untar_dir: Word | None = None
    only_if: Word = "TRUE"  # Or the attribute that switches the download on.
    path_attribute: Word = "FALSE"  # Or the attribute that is set to its path on the node.

    @model_validator(mode="after")
    def _has_a_plain_name(self) -> Self:
        name = self.path.name if self.name is None else self.name
        if not re.fullmatch(r"\w[\w.+-]*", name, re.ASCII):
            raise ValueError(f"{name!r} is not a plain file name: use letters, digits and ._+-")
        return self


class Startup(Table):
    """`pilot.glideinwms`: the factory's glidein_startup.sh, which runs unless another pilot is named."""

    auth_method: Word = "grid_proxy"
    trust_domain: Word = "grid"
    work_dir: Word = "."
    verbosity: Literal["std", "fast", "nodebug", "check"] = "std"
    slots_layout: Literal["fixed", "partitionable"] = "fixed"
    proxy_url: Word | None = None
    require_voms: bool = False
    flags: dict[str, Items[Flag]] = Field(default_factory=dict)  # By the name of one of `attributes`.
    files: Items[StagedFile] = ()


class Downtime(Table):
    """One `[[downtimes]]`."""

    scope: str
    start: datetime | None = None
    until: datetime | None = None
    every: Recurrence | None = None
    drain_ahead: bool = False
    reason: str = ""

    @model_validator(mode="after")
    def _is_a_period_in_a_scope(self) -> Self:
        Scope.parse(self.scope)
        if not (self.start or self.every):
            raise ValueError("start is missing: give it, or every for a downtime that recurs")
        if any(time and time.tzinfo is None for time in (self.start, self.until)):
            raise ValueError("a time needs its offset, as in 2030-03-01T08:00:00Z")
        if self.start and self.until and self.until < self.start:
            raise ValueError("until is before start")
        return self

    @property
    def closure(self) -> Closure:
        until = self.until.timestamp() if self.until else None
        scope, start = Scope.parse(self.scope), self.start.timestamp() if self.start else 0
        return Closure(
            scope,
            ClosureKind.DOWNTIME,
            IN_FILE,
            start,
            until,
            self.reason,
            self.drain_ahead,
            every=self.every,
        )
