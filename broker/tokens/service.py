"""Keeps a fresh token in each file that pilots need, and tells the ledger how each stands."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from math import inf
from pathlib import Path

from broker.config.credentials import TOKEN_FOLDER, OAuthClient
from broker.config.effective import Config, Entry
from broker.engine.parts import Service
from broker.model.text import listed
from broker.model.units import format_duration
from broker.state.clock import wait_for
from broker.state.credentials import Credential
from broker.state.ledger import Ledger
from broker.store import notes
from broker.tokens import files, needs
from broker.tokens.issuer import TIMEOUT, Issuer, TokenError, read_secret
from broker.tokens.needs import NOTES, Record
from broker.tokens.renewal import Renewer, TokenFile

_LONGEST_REVIEW = 30.0
_REVIEWED_A_SECOND = 100  # Tokens, on average.
_KEPT_FOR_PROBE = 60.0
_CLOCKS_DIFFER = 300.0


class TokenService(Service):
    """A shadow asks no issuer. It goes by the files, and by the failures that the acting daemon stored."""

    def __init__(self, ledger: Ledger, shadow: bool) -> None:
        super().__init__(ledger, shadow)
        self._tokens = {
            Path(path): TokenFile(Path(path), notes.parse(NOTES, path, Record, note))
            for path, note in ledger.oauth_notes.items()
        }
        self._configured: dict[Path, Record] = {}
        self._enabled: set[Path] = set()
        self._probed: dict[Path, float] = {}  # Until when; monotonic.
        self._renewers: dict[OAuthClient, Renewer] = {}
        self._unreadable: dict[OAuthClient, str] = {}  # Only a shadow looks at secrets in advance.
        self._unneeded: set[Path] = set()
        self._reported: set[str] = set()
        self._review_now = asyncio.Event()
        self._thread = files.FileThread()
        self._renewed = asyncio.Event()

    async def prepare(self, config: Config) -> None:
        """It waits for no issuer: one that is slow must not hold up a start or a reload."""
        if config is self.ledger.config:
            self.reconfigure()
            await self._read_files(first=True)
            self._review()

    def reconfigure(self) -> None:
        self._configured, self._enabled = needs.configured(self.ledger.config)
        for path, record in self._configured.items():
            self._tokens.setdefault(path, TokenFile(path, Record(record.grant)))
        for renewer in self._renewers.values():
            renewer.retry_now()
        self._review()
        self._review_now.set()

    async def prepare_probe(self, entry: Entry) -> None:
        """A disabled entry has tokens only from now on, and then for as long as it has pilots."""
        launches = [each for sub in entry.sub_entries.values() for each in sub.launches.values()]
        paths = {each.credentials.scitoken_file for each in launches if each.oauth}
        tokens, clock = [each for each in self._tokens.values() if each.path in paths], self.ledger.clock
        self._probed |= {each.path: clock.monotonic() + _KEPT_FOR_PROBE for each in tokens}
        self._review()
        self._review_now.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(TIMEOUT):
                while any(self._is_awaited(each) for each in tokens):
                    self._renewed.clear()
                    await self._renewed.wait()

    async def run(self) -> None:
        tasks: dict[Renewer, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                await self._read_files()
                self._review()
                for renewer in tasks.keys() - self._renewers.values():
                    tasks.pop(renewer).cancel()
                for renewer in self._renewers.values() - tasks.keys():
                    tasks[renewer] = group.create_task(renewer.run())
                if not self.shadow:
                    await self._delete_files()
                pause = min(self.ledger.config.broker.interval, _LONGEST_REVIEW)
                await wait_for(self._review_now, max(pause, len(self._tokens) / _REVIEWED_A_SECOND))

    async def _read_files(self, *, first: bool = False) -> None:
        known = {path: token.written for path, token in self._tokens.items()}
        with suppress(OSError):  # A folder that hangs keeps what was last read from it.
            for path, stored in (await self._thread.run(files.changed, known) if known else {}).items():
                if (token := self._tokens.get(path)) and token.written == known[path]:
                    token.take(stored, self.ledger.clock)
                    if self.shadow and stored and not first:  # The acting daemon has renewed it.
                        token.record.failure = None
        for client in {each.grant.client for each in self._configured.values()} if self.shadow else ():
            try:
                await read_secret(client.client_secret_file, self._thread)
                self._unreadable.pop(client, None)
            except TokenError as error:
                self._unreadable[client] = str(error)

    async def _delete_files(self) -> None:
        """Only in this daemon's own folder: the state may be a copy of one that is still in use."""
        folder, now = self.ledger.config.broker.state_dir / TOKEN_FOLDER, self.ledger.clock.proven()
        wanted = {path for path, token in self._tokens.items() if token.wanted}
        unneeded = [path for path in self._unneeded - wanted if path.parent == folder]
        self._unneeded.clear()
        with suppress(OSError):
            if unneeded:
                await self._thread.run(files.delete, unneeded)
            await self._thread.run(files.delete_strays, folder, set(self._tokens), now)

    def _review(self) -> None:
        """Decide which tokens are renewed, and which are no longer needed."""
        ledger, now, listed = self.ledger, self.ledger.clock.monotonic(), needs.all_listed(self.ledger)
        self._probed = {path: until for path, until in self._probed.items() if until > now}
        clients = {each.grant.client for each in self._configured.values()}
        successors = {(each.issuer, each.client_id): each for each in clients}
        by_client: dict[OAuthClient, list[TokenFile]] = defaultdict(list)
        for path, token in list(self._tokens.items()):
            grant, current = token.record.grant, self._configured.get(path)
            if grant.client not in clients:  # The same client's secret may have moved.
                key = grant.client.issuer, grant.client.client_id
                grant = replace(grant, client=successors.get(key, grant.client))
            uses = needs.remaining(ledger, token.record.uses, current.uses if current else [])
            self._store(token, replace(token.record, grant=current.grant if current else grant, uses=uses))
            token.wanted = (
                path in self._enabled
                or path in self._probed
                or any(needs.has_pilots(ledger, use) for use in uses)
            )
            if not token.wanted and listed and token.written is not None and not self.shadow:
                self._unneeded.add(path)
                token.take(None, ledger.clock)
            if uses:
                by_client[token.record.grant.client].append(token)
            else:
                del self._tokens[path]
                ledger.credentials.forget((path, "scitoken"))
        if not self.shadow:
            self._hand_out(by_client)
        self._publish(self._tokens.values())
        self._report_faults()

    def _hand_out(self, by_client: dict[OAuthClient, list[TokenFile]]) -> None:
        self._renewers = {
            client: self._renewers.get(client)
            or Renewer(Issuer(client), self.ledger.clock, self._publish, self._round_ended)
            for client in by_client
        }
        for client, renewer in self._renewers.items():
            renewer.tokens = by_client[client]
            renewer.wake.set()

    def _store(self, token: TokenFile, record: Record) -> None:
        """The next commit has it, and so before any pilot is sent with the file."""
        if record != token.record and not self.shadow:
            self.ledger.journal.note(NOTES, str(token.path), record if record.uses else None)
        token.record = record

    def _failure(self, token: TokenFile) -> str | None:
        client = token.record.grant.client
        if not token.wanted:
            return None
        if self.shadow:
            is_valid = token.expires > self.ledger.clock.monotonic()
            return token.record.failure or (None if is_valid else self._unreadable.get(client))
        return self._renewers[client].failure_of(token)

    def _is_awaited(self, token: TokenFile) -> bool:
        has_problem = (token.path, "scitoken") in self.ledger.credentials.problems
        return has_problem and not self._failure(token)

    def _round_ended(self, tokens: list[TokenFile]) -> None:
        self._publish(tokens)
        self._renewed.set()
        self._report_faults()

    def _publish(self, tokens: Iterable[TokenFile]) -> None:
        now, wall = self.ledger.clock.monotonic(), self.ledger.clock.time()
        for token in (each for each in tokens if self._tokens.get(each.path) is each and not each.withheld):
            failure = self._failure(token)
            self._store(token, replace(token.record, failure=failure) if not self.shadow else token.record)
            why = f"there is no valid token from {token.record.grant.client.issuer}"
            why += f": {cause}" if (cause := failure or _slowness(token)) else " yet"
            if self.shadow and not failure:  # A daemon that acts would have one, or get one at once.
                known = token.expires > now + self.ledger.config.broker.interval
                credential = Credential(expires=wall + token.expires - now if known else None, lapse=why)
            elif token.expires == -inf:
                credential = Credential(error=why, lapse=why)
            else:
                credential = Credential(expires=wall + token.expires - now, lapse=why, overdue=bool(failure))
            entries = [use.entry for use in token.record.uses]
            self.ledger.credentials.record((token.path, "scitoken"), credential, entries, wall)

    def _report_faults(self) -> None:
        """One for each issuer, however many gateways and clients it fails."""
        failing: dict[str, list[tuple[TokenFile, str]]] = defaultdict(list)
        for token in self._tokens.values():
            failure = self._failure(token)
            if text := f"no new token: {failure}" if failure else _slowness(token) or _clock_fault(token):
                failing[token.record.grant.client.issuer].append((token, text))
        for issuer in self._reported - failing.keys():
            self.ledger.faults.clear("issuer", issuer)
        self._reported, problems = set(failing), self.ledger.credentials.problems
        for issuer, own in failing.items():
            texts = Counter(text for _, text in own)
            lapsed = any((token.path, "scitoken") in problems for token, _ in own)
            entries = {use.entry for token, _ in own for use in token.record.uses}
            text = listed(sorted(texts, key=lambda each: (-texts[each], each)))
            self.ledger.faults.report("issuer", issuer, text, "error" if lapsed else "warning", entries)


def _slowness(token: TokenFile) -> str | None:
    """With such answers, a token may run out before the next one comes."""
    if not token.wanted or token.took < token.lifetime / 4:
        return None
    return "it takes over a quarter of a token's life to answer"


def _clock_fault(token: TokenFile) -> str | None:
    if not token.wanted or abs(token.clock_ahead) < _CLOCKS_DIFFER:
        return None
    by = format_duration(round(abs(token.clock_ahead) / _CLOCKS_DIFFER) * _CLOCKS_DIFFER)
    side = "behind" if token.clock_ahead > 0 else "ahead of"
    return f"its clock is about {by} {side} this machine's, and a CE refuses tokens with wrong times"
