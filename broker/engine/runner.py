"""One back end's two tasks: one lists, one submits. Whatever goes wrong in them stays with that back end."""

import asyncio
import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import structlog

from broker.backends.protocol import SAME_QUEUE, Backend, BackendError, Batch
from broker.engine.parts import Parts
from broker.engine.planning import Planner
from broker.engine.staging import Stager
from broker.engine.upkeep import UpkeepRunner
from broker.model.pilots import Ending, Outcome, PilotRef, Place
from broker.model.records import BatchRecord, Pilot
from broker.model.replies import Accepted, InDoubt, Listing, Refused
from broker.model.requests import Request
from broker.model.staging import StagingError
from broker.model.text import brief
from broker.model.work import Work, last_work
from broker.state.clock import wait_for
from broker.state.ledger import Ledger
from broker.state.tracker import NOT_YET_LISTED
from broker.store.database import StoreError

log = structlog.get_logger()

_SHORTEST_PAUSE = 0.25  # Between listings, however often they are asked for.
_SLOW_CALL = 5  # Seconds after which the plan gives this back end's pilots to the others.
_OUTPUTS_AT_ONCE = 500
_SAMPLE_PILOTS = 100  # Pilots whose records may show that two queues are one.


class Runner:
    def __init__(
        self, backend: Backend[Any, Any], ledger: Ledger, planner: Planner, parts: Parts, rng: random.Random
    ) -> None:
        self.backend = backend
        self.name = backend.name
        self.upkeep = UpkeepRunner(backend, ledger, self._new_batch_id, self.list_soon)
        self.error: str | None = None
        self.cycles = 0
        self.cycle_seconds: float | None = None
        self.listed_at: float | None = None
        self.submitting = asyncio.Lock()
        self.stopped = False  # A probe runs in the API's task, which may outlive the runner.
        self._ledger = ledger
        self._planner = planner
        self._parts = parts
        self._rng = rng
        self._stager = Stager(backend, ledger, parts)
        self._tracker = ledger.tracker(backend.name)
        self._tracker.set_unlisted(NOT_YET_LISTED)
        self._list_now = asyncio.Event()
        self._differences_suffice = False  # The last listing was recorded whole.

    @property
    def tried(self) -> bool:
        return bool(self.cycles or self.error)

    def list_soon(self) -> None:
        self._list_now.set()

    async def keep_listing(self, *, with_upkeep: bool) -> None:
        clock = self._ledger.clock
        while True:
            await self.cycle()
            if with_upkeep and not self.error:
                await self._do_upkeep()
            pause = self._ledger.config.broker.interval
            if not self.error and (due := self._tracker.next_settlement(self.backend.settings.settle)):
                pause = min(pause, due - clock.monotonic())
            rest = min(self._ledger.config.broker.interval, max(_SHORTEST_PAUSE, self.cycle_seconds or 0))
            await asyncio.sleep(rest)
            await wait_for(self._list_now, pause - rest)

    async def cycle(self) -> None:
        """List, record, plan."""
        ledger, tracker = self._ledger, self._tracker
        began, everything = ledger.clock.monotonic(), not self._differences_suffice
        self._differences_suffice = False
        try:
            listing = await self.backend.list(everything=everything)
            queue = queue_of(self.backend, listing)
            await self._check_queue(queue, listing)
            tracker.record_listing(await self._with_moved_pilots(listing, began))
            absent = tracker.absent(began)
            endings = await self._outcomes(absent)
            explained, reports = await self._read_outputs(absent, endings or {})
            tracker.conclude(
                None if endings is None else explained, reports, began, self.backend.settings.settle
            )
        except Exception as error:
            self._failed(error)
            return
        self._differences_suffice = True
        if self.error:
            log.info("back end is well again", backend=self.name)
        tracker.listed(queue, began)
        if listing.more_room:
            ledger.health.more_room(self.name, ledger.clock.time())
        ledger.health.credit_running(ledger.clock.time())
        ledger.log_summary()
        with suppress(StoreError):
            await ledger.journal.flush()
        await self._planner.update()
        self.error, self.listed_at = None, ledger.clock.time()
        self.cycles, self.cycle_seconds = self.cycles + 1, ledger.clock.monotonic() - began

    async def _check_queue(self, queue: str, listing: Listing) -> None:
        """Across a restart the file may name another queue, whose listing says nothing of the old pilots."""
        tracker = self._tracker
        if listing.queue:  # `check` can compare only what the file says.
            self._claim(queue)
        if tracker.queue in (None, queue) or tracker.recognizes(listing):
            return
        pilots = [pilot.ref for pilot in islice(tracker.by_job.values(), _SAMPLE_PILOTS)]
        if pilots and not await self._outcomes(pilots):
            raise BackendError(
                f"it now names another queue, which knows none of its {len(tracker.by_job)} live pilots. "
                "Restart with its old settings and drain it, or with a new name for it"
            )

    def _claim(self, queue: str) -> None:
        """Of two back ends that list one queue, the first keeps it."""
        self._tracker.claimed = None
        for name in self._ledger.config.backends:
            if self._ledger.tracker(name).claimed == queue:
                raise BackendError(f"it {SAME_QUEUE.format(name)}")
        self._tracker.claimed = queue

    async def _with_moved_pilots(self, listing: Listing, began: float) -> Listing:
        if listing.gone is not None:
            return listing
        lacking = {pilot.ref: pilot.seen for pilot in self._tracker.lacking(listing, began)}
        moved = await self.backend.follow(lacking) if lacking else ()
        gone = {pilot.job_id for pilot in lacking} - {seen.job_id for seen in moved}
        return replace(listing, pilots=[*listing.pilots, *moved], gone=list(gone))

    async def _outcomes(self, pilots: Sequence[PilotRef]) -> Mapping[PilotRef, Ending] | None:
        try:
            return await self.backend.outcomes(pilots) if pilots else {}
        except BackendError as error:
            log.warning("could not learn how pilots ended", backend=self.name, error=_describe(error))
            return None

    async def _read_outputs(
        self, pilots: Sequence[PilotRef], records: Mapping[PilotRef, Ending]
    ) -> tuple[dict[PilotRef, Ending], dict[PilotRef, Work]]:
        """The endings as the output explains them, and the reports. A fault here costs only those."""
        endings, reports = dict(records), {}
        skipped = {ref for ref, end in endings.items() if end.outcome is Outcome.REMOVED and not end.started}
        skipped |= self._tracker.awaiting_record() - endings.keys()  # They were read when they ended.
        # Only its record says where the output of another factory's pilot is.
        pilots = [pilot for pilot in pilots if (pilot.batch or pilot in endings) and pilot not in skipped]
        deadline = self._ledger.clock.monotonic() + self.backend.settings.timeout
        try:
            for start in range(0, len(pilots), _OUTPUTS_AT_ONCE):
                outputs = await self.backend.outputs(pilots[start : start + _OUTPUTS_AT_ONCE])
                for pilot, stdout in outputs.items():
                    if work := last_work(stdout):
                        reports[pilot] = work
                    if pilot in endings:
                        endings[pilot] = self._parts.read_ending(endings[pilot], stdout)
                if self._ledger.clock.monotonic() > deadline:
                    break
        except Exception as error:
            log.warning("could not read pilots' output", backend=self.name, error=_describe(error))
        return endings, reports

    def _failed(self, error: Exception) -> None:
        text = _describe(error)
        if text != self.error:
            unexpected = not isinstance(error, BackendError)
            log.error("back end cannot be listed", backend=self.name, error=text, exc_info=unexpected)
        self.error = text
        self._tracker.set_unlisted(text)

    async def _do_upkeep(self) -> None:
        try:
            await self.upkeep.carry_out(await self._planner.upkeep_at(self.name))
        except Exception as error:
            unexpected = not isinstance(error, BackendError)
            log.warning("upkeep failed", backend=self.name, error=_describe(error), exc_info=unexpected)

    async def keep_submitting(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._stager.keep_retrying())
            await self._submit_as_planned()

    async def _submit_as_planned(self) -> None:
        planned = self._planner.batches[self.name]
        while True:
            await planned.any.wait()
            async with self.submitting:
                if batch := self._planner.next_batch(self.name, self.backend.max_batch):
                    await self.send(*batch)
            if planned:
                # A batch that is dropped makes no call, and the planner needs its turn.
                await asyncio.sleep(0)
            elif batch:
                with suppress(StoreError):
                    await self._ledger.journal.flush()

    async def send(
        self, place: Place, count: int, *, probe: bool = False, lender: Request | None = None
    ) -> list[Pilot] | str:
        """Reserve and submit what the planner has just allowed. Returns the pilots, or why there are none.

        A probe may go with the credentials of `lender`, a request that stands at another entry.
        """
        ledger = self._ledger
        batch_id = self._new_batch_id()
        try:
            batch = self._stager.make_batch(place, count, batch_id, lender)
        except StagingError as error:
            return self._stager.failed(place, batch_id, error)
        except Exception as error:
            reason = str(error) if isinstance(error, ValueError) else _describe(error)
            ledger.refused(place, count, reason, retry_smaller=False)
            return reason
        terms = ledger.budgets.terms(place, batch.pilot)
        call = ledger.reserve(BatchRecord(batch.id, place, count, ledger.clock.time(), terms, probe))
        pilots = list(call.unlisted.values())
        result: Accepted | Refused | InDoubt = InDoubt("")  # In case this task is cancelled.
        try:
            await ledger.journal.flush()
            if fault := await self._stager.stage(batch):
                result = Refused(fault)
                return fault
            result = await self._call(batch)
        except StoreError as error:
            result = Refused(str(error))
            return result.reason
        finally:
            self._tracker.finish(call, result)

        if isinstance(result, Refused):
            whole, taken = result.taken is None, len(result.taken or ())
            if not (result.out_of_time and taken):
                smaller = whole and count > 1
                ledger.refused(place, count - taken, result.reason, retry_smaller=smaller, full=result.full)
            if not (count := taken):
                return result.reason
            pilots = [pilot for pilot in pilots if pilot.job_id]
        facts = {"entry": place.entry, "sub_entry": place.sub_entry, "client": place.client, "count": count}
        if isinstance(result, InDoubt):
            log.warning("batch is in doubt", **facts, batch=batch.id, reason=result.reason)
            self._tracker.close_until_listed(result.reason)
            self.list_soon()
        else:
            log.info("submitted", **facts, batch=batch.id)
        return pilots

    async def _call(self, batch: Batch[Any]) -> Accepted | Refused | InDoubt:
        if self.stopped:
            return Refused("its back end was stopped")
        timer = asyncio.get_running_loop().call_later(_SLOW_CALL, self._tracker.set_busy, True)
        try:
            result = await self.backend.submit(batch)
            return result if isinstance(result, Accepted) else replace(result, reason=brief(result.reason))
        except Exception as error:
            log.exception("a back end raised an error in a submission", backend=self.name)
            return InDoubt(_describe(error))
        finally:
            timer.cancel()
            self._tracker.set_busy(False)

    def _new_batch_id(self) -> str:
        return f"{self._rng.getrandbits(64):016x}"


def queue_of(backend: Backend[Any, Any], listing: Listing | None = None) -> str:
    return f"{backend.settings.type} {(listing and listing.queue) or backend.queue}"


def _describe(error: Exception) -> str:
    return brief(str(error) if isinstance(error, BackendError) else f"{type(error).__name__}: {error}")
