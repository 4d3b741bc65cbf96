"""When tokens and proxies expire. Their contents go nowhere: not into an error, not into a log."""

import base64
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import structlog

from broker.config.effective import Launch
from broker.model.units import format_time

log = structlog.get_logger()

Kind = Literal["scitoken", "proxy"]
LARGEST_FILE = 1024**2
WARN_AHEAD = 12 * 3600  # So that a night's expiry is known the evening before.
_LOOK_EVERY = 0.5
_FORGET_AFTER = 3600


class CredentialError(Exception):
    pass


def expiry(path: Path, kind: Kind) -> float | None:
    """None for a token that names no expiry."""
    try:
        if not path.is_file():
            raise CredentialError(f"{path} does not exist, or is not a file")
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise CredentialError(f"{path} cannot be read: {error.strerror}") from None
    if not content.strip() or len(content) > LARGEST_FILE:
        raise CredentialError(f"{path} is empty, or too large for a credential")
    return _token_expiry(content) if kind == "scitoken" else _proxy_expiry(path, content)


def _token_expiry(content: bytes) -> float | None:
    lines = map(str.strip, content.decode("utf-8-sig", "replace").splitlines())
    token = next((line for line in lines if line and not line.startswith("#")), "")
    try:
        claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
        expires = float(claims["exp"])
        format_time(expires)
    except (IndexError, KeyError, TypeError, ValueError, OverflowError, OSError, RecursionError):
        return None  # Whether it is good is for the site to say.
    return expires


def _proxy_expiry(path: Path, content: bytes) -> float:
    from cryptography import x509  # Few sites still use proxies; the others need not load it.

    try:
        chain = x509.load_pem_x509_certificates(content)
    except ValueError:
        raise CredentialError(f"{path} holds no X.509 certificate") from None
    return min(certificate.not_valid_after_utc for certificate in chain).timestamp()


def files_of(launch: Launch) -> list[tuple[Path, Kind]]:
    glidein = launch.pilot.glidein
    files: list[tuple[Path | None, Kind]] = [
        (launch.credentials.scitoken_file, "scitoken"),
        (launch.credentials.proxy_file, "proxy"),
        (glidein.token_file if glidein else None, "scitoken"),
    ]
    return [(path, kind) for path, kind in files if path]


@dataclass(slots=True)
class Credential:
    version: object = None
    looked: float = 0
    read: bool = False
    expires: float | None = None
    problem: str | None = None
    warned: bool = False


class CredentialWatch:
    """Reads a file afresh when it changes, and warns once for each version of it."""

    def __init__(self) -> None:
        self._known: dict[tuple[Path, Kind], Credential] = {}

    def look(self, path: Path, kind: Kind, now: float) -> Credential:
        known = self._known.get((path, kind)) or Credential()
        if abs(now - known.looked) < _LOOK_EVERY:
            return known
        try:
            stat = path.stat()
            version: object = (stat.st_ino, stat.st_size, stat.st_ctime_ns)
        except OSError as error:
            version = error.errno
        if version != known.version:
            known = self._known[path, kind] = Credential(version)
        problem = None
        if not known.read:  # A read can fail for a cause that passes, such as a lack of descriptors.
            try:
                known.expires, known.read = expiry(path, kind), True
            except CredentialError as error:
                problem = str(error)
        if known.expires is not None and known.expires <= now:
            problem = f"{path} expired at {format_time(known.expires)}"
        elif known.expires is not None and known.expires - now < WARN_AHEAD and not known.warned:
            known.warned = True
            log.warning("credential expires soon", file=str(path), expires=format_time(known.expires))
        if problem and problem != known.problem:
            log.warning("credential is unusable", problem=problem)
        known.looked, known.problem = now, problem
        return known

    def problem(self, files: list[tuple[Path, Kind]], now: float) -> str | None:
        problems = [self.look(path, kind, now).problem for path, kind in files]
        return next(filter(None, problems), None)

    def forget_unused(self, now: float) -> None:
        self._known = {key: known for key, known in self._known.items() if now - known.looked < _FORGET_AFTER}
