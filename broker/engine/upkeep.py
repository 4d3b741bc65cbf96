"""Removes and releases pilots at one back end, as the plan or an operator says."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import structlog

from broker.backends.protocol import Backend, BackendError
from broker.model.controls import Closure
from broker.model.pilots import Place, State
from broker.model.records import BatchRecord, Pilot, Terms
from broker.model.scopes import Scope
from broker.policy.plan import EntryPlan
from broker.policy.releases import withheld
from broker.policy.upkeep import is_drained, may_be_running
from broker.state.ledger import Ledger
from broker.state.snapshot import SnapshotBuilder, pilot_state
from broker.store.database import StoreError

log = structlog.get_logger()


class Releases(NamedTuple):
    admitted: list[Pilot]
    withheld: dict[Pilot, str]  # With the reason.


def check_releases(ledger: Ledger, pilots: Iterable[Pilot]) -> Releases:
    """Which of the held ones among these pilots the limits and closures admit now."""
    held = [pilot for pilot in pilots if pilot.state is State.HELD and not pilot.ending]
    builder = SnapshotBuilder(ledger)
    for entry, client in dict.fromkeys((pilot.place.entry, pilot.place.client) for pilot in held):
        builder.add_counts(entry, [client])
    reasons = withheld(builder.build(), (pilot_state(ledger, pilot) for pilot in held))
    admitted = [pilot for pilot in held if pilot.id not in reasons]
    return Releases(admitted, {pilot: reasons[pilot.id] for pilot in held if pilot.id in reasons})


def count_drained(ledger: Ledger, drains: Mapping[Scope, Closure], entry: str) -> tuple[int, int]:
    """The entry's pilots that these drains would remove, and those spared because they may be running."""
    settings, drained, spared = ledger.config.upkeep_of(entry), 0, 0
    for place in ledger.pilots.places(entry):
        if drain := next(filter(None, map(drains.get, ledger.config.scopes_of(place))), None):
            for state in State if drain.remove_running else (State.IDLE, State.IN_DOUBT):
                for pilot in (pilot_state(ledger, each) for each in ledger.pilots.at(place, state)):
                    drained += is_drained(pilot, drain, settings)
                    spared += not drain.remove_running and may_be_running(pilot, settings)
    return drained, spared


class UpkeepRunner:
    def __init__(
        self,
        backend: Backend[Any, Any],
        ledger: Ledger,
        new_id: Callable[[], str],
        list_soon: Callable[[], None],
    ) -> None:
        self._backend = backend
        self._ledger = ledger
        self._new_id = new_id
        self._list_soon = list_soon

    async def carry_out(self, plans: Iterable[EntryPlan]) -> None:
        """This back end's part of plans that were made after its listing. Raises BackendError."""
        ledger, name = self._ledger, self._backend.name
        removals: dict[tuple[str, bool], list[int]] = defaultdict(list)
        releases = []
        for plan in plans:
            for number, (why, spare_started) in plan.removals.items():
                removals[why, spare_started].append(number)
            releases += plan.releases
        for (why, spare_started), numbers in removals.items():
            # A pilot may have joined its pool during an earlier call.
            pilots = [
                p
                for p in self._live(numbers)
                if not (spare_started and ledger.demand.has_joined(p.batch, p.job_id))
            ]
            if pilots:
                await self.remove(pilots, why, spare_started=spare_started)
        if releases:
            await self.release(self._live(releases), "the fault may have passed")
        if finished := list(ledger.finished_batches[name]):
            await self._backend.clean_up(finished)
            ledger.cleaned_up(name, len(finished))

    def _live(self, numbers: Iterable[int]) -> list[Pilot]:
        pilots = filter(None, map(self._ledger.pilots.by_id.get, numbers))
        return [pilot for pilot in pilots if pilot.place.backend == self._backend.name]

    async def remove(
        self, pilots: Sequence[Pilot], why: str, *, spare_started: bool, force: bool = False
    ) -> None:
        """The pilots go on counting until a listing lacks them. Raises BackendError."""
        first_asked = [pilot for pilot in pilots if not pilot.removal]
        for pilot in first_asked:  # Before the call, or a listing beside it would blame the site.
            self._ledger.ask_removal(pilot, why)
        await self._backend.remove([pilot.ref for pilot in pilots], spare_started=spare_started, force=force)
        if first_asked:
            log.info("removing", backend=self._backend.name, count=len(first_asked), reason=why)
            self._list_soon()

    async def release(self, pilots: Sequence[Pilot], why: str) -> None:
        """Only those that the limits admit now. Raises BackendError."""
        ledger = self._ledger
        ledger.expire()
        if not (pilots := check_releases(ledger, pilots).admitted):
            return
        by_place: dict[Place, list[Pilot]] = defaultdict(list)
        for pilot in pilots:
            if not pilot.on_node:
                by_place[pilot.place].append(pilot)
        now = ledger.clock.time()
        records = {
            BatchRecord(self._new_id(), at, len(own), now, Terms()): own for at, own in by_place.items()
        }
        for record, own in records.items():
            ledger.reserve_release(record, own)
        for pilot in pilots:
            ledger.ask_release(pilot, why)
        settle = self._backend.settings.settle  # A call that fails may take effect that much later.
        try:
            await ledger.journal.flush()
            await self._backend.release([pilot.ref for pilot in pilots])
            settle = 0
        except StoreError as error:
            raise BackendError(f"the release could not be recorded: {error}") from None
        finally:
            for record, own in records.items():
                ledger.settle_release(record, own, settle)
        log.info("releasing", backend=self._backend.name, count=len(pilots), reason=why)
        self._list_soon()
