"""Reads one source of demand, once an interval."""

import asyncio
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import structlog

from broker.config.effective import ANY_CLIENT, Config
from broker.config.tables import Limits
from broker.demand.protocol import Room, Source, SourceError
from broker.engine.credentials import CredentialReader, files_of_requests
from broker.model.limits import BUDGET
from broker.model.pilots import Counts, PilotRef, Place, State
from broker.model.records import Pilot
from broker.model.requests import Notice
from broker.model.scopes import Scope
from broker.model.slots import Learnt
from broker.policy.candidates import Candidate, Candidates
from broker.policy.gates import Gates
from broker.policy.planner import plan_unlimited
from broker.policy.spending import core_price
from broker.state.ledger import Ledger
from broker.state.snapshot import SnapshotBuilder, client_snapshot

log = structlog.get_logger()


class SourceReader:
    def __init__(
        self, source: Source[Any], ledger: Ledger, credentials: CredentialReader, shadow: bool
    ) -> None:
        self.source = source
        self._ledger = ledger
        self._credentials = credentials
        self._view = LedgerView(ledger, shadow)
        self._state = ledger.demand.add_source(source.name, source.speaks_for)

    async def keep_reading(self) -> None:
        while True:
            await self.read()
            await asyncio.sleep(self._ledger.config.broker.interval)

    async def read(self) -> None:
        last, name, failure = self._state, self.source.name, None
        try:
            reading = await self.source.read(self._view)
        except Exception as error:
            expected = isinstance(error, SourceError)
            reading, failure = last.reading, str(error) if expected else f"{type(error).__name__}: {error}"
            if failure != last.error:
                log.error("demand cannot be read", source=name, error=failure, exc_info=not expected)
        if last.error and not failure:
            log.info("demand can be read again", source=name)
        logged = set(map(_subject, last.reading.notices))
        for notice in (each for each in reading.notices if _subject(each) not in logged):
            log.warning("demand is not served", source=name, client=notice.client, reason=notice.text)
        await self._credentials.read(files_of_requests(reading.requests, self._ledger.config.renames))
        self._ledger.demand.read(name, reading, failure)
        if not failure:
            self._ledger.work.read_from_pool(reading.work, self._ledger.trackers, self.source.speaks_for)


class LedgerView:
    """The `View` that a source gets."""

    def __init__(self, ledger: Ledger, shadow: bool) -> None:
        self.shadow = shadow
        self._ledger = ledger
        self._last_ended: Pilot | None = None

    @property
    def now(self) -> float:
        return self._ledger.clock.time()

    @property
    def config(self) -> Config:
        return self._ledger.config

    def counts(self, scope: Scope) -> Counts:
        return self._ledger.pilots.counts(scope)

    def limits(self, scope: Scope) -> Limits:
        limits = self._ledger.controls.limits(self.config, scope)
        return Limits(**{key: each.value for key, each in limits.items() if key != BUDGET})

    def places(self, entry: str) -> Iterable[Place]:
        return self._ledger.pilots.places(entry)

    def pilots(self, place: Place, state: State) -> Sequence[PilotRef]:
        return [pilot.ref for pilot in self._ledger.pilots.at(place, state)]

    def live_pilots(self) -> Iterable[Pilot]:
        return self._ledger.pilots.by_id.values()

    def is_listed(self, backend: str) -> bool:
        return self._ledger.trackers[backend].unlisted is None

    def unsent(self, place: Place) -> int:
        return sum(not pilot.at_site for pilot in self._ledger.pilots.at(place, State.IDLE))

    def downtime(self, entry: str) -> str | None:
        gates = Gates(client_snapshot(self._ledger, entry, ANY_CLIENT))
        reasons = [
            gates.set_by_operators(Place(backend, entry, sub.name, ANY_CLIENT))
            for sub in self.config.entries[entry].sub_entries.values()
            for backend in sub.backends
        ]
        return reasons[0].text if reasons[0] and all(reasons) else None

    def room(self, entry: str, client: str) -> Room:
        snapshot = SnapshotBuilder(self._ledger).add_counts(entry, [client], for_jobs=True).build()
        candidates = Candidates(snapshot).of_entry(entry, snapshot.entries[0].clients[0], ())
        closed = [each.closed for each in candidates if each.closed]
        unlisted_first = sorted(closed, key=lambda reason: reason.code != "unlisted")
        now = in_all = plan_unlimited(snapshot)
        if any(headroom.measure == "idle" for each in candidates for headroom in each.headroom):
            kept = {scope: [q for q in own if q.measure != "idle"] for scope, own in snapshot.quotas.items()}
            in_all = plan_unlimited(replace(snapshot, quotas=kept))
        return Room(
            unlisted_first[0] if len(closed) == len(candidates) else None,
            now.submit,
            now.reason,
            in_all.submit,
            max(core_price(self._ledger.budgets.terms_in_file(each.place)) for each in candidates),
            _shared_room([each for each in candidates if not each.closed]),
        )

    def learnt(self, entry: str, client: str) -> Learnt | None:
        return self._ledger.demand.learnt(entry, client)

    def newly_ended(self, client: str) -> Sequence[Pilot]:
        new = list(takewhile(lambda pilot: pilot is not self._last_ended, self._ledger.latest_ended))
        self._last_ended = new[0] if new else self._last_ended
        return [pilot for pilot in reversed(new) if pilot.place.client == client]

    def is_wanted_by_others(self, source: str, entry: str, client: str, pilot: tuple[str, str]) -> bool:
        return self._ledger.demand.is_wanted_by_others(source, entry, client, pilot)


def _shared_room(candidates: Sequence[Candidate]) -> dict[Hashable, int]:
    """The pilots that fit under each quota that binds all these candidates, and other entries too."""
    return {
        headroom.quota.id: max(headroom.fits(each.costs) for each in candidates)
        for headroom in (candidates[0].headroom if candidates else ())
        if headroom.quota.scope.entry is None and all(headroom in each.headroom for each in candidates)
    }


def _subject(notice: Notice) -> Notice:
    """Without its counts, job ids and times, which may change at every reading."""
    return replace(notice, text=re.sub(r"\b\d+", "", notice.text))
