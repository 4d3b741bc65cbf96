"""Authenticates the sender of an ad, before anything else in the ad is decrypted."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from broker.config.fields import Scalar
from broker.config.glideinwms import Factory
from broker.glideinwms.frontend.files import folder_of
from broker.glideinwms.frontend.keys import Key, SessionKey

Ad = Mapping[str, Scalar]

ENCRYPTED = "GlideinEncParam"
MAX_AD_BYTES = 1024**2
_MAX_SESSIONS = 10_000
_CLIENT_NAME = re.compile(r"[\w.@-]{1,128}", re.ASCII)


class Rejected(ValueError):
    """Why an ad cannot be used. The message contains no secret."""


def text(ad: Ad, name: str) -> str:
    if not isinstance(value := ad.get(name), str):
        raise Rejected(f"it has no {name}")
    return value


@dataclass(frozen=True, slots=True)
class Sender:
    """An authenticated Frontend, and the ad that it sent."""

    ad: Ad
    session: SessionKey
    factory: Factory
    frontend: str  # Its security name.
    client_name: str  # FRONTEND.GROUP

    def secret(self, name: str) -> bytes:
        """A decrypted parameter; empty if the ad lacks it."""
        return _decrypt(self.ad, ENCRYPTED + name, self.session) if ENCRYPTED + name in self.ad else b""

    def word(self, name: str) -> str:
        return self.secret(name).decode(errors="replace")

    def client(self, security_class: str) -> str:
        """Of Frontends with one identity, the factory tags pilots with the name of the first."""
        frontends = self.factory.frontends
        identity = frontends[self.frontend].identity
        first = next(name for name, each in frontends.items() if each.identity == identity)
        return f"{first}:{security_class}"

    def folder(self, security_class: str) -> Path:
        """Where the factory keeps the class's credentials, and where its queued pilots look for them."""
        user = self.factory.frontends[self.frontend].classes.get(security_class)
        if user is None:
            raise Rejected(f"{security_class[:80]!r} is not among the classes of Frontend {self.frontend}")
        return folder_of(self.factory, user)


class Authenticator:
    def __init__(self) -> None:
        # By encrypted identity, which is constant for one session key. Saves an RSA operation for each ad.
        self._sessions: dict[tuple[str, str, str], SessionKey] = {}

    def authenticate(self, ad: Ad, factory: Factory, keys: Iterable[Key]) -> Sender:
        """Raises Rejected."""
        identity = text(ad, "AuthenticatedIdentity")  # The collector sets it, whatever the sender wrote.
        if all(each.identity != identity for each in factory.frontends.values()):
            raise Rejected(f"it came from {identity[:80]!r}, which is the identity of no Frontend")
        if sum(len(name) + len(str(value)) for name, value in ad.items()) > MAX_AD_BYTES:
            raise Rejected(f"it is larger than {MAX_AD_BYTES // 1024**2} MB")
        session = self._session(ad, identity, keys)
        name = _decrypt(ad, ENCRYPTED + "SecurityName", session).decode(errors="replace")
        if name not in factory.frontends or factory.frontends[name].identity != identity:
            raise Rejected(f"it came from {identity}, which is not the identity of a Frontend {name[:80]!r}")
        if not _CLIENT_NAME.fullmatch(client_name := text(ad, "ClientName")):
            raise Rejected("its ClientName must be letters, digits and ._-@")
        return Sender(ad, session, factory, name, client_name)

    def _session(self, ad: Ad, identity: str, keys: Iterable[Key]) -> SessionKey:
        key = next((key for key in keys if key.id == ad.get("ReqPubKeyID")), None)
        if key is None:
            raise Rejected("it is encrypted for another key; a Frontend takes the new one in its next cycle")
        known = key.id, identity, text(ad, "ReqEncIdentity")
        if known not in self._sessions:
            try:
                session = key.session(text(ad, "ReqEncKeyCode"))
            except ValueError:
                raise Rejected("its ReqEncKeyCode cannot be decrypted") from None
            if _decrypt(ad, "ReqEncIdentity", session) != identity.encode():
                raise Rejected(f"it came from {identity}, but was written for another identity")
            if len(self._sessions) >= _MAX_SESSIONS:
                self._sessions.clear()
            self._sessions[known] = session
        return self._sessions[known]


def _decrypt(ad: Ad, name: str, session: SessionKey) -> bytes:
    hexadecimal = text(ad, name)
    try:
        return session.decrypt(hexadecimal)
    except ValueError:
        raise Rejected(f"its {name[:80]!r} cannot be decrypted") from None
