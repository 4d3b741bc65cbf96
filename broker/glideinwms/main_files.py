"""The files that the factory's `reconfig` has staged for all entries. Each error is a StagingError."""

import hashlib
import os
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from broker.config.glideinwms import Factory
from broker.glideinwms import workdir
from broker.model.staging import StagingError, blamed_on

SIGNATURES = "signatures.sha1"


class Signature(NamedTuple):
    """What a pilot needs to verify the files that it downloads from one staged folder."""

    description: str  # The name of the description file.
    sha1: str  # The checksum of the signature file that the description names.


def main_signature(work_dir: Path) -> Signature | None:
    for sha1, rest in workdir.read_pairs(work_dir / SIGNATURES).items():
        if rest.split()[1:] == ["main"]:
            return Signature(rest.split()[0], sha1)
    return None


def signature_of(factory: Factory) -> Signature:
    _pairs(factory.work_dir / SIGNATURES)
    if main := main_signature(factory.work_dir):
        return main
    raise StagingError(factory.work_dir, f"{factory.work_dir / SIGNATURES} has no line for the main files")


def read_listed(factory: Factory, main: Signature, name: str) -> bytes:
    """A main file, by the name that it gets on the node."""
    path = _named_in(_named_in(factory.stage_dir / main.description, "file_list"), name)
    with blamed_on(path, "cannot be read"):
        return workdir.read(path)


def verify(factory: Factory, main: Signature) -> None:
    """Check every main file as a pilot will. A file is read again only once it has changed."""
    for path in (factory.work_dir / "attributes.cfg", factory.work_dir / "params.cfg"):
        if os.path.lexists(path):  # Else pilots would silently go without the global settings.
            _pairs(path)
    signature = _named_in(factory.stage_dir / main.description, "signature")
    _compare(signature, main.sha1, factory.work_dir / SIGNATURES)
    with blamed_on(signature, "cannot be read"):
        lines = workdir.read(signature).decode(errors="replace").splitlines()
    for line in lines:
        if len(words := line.split()) == 2 and not line.startswith("#"):
            _compare(factory.stage_dir / words[1], words[0], signature)


def _pairs(path: Path) -> dict[str, str]:
    with blamed_on(path, "cannot be read"):
        return workdir.pairs_in(workdir.read(path))


def _named_in(path: Path, key: str) -> Path:
    with blamed_on(path.parent, "cannot be read"):
        path.parent.stat()
    if words := _pairs(path).get(key, "").split():
        return path.parent / words[0]
    raise StagingError(path, f"{path} has no line for {key}")


def _compare(path: Path, sha1: str, signer: Path) -> None:
    with blamed_on(path, "cannot be read"):
        status = path.stat()
        if _sha1(path, status.st_ino, status.st_ctime_ns, status.st_size) != sha1:
            raise StagingError(path, f"{path} does not match its checksum in {signer}")


@lru_cache(maxsize=1024)
def _sha1(path: Path, *version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha1").hexdigest()
