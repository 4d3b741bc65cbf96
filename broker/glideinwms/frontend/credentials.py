"""Extracts a request's credentials (protocols 3.10 and 3.11), and names their files as the factory does."""

import base64
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from broker.config.needs import auth_clauses
from broker.glideinwms.frontend import pickles
from broker.glideinwms.frontend.files import FILE_NAME
from broker.glideinwms.frontend.senders import ENCRYPTED, Rejected, Sender, text
from broker.model.requests import Supply

# By class: the factory's word for the type, and the ending of the file's name.
_KINDS = {
    "SciToken": ("scitoken", "scitoken"),
    "IdToken": ("idtoken", "idtoken"),
    "Token": ("token", "jwt"),
    "X509Cert": ("x509_cert", "pem"),
    "TextCredential": ("text", "txt"),
}


@dataclass(slots=True, repr=False)
class Credentials:
    id: str = ""
    scitoken: Path | None = None
    proxy: Path | None = None
    project_id: str = ""
    payload: list[Path] = field(default_factory=list)  # Sent with the pilot.
    contents: dict[Path, bytes] = field(default_factory=dict)
    supplies: frozenset[Supply] = frozenset()

    def add(self, folder: Path, name: str, content: bytes) -> Path:
        self.contents[path := _path(folder, name)] = content
        return path


def proxies_of(sender: Sender) -> dict[Path, bytes]:
    """The proxies in a 3.10 Frontend's global ad, to which its requests refer by name."""
    prefix, found = f"{ENCRYPTED}SecurityClass", {}
    for key in (name.removeprefix(prefix) for name in sender.ad if name.startswith(prefix)):
        folder = sender.folder(sender.word(f"SecurityClass{key}"))
        found[_path(folder, f"{sender.client_name}_{key}")] = sender.secret(key)
    return found


def credentials_of(
    sender: Sender, entry: str, auth_method: str, proxies: Mapping[Path, bytes]
) -> Credentials:
    """Raises Rejected for credentials that are malformed or do not satisfy `auth_method`."""
    folder = sender.folder(sender.word("SecurityClass"))
    if f"{ENCRYPTED}AuthSet" in sender.ad:
        found = _from_pickles(sender, folder)
    else:
        found = _from_parameters(sender, folder, entry, auth_method, proxies)
    token_suffices = found.scitoken and sender.ad.get("GlideinParamCONTINUE_IF_NO_PROXY") == "True"
    has = {
        "scitoken": found.scitoken,
        "grid_proxy": found.proxy or token_suffices,
        "x509_cert": found.proxy,
        "project_id": found.project_id,
        "voms_attr": True,
        "any": True,
    }
    for choices in auth_clauses(auth_method):
        if not any(map(has.get, choices)):
            raise Rejected(f"it brings no {' or '.join(choices)}, which the entry's auth_method needs")
    supplied = {
        Supply.SCITOKEN: found.scitoken,
        Supply.PROXY: found.proxy,
        Supply.COLLECTOR: True,  # As a parameter, or in the Frontend's staged files.
        Supply.IDTOKEN: found.payload,  # With the files of 3.11, a staged script can use any kind.
    }
    found.supplies = frozenset(supply for supply, present in supplied.items() if present)
    return found


def _path(folder: Path, name: str) -> Path:
    if not FILE_NAME.fullmatch(name := f"credential_{name}"):
        raise Rejected(f"{name[:80]!r} is not a plain name for a credential's file")
    return folder / name


def _from_parameters(
    sender: Sender, folder: Path, entry: str, auth_method: str, proxies: Mapping[Path, bytes]
) -> Credentials:
    found = Credentials(sender.word("ScitokenId") or "none", project_id=sender.word("ProjectId"))
    stem = f"{sender.client_name}_{entry}"
    if token := sender.secret("frontend_scitoken").strip():
        found.scitoken = found.add(folder, f"{stem}.scitoken", token + b"\n")
    if token := sender.secret(f"{entry}.idtoken"):
        found.payload.append(found.add(folder, f"{stem}.idtoken", token))
    if (key := sender.word("SubmitProxy")) and not (found.scitoken and "scitoken" in auth_method):
        path = _path(folder, f"{sender.client_name}_{key}")
        if path in proxies or os.access(path, os.F_OK):
            found.id, found.proxy = key, path
    return found


def _from_pickles(sender: Sender, folder: Path) -> Credentials:
    # The ad's name starts with the id, which the factory computes from the credential.
    found = Credentials(text(sender.ad, "Name").partition("_")[0])
    try:
        for kind, state in _objects(sender, "RequestCredentials"):
            if kind == "SciToken":
                found.scitoken = found.add(folder, _name(kind, state, found.id), state["_string"])
            elif kind == "X509Cert":
                found.proxy = found.add(folder, _name(kind, state, found.id), state["_string"])
        for kind, state in _objects(sender, "PayloadCredentials"):
            if kind not in _KINDS:
                raise Rejected(f"a pilot cannot take along a credential of the class {kind}")
            found.payload.append(found.add(folder, _name(kind, state, ""), state["_string"]))
        for _, state in _objects(sender, "SecurityParameters"):
            if state["_name"].arguments == ["ProjectId"]:
                found.project_id = _plain(state["_value"])
        if not all(isinstance(content, bytes) for content in found.contents.values()):
            raise TypeError("no content")
    except Rejected:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise Rejected("its pickles do not hold credentials as a Frontend writes them") from None
    return found


def _objects(sender: Sender, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    try:
        objects = pickles.load(sender.secret(name))
    except pickles.BadPickle as error:
        raise Rejected(f"its pickle {name} is not read: {error}") from None
    for each in objects:
        if made := each.state["_generated_credential"] if each.kind == "DynamicCredential" else each:
            yield made.kind, made.state


def _plain(value: object) -> str:
    """Refuses containers: a pickle can nest shared lists so that printing them never ends."""
    if not isinstance(value, str | bytes | int | None):
        raise TypeError("not a plain value")
    return str(value)


def _name(kind: str, state: Mapping[str, Any], known_id: str) -> str:
    purpose, alias = state["_purpose"]
    purpose, (word, ending) = _plain(purpose.arguments[0]), _KINDS[kind]
    if not (stem := PurePosixPath(state["path"]).name if state["path"] else known_id):
        subject = state["_string"]
        if word.endswith("token"):
            subject = json.loads(base64.urlsafe_b64decode(subject.split(b".")[1] + b"==")).get("sub")
        parts = map(_plain, (subject, purpose, state["trust_domain"], state["security_class"], word))
        digest = hashlib.md5("".join(parts).encode(), usedforsecurity=False).digest()
        stem = base64.b32encode(digest)[:8].decode()
    return f"{_plain(alias or purpose)}_{stem}.{ending}"
