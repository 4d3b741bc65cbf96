"""`Broker`, the one interface for commands. Those for reloading, tokens and the audit are defined here."""

from typing import Any, Protocol, Self

from pydantic import Field, model_validator

from broker.config.effective import Config
from broker.config.fields import Name
from broker.engine.commands import tokens
from broker.engine.commands.closures import ClosureCommands
from broker.engine.commands.errors import BadConfiguration, Conflict, Unavailable, needing_store, unknown
from broker.engine.commands.export import is_in_file
from broker.engine.commands.limits import LimitCommands
from broker.engine.commands.models import (
    Body,
    DryRun,
    Explained,
    Flag,
    Lifetime,
    Override,
    Page,
    Reply,
    Text,
    Time,
)
from broker.engine.commands.pilots import PilotCommands
from broker.engine.commands.requests import RequestCommands
from broker.engine.commands.tokens import Caller, Role, Tokens, stored_tokens, without_secrets
from broker.engine.engine import Engine, ReloadError
from broker.model import controls, records
from broker.store import queries


class Reloader(Protocol):
    async def __call__(self, *, dry_run: bool, force: bool) -> tuple[Config, dict[str, list[str]]]: ...


class Reload(Explained):
    force: bool = Field(False, description="Reload even if a file has been emptied or has gone.")


class Reloaded(Reply):
    """`changes` is by scope or table. The `masked` overrides hide a limit that the file has changed."""

    dry_run: bool
    changes: dict[str, list[str]]
    masked: list[Override]


class Identity(Reply):
    name: str
    role: Role | None
    client: str | None


class Token(Identity):
    created: Time
    created_by: str
    expires: Time | None


class SecretToken(Token):
    secret: str = Field(description="Shown only this once.")


class TokenList(Reply):
    tokens: list[Token]


class NewToken(Body):
    name: Name
    role: Role
    client: Name | None = Field(None, description="The client that a token of the role client speaks for.")
    ttl: Lifetime | None = None

    @model_validator(mode="after")
    def _client_matches_role(self) -> Self:
        if (self.role is Role.CLIENT) != (self.client is not None):
            raise ValueError("a token of the role client names its client, and no other token does")
        return self


class AuditFilter(Page):
    who: Text | None = None
    target: Text | None = Field(None, description="Part of the scope or path.")
    within: Lifetime | None = Field(None, description="No longer ago than this.")
    refused: Flag = Field(False, description="Only refused attempts.")


class AuditRecord(Reply):
    id: int
    at: Time
    who: str
    action: str
    target: str
    detail: dict[str, Any]
    allowed: bool


class Audit(Reply):
    records: list[AuditRecord]
    next: int | None = Field(description="The `before` of the next page.")


