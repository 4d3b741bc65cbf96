"""All that the planner knows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from broker.model.decisions import Reason
from broker.model.pilots import Place
from broker.policy.quota import Quota


@dataclass(frozen=True, slots=True)
class Candidate:
    """One sub-entry, as one client finds it."""

    place: Place
    idle: int = 0  # The client's own.
    rooms: Sequence[Quota] = ()  # Every limit that binds a pilot here, the narrowest first.
    closed: Reason | None = None
    starting: bool = True  # May take the pilots that make up for those stalled at a sibling.


@dataclass(frozen=True, slots=True)
class Need:
    """The requests of one client at one entry, added up."""

    entry: str
    client: str
    shortfall: int
    ways: Sequence[Candidate]
    make_up: int = 0  # Wanted beyond the shortfall, in place of stalled pilots.
    round_robin: bool = False  # The `glideinwms` selection.
    by_request: Mapping[str, int] = field(default_factory=dict)  # Shortfalls by `Request.tag`.
    met: str = "the request is met"


@dataclass(frozen=True, slots=True)
class Snapshot:
    needs: Sequence[Need]
    weights: Mapping[str, float] = field(default_factory=dict)  # By client.
    # Live pilots by scope, then by client, then by entry.
    live: Mapping[str, Mapping[str, Mapping[str, int]]] = field(default_factory=dict)
