"""Logs issued and revoked tokens outside the database, so that a restore cannot revive a revoked token."""

import os
from collections.abc import Iterable
from pathlib import Path

from broker.store.database import StoreError

TOKEN_LOG = "tokens.log"


class TokenLog:
    """Tokens are named by their hashes. Every method raises StoreError."""

    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / TOKEN_LOG
        self.issued: set[str] = set()
        self.revoked: set[str] = set()
        try:
            lines = self._path.read_text(errors="replace").splitlines()
        except FileNotFoundError:
            return
        except OSError as error:
            raise StoreError(f"{self._path} cannot be read: {error.strerror}") from None
        for what, _, digest in (line.partition(" ") for line in lines if line):
            (self.issued if what == "issued" else self.revoked).add(digest)

    def issue(self, digests: Iterable[str]) -> None:
        self._append("issued", set(digests) - self.issued, self.issued)

    def revoke(self, digest: str) -> None:
        self._append("revoked", {digest}, self.revoked)

    def _append(self, what: str, digests: set[str], known: set[str]) -> None:
        if not digests:
            return
        try:
            with self._path.open("a") as file:
                # The first line break ends a line that a crash has left unfinished.
                file.write("\n" + "".join(f"{what} {digest}\n" for digest in digests))
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise StoreError(f"{self._path} cannot be written: {error.strerror}") from None
        known |= digests
