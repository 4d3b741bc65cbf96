"""What the planner decides, and why."""

from dataclasses import dataclass, field

from broker.model.pilots import Place
from broker.model.scopes import Scope


@dataclass(frozen=True, slots=True)
class Reason:
    code: str  # A limit's key, or one of those that docs/api.md lists.
    scope: Scope
    text: str


@dataclass(frozen=True, slots=True)
class Decision:
    """For one client at one entry. `wanted` is the shortfall; `reason` says why `submit` is no more."""

    entry: str
    client: str
    wanted: int
    submit: int
    reason: Reason
    placements: dict[Place, int] = field(default_factory=dict)
    blocked: dict[str, Reason] = field(default_factory=dict)  # By sub-entry: why it takes no more.
