"""`credentials`: what authenticates pilots at their site."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import field_validator

from broker.config.fields import FilePath, Table, Url, must_match
from broker.model.addresses import is_loopback
from broker.model.text import digest

TOKEN_FOLDER = "oauth"  # In `state_dir`.
TOKEN_SOURCES = ("scitoken_file", "oauth")  # The last layer that names one of these decides.


class Credentials(Table):
    """The files that a back end is given."""

    scitoken_file: FilePath | None = None
    proxy_file: FilePath | None = None

    @field_validator("scitoken_file", "proxy_file")
    @classmethod
    def _has_known_placeholders(cls, path: Path | None) -> Path | None:
        if unknown := re.search(r"\{(?!entry\}|sub_entry\})[\w -]*\}", str(path)):
            raise ValueError(f"unknown {unknown[0]}: use {{entry}} or {{sub_entry}}")
        return path


class OAuth(Table):
    issuer: Url
    client_id: Annotated[str, must_match(r"[!-~]([ -~]*[!-~])?", "must be ASCII, with no space around it")]
    client_secret_file: FilePath
    audience: Annotated[str, must_match(r"[!-~]+", "must be one name, with no space")] | None = None

    @field_validator("issuer")
    @classmethod
    def _is_safe_for_a_secret(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme != "https" and not is_loopback(parts.hostname or ""):
            raise ValueError('must start with "https://", as the secret is sent there')
        if parts.query or parts.fragment or "/.well-known/" in parts.path:
            raise ValueError("must be the issuer as its tokens name it, with no query or /.well-known/ part")
        return normal_issuer(url)

    @field_validator("client_id", "client_secret_file", "audience")
    @classmethod
    def _has_no_placeholder(cls, value: object) -> object:
        if found := re.search(r"\{(entry|sub_entry)\}", str(value)):
            raise ValueError(f"{found[0]} is filled in only in scitoken_file and proxy_file")
        return value


class CredentialsTable(Credentials):
    """As it is written. The loader turns `oauth` into a `scitoken_file` for each gateway."""

    oauth: OAuth | None = None


@dataclass(frozen=True, slots=True)
class OAuthClient:
    issuer: str
    client_id: str
    client_secret_file: Path


@dataclass(frozen=True, slots=True)
class Grant:
    """One token that the broker keeps fresh."""

    client: OAuthClient
    audience: str

    def file(self, state_dir: Path) -> Path:
        """Queued pilots name it, so it depends on no entry's name."""
        client, readable = self.client, re.sub(r"[^A-Za-z0-9.-]+", "_", self.audience)[:100]
        unique = digest([client.issuer, client.client_id, str(client.client_secret_file), self.audience])
        return state_dir / TOKEN_FOLDER / f"{readable}-{unique}.token"


def normal_issuer(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/')}"
