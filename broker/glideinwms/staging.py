"""Stages an entry's signed files, which glidein_startup.sh downloads after the factory's main files.

File names contain a hash of the content, so a change only adds files, and queued pilots still find theirs.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from broker.config.effective import Config, Entry
from broker.config.glideinwms import Factory, StagedFile, Startup
from broker.glideinwms import blacklist, main_files, workdir
from broker.glideinwms.attrs import Attrs
from broker.glideinwms.main_files import Signature
from broker.model.staging import blamed_on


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
    former: Sequence[Path]  # Its folders under earlier names.

    def write(self) -> None:
        """Write the missing files, readable by the web server whatever the umask."""
        with blamed_on(self.folder.parent, f"cannot take the files of {self.folder.name}"):
            if not self.folder.is_dir():
                self.folder.mkdir(exist_ok=True)
                self.folder.chmod(0o755)
            blacklist.make(self.folder, self.former)
            for name, content in self.files.items():
                if not (self.folder / name).exists():
                    workdir.write(self.folder / name, content, 0o644)


def startups(config: Config) -> Iterator[tuple[Entry, Startup]]:
    """Of the enabled entries that run glidein_startup.sh."""
    for entry in (each for each in config.entries.values() if each.enabled):
        for launch in (launch for sub in entry.sub_entries.values() for launch in sub.launches.values()):
            if launch.pilot.glideinwms and launch.pilot.payload == "glideinwms":
                yield entry, launch.pilot.glideinwms


def folder_of(factory: Factory, entry: str) -> Path:
    return factory.stage_dir / f"entry_{entry}"


def copy_blacklists_back(config: Config) -> None:
    """Pilots that were queued before a rename read the list in the former name's folder. Blocks."""
    if factory := config.glideinwms:
        for former, name in config.renames.items():
            with suppress(OSError):  # Either folder may be gone, or never have been made.
                blacklist.copy_back(folder_of(factory, name), folder_of(factory, former))


def stage_of(
    factory: Factory, entry: str, attrs: Attrs, own: Iterable[StagedFile], former_names: Sequence[str]
) -> StagedEntry:
    """Compute the entry's files without writing them. Raises StagingError if one cannot be read."""
    main = main_files.signature_of(factory)
    files: dict[str, bytes] = {}

    def add(name: str, content: bytes) -> str:
        files[staged := _stamped(name, _sha1(content))] = content
        return staged

    lines = [
        (row.name, row.name if row.content is None else add(row.name, row.content), *row[2:])
        for row in _rows(attrs, tuple(own), factory, main)
    ]
    file_list = add("file_list.lst", _table(lines))
    # The description names the signature, which covers the description; so both use the list's hash.
    stamp = _sha1(files[file_list])
    description, signature = _stamped("description.cfg", stamp), _stamped("signature.sha1", stamp)
    files[description] = _table([("signature", signature), ("file_list", file_list)])
    files[signature] = "".join(f"{_sha1(content)}  {name}\n" for name, content in files.items()).encode()
    signed = Signature(description, _sha1(files[signature]))
    former = [folder_of(factory, name) for name in former_names]
    return StagedEntry(main, signed, folder_of(factory, entry), files, former)


def _rows(attrs: Attrs, own: tuple[StagedFile, ...], factory: Factory, main: Signature) -> Iterator[_Row]:
    # A global constant is not repeated, or a Frontend could no longer override it.
    inherited = workdir.pairs_in(main_files.read_listed(factory, main, "constants.cfg"))
    constants = [
        (name, value) for name, value in attrs.constants.items() if inherited.get(name) != str(value)
    ]
    named = [(file.name or file.path.name, file) for file in own]
    untar = [(name, file.untar_dir or name.partition(".")[0]) for name, file in named if file.kind == "untar"]
    yield _Row("constants.cfg", _table(constants), path_attribute="CONSTS_FILE")
    yield _Row("condor_vars.lst", _table(attrs.variables.items()), path_attribute="CONDOR_VARS_FILE")
    yield _Row("untar.cfg", _table(untar), path_attribute="UNTAR_CFG_FILE")
    yield _Row("cat_consts.sh", main_files.read_listed(factory, main, "cat_consts.sh"), "exec")
    yield _Row(blacklist.NAME, None, "nocache", path_attribute="BLACKLIST_FILE")
    yield _Row(blacklist.CHECKER.name, workdir.read(blacklist.CHECKER), "exec")
    for name, file in named:
        with blamed_on(file.path, "cannot be read"):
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
