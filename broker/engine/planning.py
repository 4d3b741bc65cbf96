"""Keeps the plan up to date: only the entries that a change has touched are planned again."""

import asyncio
import random
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from math import inf

import structlog

from broker.engine.planned_batches import PlannedBatches
from broker.engine.shared_quotas import SharedQuotas
from broker.model import scopes
from broker.model.decisions import Decision
from broker.model.pilots import Place
from broker.model.scopes import Scope
from broker.policy.plan import EntryPlan, Plan
from broker.policy.planner import admit, plan
from broker.policy.snapshot import Snapshot
from broker.policy.upkeep import EntryUpkeep
from broker.state.clock import wait_for
from broker.state.controls import Controls
from broker.state.ledger import Ledger
from broker.state.quotas import Quotas
from broker.state.snapshot import SnapshotBuilder, client_snapshot

log = structlog.get_logger()

# The event loop gets a turn after so many clients at entries, and a larger plan is made in a thread.
_SLICE = 200
_SHORTEST_PAUSE = 0.001  # A time that rounds to now must not make the planner spin.
_LOGGED_AT_CAUSE = ("unlisted", "backoff", "staging")  # Once, and not for each request that it holds back.


class Planner:
    def __init__(self, ledger: Ledger, rng: random.Random, shadow: bool) -> None:
        self.plans: Plan = {}
        self.decisions: dict[str, list[Decision]] = {}  # By entry.
        self.batches: dict[str, PlannedBatches] = defaultdict(PlannedBatches)  # By back end.
        self._ledger = ledger
        self._rng = rng
        self._shadow = shadow
        self._shared_quotas = SharedQuotas()
        self._shared_scopes: dict[str, frozenset[Scope]] = {}  # By entry.
        self._until = inf  # When the first plan may run out.
        self._sent: Counter[Place] = Counter()  # Since the latest update began.
        self._updating = asyncio.Lock()

    async def keep_planning(self) -> None:
        while True:
            await self.update()
            pause = min(self._until - self._ledger.clock.time(), self._ledger.config.broker.interval)
            await wait_for(self._ledger.marks.changed, max(pause, _SHORTEST_PAUSE))
            if len(self._ledger.marks.places) > _SLICE:
                await asyncio.sleep(
                    0.05
                )  # A listing's departures follow in a moment; one plan does for both.

    async def update(self) -> None:
        """Plan for all that had changed before this call."""
        async with self._updating:
            ledger, marks, now = self._ledger, self._ledger.marks, self._ledger.clock.time()
            ledger.expire()
            entries = self.entries_in(None if marks.everything else marks.scopes)
            entries.update(place.entry for place in marks.places)
            recounted = {scope for place in marks.places for scope in ledger.config.scopes_of(place)}
            marks.clear()
            self._sent.clear()
            if self._until <= now:
                entries.update(name for name, each in self.plans.items() if each.until <= now)
                self._until = min(
                    (each.until for each in self.plans.values() if each.until > now), default=inf
                )
            if entries and (made := await self._plan(entries, recounted, ledger.controls, self._rng)):
                await self._put_in_force(*made)

    def next_batch(self, backend: str, most: int) -> tuple[Place, int] | None:
        """Checked against the ledger as it is now, so the caller must reserve it before any `await`."""
        ledger, batches = self._ledger, self.batches[backend]
        if (planned := batches.pop()) is None:
            return None
        ledger.expire()
        place, count = planned
        snapshot = client_snapshot(ledger, place.entry, place.client)
        size = min(count, ledger.batch_sizes.most(place, most))
        admitted = admit(snapshot, self.plans.get(place.entry, _NO_PLAN), place, size)
        self._sent[place] += admitted
        if admitted < size:
            ledger.marks.mark_pilots(place)
        elif size < count:
            batches.add(place, count - size)
        return (place, admitted) if admitted else None

    async def upkeep_at(self, backend: str) -> list[EntryPlan]:
        """Where upkeep is due for entries at the back end, it is decided again by the ledger as it is now."""
        scope, found, size = scopes.backend(backend), [], 0
        for name, old in [each for each in self.plans.items() if each[1].upkeep_due]:
            if scope in self._shared_scopes.get(name, ()):
                builder = SnapshotBuilder(self._ledger)
                entry = builder.add(name, old.excess_since)
                found.append(EntryUpkeep(builder.build(), entry).plan())
                size = await _yield_each_slice(size, len(entry.clients))
        return found

    async def preview(
        self, controls: Controls, changed: Collection[Scope]
    ) -> list[tuple[Decision, Decision]]:
        """The decisions that other controls of these scopes bear on: each as it is, and as it would be."""
        after = await self._plan(self.entries_in(changed), set(), controls, random.Random(0))
        before = after and await self._plan(set(after[1]), set(), self._ledger.controls, random.Random(0))
        if not (before and after):  # A reload came between.
            return await self.preview(controls, changed)
        old = {(each.entry, each.client): each for own in before[1].values() for each in own.decisions}
        new = (each for own in after[1].values() for each in own.decisions)
        return [(old[each.entry, each.client], each) for each in new if (each.entry, each.client) in old]

    def entries_in(self, changed: Collection[Scope] | None) -> set[str]:
        """None stands for all scopes."""
        if changed is None:
            return {*self.plans, *self._ledger.demand.by_entry(), *self._ledger.pilots.entries()}
        entries = {scope.entry for scope in changed if scope.entry is not None}
        if shared := {scope for scope in changed if scope.entry is None}:
            entries.update(name for name, own in self._shared_scopes.items() if not own.isdisjoint(shared))
        return entries

    async def _plan(
        self, entries: set[str], recounted: set[Scope], controls: Controls, rng: random.Random
    ) -> tuple[Snapshot, Plan] | None:
        """Plan these entries and all that compete with them. None if a reload has overtaken the work."""
        config = self._ledger.config
        entries = self._with_competitors(entries, recounted, controls)
        while True:
            builder, size = SnapshotBuilder(self._ledger, controls), 0
            for name in sorted(entries):
                clients = len(builder.add(name, self.plans.get(name, _NO_PLAN).excess_since).clients)
                size = await _yield_each_slice(size, clients)
                if self._ledger.config is not config:
                    return None
            snapshot = builder.build()
            made = plan(snapshot, rng) if size <= _SLICE else await asyncio.to_thread(plan, snapshot, rng)
            if self._ledger.config is not config:
                return None
            shared = (quota for scope, own in snapshot.quotas.items() if scope.entry is None for quota in own)
            if not (more := self._shared_quotas.competitors(shared, made) - entries):
                return snapshot, made
            entries = self._with_competitors(entries | more, set(), controls)

    def _with_competitors(self, entries: set[str], recounted: set[Scope], controls: Controls) -> set[str]:
        """As far as the last plans tell. `recounted` are further scopes whose counts have changed."""
        reader, unchecked, added = Quotas(self._ledger, controls), self._shared_quotas.scopes(), entries
        while added and unchecked:
            touched = unchecked & recounted.union(*(self._shared_scopes.get(name, ()) for name in added))
            unchecked -= touched
            quotas = (quota for scope in touched for quota in reader.for_planning(scope))
            added = self._shared_quotas.competitors(quotas, {}) - entries
            entries = entries | added
        return entries

    async def _put_in_force(self, snapshot: Snapshot, made: Plan) -> None:
        # A site may have room for only the first batch, so no entry may always come first.
        size, entries = 0, list(snapshot.entries)
        self._rng.shuffle(entries)
        for state in entries:
            name, new = state.name, made[state.name]
            self._shared_quotas.record(snapshot.quotas, name, self.plans.get(name, _NO_PLAN), new)
            _log_changes(self.decisions.pop(name, ()), new.decisions, self._shadow)
            self.plans[name], self._shared_scopes[name] = new, state.shared_scopes
            if new.decisions:
                self.decisions[name] = new.decisions
            if not state.clients:
                del self.plans[name], self._shared_scopes[name]
            # The old plan's batches went on while this one was made.
            planned = (each for decision in new.decisions for each in decision.placements.items())
            placements = [
                (place, count - self._sent[place]) for place, count in planned if count > self._sent[place]
            ]
            self._rng.shuffle(placements)  # A plan can be replaced midway, so no client may always come last.
            for backend in {*self.batches, *(place.backend for place, _ in placements)}:
                self.batches[backend].replace(
                    name, [each for each in placements if each[0].backend == backend]
                )
            if new.until < self._until:
                self._until = max(new.until, self._ledger.clock.time() + _SHORTEST_PAUSE)
                self._ledger.marks.changed.set()
            size = await _yield_each_slice(size, len(state.clients))


_NO_PLAN = EntryPlan()


async def _yield_each_slice(done: int, more: int) -> int:
    """Adds up the work, and lets other tasks run after each slice of it."""
    if (done + more) // _SLICE > done // _SLICE:
        await asyncio.sleep(0)
    return done + more


def _log_changes(before: Iterable[Decision], decisions: Iterable[Decision], shadow: bool) -> None:
    """Only what differs from the last plan, so that a steady broker is quiet."""
    last_of = {decision.client: decision for decision in before}
    for decision in decisions:
        if not decision.wanted:
            continue
        last, reason = last_of.get(decision.client), decision.reason
        about = {"entry": decision.entry, "client": decision.client}
        if shadow and decision.submit and not (last and last.submit == decision.submit):
            log.info("would submit", **about, count=decision.submit)
        if reason.code not in ("met", *_LOGGED_AT_CAUSE) and not (last and last.reason.code == reason.code):
            log.info("request is held back", **about, wanted=decision.wanted, reason=reason.text)
