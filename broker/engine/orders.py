"""Works out the order for each live glidein, and hands it to the outbox of the glidein's collector."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Coroutine, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any

from broker.config.effective import Config
from broker.engine.outbox import Outbox
from broker.model.orders import Destination, Order
from broker.model.pilots import State
from broker.model.records import Pilot
from broker.orders.protocol import Sender
from broker.policy.orders import destinations_of, order_of, retiring_closures
from broker.state.clock import wait_for
from broker.state.journal import from_note
from broker.state.ledger import Ledger
from broker.store.changes import Saved

MakeSender = Callable[[Config, Destination], Sender]
Spawn = Callable[[Coroutine[Any, Any, None]], None]

STAYING = [state for state in State if state is not State.LEAVING]
TAKE_NO_ORDERS = "have no pilot.glidein in the file, or were sent before an upgrade"
_NO_ORDER = Order()
_LONG_UPDATE = 0.02  # Seconds of CPU.


class Dispatcher:
    """It sends nothing unless `keep_dispatching` runs."""

    def __init__(self, ledger: Ledger, saved: Saved, make_sender: MakeSender | None, spawn: Spawn) -> None:
        self.outboxes: dict[Destination, Outbox] = {}
        self._ledger = ledger
        self._make_sender = make_sender
        self._spawn = spawn
        self._running = False
        self._left_over = [from_note(Destination, each) for each in saved.notes.get("orders", {}).values()]
        counters = saved.notes.get("counter", {})
        self._last_old_id: int = counters.get("pilot before orders", counters.get("pilot", 0))
        ledger.journal.note("counter", "pilot before orders", self._last_old_id)

    def takes_orders(self, pilot: Pilot) -> bool:
        """Whether the pilot is a glidein that looks for orders."""
        return self._has_new_script(pilot) and bool(destinations_of(self._ledger.config, pilot.place))

    async def keep_dispatching(self) -> None:
        """Closures and readings act at once. New pilots, a reload and the clock wait for the interval."""
        self._running = True
        try:
            while True:
                began = time.thread_time()
                self._update()
                if (spent := time.thread_time() - began) > _LONG_UPDATE:
                    await asyncio.sleep(4 * spent)
                await wait_for(self._ledger.marks.orders_changed, self._ledger.config.broker.interval)
        finally:
            self._running = False

    async def unpublished(self, entries: Collection[str], timeout: float) -> list[Outbox]:
        """Waits for the orders of these entries. Returns the outboxes that have yet to publish them."""
        if not self._running:
            return []
        self._update()
        outboxes = [each for each in self.outboxes.values() if not each.entries.isdisjoint(entries)]
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                for each in outboxes:
                    await each.published.wait()
        return [each for each in outboxes if not each.published.is_set()]

    def _update(self) -> None:
        if self._make_sender is None:
            return
        ledger = self._ledger
        ledger.expire()
        ledger.marks.orders_changed.clear()
        by_pilot = dict(self._from_closures())
        for pilot, order in self._from_sources():
            by_pilot[pilot] = by_pilot.get(pilot, _NO_ORDER).merged(order)
        orders: dict[Destination, dict[tuple[str, str], Order]] = defaultdict(dict)
        entries: dict[Destination, set[str]] = defaultdict(set)
        destinations = cache(partial(destinations_of, ledger.config))
        for pilot, order in by_pilot.items():
            if pilot.job_id and self._has_new_script(pilot):
                for each in destinations(pilot.place):
                    orders[each][pilot.place.backend, pilot.job_id] = order
                    entries[each].add(pilot.place.entry)
        for backend, tokens in ledger.sealed_tokens.items():
            for batch, (place, token) in tokens.items():
                for each in destinations(place):
                    orders[each][backend, batch] = Order(sealed_token=token)
                    entries[each].add(place.entry)
        for each in (*orders, *self._left_over):
            if each not in self.outboxes:
                self.outboxes[each] = Outbox(each, self._make_sender(ledger.config, each), ledger)
                self._spawn(self.outboxes[each].keep_publishing())
        for each, outbox in self.outboxes.items():
            outbox.put(orders[each], entries[each])

    def _from_closures(self) -> Iterator[tuple[Pilot, Order]]:
        ledger, now = self._ledger, self._ledger.clock.time()
        if not (closures := ledger.controls.retiring()):
            return
        for entry in ledger.pilots.entries():
            for place in ledger.pilots.places(entry):
                own = list(retiring_closures(ledger.config, closures, place))
                if own and destinations_of(ledger.config, place):
                    order_for = cache(partial(order_of, own, now=now))
                    for pilot in (each for state in STAYING for each in ledger.pilots.at(place, state)):
                        if order := order_for(pilot.terms.walltime, pilot.submitted):
                            yield pilot, order

    def _from_sources(self) -> Iterator[tuple[Pilot, Order]]:
        trackers = self._ledger.trackers
        for source in self._ledger.demand.sources.values():
            for (backend, job_id), order in source.orders.items():
                pilot = trackers[backend].by_job.get(job_id) if backend in trackers else None
                if pilot and order != _NO_ORDER:
                    yield pilot, order

    def _has_new_script(self, pilot: Pilot) -> bool:
        """Not if another factory sent it, or a version whose glidein takes no orders."""
        return bool(pilot.batch) and pilot.id > self._last_old_id
