"""Matches one back end's answers to the pilots that the ledger knows. Only it decides that one has gone."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from typing import TYPE_CHECKING

import structlog

from broker.model import scopes
from broker.model.pilots import Ending, Outcome, PilotRef, Seen, State
from broker.model.records import BatchRecord, Pilot
from broker.model.replies import Accepted, InDoubt, Listing, Refused
from broker.model.work import Work
from broker.state.adoption import adopt

if TYPE_CHECKING:
    from broker.state.ledger import Ledger

log = structlog.get_logger()

NOT_YET_LISTED = "it has not been listed yet"
_RECORD_LOOKUPS = 3  # Accounting can lag behind the queue.
_LOOK_UP_FOR = 86400  # While the records cannot be read.
_UNREPORTED = "a deposed leader may yet send it; if that daemon is dead, `remove --force` clears it"


@dataclass(slots=True)
class Call:
    """A batch whose pilots have not all been listed yet."""

    batch: BatchRecord
    without_id: list[Pilot] = field(default_factory=list)
    unlisted: dict[int, Pilot] = field(default_factory=dict)  # With a job id or without.
    job_ids: set[str] = field(default_factory=set)
    ended: float | None = None  # Monotonic. By then the call has returned, or its process is dead.
    deposed: bool = False  # A former leader recorded it, and may yet wake up and make it.
    answered: float = inf  # Monotonic. When the first listing since its end came back.

    def settles(self, settle: float) -> float:
        """A frozen server takes up a request when it thaws, so doubt lasts from its next answer."""
        assert self.ended is not None
        return (self.answered if self.without_id and settle else self.ended) + settle


class Tracker:
    def __init__(self, name: str, ledger: "Ledger") -> None:
        self.name = name
        self.queue: str | None = None  # The one that was last listed, now or in an earlier run.
        self.claimed: str | None = None  # The one that its listings name, unless another back end has it.
        self.busy = False  # A submission is taking long.
        self.unlisted: str | None = NOT_YET_LISTED  # Why nothing may be submitted to it.
        self.by_job: dict[str, Pilot] = {}
        # Pilots that a release may have made idle, each with the time from which a listing would show it.
        self.releasing: dict[Pilot, float] = {}
        self.without_cpu_time: dict[Pilot, None] = {}  # Ended, and grid accounting waits for that figure.
        self._ledger = ledger
        self._calls: dict[str, Call] = {}
        self._missing: list[Pilot] = []  # Listed before, and no longer.
        self._unexplained: dict[Pilot, int] = {}  # Ended without a record, and how often to look again.
        self._logged_states: set[str] = set()
        self._last_doubt = -inf  # When a call last ended in doubt; monotonic.

    def set_unlisted(self, why: str | None) -> None:
        if why != self.unlisted:
            self.unlisted = why
            self._ledger.marks.mark(scopes.backend(self.name))

    def set_busy(self, busy: bool) -> None:
        if busy != self.busy:
            self.busy = busy
            self._ledger.marks.mark(scopes.backend(self.name))

    def set_queue(self, queue: str | None) -> None:
        if queue != self.queue:
            self.queue = self.claimed = queue
            self._ledger.journal.note("listed", self.name, queue)
            self._ledger.marks.mark_everything()  # Scopes that include an unknown queue are closed.

    def close_until_listed(self, error: str) -> None:
        self._last_doubt = self._ledger.clock.monotonic()
        self.set_unlisted(f"it has not been listed since a call failed: {error}")

    def listed(self, queue: str, began: float) -> None:
        """Reopen the back end, unless a call has ended in doubt since the listing began."""
        self.set_queue(queue)
        if began > self._last_doubt:
            self.set_unlisted(None)

    def restore(self, pilot: Pilot, batch: BatchRecord | None, now: float, unstopped: Container[int]) -> None:
        """Follow a stored pilot. Its submission ended by `now`, unless a former leader may be alive."""
        if pilot.job_id:
            self._set_job_id(pilot, pilot.job_id)
        if batch and not pilot.listed:
            deposed = batch.epoch in unstopped and batch.landed is None and not batch.reason
            call = self._calls.setdefault(
                batch.id, Call(batch, ended=None if deposed else now, deposed=deposed)
            )
            if deposed:
                pilot.reason = _UNREPORTED
                self._ledger.journal.pilot(pilot)
            call.unlisted[pilot.id] = pilot
            if not pilot.job_id:
                call.without_id.append(pilot)

    def await_record(self, pilot: Pilot) -> None:
        """Go on asking for what a provisional ending lacks: its whole record, or only its cpu time."""
        if not (pilot.ending and pilot.ending.provisional):
            return
        if pilot.started is None or pilot.ending.outcome is Outcome.UNKNOWN:
            self._unexplained[pilot] = _RECORD_LOOKUPS
        elif pilot.terms.site:
            self.without_cpu_time[pilot] = None
        else:  # Only grid accounting needs the cpu time, so the site is spared the query.
            self.make_final(pilot)

    def make_final(self, pilot: Pilot, cpu_time: float | None = None) -> None:
        assert pilot.ending
        self._unexplained.pop(pilot, None)
        self.without_cpu_time.pop(pilot, None)
        pilot.ending = replace(pilot.ending, cpu_time=cpu_time, provisional=False)
        self._ledger.journal.pilot(pilot)

    def stop_lookups(self) -> None:
        """The back end has left the configuration, so what is known of its ended pilots is final."""
        for pilot in (*self._unexplained, *self.without_cpu_time):
            self.make_final(pilot)

    def set_unstopped_leaders(self, unstopped: Container[int]) -> bool:
        """End the calls of former leaders that have stopped, or can add no pilot. True if any ended."""
        calls = [call for call in self._calls.values() if call.deposed]
        over = [call for call in calls if call.batch.epoch not in unstopped or not call.without_id]
        for call in over:
            call.ended, call.deposed = self._ledger.clock.monotonic(), False
        return bool(over)

    def awaits_leader(self, pilot: Pilot) -> bool:
        return not pilot.job_id and pilot.batch in self._calls and self._calls[pilot.batch].deposed

    def begin(self, batch: BatchRecord, pilots: list[Pilot]) -> Call:
        call = self._calls[batch.id] = Call(batch, pilots[::-1], {pilot.id: pilot for pilot in pilots})
        return call

    def finish(self, call: Call, result: Accepted | Refused | InDoubt) -> None:
        """A listing may have shown some of the pilots while the call was under way."""
        ledger = self._ledger
        call.ended = ledger.clock.monotonic()
        if isinstance(result, Accepted):
            self._accept(call, result.job_ids)
        elif isinstance(result, Refused) and call.job_ids.issubset(result.taken or ()):
            self._accept(call, result.taken or ())
            refused, call.without_id = call.without_id, []
            for pilot in refused:
                del call.unlisted[pilot.id]
            ledger.cancel_reservation(call.batch, refused, result.reason)
        else:
            ledger.mark_in_doubt(call.batch, call.without_id, result.reason)
        self._review(call)

    def _accept(self, call: Call, job_ids: Sequence[str]) -> None:
        for job_id in job_ids:
            if job_id not in call.job_ids and call.without_id:
                pilot = call.without_id.pop()
                self._set_job_id(pilot, job_id)
                self._ledger.accept(pilot)

    def recognizes(self, listing: Listing) -> bool:
        known = ((seen, self.by_job.get(seen.job_id)) for seen in listing.pilots)
        return any(pilot and pilot.batch == seen.batch for seen, pilot in known)

    def lacking(self, listing: Listing, began: float) -> list[Pilot]:
        """The pilots that a full listing, which began at `began`, should have shown and does not."""
        shown, unseen = {seen.job_id for seen in listing.pilots}, set(self._unseen(began))
        pilots = (self.by_job[job_id] for job_id in sorted(self.by_job.keys() - shown))
        return [pilot for pilot in pilots if pilot.listed or pilot in unseen]

    def record_listing(self, listing: Listing) -> None:
        """It must say which pilots have gone. For a full listing, `lacking` finds those that may have."""
        assert listing.gone is not None
        ledger, by_job = self._ledger, self.by_job
        now = ledger.clock.time()
        unknown: dict[str, Seen] = {}
        for seen in listing.pilots:
            pilot = by_job.get(seen.job_id)
            if pilot is None or pilot.batch != seen.batch:
                pilot = self._find(seen)
                if pilot is None:
                    unknown[seen.job_id] = seen
                    continue
                self._set_job_id(pilot, seen.job_id)
            self._observe(pilot, seen, now)
        if adopted := list(unknown.values()):
            for pilot, seen in zip(adopt(ledger, adopted, now), adopted, strict=True):
                self._set_job_id(pilot, seen.job_id)
                self._observe(pilot, seen, now)
            log.info("adopted pilots by their tags", backend=self.name, count=len(adopted))
        for seen in listing.finished if self._calls else ():
            self._identify(seen)
        for job_id in sorted(listing.gone):
            if job_id in by_job and by_job[job_id].listed:
                self._missing.append(by_job.pop(job_id))

    def _identify(self, finished: Seen) -> None:
        """Give the job's id to a pilot in doubt, so that its record is looked up."""
        call = self._calls.get(finished.batch)
        # After a restart, an id that the call does not know may be that of a pilot that has been recorded.
        if call and len(call.job_ids) + len(call.without_id) == call.batch.count:
            self._accept(call, [finished.job_id])
            call.job_ids.add(finished.job_id)

    def _observe(self, pilot: Pilot, seen: Seen, now: float) -> None:
        if not pilot.listed and (call := self._calls.get(pilot.batch)):
            call.unlisted.pop(pilot.id, None)  # A site may have made more jobs than were submitted.
            call.job_ids.add(seen.job_id)
        self._ledger.observe(pilot, seen, now)
        if seen.state is State.UNKNOWN and pilot.native_state not in self._logged_states:
            self._logged_states.add(pilot.native_state)
            log.warning("unknown state; its pilots still count", backend=self.name, state=pilot.native_state)

    def absent(self, began: float) -> list[PilotRef]:
        """The pilots to look for a record of, after a listing that began at `began`."""
        pilots = (*self._missing, *self._unseen(began), *self._unexplained)
        return [pilot.ref for pilot in pilots if pilot.job_id]

    def _unseen(self, began: float) -> list[Pilot]:
        return [pilot for call in self._ended_before(began) for pilot in call.unlisted.values()]

    def awaiting_record(self) -> set[PilotRef]:
        """The pilots that have already ended, without a record."""
        return {pilot.ref for pilot in self._unexplained}

    def conclude(
        self,
        records: Mapping[PilotRef, Ending] | None,
        reports: Mapping[PilotRef, Work],
        began: float,
        settle: float,
    ) -> None:
        """End the pilots that a listing lacked. `records` is None if the look-up failed."""
        ledger, endings = self._ledger, records or {}
        for pilot in [pilot for pilot, shown in self.releasing.items() if shown <= began]:
            del self.releasing[pilot]
            ledger.marks.mark_pilots(pilot.place)
        for pilot in list(self._unexplained):
            if pilot.ref in endings:
                del self._unexplained[pilot]
                ledger.record_ending(pilot, endings[pilot.ref], reports.get(pilot.ref))
                self.await_record(pilot)
            elif records is not None or ledger.clock.time() - pilot.since >= _LOOK_UP_FOR:
                self._unexplained[pilot] -= 1
                if not self._unexplained[pilot]:
                    self.make_final(pilot)
        ended = [(pilot, endings.get(pilot.ref)) for pilot in self._missing]
        self._missing = []
        for call in self._ended_before(began):
            call.answered = min(call.answered, ledger.clock.monotonic())
            settled = began >= call.settles(settle)
            for pilot in list(call.unlisted.values()):
                if settled or pilot.ref in endings:
                    del call.unlisted[pilot.id]
                    ended.append((pilot, endings.get(pilot.ref)))
            if settled and call.without_id:
                ledger.settle_batch(call.batch, lost=len(call.without_id) == call.batch.count)
                call.without_id.clear()
        for pilot, ending in sorted(ended, key=lambda pair: (pair[1] and pair[1].ended) or 0):
            self._end(pilot, ending, reports.get(pilot.ref))
        for call in list(self._calls.values()):
            self._review(call)

    def next_settlement(self, settle: float) -> float | None:
        """When a listing would next clear up pilots in doubt; monotonic."""
        in_doubt = [call for call in self._calls.values() if call.without_id and call.ended is not None]
        return min((call.settles(settle) for call in in_doubt), default=None)

    def forget(self, pilot: Pilot, why: str) -> None:
        """End a pilot that no listing can settle: its back end is gone, or a former leader is silent."""
        pilot.removal = why
        self._ledger.end(pilot, Ending(Outcome.UNKNOWN, message=why))
        self.by_job.pop(pilot.job_id, None)
        if call := self._calls.get(pilot.batch):
            call.unlisted.pop(pilot.id, None)
            call.without_id = [other for other in call.without_id if other is not pilot]
            self._review(call)

    def _ended_before(self, began: float) -> list[Call]:
        return [call for call in self._calls.values() if call.ended is not None and call.ended < began]

    def _find(self, seen: Seen) -> Pilot | None:
        call = self._calls.get(seen.batch)
        return call.without_id.pop() if call and call.without_id else None

    def _set_job_id(self, pilot: Pilot, job_id: str) -> None:
        # An emptied queue uses its ids again. Unlisted pilots are settled with their submission.
        if (former := self.by_job.get(job_id)) and former.listed:
            self._missing.append(former)
        pilot.job_id = job_id
        self.by_job[job_id] = pilot

    def _end(self, pilot: Pilot, ending: Ending | None, work: Work | None) -> None:
        if self.by_job.get(pilot.job_id) is pilot:
            del self.by_job[pilot.job_id]
        may_come = bool(pilot.job_id)  # A record is found by the job id.
        if ending is None and pilot.removal and pilot.started is None and not pilot.ended_at_site:
            ending = Ending(Outcome.REMOVED, ended=self._ledger.clock.time(), provisional=may_come)
        elif ending is None:
            message = "" if pilot.listed else "no listing ever showed it"
            ending = Ending(Outcome.UNKNOWN, message=message, provisional=may_come)
        self._ledger.end(pilot, ending, work)
        self.await_record(pilot)

    def _review(self, call: Call) -> None:
        """Settle the batch once all its pilots have job ids, and forget the call once all are listed."""
        if call.ended is None:
            return
        if not call.without_id:
            self._ledger.settle_batch(call.batch, lost=False)
        if not call.unlisted:
            del self._calls[call.batch.id]
