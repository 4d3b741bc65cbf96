"""Asks an issuer for a token: discovery, then the client-credentials grant."""

import base64
import json
import re
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote, quote_plus, urlsplit

from oauthlib.oauth2 import BackendApplicationClient, MissingTokenError, OAuth2Error
from oauthlib.oauth2.rfc6749.parameters import parse_token_response

from broker.config.credentials import OAuthClient, normal_issuer
from broker.model.addresses import is_loopback
from broker.process.http import HttpError, Reply, call
from broker.state.credentials import claims_of, time_claim
from broker.tokens.files import FileThread

# An HTCondor-CE takes a job only from a token that has all of the last three.
SCOPES = ("compute.read", "compute.create", "compute.modify", "compute.cancel")
TIMEOUT = 20.0
AT_ONCE = 8  # Requests of one client.
ASSUMED_LIFETIME = 1200.0  # For a token that states none.

_LONGEST_LIFETIME = 365 * 86400.0
_LONGEST_REPLY = 256 * 1024
_LONGEST_SECRET = 4096
_LONGEST_QUOTE = 300
_SECRET_PART = 8  # Characters. An issuer may repeat a secret cut short.
_SHORT_SECRET = 3  # Characters. So few also occur inside words, by chance.
_JWT = re.compile(r"[\w-]+\.[\w-]+\.[\w-]+", re.ASCII)
_ECHOED_TOKEN = re.compile(r"eyJ[\w.-]+", re.ASCII)  # JSON in base64 begins so.
_ABOUT_THE_CLIENT = ("invalid_client", "unauthorized_client", "unsupported_grant_type")


class TokenError(Exception):
    """The text is for an operator and holds no secret. Other audiences would fail alike."""


class AudienceError(TokenError):
    """The issuer works and knows the client, so another audience may get its token."""


@dataclass(frozen=True, slots=True)
class Token:
    text: str = field(repr=False)
    lifetime: float  # Seconds from the request. It rests on no comparison of two machines' clocks.
    clock_ahead: float = 0  # Seconds by which this machine's clock is ahead of the issuer's.


@dataclass(frozen=True, slots=True)
class _Endpoint:
    url: str
    takes_basic: bool


class Issuer:
    """As one client sees it."""

    def __init__(self, client: OAuthClient) -> None:
        self._client = client
        self._thread = FileThread()
        self._endpoint: _Endpoint | None = None

    async def token(self, audience: str, now: float) -> Token:
        """Raises TokenError. The secret is read each time, so that a new one needs no reload."""
        secret = await read_secret(self._client.client_secret_file, self._thread)
        try:
            self._endpoint = self._endpoint or await self._discover()
            return await self._request(self._endpoint, secret, audience, now)
        except AudienceError:
            raise
        except (HttpError, TokenError) as error:
            self._endpoint = None  # It may have moved.
            raise TokenError(str(error)) from None

    async def _discover(self) -> _Endpoint:
        issuer, path = self._client.issuer, "/.well-known/openid-configuration"
        reply = await call("GET", issuer + path, timeout=TIMEOUT, limit=_LONGEST_REPLY)
        if reply.status != HTTPStatus.OK:
            raise TokenError(f"it answers {path} with HTTP {reply.status}")
        try:
            document = json.loads(reply.body)
            named, url = normal_issuer(str(document["issuer"])), urlsplit(str(document["token_endpoint"]))
            methods = list(document.get("token_endpoint_auth_methods_supported") or ())
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise TokenError(f"its {path} does not name an issuer and a token_endpoint") from None
        if named != issuer:
            raise TokenError(f"its {path} names another issuer, {_quoted(named)}")
        is_local = all(is_loopback(each.hostname or "") for each in (url, urlsplit(issuer)))
        if "@" in url.netloc or url.scheme not in (("https", "http") if is_local else ("https",)):
            raise TokenError(f"its token_endpoint is no plain https address: {_quoted(url.geturl())}")
        return _Endpoint(
            url.geturl(), "client_secret_basic" in methods or "client_secret_post" not in methods
        )

    async def _request(self, endpoint: _Endpoint, secret: str, audience: str, now: float) -> Token:
        client_id = self._client.client_id
        # RFC 6749, 2.3.1: both parts are percent-encoded first.
        basic = base64.b64encode(f"{quote(client_id, safe='')}:{quote(secret, safe='')}".encode()).decode()
        headers = {"Content-Type": "application/x-www-form-urlencoded", "Accept": "application/json"}
        if endpoint.takes_basic:
            headers["Authorization"] = f"Basic {basic}"
        form = BackendApplicationClient(client_id).prepare_request_body(
            scope=list(SCOPES),
            audience=audience,
            include_client_id=not endpoint.takes_basic,
            client_secret=None if endpoint.takes_basic else secret,
        )
        reply = await call(
            "POST", endpoint.url, timeout=TIMEOUT, limit=_LONGEST_REPLY, headers=headers, data=form
        )
        secrets = secret, quote(secret, safe=""), quote_plus(secret), basic
        return _checked(_granted(reply, client_id, secrets), client_id, audience, secrets, now)


