"""Stages an entry's signed files, which glidein_startup.sh downloads after the factory's main files.

File names contain a hash of the content, so a change only adds files, and queued pilots still find theirs.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from broker.config.glideinwms import Factory, StagedFile
from broker.glideinwms import workdir
from broker.glideinwms.attrs import Attrs

_BLACKLIST = "nodes.blacklist"


class Signature(NamedTuple):
    """What a pilot needs to verify the files that it downloads from one staged folder."""

    description: str  # The name of the description file.
    sha1: str  # The checksum of the signature file that the description names.


class _Row(NamedTuple):
    """A line of the file list. The defaults are the script's words for "none"."""

    name: str
    content: bytes | None  # None for a file that operators edit in place: unsigned, and never cached.
    kind: str = "regular"
    period: int = 0
    prefix: str = "GLIDEIN_PS_"
    only_if: str = "TRUE"
    path_attribute: str = "FALSE"


@dataclass(frozen=True, slots=True)
class StagedEntry:
    main: Signature
    entry: Signature
    folder: Path
    files: Mapping[str, bytes]

    def write(self) -> None:
        """Write the missing files, readable by the web server whatever the umask."""
        if not self.folder.is_dir():
            self.folder.mkdir(exist_ok=True)
            self.folder.chmod(0o755)
        for name, content in self.files.items():
            if not (self.folder / name).exists():
                workdir.write(self.folder / name, content, 0o644)


def main_signature(work_dir: Path) -> Signature | None:
    for sha1, rest in workdir.read_pairs(work_dir / "signatures.sha1").items():
        if rest.split()[1:] == ["main"]:
            return Signature(rest.split()[0], sha1)
    return None


def stage_of(factory: Factory, entry: str, attrs: Attrs, own: Iterable[StagedFile]) -> StagedEntry:
    """Compute the entry's files without writing them. Raises OSError if a main file is missing."""
    main = main_signature(factory.work_dir)
    if main is None:
        raise OSError(f"{factory.work_dir}/signatures.sha1 cannot be read or has no line for the main files")
    main_list = workdir.read_pairs(factory.stage_dir / main.description).get("file_list", "")
    listed = workdir.read_pairs(factory.stage_dir / main_list)  # By the names that the files get on the node.
    main_files = {name: factory.stage_dir / rest.split()[0] for name, rest in listed.items() if rest}
    if not {"cat_consts.sh", "constants.cfg"} <= main_files.keys():
        raise OSError(f"{factory.stage_dir} lacks {main.description} or the main files that it lists")
    folder = factory.stage_dir / f"entry_{entry}"
    files: dict[str, bytes] = {}

    def add(name: str, content: bytes) -> str:
        files[staged := _stamped(name, _sha1(content))] = content
        return staged

    lines = [
        (row.name, row.name if row.content is None else add(row.name, row.content), *row[2:])
        for row in _rows(attrs, tuple(own), main_files, folder)
    ]
    file_list = add("file_list.lst", _table(lines))
    # The description names the signature, which covers the description; so both use the list's hash.
    stamp = _sha1(files[file_list])
    description, signature = _stamped("description.cfg", stamp), _stamped("signature.sha1", stamp)
    files[description] = _table([("signature", signature), ("file_list", file_list)])
    files[signature] = "".join(f"{_sha1(content)}  {name}\n" for name, content in files.items()).encode()
    return StagedEntry(main, Signature(description, _sha1(files[signature])), folder, files)


def _rows(
    attrs: Attrs, own: tuple[StagedFile, ...], main: Mapping[str, Path], folder: Path
) -> Iterator[_Row]:
    # A global constant is not repeated, or a Frontend could no longer override it.
    inherited = workdir.read_pairs(main["constants.cfg"])
    constants = [
        (name, value) for name, value in attrs.constants.items() if inherited.get(name) != str(value)
    ]
    named = [(file.name or file.path.name, file) for file in own]
    untar = [(name, file.untar_dir or name.partition(".")[0]) for name, file in named if file.kind == "untar"]
    yield _Row("constants.cfg", _table(constants), path_attribute="CONSTS_FILE")
    yield _Row("condor_vars.lst", _table(attrs.variables.items()), path_attribute="CONDOR_VARS_FILE")
    yield _Row("untar.cfg", _table(untar), path_attribute="UNTAR_CFG_FILE")
    yield _Row("cat_consts.sh", workdir.read(main["cat_consts.sh"]), "exec")
    # The factory stages this script only in its entries' folders, so only those entries have a blacklist.
    if (folder / _BLACKLIST).exists() and (
        script := max(folder.glob("check_blacklist.??????.sh"), default=None)
    ):
        yield _Row(_BLACKLIST, None, "nocache", path_attribute="BLACKLIST_FILE")
        yield _Row("check_blacklist.sh", workdir.read(script), "exec")
    for name, file in named:
        content = workdir.read(file.path)
        yield _Row(
            name, content, file.kind, round(file.period), file.prefix, file.only_if, file.path_attribute
        )


def _table(rows: Iterable[Iterable[object]]) -> bytes:
    """glidein_startup.sh needs both a space and a tab between the columns."""
    lines = (" \t".join(map(str, row)) + "\n" for row in rows)
    return "".join(["# Staged by pilot-broker\n", *lines]).encode()


def _stamped(name: str, sha1: str) -> str:
    path = Path(name)
    return f"{path.stem}.{sha1[:16]}{path.suffix}"


@lru_cache(maxsize=256)
def _sha1(content: bytes) -> str:
    return hashlib.sha1(content).hexdigest()
