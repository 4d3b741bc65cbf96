"""The owner of all that changes. Nothing here awaits, and each change marks the scopes that it touches."""

import random
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection
from dataclasses import replace
from math import inf

import structlog

from broker.config.effective import Config
from broker.config.fields import Table
from broker.model import scopes
from broker.model.health import health_key
from broker.model.pilots import Ending, Outcome, Place, Seen, State
from broker.model.records import BatchRecord, Pilot, Spend, Terms
from broker.model.scopes import Scope
from broker.model.text import brief
from broker.model.work import Work
from broker.policy.spending import charge, reservation, spent_before_hold
from broker.policy.usage import Usage, usage_of
from broker.state.announcements import Announcements
from broker.state.batch_sizes import BatchSizes
from broker.state.budgets import Budgets
from broker.state.clock import Clock, SteadyClock
from broker.state.controls import Controls
from broker.state.credentials import Credentials
from broker.state.demand import Demand
from broker.state.faults import Faults
from broker.state.health import SiteHealth
from broker.state.journal import Journal
from broker.state.marks import Marks
from broker.state.pilots import LivePilots
from broker.state.rates import Rates
from broker.state.staging import StagingFaults
from broker.state.tracker import Call, Tracker
from broker.state.work import WorkLog
from broker.store.changes import Saved
from broker.store.store import Store

log = structlog.get_logger()

_ENDED_KEPT = 10_000


