"""Reads tokens and proxies in threads, so that a file system that hangs costs only its own files."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from broker.config.effective import Entry
from broker.model.requests import CredentialFile, CredentialKind, Request
from broker.state.credentials import Credential
from broker.state.ledger import Ledger

ReadCredential = Callable[[Path, CredentialKind, Credential], Credential]
Users = Mapping[CredentialFile, Sequence[str]]  # The entries that need each file.

_PATIENCE = 5
_THREADS = ThreadPoolExecutor(256, "credentials")  # Not the shared pool, which hung reads would fill.


def files_of_entries(entries: Iterable[Entry], *, disabled_too: bool = False) -> Users:
    """Without the tokens that the broker writes itself."""
    users = defaultdict(list)
    for entry in entries:
        for sub in entry.sub_entries.values():
            for launch in sub.launches.values() if disabled_too or (entry.enabled and sub.enabled) else ():
                for file in launch.credential_files:
                    if not (launch.oauth and file[0] == launch.credentials.scitoken_file):
                        users[file].append(entry.name)
    return users


def files_of_requests(requests: Iterable[Request], renames: Mapping[str, str]) -> Users:
    users = defaultdict(list)
    for request in requests:
        for file in request.credential_files:
            users[file].append(renames.get(request.entry, request.entry))
    return users


class CredentialReader:
    def __init__(self, ledger: Ledger, read: ReadCredential) -> None:
        self.in_file = files_of_entries(ledger.config.entries.values())
        self._ledger = ledger
        self._read = read
        self._under_way: set[CredentialFile] = set()

    async def keep_reading(self) -> None:
        """The configuration's files. Each source has its requests' files read with every reading."""
        while True:
            await asyncio.sleep(self._ledger.config.broker.interval)
            await self.read(self.in_file)

    async def keep_retrying(self) -> None:
        """An unusable file is read every second, or less often if there are thousands."""
        credentials = self._ledger.credentials
        while await credentials.any_problem.wait():
            credentials.any_problem.clear()  # A problem that stays sets it again.
            await self.read({file: () for file in credentials.problems if not credentials[file].lapse})
            await asyncio.sleep(1 + len(credentials.problems) / 1000)

    async def read(self, users: Users) -> None:
        """Each folder has its own thread. A slow one is not waited for, and is recorded when it answers."""
        credentials, loop = self._ledger.credentials, asyncio.get_running_loop()
        by_folder: dict[Path, dict[CredentialFile, Credential]] = defaultdict(dict)
        for file in users.keys() - self._under_way:
            by_folder[file[0].parent][file] = credentials[file]
        self._under_way.update(users)
        reads = [loop.run_in_executor(_THREADS, self._read_all, known) for known in by_folder.values()]
        for each in reads:
            each.add_done_callback(lambda done: self._record(done.result(), users))
        if reads:
            await asyncio.wait(reads, timeout=_PATIENCE)
        for file in self._under_way.intersection(users):
            if credentials[file] == Credential():
                unread = Credential(error=f"{file[0]} has not been read yet")
                credentials.record(file, unread, users[file], self._ledger.clock.time())

    def _read_all(self, known: Mapping[CredentialFile, Credential]) -> dict[CredentialFile, Credential]:
        return {file: self._read(*file, credential) for file, credential in known.items()}

    def _record(self, found: Mapping[CredentialFile, Credential], users: Users) -> None:
        self._under_way.difference_update(found)
        for file, credential in found.items():
            self._ledger.credentials.record(file, credential, users[file], self._ledger.clock.time())
