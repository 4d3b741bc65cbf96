"""The Frontends' credential files: which are renewed for a renamed entry's pilots, and which can go."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import NamedTuple

from broker.backends.htcondor.description import HTCondorOptions, hosts
from broker.config.effective import Config
from broker.config.glideinwms import Factory
from broker.glideinwms import workdir
from broker.glideinwms.params import params_of
from broker.model.requests import Request, lender_among

FILE_NAME = re.compile(r"credential_[\w.@:+-]{1,230}", re.ASCII)
# What a factory keeps beside a credential. It stays as long as the credential does.
_COMPANION = re.compile(r"(_compressed|_idtoken)?(\.old|\.new)?$")


class Queued(NamedTuple):
    """Pilots with equal tags and credentials. Files go by name alone, as paths to one folder can differ."""

    factory: str
    entry: str  # As it was called at their submission.
    client: str
    group: str  # FRONTEND.GROUP
    credential_id: str
    hosts: list[str]  # Of their gateway.
    scitoken: str | None
    idtoken: str | None
    proxy: str | None
    names: frozenset[str]  # Those three, and any others.


def folder_of(factory: Factory, user: str) -> Path:
    return factory.credentials_dir / f"user_{user}" / f"glidein_{factory.instance}"


def names_in(text: str) -> list[str]:
    return FILE_NAME.findall(text)


def named_by_entries(config: Config) -> set[str]:
    """An operator may give an entry one of a Frontend's files as its own."""
    names = set()
    for sub in (sub for entry in config.entries.values() for sub in entry.sub_entries.values()):
        paths = [path for launch in sub.launches.values() for path, _ in launch.credential_files]
        for value in (*paths, *getattr(sub.options, "submit", {}).values()):
            names.update(names_in(str(value)))
    return names


def renewals(
    config: Config, queued: Sequence[Queued], requests: Iterable[Request], current: Set[str]
) -> dict[Path, Path]:
    """Each file of pilots under a former name, with the file that has its credential now.

    `current` are the names of the files that Frontends renew themselves.
    """
    renamed = [each for each in queued if each.entry in config.renames and each.factory == config.broker.name]
    if not renamed:
        return {}
    by_group, entries_by_name = defaultdict(list), defaultdict(set)
    for request in requests:
        by_group[request.entry, request.client, request.tag.partition("/")[0]].append(request)
    for pilots in queued:
        for name in pilots.names:
            entries_by_name[name].add(config.renames.get(pilots.entry, pilots.entry))
    found = {}
    for pilots in renamed:
        entry = config.entries[config.renames[pilots.entry]]
        options = (sub.options for sub in entry.sub_entries.values())
        if pilots.hosts not in (hosts(each) for each in options if isinstance(each, HTCondorOptions)):
            continue  # The entry has moved, and its tokens are now for another gateway.
        own = by_group[entry.name, pilots.client, pilots.group]
        # In protocol 3.11 a credential's id can depend on the entry's name.
        same = [each for each in own if each.tag.partition("/")[2] == pilots.credential_id]
        for old, new in _successors(pilots, lender_among(same or own)):
            # A file that pilots of another entry share must not get a token for this site.
            if old not in current and len(entries_by_name[old]) == 1:
                found[new.with_name(old)] = new
    return found


def _successors(pilots: Queued, request: Request | None) -> Iterator[tuple[str, Path]]:
    if request:
        idtokens = (path for path in params_of(request, request.client).files if path.suffix == ".idtoken")
        for old, new in (
            (pilots.scitoken, request.scitoken_file),
            (pilots.idtoken, next(idtokens, None)),
            (pilots.proxy, request.proxy_file),
        ):
            if old and new:
                yield old, new


def write_changed(contents: Mapping[Path, bytes]) -> dict[Path, str | None]:
    """Returns the folders where writing failed, with the cause."""
    failures = {}
    for path, content in contents.items():
        try:
            if not path.exists() or path.read_bytes() != content:
                for folder in (path.parent.parent, path.parent):
                    folder.mkdir(0o700, parents=True, exist_ok=True)
                workdir.write(path, content, 0o600)
        except OSError as error:
            failures[path.parent] = error.strerror
    return failures


def delete_all_but(factory: Factory, needed: Set[str]) -> tuple[int, list[str]]:
    """Returns how many files were deleted, and the errors."""
    deleted, errors = 0, []
    for user in {user for frontend in factory.frontends.values() for user in frontend.classes.values()}:
        folder = folder_of(factory, user)
        try:
            for path in sorted(folder.iterdir()) if folder.exists() else ():
                is_needed = path.name in needed or _COMPANION.sub("", path.name) in needed
                if (
                    not is_needed
                    and FILE_NAME.fullmatch(path.name)
                    and path.is_file()
                    and not path.is_symlink()
                ):
                    path.unlink(missing_ok=True)
                    deleted += 1
        except OSError as error:
            errors.append(f"{folder}: {error.strerror}")
    return deleted, errors
