"""What has changed since the last plan, so that only that is planned again."""

import asyncio
from math import inf

from broker.model.pilots import Place
from broker.model.scopes import Scope


class Marks:
    def __init__(self) -> None:
        self.everything = True
        self.scopes: set[Scope] = set()  # Their requests, limits, closures or health have changed.
        self.places: set[Place] = set()  # Their pilots have changed.
        self.changed = asyncio.Event()
        self.next_expiry = -inf  # When a request, control or credential next begins or runs out.
        self.expiry_moved = asyncio.Event()
        self.orders_changed = asyncio.Event()

    def mark(self, scope: Scope) -> None:
        self.scopes.add(scope)
        self.changed.set()

    def mark_pilots(self, place: Place) -> None:
        self.places.add(place)
        self.changed.set()

    def mark_everything(self) -> None:
        self.everything = True
        self.changed.set()

    def clear(self) -> None:
        self.everything, self.scopes, self.places = False, set(), set()

    def expire_at(self, time: float | None) -> None:
        if time is not None and time < self.next_expiry:
            self.next_expiry = time
            self.expiry_moved.set()
