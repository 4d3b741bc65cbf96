"""Quota: what a limit has left. Counts, rates and budgets are all rows of this one kind."""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal

from broker.model.decisions import Reason
from broker.model.pilots import Place
from broker.model.scopes import Scope

ANY_NUMBER = 10**15


@dataclass(frozen=True, slots=True, eq=False)
class Quota:
    key: str
    scope: Scope
    limit: int | Decimal
    used: int | Decimal
    note: str = ""  # Where the limit comes from, or when it has room again.
    text: str = ""  # The whole reason, for a row that is no limit of the operator's.
    # What one pilot takes; 1 unless given. None where that cannot be told, which admits no pilot.
    cost: Callable[[Place], Decimal | None] | None = None

    def fits(self, place: Place, taken: int | Decimal) -> int:
        """How many more pilots fit at the place, after a plan has `taken` some of the room."""
        free = self.limit - self.used - taken
        if self.cost is None:
            return int(free) if free > 0 else 0
        cost = self.cost(place)
        if cost is None:
            return 0
        return max(int(free / cost), 0) if cost else ANY_NUMBER

    def price(self, place: Place) -> int | Decimal:
        return 1 if self.cost is None else self.cost(place) or 0

    def reason(self, taken: int | Decimal) -> Reason:
        if self.text:
            return Reason(self.key, self.scope, self.text)
        text = f"{self.key} of {self.scope} is {self.limit}, with {round(self.used, 3)} used"
        if taken:
            text += f" and {round(taken, 3)} planned"
        return Reason(self.key, self.scope, f"{text} ({self.note})" if self.note else text)
