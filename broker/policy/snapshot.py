"""All that the planner knows. It is frozen data, so a plan can be made in a thread, or made again."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from broker.config.effective import Config
from broker.model.controls import Closure
from broker.model.health import Health
from broker.model.pilots import Counts, Place, State
from broker.model.records import Spend
from broker.model.requests import CredentialFile, Request
from broker.model.scopes import Scope
from broker.policy.pool_tokens import FixedToken
from broker.policy.quota import Quota

ExcessSince = Mapping[tuple[str, str | None], float]  # By client and `Request.tag`; monotonic.


class PilotState(NamedTuple):
    """What upkeep needs to know of one `Pilot`."""

    id: int
    place: Place
    state: State
    since: float
    submitted: float
    job_id: str
    listed: bool
    on_node: bool
    at_site: bool
    ended_at_site: bool
    hold_is_transient: bool
    releases: int
    probe: bool  # An operator asked for it.
    joined: bool  # Its pool has seen it.
    spent: Spend | None  # By a held pilot, before its hold.


class PlaceState(NamedTuple):
    place: Place
    counts: Counts
    idle_since: float | None  # Of the pilot that has waited longest.


class ClientState(NamedTuple):
    """One client at one entry."""

    name: str
    requests: Sequence[Request]
    demand_known: bool  # It has been seen to ask here, and all its sources can be read.
    counts: Counts
    places: Sequence[PlaceState]
    health: Mapping[str, Health]  # By sub-entry.
    probes: Mapping[str, int]  # By backed-off sub-entry: the pilots that will show whether it has recovered.
    pilots: Sequence[PilotState] = ()  # Only those in `upkeep.states_to_review`.
    in_downtime: Collection[str] = ()  # The sub-entries at which a downtime has begun for it.

    def tagged(self, tag: str) -> Counts:
        """The pilots that carry one `Request.tag`."""
        own = [each.counts for each in self.places if each.place.request == tag]
        return Counts(*map(sum, zip(*own, strict=True)))

    def idle_at(self, sub_entry: str) -> int:
        return sum(each.counts.idle for each in self.places if each.place.sub_entry == sub_entry)


class EntryState(NamedTuple):
    name: str
    clients: Sequence[ClientState]
    sub_entries: Mapping[str, Counts]
    shared_scopes: frozenset[Scope]  # The clients, groups and back ends that its pilots count in.
    excess_since: ExcessSince  # From its last plan.


class BackendState(NamedTuple):
    pilots: int
    known: bool  # It has been listed, by this daemon or an earlier one.
    unlisted: str | None  # Why its counts cannot be trusted now.
    busy: bool  # A submission is taking long.


@dataclass(frozen=True, slots=True)
class Snapshot:
    """Some entries, or all, and everything that bears on them."""

    now: float
    monotonic: float
    config: Config
    entries: Sequence[EntryState]
    backends: Mapping[str, BackendState]
    quotas: Mapping[Scope, Sequence[Quota]]
    closures: Mapping[Scope, Sequence[Closure]]
    releasing: Mapping[Scope, int]  # Held pilots that a release may have made idle.
    avoided: Mapping[Place, float]  # A pool's back ends that have refused, and until when they come last.
    billing: Mapping[str, Decimal]  # By `spending.billing_key`.
    credential_problems: Mapping[CredentialFile, str]
    fixed_tokens: Mapping[Place, FixedToken]
    database_error: str | None
    staging_faults: Mapping[Place | str, str]  # Why its pilots' files cannot be made ready on this machine.
    awaited_feeds: Mapping[str, str]  # By entry: a downtime feed that has yet to answer for the first time.

    def credential_problem(self, files: Sequence[CredentialFile]) -> str | None:
        return next(filter(None, map(self.credential_problems.get, files)), None)
