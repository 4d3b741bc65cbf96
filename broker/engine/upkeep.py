"""Removes and releases pilots at one back end, as the plan or an operator says."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import structlog

from broker.backends.protocol import Backend, BackendError
from broker.engine.orders import STAYING
from broker.model.controls import Closure, ClosureKind
from broker.model.pilots import Place, State
from broker.model.records import BatchRecord, Pilot, Terms
from broker.model.scopes import Scope
from broker.policy.orders import order_of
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


def count_closed(
    ledger: Ledger, closures: Mapping[Scope, Closure], entry: str, takes_orders: Callable[[Pilot], bool]
) -> Counter[str]:
    """What these closures would do to the entry's pilots.

    A drain's are `removed`, or `spared` because they may be running. Those that stay and are to retire
    are `told`, or `untold` if they take no orders.
    """
    settings, now, counts = ledger.config.upkeep_of(entry), ledger.clock.time(), Counter[str]()
    for place in ledger.pilots.places(entry):
        if not (closure := next(filter(None, map(closures.get, ledger.config.scopes_of(place))), None)):
            continue
        drains, retires = closure.kind is ClosureKind.DRAIN, closure.retire or closure.drain_ahead
        for state in STAYING if retires or closure.remove_running else (State.IDLE, State.IN_DOUBT):
            for pilot in ledger.pilots.at(place, state):
                if drains and is_drained(pilot_state(ledger, pilot), closure, settings, now):
                    counts["removed"] += 1
                elif retires and order_of([closure], pilot.terms.walltime, pilot.submitted, now):
                    counts["told" if takes_orders(pilot) else "untold"] += 1
                elif drains:
                    counts["spared"] += may_be_running(pilot_state(ledger, pilot), settings)
    return counts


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
        if not ledger.journal.error:  # Else the queue's record of an ending may be the only one.
            await self._backend.delete_finished(ledger.tracker(name).by_job)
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
