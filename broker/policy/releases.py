"""Which held pilots may be released. To its site a release is a submission, so it obeys the same rules."""

from collections.abc import Iterable

from broker.config.tables import HeldSettings
from broker.model.limits import BUDGET
from broker.model.records import Pilot
from broker.model.scopes import Scope
from broker.policy.gates import Gates
from broker.policy.quota import Amount, Headroom, Quota
from broker.policy.snapshot import PilotState, Snapshot


def is_curable(pilot: Pilot | PilotState, settings: HeldSettings) -> bool:
    """A pilot that its site still has is never removed, so its releases go on until one succeeds."""
    tries_left = pilot.releases < settings.releases or (pilot.at_site and settings.releases > 0)
    return pilot.hold_is_transient and not pilot.on_node and tries_left


def withheld(snapshot: Snapshot, pilots: Iterable[PilotState]) -> dict[int, str]:
    """The reason for each of these held pilots that may not be released, by its id."""
    gates, reasons = Gates(snapshot), {}
    headroom: dict[Scope, list[Headroom]] = {}
    for pilot in pilots:
        if pilot.ended_at_site:
            reasons[pilot.id] = "it has ended at its site"
        elif closed := gates.to_releases(pilot.place):
            reasons[pilot.id] = closed.text
        elif not pilot.on_node:  # A suspended pilot only goes on running.
            costs: dict[Headroom, Amount] = {}
            for scope in snapshot.config.scopes_of(pilot.place):
                if scope not in headroom:
                    headroom[scope] = list(map(Headroom, snapshot.quotas.get(scope, ())))
                costs |= {h: cost for h in headroom[scope] if (cost := _cost(h.quota, pilot)) is not None}
            if full := next((each for each, cost in costs.items() if cost > each.free), None):
                reasons[pilot.id] = full.reason(snapshot.now).text
                continue
            for each, cost in costs.items():
                each.take(cost)
    return reasons


def _cost(quota: Quota, pilot: PilotState) -> Amount | None:
    """None where the quota does not bind the release."""
    if quota.measure == "submitted":
        return 1
    if pilot.at_site:  # The release looks for the pilot there, and submits only if the site has dropped it.
        return None
    if quota.key == BUDGET:  # The pilot's reservation covers its next run; the last run is charged on top.
        return getattr(pilot.spent, quota.measure, None)
    return 1 if quota.measure == "idle" else None
