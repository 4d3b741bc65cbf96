"""Quotas: counts, rates and budgets are all a limit, an amount used, and a cost for each pilot."""

from collections.abc import Mapping
from decimal import Decimal
from typing import NamedTuple

from broker.model.decisions import Reason
from broker.model.scopes import Scope
from broker.model.units import format_duration, format_time

UNLIMITED = 10**15

Amount = int | Decimal
# What one pilot takes, by `Quota.measure`: 1 where absent. None is unknown, which admits no pilot.
Costs = Mapping[str, Amount | None]
QuotaId = tuple[Scope, str, str]


class Quota(NamedTuple):
    """One limit and its use at one moment."""

    key: str
    scope: Scope
    limit: Amount
    used: Amount
    measure: str = "total"  # A limit's measure, or a budget's.
    note: str = ""  # Where the limit comes from.
    text: str = ""  # The whole reason, for a quota that no operator has set.
    reopens: float | None = None  # If it is full, time alone makes room then.
    live: Mapping[str, int] = {}  # The scope's pilots by client, for fair share.

    @property
    def id(self) -> QuotaId:
        return self.scope, self.key, self.measure

    @property
    def free(self) -> Amount:
        # A new pilot is not held, so a limit on held pilots binds only once it is reached.
        return UNLIMITED if self.measure == "held" and self.used < self.limit else self.limit - self.used


class Headroom:
    """What is left of a quota while one plan takes from it."""

    __slots__ = ("free", "measure", "quota", "taken")

    def __init__(self, quota: Quota) -> None:
        self.quota = quota
        self.measure = quota.measure
        self.free = quota.free
        self.taken: Amount = 0

    def fits(self, costs: Costs) -> int:
        """How many more pilots of these costs fit."""
        cost = costs.get(self.measure, 1)
        if cost == 0:
            return UNLIMITED
        return int(self.free // cost) if cost and self.free > 0 else 0

    def price(self, costs: Costs) -> Amount:
        return costs.get(self.measure, 1) or 0

    def take(self, amount: Amount) -> None:
        self.free -= amount
        self.taken += amount

    def reason(self, now: float) -> Reason:
        quota = self.quota
        if quota.text:
            return Reason(quota.key, quota.scope, quota.text)
        text, note = (
            f"{quota.key} of {quota.scope} is {quota.limit}, with {round(quota.used, 3)} used",
            quota.note,
        )
        if self.taken:
            text += f" and {round(self.taken, 3)} planned"
        if quota.reopens is not None and quota.measure == "submitted":
            wait = format_duration(quota.reopens - now)
            note += f"; the next pilot is due at {format_time(quota.reopens)}, in {wait}"
        elif quota.reopens is not None:
            note += f"; it renews at {format_time(quota.reopens)}"
        return Reason(quota.key, quota.scope, f"{text} ({note})" if note else text)
