"""What the planner decides."""

from collections.abc import Collection
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from broker.model.decisions import Decision
from broker.model.pilots import Place
from broker.policy.quota import Amount, QuotaId
from broker.policy.stalls import Stalls


class Claim(NamedTuple):
    """An entry's demand on a quota that it shares with other entries."""

    amount: Amount  # The most that it could take.
    pilot_cost: Amount  # Of its most expensive pilot.


class PlannedRemoval(NamedTuple):
    why: str
    spare_started: bool


@dataclass(slots=True)
class EntryPlan:
    """Holds until one of the entry's scopes changes, or `until`."""

    decisions: list[Decision] = field(default_factory=list)
    removals: dict[int, PlannedRemoval] = field(default_factory=dict)  # By pilot id.
    releases: list[int] = field(default_factory=list)
    upkeep_due: bool = False  # A removal or release is due, even if something prevents it for now.
    stalls: dict[str, Stalls] = field(default_factory=dict)  # By client.
    excess_since: dict[tuple[str, str | None], float] = field(default_factory=dict)
    claims: dict[QuotaId, Claim] = field(default_factory=dict)
    impaired: Collection[str] = ()  # Sub-entries that leave their share of the entry's limit to the others.
    avoided: Collection[Place] = ()  # A pool's back ends that were known to have refused.
    until: float = inf

    def expire_at(self, time: float) -> None:
        self.until = min(self.until, time)


Plan = dict[str, EntryPlan]
