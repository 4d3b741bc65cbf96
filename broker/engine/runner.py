"""One back end's two tasks: one lists, one submits. Whatever goes wrong in them stays with that back end."""

import asyncio
import tempfile
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import structlog

from broker.backends.protocol import Backend, BackendError, Batch
from broker.engine.releases import releasable
from broker.model.pilots import Ending, PilotRef, Place
from broker.model.records import BatchRecord, Pilot, Terms
from broker.model.replies import Accepted, InDoubt, Listing, Refused
from broker.model.text import brief
from broker.state.clock import wait_for
from broker.state.pilots import health_key
from broker.store.database import StoreError

if TYPE_CHECKING:
    from broker.engine.engine import Engine

log = structlog.get_logger()

_SHORTEST_PAUSE = 0.25  # Between listings, however often they are asked for.
_SLOW_CALL = 5  # From then on a back end leaves the room that it shares to the others.
_WITNESSES = 100  # Pilots whose records may show that two queues are one.


class Runner:
    def __init__(self, backend: Backend[Any, Any], engine: "Engine") -> None:
        self.backend = backend
        self.name = backend.name
        self.error: str | None = None
        self.cycles = 0
        self.cycle_seconds: float | None = None
        self.listed_at: float | None = None
        self.submitting = asyncio.Lock()
        self.stopped = False  # A probe runs in the API's task, which may outlive the runner.
        self._engine = engine
        self._ledger = engine.ledger
        self._tracker = engine.ledger.tracker(backend.name)
        self._tracker.unlisted = "it has not been listed yet"
        self._planned: deque[tuple[Place, int]] = deque()
        self._has_work = asyncio.Event()
        self._list_now = asyncio.Event()
        self._doubted = float("-inf")  # When a call last ended in doubt.
        self._in_step = False  # The last listing was taken in, so differences will do.

    @property
    def tried(self) -> bool:
        return bool(self.cycles or self.error)

    def assign(self, placements: Sequence[tuple[Place, int]]) -> None:
        """Replaces what the last plan left: nothing is reserved until just before its call."""
        self._planned = deque(placements)
        if placements:
            self._has_work.set()

    def hurry(self) -> None:
        self._list_now.set()

    async def keep_listing(self) -> None:
        clock = self._ledger.clock
        while True:
            await self.cycle()
            if not self.error and not self._engine.shadow:
                await self._do_chores()
            pause = self._ledger.config.broker.interval
            if not self.error and (due := self._tracker.next_settlement(self.backend.settings.settle)):
                pause = min(pause, due - clock.monotonic())
            rest = min(self._ledger.config.broker.interval, max(_SHORTEST_PAUSE, self.cycle_seconds or 0))
            await asyncio.sleep(rest)
            await wait_for(self._list_now, pause - rest)

    async def cycle(self) -> None:
        """List, record, plan."""
        ledger, tracker = self._ledger, self._tracker
        began, everything = ledger.clock.monotonic(), not self._in_step
        self._in_step = False
        try:
            listing = await self.backend.list(everything=everything)
            await self._check_queue(listing)
            tracker.take(listing)
            self._engine.outdate()
            tracker.conclude(await self._outcomes(tracker.absent(began)), began, self.backend.settings.settle)
        except Exception as error:
            self._failed(error)
            return
        self._in_step = True
        if self.error:
            log.info("back end is well again", backend=self.name)
        if tracker.queue != queue_of(self.backend):
            tracker.queue = queue_of(self.backend)
            ledger.journal.note("listed", self.name, tracker.queue)
        if began > self._doubted:
            tracker.unlisted = None
        ledger.health.take_proofs(ledger.clock.time())
        ledger.log_summary()
        self._engine.outdate()
        with suppress(StoreError):
            await ledger.journal.flush()
        self._engine.plan()
        self.error, self.listed_at = None, ledger.clock.time()
        self.cycles, self.cycle_seconds = self.cycles + 1, ledger.clock.monotonic() - began

    async def _check_queue(self, listing: Listing) -> None:
        """Across a restart the file may name another queue, whose listing says nothing of the old pilots."""
        tracker = self._tracker
        if tracker.queue in (None, queue_of(self.backend)) or tracker.recognizes(listing):
            return
        pilots = [pilot.ref for pilot in islice(tracker.by_job.values(), _WITNESSES)]
        if pilots and not await self._outcomes(pilots):
            raise BackendError(
                f"it now names another queue, which knows none of its {len(tracker.by_job)} live pilots. "
                "Restart with its old settings and drain it, or with a new name for it"
            )

    async def _outcomes(self, pilots: Sequence[PilotRef]) -> Mapping[PilotRef, Ending] | None:
        try:
            return await self.backend.outcomes(pilots) if pilots else {}
        except BackendError as error:
            log.warning("could not learn how pilots ended", backend=self.name, error=_describe(error))
            return None

    def _failed(self, error: Exception) -> None:
        text = _describe(error)
        if text != self.error:
            unexpected = not isinstance(error, BackendError)
            log.error("back end cannot be listed", backend=self.name, error=text, exc_info=unexpected)
        self.error = self._tracker.unlisted = text
        self._engine.outdate()

    async def keep_submitting(self) -> None:
        while True:
            await self._has_work.wait()
            async with self.submitting:
                self._engine.plan()
                if not self._planned:
                    self._has_work.clear()
                    continue
                place, count = self._planned.popleft()
                if count > (most := self._ledger.batch_sizes.most(place, self.backend.max_batch)):
                    self._planned.append((place, count - most))
                await self.send(place, min(count, most))

    async def send(self, place: Place, count: int, *, probe: bool = False) -> list[Pilot] | str:
        """Submit what a plan has just allowed. Returns the pilots, or why there are none."""
        ledger, engine = self._ledger, self._engine
        try:
            batch = engine.make_batch(place, count)
        except Exception as error:
            reason = str(error) if isinstance(error, ValueError) else _describe(error)
            return self._refused(place, count, reason, retry_smaller=False)
        terms = ledger.budgets.terms(place, batch.pilot)
        call = ledger.reserve(BatchRecord(batch.id, place, count, ledger.clock.time(), terms, probe))
        pilots = list(call.unlisted.values())
        probing = ledger.health[health_key(place)].until is not None  # Its acceptance may reopen the place.
        result: Accepted | Refused | InDoubt = InDoubt("")  # What stands if this task is cancelled.
        try:
            await ledger.journal.flush()
            result = await self._call(batch)
        except StoreError as error:
            result = Refused(str(error))
            engine.outdate()
            return result.reason
        finally:
            self._tracker.finish(call, result)

        if isinstance(result, Refused):
            return self._refused(place, count, result.reason, retry_smaller=count > 1)
        facts = {"entry": place.entry, "sub_entry": place.sub_entry, "client": place.client, "count": count}
        if isinstance(result, InDoubt):
            log.warning("batch is in doubt", **facts, batch=batch.id, reason=result.reason)
            self._doubted = ledger.clock.monotonic()
            self._tracker.unlisted = f"it has not been listed since a call failed: {result.reason}"
            self.hurry()
        else:
            log.info("submitted", **facts, batch=batch.id)
        if isinstance(result, InDoubt) or probing:
            engine.outdate()
        if not self._planned:
            with suppress(StoreError):
                await ledger.journal.flush()
        return pilots

    async def _call(self, batch: Batch[Any]) -> Accepted | Refused | InDoubt:
        if self.stopped:
            return Refused("its back end was stopped")
        try:
            self._engine.stage(self.backend, batch)
        except OSError as error:
            return Refused(f"its files could not be written: {error}")
        timer = asyncio.get_running_loop().call_later(_SLOW_CALL, self._set_busy, True)
        try:
            result = await self.backend.submit(batch)
            return result if isinstance(result, Accepted) else replace(result, reason=brief(result.reason))
        except Exception as error:
            log.exception("a back end raised an error in a submission", backend=self.name)
            return InDoubt(_describe(error))
        finally:
            timer.cancel()
            self._set_busy(False)

    def _set_busy(self, busy: bool) -> None:
        if self._tracker.busy != busy:
            self._tracker.busy = busy
            self._engine.outdate()

    def _refused(self, place: Place, count: int, reason: str, *, retry_smaller: bool) -> str:
        ledger = self._ledger
        ledger.event_counts[place.entry, "refused"] += count
        if retry_smaller:
            log.info("batch refused; trying fewer", **health_key(place)._asdict(), count=count, reason=reason)
            ledger.batch_sizes.cut(place, count, reason)
        else:
            ledger.batch_sizes.let_grow(place)
            ledger.health.refused(place, f"it refused pilots: {reason}", ledger.clock.time())
        self._engine.outdate()
        return reason

    async def remove(
        self, pilots: Sequence[Pilot], why: str, *, spare_started: bool, force: bool = False
    ) -> None:
        """They go on counting until a listing lacks them. Raises BackendError."""
        journal, now = self._ledger.journal, self._ledger.clock.time()
        news = [pilot for pilot in pilots if not pilot.removal]
        for pilot in news:  # Before the call, or a listing beside it would blame the site.
            pilot.removal = why
            journal.pilot(pilot)
            journal.event(pilot, now, "removal asked", why)
        await self.backend.remove([pilot.ref for pilot in pilots], spare_started=spare_started, force=force)
        if news:
            log.info("removing", backend=self.name, count=len(news), reason=why)
            self.hurry()

    async def release(self, pilots: Sequence[Pilot], why: str) -> None:
        """Those that the limits admit now. Raises BackendError."""
        ledger, now = self._ledger, self._ledger.clock.time()
        pilots = releasable(ledger, pilots).admitted
        if not pilots:
            return
        by_place: dict[Place, list[Pilot]] = defaultdict(list)
        for pilot in pilots:
            if not pilot.on_node:
                by_place[pilot.place].append(pilot)
        records = {
            BatchRecord(self._engine.new_batch_id(), place, len(own), now, Terms()): own
            for place, own in by_place.items()
        }
        for record, own in records.items():
            ledger.reserve_release(record, own)
        for pilot in pilots:
            pilot.releases, pilot.since = pilot.releases + 1, now
            ledger.journal.pilot(pilot)
            ledger.journal.event(pilot, now, "release asked", why)
        self._engine.outdate()
        settle = self.backend.settings.settle  # A call that fails may take effect that much later.
        try:
            await ledger.journal.flush()
            await self.backend.release([pilot.ref for pilot in pilots])
            settle = 0
        except StoreError as error:
            raise BackendError(f"the release could not be recorded: {error}") from None
        finally:
            for record, own in records.items():
                ledger.settle_release(record, own, settle)
        log.info("releasing", backend=self.name, count=len(pilots), reason=why)
        self.hurry()

    async def _do_chores(self) -> None:
        try:
            chores = self._engine.caretaker.due(self.name)
            for removals, spare_started in ((chores.remove, True), (chores.remove_started, False)):
                for why, pilots in removals.items():
                    if pilots:
                        await self.remove(pilots, why, spare_started=spare_started)
            if chores.release:
                await self.release(chores.release, "the fault may have passed")
            if spent := list(self._ledger.finished_batches[self.name]):
                await self.backend.clean_up(spent)
                self._ledger.cleaned_up(self.name, len(spent))
        except Exception as error:
            unexpected = not isinstance(error, BackendError)
            log.warning("upkeep failed", backend=self.name, error=_describe(error), exc_info=unexpected)


def queue_of(backend: Backend[Any, Any]) -> str:
    return f"{backend.settings.type} {backend.queue}"


def _describe(error: Exception) -> str:
    return brief(str(error) if isinstance(error, BackendError) else f"{type(error).__name__}: {error}")


def stage_files(backend: Backend[Any, Any], batch: Batch[Any]) -> None:
    """Make what the protocol says exists by the time of `submit`."""
    backend.log_dir(batch.id).mkdir(parents=True, exist_ok=True)
    for path, content in batch.generated.items():
        if not path.exists() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                file.write(content)
            Path(file.name).chmod(0o755)
            Path(file.name).replace(path)
        path.touch()  # Retention goes by the last use.
