"""Keeps the copies of tokens and proxies fresh that one back end's live pilots were given."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any

import structlog

from broker.backends.protocol import RENEWALS_AT_ONCE, Backend, BackendError
from broker.backends.renewal import Renewal
from broker.engine.credentials import CredentialReader
from broker.model.pilots import Place
from broker.model.requests import CredentialFile, credential_files
from broker.orders.sealing import seal
from broker.state.ledger import Ledger

log = structlog.get_logger()

_Versions = Mapping[CredentialFile, object]


class Renewer:
    """It stores nothing: a new daemon has each batch's copies compared once."""

    def __init__(self, backend: Backend[Any, Any], ledger: Ledger, credentials: CredentialReader) -> None:
        self._backend = backend
        self._ledger = ledger
        self._credentials = credentials
        self._given: dict[str, _Versions] = {}  # By batch.
        self._sealed: dict[str, str | None] = {}  # By batch.

    async def keep_renewing(self) -> None:
        tracker = self._ledger.tracker(self._backend.name)
        try:
            while True:
                await self._renew()
                # Without a database, only the first listing shows the pilots.
                interval = self._ledger.config.broker.interval
                await asyncio.sleep(min(interval, 1) if tracker.queue is None else interval)
        finally:
            self._ledger.faults.clear("renewal", self._backend.name)
            self._publish({})

    async def _renew(self) -> None:
        # Spares the walk over all pilots where none has a credential. Requests' files are always watched.
        has_any = self._ledger.config.has_credentials or self._ledger.credentials.watches_any
        places = self._live_batches() if has_any else {}
        self._given = {batch: given for batch, given in self._given.items() if batch in places}
        due = await self._due(places)
        batches, failed, problem = list(due), list[str](), ""
        for start in range(0, len(batches), RENEWALS_AT_ONCE):
            some = {batch: due[batch] for batch in batches[start : start + RENEWALS_AT_ONCE]}
            try:
                await self._send(some, places)
            except Exception as error:  # A plug-in can fail in any way.
                if some.keys() <= self._live_batches().keys():  # Else a clean-up may have come between.
                    failed += some
                    expected = isinstance(error, BackendError | OSError)
                    problem = (expected and str(error)) or type(error).__name__
        self._publish(places)
        name = self._backend.name
        if failed:
            text = f"the tokens and proxies of pilots at {name} cannot be renewed: {problem}"
            self._ledger.faults.report("renewal", name, text, entries={places[each].entry for each in failed})
        else:
            self._ledger.faults.clear("renewal", name)

    def _publish(self, places: Mapping[str, Place]) -> None:
        """Also for batches that seem to be queued: a CE is slow to report that a pilot has started."""
        self._sealed = {batch: token for batch, token in self._sealed.items() if batch in places}
        tokens = {batch: (places[batch], token) for batch, token in self._sealed.items() if token}
        if tokens != self._ledger.sealed_tokens.get(self._backend.name, {}):
            self._ledger.sealed_tokens[self._backend.name] = tokens
            self._ledger.marks.orders_changed.set()

    def _live_batches(self) -> dict[str, Place]:
        """A batch with a job id has been staged whole."""
        pilots = self._ledger.tracker(self._backend.name).by_job.values()
        return {pilot.batch: pilot.place for pilot in pilots if pilot.batch}

    async def _due(self, places: Mapping[str, Place]) -> dict[str, _Versions]:
        """The batches that may lack the present version of a usable file."""
        files = {place: self._files(place) for place in set(places.values())}
        users = defaultdict(list)
        for place, own in files.items():
            for file in own:
                users[file].append(place.entry)
        await self._credentials.read(users)  # Nothing else reads those of a disabled entry.
        known = self._ledger.credentials
        versions = {
            place: {
                file: version
                for file in own
                if (version := known[file].version) and file not in known.problems
            }
            for place, own in files.items()
        }
        wanted = ((batch, versions[place]) for batch, place in places.items())
        return {batch: own for batch, own in wanted if own and own != self._given.get(batch)}

    def _files(self, place: Place) -> Sequence[CredentialFile]:
        """Those that a new pilot of this client would be given here."""
        config = self._ledger.config
        sub_entry, launch = config.sub_entry(place), config.launch(place)
        if sub_entry is None or not config.entries[place.entry].allows(place.client):
            return ()
        if launch.pilot.glidein:
            return credential_files(launch.pilot.glidein.token_file, None)
        options = sub_entry.options  # Of another type, if the entry has moved to another back end.
        if isinstance(options, self._backend.Options) and not self._backend.renews(options):
            return ()
        if place.request:
            requests = self._ledger.demand.of(place.entry, place.client)
            brought = [each.credential_files for each in requests if each.tag == place.request]
            return [*launch.credential_files, *(file for own in brought for file in own)]
        return launch.credential_files

    async def _send(self, due: Mapping[str, _Versions], places: Mapping[str, Place]) -> None:
        reading = asyncio.to_thread(_read, due)
        renewals = await asyncio.wait_for(reading, self._backend.settings.timeout)
        await self._backend.renew(renewals)
        if self._backend.renews_through_collector:
            self._sealed |= await asyncio.to_thread(self._seal, renewals)
        self._given |= due
        for entry, client in {(places[b].entry, places[b].client) for b in due if renewals[b].unmatched}:
            text = "pilots keep their old token or proxy, since the present one has another issuer or subject"
            log.warning(text, backend=self._backend.name, entry=entry, client=client)

    def _seal(self, renewals: Mapping[str, Renewal]) -> dict[str, str | None]:
        return {batch: seal(self._backend.log_dir(batch), renewal) for batch, renewal in renewals.items()}


def _read(files: Mapping[str, Collection[CredentialFile]]) -> dict[str, Renewal]:
    content = cache(lambda path: path.read_bytes())
    return {batch: Renewal(content(path) for path, _ in own) for batch, own in files.items()}
