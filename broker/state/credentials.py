"""When tokens and proxies expire. Their contents go nowhere: not into an error, not into a log."""

import asyncio
import base64
import codecs
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

import structlog

from broker.model import scopes
from broker.model.requests import CredentialFile, CredentialKind
from broker.model.staging import Clutter
from broker.model.units import format_time
from broker.state.marks import Marks

log = structlog.get_logger()

LARGEST_FILE = 1024**2
_LONGEST_WARNING = 12 * 3600  # So that a night's expiry is known the evening before.
_SHORT_LIVED = 2 * 3600
_FORGET_AFTER = 3600


class CredentialError(Exception):
    pass


class Validity(NamedTuple):
    start: float
    end: float


def expiry(path: Path, kind: CredentialKind) -> float | None:
    """None for a token that names no expiry."""
    return valid.end if (valid := _validity(path, kind, *_read(path))) else None


def _read(path: Path) -> tuple[bytes, float]:
    try:
        if not path.is_file():
            raise CredentialError(f"{path} does not exist, or is not a file")
        with path.open("rb") as file:
            content, written = file.read(LARGEST_FILE + 1), os.fstat(file.fileno()).st_mtime
    except OSError as error:
        raise CredentialError(f"{path} cannot be read: {error.strerror}") from None
    if not content.strip() or len(content) > LARGEST_FILE:
        raise CredentialError(f"{path} is empty, or too large for a credential")
    return content, written


def _validity(path: Path, kind: CredentialKind, content: bytes, written: float) -> Validity | None:
    return _of_token(content, written) if kind == "scitoken" else _of_proxy(path, content)


def claims_of(token: str) -> dict[str, Any]:
    """Unverified. Empty for what is no JWT."""
    try:
        claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
    except (IndexError, ValueError, RecursionError):
        return {}
    return claims if isinstance(claims, dict) else {}


def time_claim(claims: dict[str, Any], name: str) -> float | None:
    try:
        format_time(time := float(claims[name]))
    except (KeyError, TypeError, ValueError, OverflowError, OSError):
        return None
    return time


def _of_token(content: bytes, written: float) -> Validity | None:
    lines = map(str.strip, content.decode("utf-8-sig", "replace").splitlines())
    token = next((line for line in lines if line and not line.startswith("#")), "")
    claims = claims_of(token)
    if (expires := time_claim(claims, "exp")) is None:
        return None  # Whether it is good is for the site to say.
    starts = [each for each in (claims.get("iat"), claims.get("nbf")) if isinstance(each, int | float)]
    return Validity(next((each for each in [*starts, written] if 0 < each < expires), 0), expires)


def _of_proxy(path: Path, content: bytes) -> Validity:
    from cryptography import x509  # Few sites still use proxies; the others need not load it.

    try:
        chain = x509.load_pem_x509_certificates(content)
        start = max(certificate.not_valid_before_utc for certificate in chain).timestamp()
        return Validity(start, min(certificate.not_valid_after_utc for certificate in chain).timestamp())
    except Exception:  # The library's errors have no common base.
        raise CredentialError(f"{path} holds no X.509 certificate") from None


@dataclass(frozen=True, slots=True)
class Credential:
    version: object = None  # Of the file. None after a failed read, whose cause may pass.
    expires: float | None = None
    error: str | None = None
    lifetime: float = inf
    clutter: Clutter | None = None
    # Only for a token that the broker renews, whose issuer's fault is reported once for all its files:
    lapse: str | None = None  # The problem once it has expired.
    overdue: bool = False  # Its renewal fails.

    def expires_soon(self, now: float) -> bool:
        """Whether it should have been renewed by now.

        Programs renew short-lived tokens late: a Frontend, ten minutes before the end of an hour.
        """
        if self.lapse:
            return self.overdue and self.expires is not None and self.expires > now
        ahead = self.lifetime / (10 if self.lifetime <= _SHORT_LIVED else 4)
        return self.expires is not None and 0 < self.expires - now < min(ahead, _LONGEST_WARNING)


def read_credential(path: Path, kind: CredentialKind, known: Credential) -> Credential:
    """Blocks. The file is read only if it differs from the `known` one."""
    try:
        stat = path.stat()
        version = stat.st_ino, stat.st_size, stat.st_ctime_ns
    except OSError:
        version = None
    if version and version == known.version:
        return known
    try:
        content, written = _read(path)
        valid = _validity(path, kind, content, written)
    except CredentialError as error:
        return Credential(error=str(error))
    read = Credential(version, clutter=_clutter(content) if kind == "scitoken" else None)
    return replace(read, expires=valid.end, lifetime=valid.end - valid.start) if valid else read


def _clutter(content: bytes) -> Clutter | None:
    if content.startswith(codecs.BOM_UTF8):
        return "a byte order mark"
    return "more than the token" if len(content.split()) > 1 else None


@dataclass(slots=True)
class _Watched:
    credential: Credential = field(default_factory=Credential)
    entries: set[str] = field(default_factory=set)
    needed_at: float = 0
    warned: bool = False


class Credentials:
    """What was last read from each file. It warns once for each version of a file."""

    def __init__(self, marks: Marks) -> None:
        self.problems: dict[CredentialFile, str] = {}
        self.any_problem = asyncio.Event()
        self._marks = marks
        self._watched: dict[CredentialFile, _Watched] = {}

    @property
    def watches_any(self) -> bool:
        return bool(self._watched)

    def __getitem__(self, file: CredentialFile) -> Credential:
        return self._watched.get(file, _Watched()).credential

    def record(
        self, file: CredentialFile, credential: Credential, entries: Sequence[str], now: float
    ) -> None:
        """`entries` are those whose pilots need it."""
        watched = self._watched.setdefault(file, _Watched())
        if credential != watched.credential:
            watched.credential, watched.warned = credential, False
        if entries:
            watched.entries.update(entries)
            watched.needed_at = now
        self._marks.expire_at(self._check(file, now))

    def expire(self, now: float) -> float:
        """Returns when the next one expires."""
        return min((self._check(file, now) for file in self._watched), default=inf)

    def forget(self, file: CredentialFile) -> None:
        self._watched.pop(file, None)
        self.problems.pop(file, None)

    def forget_unused(self, now: float) -> None:
        self._watched = {
            file: each for file, each in self._watched.items() if now - each.needed_at < _FORGET_AFTER
        }
        self.problems = {file: problem for file, problem in self.problems.items() if file in self._watched}

    def _check(self, file: CredentialFile, now: float) -> float:
        watched, path = self._watched[file], file[0]
        problem, expires = watched.credential.error, watched.credential.expires
        lapse = watched.credential.lapse
        if expires is not None and expires <= now:
            problem = lapse or f"{path} expired at {format_time(expires)}"
        elif expires is not None and watched.credential.expires_soon(now) and not (watched.warned or lapse):
            watched.warned = True
            log.warning("credential expires soon", file=str(path), expires=format_time(expires))
        if problem != self.problems.pop(file, None):
            for entry in watched.entries:
                self._marks.mark(scopes.entry(entry))
            if problem and not lapse:
                log.warning("credential is unusable", problem=problem)
        if problem:
            self.problems[file] = problem
            if not lapse:
                self.any_problem.set()
        return inf if problem or expires is None else expires
