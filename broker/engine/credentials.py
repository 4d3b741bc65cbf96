"""Reads tokens and proxies in a thread, so that a slow file system holds up nothing else."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from broker.config.effective import Entry
from broker.model.requests import CredentialFile, CredentialKind, Request
from broker.state.clock import wait_for
from broker.state.credentials import Credential
from broker.state.ledger import Ledger

ReadCredential = Callable[[Path, CredentialKind, Credential], Credential]
Users = Mapping[CredentialFile, Iterable[str]]  # The entries that need each file.


def files_of_entries(entries: Iterable[Entry], *, disabled_too: bool = False) -> Users:
    users = defaultdict(list)
    for entry in entries:
        for sub in entry.sub_entries.values():
            for launch in sub.launches.values() if disabled_too or (entry.enabled and sub.enabled) else ():
                for file in launch.credential_files:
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
        self.soon = asyncio.Event()
        self._ledger = ledger
        self._read = read

    async def keep_reading(self) -> None:
        """The configuration's files. Each source has its requests' files read with every reading."""
        while True:
            await wait_for(self.soon, self._ledger.config.broker.interval)
            await self.read(self.in_file)

    async def read(self, users: Users) -> None:
        if not users:
            return
        credentials = self._ledger.credentials
        known = {file: credentials[file] for file in users}
        found = await asyncio.to_thread(
            lambda: {file: self._read(*file, each) for file, each in known.items()}
        )
        for file, credential in found.items():
            credentials.record(file, credential, users[file], self._ledger.clock.time())