class Ledger:
    def __init__(self, config: Config, store: Store, saved: Saved, clock: Clock, rng: random.Random) -> None:
        self.config = config
        self.clock = SteadyClock(clock, saved.notes.get("clock", {}).get("proven"))
        self.marks = Marks()
        self.journal = Journal(store, self.marks.mark_everything)
        self.pilots = LivePilots(config, saved.pilots)
        self.rates = Rates(config)
        self.budgets = Budgets(config, self.journal, saved)
        self.controls = Controls(self.journal, self.marks, saved, clock.time())
        self.announcements = Announcements(self.journal, saved)
        self.demand = Demand(config, self.journal, self.marks, saved, self.clock)
        self.health = SiteHealth(
            config, self.journal, self.marks, self.controls, self.demand, self.pilots, saved, rng
        )
        self.batch_sizes = BatchSizes(clock)
        self.credentials = Credentials(self.marks)
        self.oauth_notes = saved.notes.get("oauth", {})  # As they were at the start.
        self.faults = Faults()
        self.staging = StagingFaults(self.marks, self.faults)
        self.work = WorkLog(self.journal, saved)
        self.trackers: dict[str, Tracker] = {}
        self.renews: dict[str, Callable[[Table], bool]] = {}  # Each back end's `Backend.renews`.
        # By back end and batch: renewed pool tokens that are to reach glideins through their collectors.
        self.sealed_tokens: dict[str, dict[str, tuple[Place, str]]] = {}
        # Since the daemon started, by entry and by "submitted", "refused", "started" or an outcome.
        self.event_counts: Counter[tuple[str, str]] = Counter()
        self.latest_ended: deque[Pilot] = deque(maxlen=_ENDED_KEPT)  # The newest first, for sources.
        self.finished_batches: dict[str, list[str]] = defaultdict(list)  # By back end: ready for clean-up.
        for spent, backend in saved.notes.get("spent", {}).items():
            self.finished_batches[backend].append(spent)
        self._unlogged: Counter[tuple[str, str]] = Counter()
        self._live_in_batch = Counter(pilot.batch for pilot in saved.pilots)
        self.live_batches = {key: saved.batches[key] for key in self._live_in_batch if key in saved.batches}
        self._places: dict[Place, Place] = {}
        self.last_id: int = saved.notes.get("counter", {}).get("pilot", 0)
        self._epoch = saved.epoch
        self._restore(saved)
        self.reconfigure(config)
        self._rewind(clock.time())
        self.journal.note("clock", "proven", self.clock.proven_for_successor())

    def _restore(self, saved: Saved) -> None:
        now, monotonic = self.clock.time(), self.clock.monotonic()
        for name, queue in saved.notes.get("listed", {}).items():
            self.tracker(name).queue = self.tracker(name).claimed = queue
        for batch in sorted(saved.batches.values(), key=lambda batch: batch.landed or 0):
            if batch.landed is None:
                self.rates.begin(batch.id, batch.place, batch.count)
            elif batch.result != "refused":
                self.rates.add(monotonic - max(now - batch.landed, 0), batch.place, batch.count)
        for pilot in saved.pilots:
            its_batch = saved.batches.get(pilot.batch)
            self.tracker(pilot.place.backend).restore(pilot, its_batch, monotonic, saved.unstopped)
            backend = self.config.backends.get(pilot.place.backend)
            if backend and pilot.state is State.HELD and pilot.releases and not pilot.on_node:
                # The last daemon may have died before a listing showed its release.
                self.tracker(pilot.place.backend).releasing[pilot] = monotonic + backend.settle
        for pilot in saved.provisional:
            self.tracker(pilot.place.backend).await_record(pilot)
        in_doubt = {pilot.batch for pilot in saved.pilots if not pilot.listed}
        for batch in saved.batches.values():
            if batch.id not in in_doubt:
                self.settle_batch(batch, lost=False)

    def _rewind(self, now: float) -> None:
        """The last daemon's clock may have been ahead of this one."""
        self.health.rewind(now)
        self.controls.rewind()
        for pilot in self.pilots.by_id.values():
            pilot.since = min(pilot.since, now)

    def expire(self) -> None:
        """Let requests, controls and credentials begin and run out. It costs nothing while none is due."""
        if (now := self.clock.time()) >= self.marks.next_expiry:
            self.marks.next_expiry = min(
                part.expire(now) for part in (self.controls, self.demand, self.credentials)
            )

    def tidy(self) -> None:
        """Once an interval: follow the clock, and delete what has surely run out."""
        self._follow_clock()
        self.expire()
        self.controls.tidy(self.clock.proven())
        self.demand.tidy(self.clock.proven())

    def prune(self, cutoff: float) -> None:
        """Forget what is no longer needed. History before `cutoff` is being deleted."""
        self.budgets.fold_old_days(self.clock.proven())
        self.work.forget_old_days(self.clock.proven())
        self.credentials.forget_unused(self.clock.proven())
        # Without a record of their request, idle pilots would count as adopted and never be removed.
        self.demand.forget_unseen(cutoff, keep=lambda entry, client: client in self.pilots.clients(entry))
        self.journal.note("clock", "proven", self.clock.proven_for_successor())

    def _follow_clock(self) -> None:
        """Once a jump of the clock has lasted, move all waits with it."""
        if seconds := self.clock.follow():
            log.warning("the clock has been set, and the broker now follows it", seconds=round(seconds))
            for part in (self.health, self.controls, self.demand):
                part.shift(seconds)
            for pilot in self.pilots.by_id.values():
                pilot.since += seconds
                self.journal.pilot(pilot)
            self.marks.expire_at(-inf)
            self.marks.mark_everything()

    def reconfigure(self, config: Config) -> None:
        old, self.config = self.config, config
        self._places.clear()
        self.journal.changes.renames |= config.renames
        # Only these entries' pilots count in other scopes than before.
        moved = {
            name for name in {*old.entries, *config.entries} if _groups(old, name) != _groups(config, name)
        }
        for former in config.renames.keys() & self.pilots.entries():
            moved.update((former, config.renames[former]))
        self.pilots.reconfigure(config, moved)
        self.rates.reconfigure(config, moved | config.renames.keys())
        for part in (self.budgets, self.health, self.controls, self.demand, self.work, self.staging):
            part.reconfigure(config)
        for name in config.backends:
            self.tracker(name)
        for name in self.trackers.keys() - config.backends.keys():
            self.trackers[name].stop_lookups()
        for entry in self.pilots.entries() if config.budgets else ():
            for place in self.pilots.places(entry):
                self.budgets.check_billing(place)
        self.marks.mark_everything()

    def clients_at(self, entry: str) -> list[str]:
        """The clients with a request or pilots at the entry."""
        return list({**self.demand.by_entry().get(entry, {}), **self.pilots.clients(entry)})

    def scopes_at(self, name: str, clients: Collection[str] | None = None) -> Collection[Scope]:
        """Every scope that the entry's pilots count in, its own first. With `clients`, only theirs."""
        entry, by_client = self.config.entries.get(name), self.pilots.clients(name)
        if clients is None:
            clients = [*sorted(self.clients_at(name)), *(entry.limits_by_client if entry else ())]
        subs = entry.sub_entries.values() if entry else ()
        places = [place for client in clients for place in by_client.get(client, ())]
        found = [
            scopes.entry(name),
            *(scopes.sub_entry(name, sub.name) for sub in subs),
            *(scopes.sub_entry(name, place.sub_entry) for place in places),
            *(scopes.entry_client(name, client) for client in clients),
            *map(scopes.client, clients),
            *(scopes.group(group) for sub in subs for group in sub.groups),
            *(scopes.backend(backend) for sub in subs for backend in sub.backends),
            *(scopes.backend(place.backend) for place in places),
        ]
        return dict.fromkeys(found)

    def tracker(self, backend: str) -> Tracker:
        if backend not in self.trackers:
            self.trackers[backend] = Tracker(backend, self)
        return self.trackers[backend]

    def reserve(self, batch: BatchRecord) -> Call:
        """From here on the batch's pilots count toward every limit.

        This marks nothing, since the plan has allowed for them. Their first listing or their refusal does.
        """
        self.budgets.check_billing(batch.place)
        pilots = [
            self.new_pilot(batch.place, batch.id, batch.terms, batch.created) for _ in range(batch.count)
        ]
        batch.epoch = self._epoch
        self.journal.changes.batches[batch.id] = batch
        self.rates.begin(batch.id, batch.place, batch.count)
        self.budgets.book(batch.place, batch.created, Spend().plus(reservation(batch.terms), batch.count))
        self.live_batches[batch.id] = batch
        return self.tracker(batch.place.backend).begin(batch, pilots)

    def is_probe(self, pilot: Pilot) -> bool:
        return pilot.batch in self.live_batches and self.live_batches[pilot.batch].probe

    def ask_removal(self, pilot: Pilot, why: str) -> None:
        pilot.removal = why
        self.journal.pilot(pilot)
        self.journal.event(pilot, self.clock.time(), "removal asked", why)

    def ask_release(self, pilot: Pilot, why: str) -> None:
        pilot.releases, pilot.since = pilot.releases + 1, self.clock.time()
        self.journal.pilot(pilot)
        self.journal.event(pilot, pilot.since, "release asked", why)
        self.marks.mark_pilots(pilot.place)

    def reserve_release(self, record: BatchRecord, pilots: list[Pilot]) -> None:
        """A release counts toward the rates. A pilot that has run is charged for it, as it will run again."""
        self.store_batch(record)
        self.rates.begin(record.id, record.place, record.count)
        for pilot in pilots:
            if not pilot.at_site:
                self.budgets.book(pilot.place, pilot.submitted, spent_before_hold(pilot))
                pilot.started = None
            self.tracker(pilot.place.backend).releasing[pilot] = inf

    def settle_release(self, record: BatchRecord, pilots: list[Pilot], settle: float) -> None:
        """The call has ended. The pilots count as idle until a listing that begins `settle` from now."""
        record.result, record.landed = "released", self.clock.latest()
        self.store_batch(record)
        self.rates.end(record.id, self.clock.monotonic())
        releasing = self.tracker(record.place.backend).releasing
        releasing.update(dict.fromkeys(pilots, self.clock.monotonic() + settle))

    def accept(self, pilot: Pilot) -> None:
        self.pilots.move(pilot, State.IDLE)
        self.journal.pilot(pilot)

    def mark_in_doubt(self, batch: BatchRecord, pilots: list[Pilot], reason: str) -> None:
        for pilot in pilots:
            pilot.reason = reason
            self.journal.pilot(pilot)
        batch.reason = reason
        self.store_batch(batch)

    def cancel_reservation(self, batch: BatchRecord, pilots: list[Pilot], reason: str) -> None:
        """These pilots were refused: what they had reserved is given back. Any others make up the batch."""
        self.store_batch(batch)
        self.rates.end(batch.id, None)
        if len(pilots) < batch.count:
            batch.count -= len(pilots)
            self.rates.begin(batch.id, batch.place, batch.count)
        else:
            batch.result, batch.reason, batch.landed = "refused", reason, self.clock.time()
        self.marks.mark_pilots(batch.place)
        self.budgets.book(batch.place, batch.created, Spend().plus(reservation(batch.terms), -len(pilots)))
        for pilot in pilots:
            self._drop(pilot)
            self.journal.changes.cancelled.add(pilot.id)

    def refused(
        self, place: Place, count: int, reason: str, *, retry_smaller: bool, full: bool = False
    ) -> None:
        self.event_counts[place.entry, "refused"] += count
        if retry_smaller:
            log.info("batch refused; trying fewer", **health_key(place)._asdict(), count=count, reason=reason)
            self.batch_sizes.cut(place, count, reason)
        else:
            self.batch_sizes.let_grow(place)
            self.health.refused(place, f"it refused pilots: {reason}", self.clock.time(), full=full)

    def settle_batch(self, batch: BatchRecord, *, lost: bool) -> None:
        """Record that no more pilots of the batch will reach the queue."""
        if batch.landed is not None:
            return
        batch.result, batch.landed = "lost" if lost else "accepted", self.clock.latest()
        self.store_batch(batch)
        self.rates.end(batch.id, self.clock.monotonic())
        if not lost:
            self.event_counts[batch.place.entry, "submitted"] += batch.count
            self.health.accepted(batch.place)
            self.batch_sizes.let_grow(batch.place)
            return
        log.warning("a batch in doubt never arrived", batch=batch.id, entry=batch.place.entry)
        if batch.reason:  # With no reason the daemon died during the call, and the site is not at fault.
            self.batch_sizes.cut(batch.place, batch.count, batch.reason)
            self.health.refused(batch.place, f"a batch never arrived: {batch.reason}", self.clock.time())

    def observe(self, pilot: Pilot, seen: Seen, now: float) -> None:
        on_node = seen.started is not None or seen.state is State.RUNNING
        billing = pilot.billing if seen.billing is None else seen.billing
        reason = seen.reason and brief(seen.reason)
        if (
            pilot.listed
            and (pilot.state, pilot.on_node, pilot.billing) == (seen.state, on_node, billing)
            and (pilot.native_state, pilot.reason, pilot.hold_is_transient)
            == (seen.native_state, reason, seen.passing)
            and (pilot.at_site, pilot.ended_at_site) == (seen.at_site, seen.ended)
            and (not seen.site_job_id or pilot.site_job_id == seen.site_job_id)
        ):
            return
        native_state, site_job_id, node = map(brief, (seen.native_state, seen.site_job_id, seen.node))
        starts, was_listed = on_node and pilot.started is None, pilot.listed
        before = charge(pilot) if billing is not None and (starts or billing != pilot.billing) else None
        if on_node and not pilot.on_node and (pilot.releases or not starts):
            pilot.work = None  # It runs anew, and its reports count from zero.
        pilot.listed, pilot.on_node, pilot.billing = True, on_node, billing
        pilot.native_state, pilot.reason = sys.intern(native_state), sys.intern(reason)
        pilot.hold_is_transient, pilot.at_site, pilot.ended_at_site = seen.passing, seen.at_site, seen.ended
        pilot.site_job_id, pilot.node = site_job_id or pilot.site_job_id, node or pilot.node
        if starts:
            pilot.removal = ""  # It started first, so the removal spared it.
            self._start(pilot, seen.started or now, now)
        if before is not None:
            self.recharge(pilot, before)
        if before is not None or not was_listed:
            self.budgets.saw_billing(pilot)
        if seen.state is not pilot.state:
            self._change_state(pilot, seen.state, now)
        self.marks.mark_pilots(pilot.place)
        self.journal.pilot(pilot)

    def _change_state(self, pilot: Pilot, state: State, now: float) -> None:
        was = pilot.state
        self.pilots.move(pilot, state)
        if (was, state) != (State.IN_DOUBT, State.IDLE):
            pilot.since = now
        # Submission, start and end are in the pilot's own row.
        if (
            State.HELD in (was, state)
            or state is State.UNKNOWN
            or (was, state) == (State.RUNNING, State.IDLE)
        ):
            self.journal.event(pilot, now, state.value, pilot.reason or pilot.native_state)
        if state is State.HELD and not pilot.on_node and not pilot.ended_at_site:
            self._count_event(pilot, "held")
            self.health.held(pilot, now)

    def end(self, pilot: Pilot, ending: Ending, work: Work | None = None) -> None:
        self._drop(pilot)
        pilot.since = self.clock.time()
        self.record_ending(pilot, ending, work)
        self.latest_ended.appendleft(pilot)
        self.demand.pilot_ended(pilot.place.entry, pilot.place.client)
        self._count_event(pilot, ending.outcome.value)

    def record_ending(self, pilot: Pilot, ending: Ending, work: Work | None = None) -> None:
        """Record how a pilot ended, or correct that from a late record. `work` is from its output."""
        now, before = self.clock.time(), charge(pilot)
        counted = usage_of(pilot, now) if pilot.ending else Usage()
        self.work.read_from_output(pilot, work)
        ending = replace(ending, message=brief(ending.message), node=brief(ending.node))
        if ending.outcome is Outcome.REMOVED and pilot.removal and not pilot.ended_at_site:
            ending = replace(ending, message=pilot.removal)
        pilot.ending, pilot.place = ending, self.renamed(pilot.place)
        if pilot.started is None and ending.started:
            self._start(pilot, ending.started, now)
        pilot.started, pilot.node = ending.started or pilot.started, ending.node or pilot.node
        if ending.billing is not None:
            pilot.billing = ending.billing
        if ending.outcome is not Outcome.UNKNOWN and (ending.billing is not None or not pilot.listed):
            self.budgets.saw_billing(pilot)
        self.recharge(pilot, before)
        self.work.count_ended(pilot, counted)
        if not self.staging.excuses(pilot, ending):
            self.health.ended(pilot, ending, now)
        self.marks.mark_pilots(pilot.place)
        self.journal.pilot(pilot)

    def cleaned_up(self, backend: str, count: int) -> None:
        """The files of the first `count` of its finished batches have been removed."""
        for batch in self.finished_batches[backend][:count]:
            self.journal.note("spent", batch, None)
        del self.finished_batches[backend][:count]

    def log_summary(self) -> None:
        """Log what pilots have done since the last time: one line for an entry, however many they are."""
        by_entry: dict[str, dict[str, int]] = defaultdict(dict)
        for (entry, what), count in self._unlogged.items():
            by_entry[entry][what] = count
        for entry, counts in by_entry.items():
            log.info("pilots", entry=entry, **counts)
        self.event_counts.update(self._unlogged)
        self._unlogged.clear()

    def _count_event(self, pilot: Pilot, what: str) -> None:
        self._unlogged[pilot.place.entry, what] += 1

    def _start(self, pilot: Pilot, started: float, now: float) -> None:
        pilot.started = started
        self._count_event(pilot, "started")
        self.health.started(pilot, now)

    def recharge(self, pilot: Pilot, before: Spend) -> None:
        self.budgets.book(pilot.place, pilot.submitted, charge(pilot).plus(before, -1))

    def renamed(self, place: Place) -> Place:
        """The place under its entry's present name, as one object for all its pilots."""
        return self._places.get(place) or self._places.setdefault(place, self.config.renamed(place))

    def store_batch(self, batch: BatchRecord) -> None:
        batch.place = self.renamed(batch.place)
        self.journal.changes.batches[batch.id] = batch

    def new_pilot(
        self, place: Place, batch: str, terms: Terms, submitted: float, state: State = State.IN_DOUBT
    ) -> Pilot:
        self.last_id += 1
        self.journal.changes.notes["counter", "pilot"] = self.last_id
        pilot = Pilot(self.last_id, place, batch, terms, submitted, state, since=submitted)
        self._live_in_batch[batch] += 1
        self.pilots.add(pilot)
        self.journal.pilot(pilot)
        return pilot

    def _drop(self, pilot: Pilot) -> None:
        self.pilots.discard(pilot)
        self._live_in_batch[pilot.batch] -= 1
        if not self._live_in_batch[pilot.batch]:
            del self._live_in_batch[pilot.batch]
            self.live_batches.pop(pilot.batch, None)
            if pilot.batch:
                self.finished_batches[pilot.place.backend].append(pilot.batch)
                self.journal.note("spent", pilot.batch, pilot.place.backend)


def _groups(config: Config, entry: str) -> dict[str, tuple[str, ...]]:
    subs = config.entries[entry].sub_entries.values() if entry in config.entries else ()
    return {sub.name: sub.groups for sub in subs} if any(sub.groups for sub in subs) else {}
