"""The base classes of commands' arguments and replies, and the models that several commands share."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Annotated, Any

from pydantic import (
    AwareDatetime,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    WithJsonSchema,
)

from broker.config.fields import Period, one_of
from broker.model.controls import ClosureKind
from broker.model.limits import OVERRIDE_KEYS

_LONGEST_DURATION = 40


class Query(BaseModel):
    """Arguments given as text. An unknown key is an error, so a misspelt filter cannot select everything."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Body(BaseModel):
    """Arguments given as JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)


class Reply(BaseModel):
    model_config = ConfigDict(from_attributes=True, json_schema_serialization_defaults_required=True)


@lru_cache  # Requests that were put together expire together.
def rfc3339(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _number(value: object) -> object:
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    return value


def _brief(value: object) -> object:
    if len(str(value)) > _LONGEST_DURATION:
        raise ValueError("it is too long to be a duration")
    return value


Time = Annotated[float, PlainSerializer(rfc3339), WithJsonSchema({"type": "string", "format": "date-time"})]
Number = Annotated[Decimal | int, PlainSerializer(_number), WithJsonSchema({"type": "number"})]
Lifetime = Annotated[
    Period,
    BeforeValidator(_brief),
    WithJsonSchema({"type": "string", "maxLength": _LONGEST_DURATION, "examples": ["20m", "2h", "1d"]}),
]
Text = Annotated[str, Field(max_length=500)]
Flag = Annotated[bool, BeforeValidator(lambda value: value == "" or value)]  # `?dry_run` alone is true.
RowId = Annotated[int, Field(ge=0, lt=2**63)]
LimitKey = Annotated[str, one_of(OVERRIDE_KEYS)]
Moment = Annotated[
    AwareDatetime, Field(gt=datetime(2000, 1, 1, tzinfo=UTC), lt=datetime(2200, 1, 1, tzinfo=UTC))
]


class DryRun(Query):
    dry_run: Flag = Field(False, description="Change nothing; only say what would happen.")


class Page(Query):
    limit: int = Field(100, ge=1, le=1000)
    before: RowId | None = Field(None, description="The `next` of the previous page.")

    def following(self, rows: Sequence[Mapping[str, Any]]) -> int | None:
        """Where the next page begins. Ask the database for one row more than `limit`."""
        return rows[self.limit - 1]["id"] if len(rows) > self.limit else None


class Explained(Body):
    reason: Text = ""


class Override(Reply):
    """A `value` of null lifts the limit."""

    scope: str
    key: str
    value: Number | None
    who: str
    at: Time
    until: Time | None
    reason: str
    every: str | None


class Closure(Reply):
    """If it recurs, `start` and `until` are those of its present or next occurrence."""

    scope: str
    kind: ClosureKind
    who: str
    start: Time
    until: Time | None
    reason: str
    drain_ahead: bool
    remove_running: bool
    retire: bool
    deadline: Time | None
    every: str | None
    series_until: Time | None = Field(description="When it stops recurring.")
    active: bool = Field(description="It closes the scope now.")


class NextLimit(Reply):
    at: Time
    limit: Number | None
    origin: str


class RecurringLimit(Reply):
    every: str
    value: Number | None
    who: str
    until: Time | None
    reason: str


class Limit(Reply):
    """A limit in force, and where it comes from. `limit` is null if an override has lifted it."""

    scope: str
    key: str
    limit: Number | None
    used: Number | None
    origin: str
    in_file: Number | None = None
    override: Override | None = None
    recurring: list[RecurringLimit] = Field(default=[], description="Also outside their windows.")
    next: NextLimit | None = Field(None, description="What time alone will next make of it.")


class Request(Reply):
    source: str
    client: str
    entry: str
    idle: int
    total: int | None
    expires: Time | None
