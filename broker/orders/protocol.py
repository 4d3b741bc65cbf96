"""What the engine asks of the way to one collector."""

from typing import Protocol

from broker.model.orders import Orders

LIFETIME = 900  # Seconds after which a collector may drop an order that was not sent again.


class OrderError(Exception):
    """The collector may hold the old orders, the new ones, or some of each."""


class Sender(Protocol):
    """Making one does no I/O."""

    async def publish(self, orders: Orders) -> None:
        """Returns once the collector holds just these orders. Has a timeout, and raises OrderError."""

    async def close(self) -> None:
        """Frees what it holds. Orders stand, and it can be used again."""