class Broker(RequestCommands, LimitCommands, ClosureCommands, PilotCommands):
    """Lives as long as its engine. Commands raise CommandError; a change is stored when they return.

    The API's routes call these methods directly, and their docstrings are in the OpenAPI document.
    """

    def __init__(self, engine: Engine, reloader: Reloader, stored: dict[str, tokens.Token]) -> None:
        super().__init__(engine)
        self._reloader = reloader
        self._tokens = Tokens(self._ledger.journal, engine.config.broker.state_dir, stored, self.is_shadow)

    @classmethod
    async def open(cls, engine: Engine, reloader: Reloader) -> Self:
        """Raises StoreError."""
        return cls(engine, reloader, await engine.ledger.journal.store.read(stored_tokens))

    def close(self) -> None:
        self._audit.sum_up()

    @property
    def is_shadow(self) -> bool:
        """A standby's engine does not act either, but a standby may become the leader."""
        return self.engine.shadow and not self.engine.standby

    def check_ready(self) -> None:
        if waiting := sum(not runner.tried for runner in self.engine.runners.values()):
            raise Unavailable(f"back ends that have not been listed yet: {waiting}")

    def check_may_change(self) -> None:
        if self.engine.standby:
            raise Conflict(f"this daemon is a standby; the leader is {self.engine.leader or 'not known'}")
        if self.engine.shadow:
            raise Conflict("this daemon is a shadow, which changes nothing")

    def authenticate(self, secret: str) -> Caller:
        return self._tokens.find(secret, self.now) or tokens.ANONYMOUS

    async def record_refusal(self, caller: Caller, action: str, path: str, error: str, peer: object) -> None:
        detail = {"error": _short(error), "from": peer}
        record = records.AuditRecord(self.now, caller.name, action, _short(path), detail, allowed=False)
        self._audit.add(record, limited=True)
        await self._try_to_store()

    async def reload(self, caller: Caller, mode: DryRun, how: Reload) -> Reloaded:
        """Read the configuration again. If it is refused (422), the old one stays."""
        old = self.engine.config
        try:
            new, changes = await self._reloader(dry_run=mode.dry_run, force=how.force)
        except ReloadError as error:
            raise BadConfiguration(str(error)) from None
        overrides = [each for each in self._ledger.controls if isinstance(each, controls.Override)]
        changed = (each for each in overrides if _in_file(old, each) != _in_file(new, each))
        masked = [Override.model_validate(each) for each in changed if not is_in_file(new, each)]
        if not mode.dry_run:
            self._record(caller, "reload", "", {"changes": changes, **dict(how)})
            await self._store()
        return Reloaded(dry_run=mode.dry_run, changes=changes, masked=masked)

    async def whoami(self, caller: Caller) -> Identity:
        """Whose token this is. Without a valid token, the role is null."""
        return Identity.model_validate(caller)

    async def list_tokens(self) -> TokenList:
        """The tokens, without their secrets."""
        return TokenList(tokens=[_shown(token) for _, token in sorted(self._tokens.by_name.items())])

    async def create_token(self, caller: Caller, new: NewToken) -> SecretToken:
        """Make a token. Only its hash is stored."""
        if new.name in self._tokens.by_name:
            raise Conflict(f"there is a token {new.name} already: revoke it first, or take another name")
        owner, now = Caller(new.name, new.role, new.client), self.now
        with needing_store():
            secret = self._tokens.create(owner, caller.name, now, new.ttl and now + new.ttl)
            token = _shown(self._tokens.by_name[new.name])
            detail = token.model_dump(mode="json", include={"role", "client", "expires"})
            try:
                await self._record_first(caller, "create token", {new.name: detail})
            except Unavailable:
                if new.name in self._tokens.by_name:  # Nobody would learn its secret.
                    self._tokens.revoke(new.name)
                raise
        return SecretToken(**dict(token), secret=secret)

    async def revoke_token(self, caller: Caller, token: str) -> Token:
        """Revoke a token at once. Revoking `admin` writes a new admin token to its file."""
        if token not in self._tokens.by_name:
            raise unknown("token", token, self._tokens.by_name)
        revoked = _shown(self._tokens.by_name[token])
        with needing_store():
            self._tokens.revoke(token)
        self._record(caller, "revoke token", token, {})
        await self._store()
        return revoked

    async def audit(self, query: AuditFilter) -> Audit:
        """Changes and refused attempts, the newest first."""
        filters = query.model_dump(exclude={"limit", "within"})
        since = query.within and self.now - query.within
        rows = await self.read(lambda db: queries.audit(db, query.limit + 1, since=since, **filters))
        return Audit(records=[AuditRecord(**row) for row in rows[: query.limit]], next=query.following(rows))


def _short(text: str) -> str:
    return without_secrets(text)[:300].encode(errors="replace").decode()


def _in_file(config: Config, override: controls.Override) -> object:
    if override.key == "budget":
        return config.budgets.get(override.scope)
    table = config.limits_of(override.scope)
    if table and override.every:
        return table.recurring.get((override.every, override.key), "not set")
    return getattr(table, override.key, None)


def _shown(token: tokens.Token) -> Token:
    caller = dict(Identity.model_validate(token.caller))
    return Token(**caller, created=token.created, created_by=token.created_by, expires=token.expires)
