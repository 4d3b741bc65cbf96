"""What closures tell running glideins, and where glideins look for their orders."""

from collections.abc import Iterable, Iterator
from functools import reduce

from broker.config.effective import Config
from broker.model.controls import Closure
from broker.model.orders import Destination, Order
from broker.model.pilots import Place
from broker.model.records import Pilot
from broker.policy.upkeep import Closures, drains_at

RETIRING_SHARE = 0.2  # Of its wall time, a glidein starts no payload in this last part.


def order_of(
    closures: Iterable[Closure], walltime: float | None, submitted: float, now: float
) -> Order | None:
    """For a pilot under these closures, as `retiring_closures` finds them. Only a deadline evicts."""
    orders = []
    for closure in closures:
        if closure.retire:
            orders.append(Order(closure.start, closure.deadline))
        elif walltime is None:
            orders.append(Order(submitted))
        elif now + walltime >= closure.start:  # Until then no pilot can run into the downtime.
            orders.append(Order(closure.start - walltime * RETIRING_SHARE))
    return reduce(Order.merged, orders) if orders else None


def is_retiring(closures: Iterable[Closure], pilot: Pilot, now: float) -> bool:
    """Whether by now the closures let the pilot start no payload, if it takes orders."""
    order = order_of(closures, pilot.terms.walltime, pilot.submitted, now)
    return order is not None and order.retire_at is not None and order.retire_at <= now


def retiring_closures(config: Config, closures: Closures, place: Place) -> Iterator[Closure]:
    """The drains and downtimes that retire the glideins at a place, now or later."""
    yield from (drain for drain in drains_at(config, closures, place) if drain.retire)
    for scope in config.scopes_of(place):
        yield from (each for each in closures.get(scope, ()) if each.drain_ahead)


def destinations_of(config: Config, place: Place) -> list[Destination]:
    """A glidein may ask any collector of its pool. Other payloads have none."""
    pilot = config.launch(place).pilot
    if pilot.payload != "glidein" or pilot.glidein is None:
        return []
    addresses = pilot.glidein.collector.replace(",", " ").split()
    return [Destination(address, pilot.glidein.token_file) for address in addresses]
