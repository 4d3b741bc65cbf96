"""Joins modelled pools to the sites and to the engine: its sources of demand, and its orders."""

from collections.abc import Iterable
from typing import Any

from broker import parts
from broker.config.effective import Config
from broker.demand.pool.source import PoolSource
from broker.demand.protocol import Source
from broker.model.orders import Destination, Order, Orders
from broker.simulator.pool import Pool
from broker.simulator.reader import ModelReader
from broker.simulator.world import Job, World

_NO_ORDER = Order()


class Pools:
    """Each of the clients has a pool of its own, whatever collectors the configuration names."""

    def __init__(self, world: World, clients: Iterable[str], negotiation: float, seed: int) -> None:
        self.by_client = {client: Pool(world, negotiation, f"{client} {seed}") for client in clients}
        self._world = world
        self._config: Config | None = None
        self._orders: dict[Destination, Orders] = {}
        world.launch = self._launch

    def make_sources(self, config: Config) -> list[Source[Any]]:
        """The real pool sources of these clients. A client's first one sees all its jobs."""
        self._config = config
        made: list[PoolSource] = []
        for source in parts.make_sources(config):
            if isinstance(source, PoolSource) and (pool := self.by_client.get(source.settings.client)):
                is_first = not any(each.speaks_for(source.settings.client) for each in made)
                reader = ModelReader(pool, source.settings.schedds or ["schedd"], has_jobs=is_first)
                made.append(PoolSource(source.name, source.settings, reader))
        return [*made]

    def make_sender(self, config: Config, destination: Destination) -> "ModelSender":
        return ModelSender(self, destination)

    def publish(self, destination: Destination, orders: Orders) -> None:
        before, self._orders[destination] = self._orders.get(destination, {}), orders
        for key in (*before, *orders):
            self._deliver(key)

    def _deliver(self, key: tuple[str, str]) -> None:
        order = next((orders[key] for orders in self._orders.values() if key in orders), _NO_ORDER)
        for pool in self.by_client.values():
            if glidein := pool.glideins.get(key):
                glidein.obey(order)

    def _launch(self, job: Job) -> bool:
        place = job.seen.place
        pool, pilot = self.by_client.get(place.client), self._config and self._config.launch(place).pilot
        if not pool or not pilot or pilot.payload != "glidein":
            return False
        pool.launch(job, pilot, self._world.site(place.entry, place.sub_entry).behaviour.startup)
        self._deliver((place.backend, job.seen.job_id))
        return True


class ModelSender:
    def __init__(self, pools: Pools, destination: Destination) -> None:
        self._pools = pools
        self._destination = destination

    async def publish(self, orders: Orders) -> None:
        self._pools.publish(self._destination, orders)

    async def close(self) -> None:
        return
