"""What a route is. Its handler's signature gives validation, the reply's shape and the OpenAPI document."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from typing import Any, Protocol, TypeVar, get_type_hints

from pydantic import BaseModel
from sqlalchemy import Connection

from broker.config.effective import Config
from broker.engine.engine import Engine
from broker.model.records import AuditRecord
from broker.state.ledger import Ledger
from broker.store.database import StoreError
from broker.web.access import Caller, Role, Tokens
from broker.web.audit import LimitedAudit

API = "/api/v1"

# How long a call waits for the database to be written.
_READ_PATIENCE = 1
_WRITE_PATIENCE = 12  # A lock fails sooner. This outlasts a long plan, but not the dashboard's patience.

T = TypeVar("T")


class Reload(Protocol):
    async def __call__(self, *, dry_run: bool, force: bool) -> tuple[Config, dict[str, list[str]]]: ...


def pattern_of(parameter: str) -> str:
    """What may stand for a {parameter} in a path."""
    return "[0-9]{1,18}" if parameter == "pilot" else "[A-Za-z0-9][A-Za-z0-9._@:+-]{0,127}"


class Problem(Exception):
    """Answered as an RFC 9457 document. The text is a sentence for an operator."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = detail


def unknown(what: str, name: str, known: Iterable[str]) -> Problem:
    nearest = get_close_matches(name[:300], list(known), n=1, cutoff=0.75)
    return Problem(404, f"there is no {what} {name}" + (f"; did you mean {nearest[0]}?" if nearest else ""))


@dataclass(frozen=True, slots=True)
class Services:
    """What lives as long as an engine."""

    engine: Engine
    reload: Reload
    tokens: Tokens
    audit: LimitedAudit


@dataclass(frozen=True, slots=True)
class Call:
    """One call that has been let in."""

    services: Services
    caller: Caller
    path: Mapping[str, str]  # The values of the route's {parameters}.
    now: float
    url_path: str = ""

    @property
    def engine(self) -> Engine:
        return self.services.engine

    @property
    def ledger(self) -> Ledger:
        return self.services.engine.ledger

    @property
    def may_read_logs(self) -> bool:
        return self.caller.has(Role.READER)

    def audit(self, action: str, target: str, detail: Mapping[str, object]) -> None:
        record = AuditRecord(self.now, self.caller.name, action, target, dict(detail))
        if self.caller.has(Role.OPERATOR):
            self.ledger.journal.changes.audit.append(record)
        else:
            self.services.audit.add(record)

    async def catch_up(self) -> None:
        """Write what is pending, unless the database fails or is slow."""
        if not self.ledger.journal.error:
            with suppress(StoreError, TimeoutError):
                await asyncio.wait_for(self.ledger.journal.flush(), _READ_PATIENCE)

    async def read(self, work: Callable[[Connection], T]) -> T:
        """The database as the ledger stands now; or, while it cannot be written, as it last stood."""
        await self.catch_up()
        return await self.ledger.journal.store.read(work)

    async def commit(self) -> None:
        """Have the engine act on a change at once, and store it."""
        self.engine.hurry()
        await self.store()

    async def store(self) -> None:
        if failure := await self._failure_to_store():
            raise Problem(
                503, f"the change acts, but is not yet stored, so a restart would lose it: {failure}"
            )

    async def store_first(self, action: str) -> None:
        """For what must not be done unless its record is stored."""
        if failure := await self._failure_to_store():
            text = f"nothing was done, because it could not be stored: {failure}"
            # The first record will still be written, once the database is back.
            record = AuditRecord(
                self.now, self.caller.name, action, self.url_path, {"error": text}, allowed=False
            )
            self.ledger.journal.changes.audit.append(record)
            raise Problem(503, text)

    async def _failure_to_store(self) -> str | None:
        try:
            await asyncio.wait_for(self.ledger.journal.flush(), _WRITE_PATIENCE)
        except StoreError as error:
            return str(error)
        except TimeoutError:
            return self.ledger.journal.error or f"the database has not answered in {_WRITE_PATIENCE} s"
        return None


@dataclass(frozen=True)
class Route:
    """The handler takes `call`, and may take models named `query` and `body`.

    It returns a model, sent as JSON, or an aiohttp response. Only routes under API are in OpenAPI.
    """

    method: str
    path: str
    role: Role | None  # The least that it needs; None lets anyone in.
    handler: Callable[..., Awaitable[Any]]
    private: bool = False  # A read that may show a secret.

    @property
    def needs_token_locally(self) -> bool:
        """On a loopback address reads are open, but for the private ones."""
        return self.role is not None and (self.method != "GET" or self.private)

    @cached_property
    def models(self) -> dict[str, type[BaseModel]]:
        """By "query", "body" and "return"."""
        hints = get_type_hints(self.handler).items()
        return {name: hint for name, hint in hints if isinstance(hint, type) and issubclass(hint, BaseModel)}
