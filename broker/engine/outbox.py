"""Keeps one collector's orders as they should be. Whatever goes wrong here stays with that collector."""

import asyncio
from contextlib import suppress

import structlog

from broker.model.orders import Destination, Orders
from broker.orders.protocol import LIFETIME, OrderError, Sender
from broker.state.clock import wait_for
from broker.state.ledger import Ledger
from broker.store.database import StoreError

log = structlog.get_logger()

_CHECK_EVERY = 10  # Seconds. A collector that restarts has forgotten every order.
_RETRY_AFTER = 2
_KEEP_WORKER = 300  # Seconds after the last order, since the next often follows.


class Outbox:
    def __init__(self, destination: Destination, sender: Sender, ledger: Ledger) -> None:
        self.destination = destination
        self.orders: Orders = {}
        self.entries: set[str] = set()  # Those with orders that are wanted, or yet to be withdrawn.
        self.error: str | None = None
        self.published = asyncio.Event()  # The collector holds `orders`.
        self._wanted_entries: set[str] = set()
        self._sender = sender
        self._ledger = ledger
        self._changed = asyncio.Event()
        self._last_wanted = ledger.clock.monotonic()
        self._noted = False

    def put(self, orders: Orders, entries: set[str]) -> None:
        self._wanted_entries = entries
        self.entries |= entries
        if orders != self.orders:
            self.orders = orders
            self.published.clear()
            self._changed.set()

    async def keep_publishing(self) -> None:
        clock = self._ledger.clock
        try:
            while True:
                began = clock.monotonic()
                await self._publish()
                if self.error:
                    await asyncio.sleep(_RETRY_AFTER)
                    await wait_for(self._changed, _CHECK_EVERY - _RETRY_AFTER)
                elif self.orders:
                    pause = max(_CHECK_EVERY, 4 * (clock.monotonic() - began))
                    await wait_for(self._changed, min(pause, LIFETIME / 3))
                else:
                    await self._wait_for_orders()
        finally:
            await self._sender.close()

    async def _publish(self) -> None:
        self._changed.clear()
        orders, now, error = self.orders, self._ledger.clock.monotonic(), None
        if orders:
            self._last_wanted = now
        if not self._noted:  # So that the next daemon withdraws what no longer holds.
            self._note(self.destination)
            await self._store()
        try:
            await self._sender.publish(orders)
        except OrderError as failure:
            # A collector looks for expired ads once in a lifetime. After two, nothing is left to withdraw.
            error = str(failure) if now - self._last_wanted < 2 * LIFETIME else None
        if error and error != self.error:
            log.error("glideins cannot be given orders", collector=self.destination.collector, error=error)
        elif self.error and not error and orders:
            log.info("glideins can be given orders again", collector=self.destination.collector)
        self.error = error
        if error:
            self.published.clear()
        elif not self._changed.is_set():
            self.entries = set(self._wanted_entries)
            self.published.set()

    async def _wait_for_orders(self) -> None:
        """Contacts nobody until there is an order."""
        if self._changed.is_set():
            return
        self._note(None)
        try:
            await asyncio.wait_for(self._changed.wait(), _KEEP_WORKER)
        except TimeoutError:
            await self._sender.close()
            await self._changed.wait()

    def _note(self, value: Destination | None) -> None:
        self._ledger.journal.note("orders", " ".join(map(str, self.destination)), value)
        self._noted = value is not None

    async def _store(self) -> None:
        """A database that hangs must not hold back an order."""
        with suppress(StoreError, TimeoutError):
            await asyncio.wait_for(self._ledger.journal.flush(), 1)
