"""Tokens and roles. Only hashes are stored; the admin token's file is the one copy of its secret."""

import hashlib
import os
import re
import secrets
import tempfile
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from sqlalchemy import Connection

from broker.state.journal import Journal
from broker.store import notes, queries
from broker.store.database import StoreError
from broker.store.token_log import TokenLog

ADMIN = "admin"
ADMIN_TOKEN_FILE = "admin.token"


class Role(StrEnum):
    READER = "reader"
    CLIENT = "client"
    OPERATOR = "operator"
    ADMIN = "admin"


_INCLUDES = {
    Role.READER: {Role.READER},
    Role.CLIENT: {Role.CLIENT},
    Role.OPERATOR: {Role.READER, Role.CLIENT, Role.OPERATOR},
    Role.ADMIN: set(Role),
}


@dataclass(frozen=True, slots=True)
class Caller:
    name: str
    role: Role | None = None
    client: str | None = None  # The one client that a client token speaks for.

    def has(self, role: Role) -> bool:
        return self.role is not None and role in _INCLUDES[self.role]


ANONYMOUS = Caller("(no token)")  # No token can have this name.


@dataclass(frozen=True, slots=True)
class Token:
    caller: Caller
    digest: str
    created: float
    created_by: str
    expires: float | None = None


def _digest(secret: str) -> str:
    """A secret has 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _new_secret() -> str:
    return "pb_" + secrets.token_urlsafe(32)


def without_secrets(text: str) -> str:
    """People paste a token's secret where its name belongs."""
    return re.sub(r"pb_[\w-]{43}", "(a token)", text)


def stored_tokens(connection: Connection) -> dict[str, Token]:
    stored = queries.notes(connection, "token")
    return {name: notes.parse("token", name, Token, value) for name, value in stored.items()}


class Tokens:
    """Methods raise StoreError if a file of the state directory cannot be used."""

    def __init__(self, journal: Journal, state_dir: Path, stored: dict[str, Token], read_only: bool) -> None:
        self._journal = journal
        self._admin_file = state_dir / ADMIN_TOKEN_FILE
        self._log = TokenLog(state_dir)
        self.by_name = stored
        # An older database may have been put back by hand, or by pg_restore.
        for name in [name for name, token in self.by_name.items() if token.digest in self._log.revoked]:
            del self.by_name[name]
            journal.note("token", name, None)
        self._load_admin(read_only)
        if not read_only:  # The database may have tokens that another daemon issued.
            self._log.issue(token.digest for name, token in self.by_name.items() if name != ADMIN)

    def find(self, secret: str, now: float) -> Caller | None:
        digest = _digest(secret)
        for token in self.by_name.values():
            if secrets.compare_digest(token.digest, digest) and (
                token.expires is None or now < token.expires
            ):
                return token.caller
        return None

    def create(self, caller: Caller, by: str, now: float, expires: float | None) -> str:
        secret = _new_secret()
        self._log.issue([_digest(secret)])
        token = self.by_name[caller.name] = Token(caller, _digest(secret), now, by, expires)
        self._journal.note("token", caller.name, token)
        return secret

    def revoke(self, name: str) -> None:
        """The admin token is replaced, so that nobody is locked out."""
        if name == ADMIN:
            self._write_admin()
            self._load_admin(read_only=False)
        else:
            self._journal.note("token", name, None)
            self._log.revoke(self.by_name.pop(name).digest)

    def _load_admin(self, read_only: bool) -> None:
        """Writes the file if it is missing or empty, unless `read_only`."""
        path = self._admin_file
        try:
            secret = path.read_text(errors="replace").strip() if path.exists() else ""
            if not secret and not read_only:
                secret = self._write_admin()
            if secret:
                admin = Caller(ADMIN, Role.ADMIN)
                self.by_name[ADMIN] = Token(admin, _digest(secret), path.stat().st_mtime, "the daemon")
        except OSError as error:
            if not read_only:
                raise StoreError(f"{path} cannot be read: {error.strerror}") from None

    def _write_admin(self) -> str:
        secret = _new_secret()
        try:
            # The temporary file has mode 0600 from its first moment.
            with tempfile.NamedTemporaryFile("w", dir=self._admin_file.parent, delete=False) as file:
                file.write(secret + "\n")
                file.flush()
                os.fsync(file.fileno())
            Path(file.name).replace(self._admin_file)
        except OSError as error:
            raise StoreError(f"{self._admin_file} cannot be written: {error.strerror}") from None
        return secret
