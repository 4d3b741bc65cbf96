"""Publishes orders through a worker. Each destination has its own, which knows no other token."""

from broker.backends.htcondor.worker import Worker
from broker.config.effective import Config
from broker.model.orders import Destination, Orders
from broker.orders.protocol import OrderError
from broker.process.worker import WorkerError

_TIMEOUT = 20
_ORDERS_PER_SECOND = 2000  # The least that is expected of a collector.


class CollectorSender:
    def __init__(self, config: Config, destination: Destination) -> None:
        folder = config.broker.state_dir / "orders"
        self._worker = Worker("broker.orders.collector:OrderAds", config.broker.name, destination, folder)
        self._standing = 0  # How many the collector may hold.
        self._has_session = False

    async def publish(self, orders: Orders) -> None:
        self._standing = max(self._standing, len(orders))
        try:
            timeout = _TIMEOUT + self._standing // _ORDERS_PER_SECOND
            await self._worker.call("publish", orders, timeout=timeout)
        except WorkerError as error:
            # A security session outlives its token, and is void once the collector has restarted.
            had_session = self._has_session
            await self.close()
            if not had_session:
                raise OrderError(str(error)) from None
            await self.publish(orders)
        self._standing, self._has_session = len(orders), True

    async def close(self) -> None:
        self._has_session = False
        await self._worker.close()