async def read_secret(path: Path, thread: FileThread) -> str:
    """Raises TokenError."""
    try:
        content = await thread.run(_start_of, path)
        secret = content.decode("utf-8-sig").strip()
    except OSError as error:
        raise TokenError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise TokenError(f"{path} is not UTF-8 text") from None
    if not (secret and secret.isprintable() and len(content) <= _LONGEST_SECRET):
        raise TokenError(f"{path} must hold the client's secret alone, on one line")
    return secret


def _start_of(path: Path) -> bytes:
    if path.exists() and not path.is_file():  # Opening a pipe would block.
        raise TokenError(f"{path} is not a file")
    with path.open("rb") as file:
        return file.read(_LONGEST_SECRET + 1)


def _granted(reply: Reply, client_id: str, secrets: tuple[str, ...]) -> dict[str, Any]:
    """Of a refusal, only OAuth's own two fields are quoted: a server's error page may hold anything."""
    said, code = "", None
    try:
        granted = dict(parse_token_response(reply.body.decode()))
        if reply.status == HTTPStatus.OK:
            return granted
    except (MissingTokenError, ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        pass
    except OAuth2Error as error:
        code = error.error
        said = ": " + _quoted(": ".join(map(str, filter(None, (code, error.description)))), secrets)
    is_general = reply.status not in (200, 400, 403) or code is None or code in _ABOUT_THE_CLIENT
    text = f"it answers {client_id} with HTTP {reply.status}{said or ' and no token'}"
    raise TokenError(text) if is_general else AudienceError(text)


def _checked(
    granted: dict[str, Any], client_id: str, audience: str, secrets: tuple[str, ...], now: float
) -> Token:
    """Refuses a token that the CE would refuse. Its signature is for the CE to check."""
    text = granted["access_token"]
    if not (isinstance(text, str) and _JWT.fullmatch(text) and (claims := claims_of(text))):
        raise TokenError(f"its token for {client_id} is not a JWT, which a CE needs")
    # The reply need not repeat scopes that it grants as asked, but either place may show that one is gone.
    stated = [_words(each["scope"]) for each in (granted, claims) if each.get("scope") is not None]
    if missing := [scope for scope in SCOPES if any(scope not in each for each in stated)]:
        text = f"its token for {client_id} lacks scopes that pilots need at a CE"
        raise AudienceError(f"{text}: allow it {' and '.join(missing)} at the issuer")
    if audience not in (named := _words(claims.get("aud", ""))):
        found = f"the audience {_quoted(' '.join(named), secrets)}" if named else "no audience"
        raise AudienceError(f"its token for {client_id} has {found} in place of the gateway's")
    issued = time_claim(claims, "iat")
    lifetime = _lifetime(granted.get("expires_in"), issued, time_claim(claims, "exp"), now)
    if lifetime <= 0:
        raise TokenError(f"its token for {client_id} has already expired")
    return Token(text, lifetime, now - issued if issued else 0)


def _lifetime(expires_in: int | str | None, issued: float | None, expires: float | None, now: float) -> float:
    stated = [] if expires_in is None else [float(min(max(int(expires_in), 0), _LONGEST_LIFETIME))]
    if expires is not None and (issued or not stated):
        stated.append(min(expires - (issued or now), _LONGEST_LIFETIME))
    return min(stated, default=ASSUMED_LIFETIME)


def _words(claim: object) -> list[str]:
    return list(map(str, claim)) if isinstance(claim, list) else str(claim).split()


def _quoted(said: str, secrets: tuple[str, ...] = ()) -> str:
    """The issuer's words as one short line, without a token or any part of a secret that it repeats."""
    said = _ECHOED_TOKEN.sub("***", said)
    letters = [each if each.isprintable() else " " for each in said[:_LONGEST_QUOTE]]
    for secret in secrets:
        size = min(_SECRET_PART, len(secret))
        for start in range(len(letters)):
            end = start + size
            in_word = said[start - 1 : start].isalpha() or said[end : end + 1].isalpha()
            if end <= len(said) and said[start:end] in secret and not (in_word and size <= _SHORT_SECRET):
                letters[start:end] = ["\0"] * size
    return '"' + " ".join(re.sub("\0+", "***", "".join(letters)).split()) + '"'
