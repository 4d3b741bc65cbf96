"""The base of every table in the configuration, and the types of its values."""

import re
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path
from typing import Annotated, ClassVar, Self, TypeVar
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    PlainSerializer,
    StringConstraints,
    ValidationInfo,
)
from pydantic_core.core_schema import literal_schema

from broker.model.limits import LARGEST_LIMIT, NO_LIMIT
from broker.model.scopes import NAME_PATTERN
from broker.model.units import megabytes, parse_duration, parse_size

T = TypeVar("T")


class Table(BaseModel):
    """Frozen, and strict: an unknown key or a wrong type is an error."""

    model_config = ConfigDict(
        frozen=True, strict=True, extra="forbid", hide_input_in_errors=True, allow_inf_nan=False
    )


class ClientOptions(Table):
    """A back end's `Options`, where a client may have its own value for each of `CLIENT_KEYS`."""

    CLIENT_KEYS: ClassVar[tuple[str, ...]]

    def for_client(self) -> Self:
        """Called once the client's values are in, to make them win over the entry's other options."""
        return self


class IncludedText(str):
    """A string from an included file. It keeps that file's folder, in case it is a relative path."""

    folder: Path

    @classmethod
    def of(cls, text: str, folder: Path) -> "IncludedText":
        included = cls(text)
        included.folder = folder
        return included


def must_match(pattern: str, problem: str) -> AfterValidator:
    """Validates a string. In `problem`, {!r} stands for the string."""

    def validate(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(problem.format(text))
        return text

    return AfterValidator(validate)


def one_of(choices: Iterable[str]) -> GetPydanticSchema:
    """As `Literal`, for choices that come from a table."""
    return GetPydanticSchema(lambda *_: literal_schema(list(choices)))


def _resolve_path(value: object, info: ValidationInfo) -> object:
    if not isinstance(value, str | Path):
        return value
    if value == "" or "\0" in str(value):
        raise ValueError("is not a path")
    if str(value).startswith("~"):
        raise ValueError("~ depends on who reads the file: write the whole path")
    if isinstance(value, IncludedText):
        return value.folder / str(value)
    return (info.context["folder"] if info.context else Path.cwd()) / value


def _duration(value: object) -> float:
    if (seconds := parse_duration(value)) > 3650 * 86400:
        raise ValueError("is longer than ten years")
    return seconds


def _duration_or_never(value: object) -> float | None:
    return None if str(value).lower() == "never" else _duration(value)


def _none_if_lifted(value: object) -> object:
    return None if isinstance(value, str) and value.strip().lower() in NO_LIMIT else value


def _size(value: object) -> int:
    if (size := parse_size(value)) > 1024**5:
        raise ValueError("is larger than 1024 TB; a bare number counts MB")
    return size


def _url(url: str) -> str:
    parts = urlsplit(url := url.strip())
    if "@" in parts.netloc:
        raise ValueError("must not hold a password, which would be logged")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError('must be an address such as "https://server.example.org"')
    return url


def _server_url(url: str) -> str:
    # A password with a slash in it would pass for a path.
    if set(url) & set("?#@"):
        raise ValueError("must have no query, fragment or password")
    return url.rstrip("/")


Url = Annotated[str, AfterValidator(_url)]
ServerUrl = Annotated[Url, AfterValidator(_server_url)]  # Paths are added to it.
Name = Annotated[str, StringConstraints(pattern=f"^{NAME_PATTERN}$", max_length=128)]
Count = Annotated[int, Field(ge=0, le=LARGEST_LIMIT)]
Amount = Annotated[Decimal, Field(ge=0, le=10**12, strict=False, allow_inf_nan=False)]
Duration = Annotated[float, BeforeValidator(_duration)]  # Seconds.
Period = Annotated[float, Field(gt=0), BeforeValidator(_duration)]
DurationOrNever = Annotated[float | None, BeforeValidator(_duration_or_never)]
# Bytes; printed in MB, as a bare integer is read.
Size = Annotated[int, Field(gt=0), BeforeValidator(_size), PlainSerializer(megabytes, when_used="json")]
FilePath = Annotated[Path, Field(strict=False), BeforeValidator(_resolve_path)]
Items = Annotated[tuple[T, ...], Field(strict=False)]
# TOML has no null, so a later layer lifts a limit with "none".
Liftable = Annotated[T | None, BeforeValidator(_none_if_lifted)]
Scalar = str | bool | int | float
