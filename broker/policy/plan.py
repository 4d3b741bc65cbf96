"""What the planner decides."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from broker.model.decisions import Decision
from broker.model.pilots import Place
from broker.policy.quota import Amount, QuotaId


class Claim(NamedTuple):
    """An entry's demand on a quota that it shares with other entries."""

    most: Amount  # It could take no more than this.
    dearest: Amount  # The cost of one pilot.


class PlannedRemoval(NamedTuple):
    place: Place
    why: str
    spare_started: bool


@dataclass(slots=True)
class EntryPlan:
    """Holds until one of the entry's scopes changes, or `until`."""

    decisions: list[Decision] = field(default_factory=list)
    removals: dict[int, PlannedRemoval] = field(default_factory=dict)  # By pilot id.
    releases: dict[int, Place] = field(default_factory=dict)  # By pilot id.
    upkeep_due: bool = False  # Also where it is prevented for now, so each listing calls for a new plan.
    stalled: dict[str, Mapping[str, int]] = field(
        default_factory=dict
    )  # Idle pilots, by client and sub-entry.
    excess_since: dict[tuple[str, str | None], float] = field(default_factory=dict)
    claims: dict[QuotaId, Claim] = field(default_factory=dict)
    until: float = inf

    def expire_at(self, time: float) -> None:
        self.until = min(self.until, time)


Plan = dict[str, EntryPlan]
