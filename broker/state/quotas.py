"""Reads the limits of a scope, and how much of each is used."""

from collections import Counter
from decimal import Decimal
from functools import cached_property

from broker.model.limits import BUDGET, LIMITS
from broker.model.pilots import State
from broker.model.scopes import Scope
from broker.policy.quota import Amount, Quota
from broker.policy.spending import UNBILLED
from broker.state.controls import Controls
from broker.state.ledger import Ledger


class Quotas:
    """Good until the ledger changes. With other `controls` than the ledger's, a what-if."""

    def __init__(self, ledger: Ledger, controls: Controls | None = None) -> None:
        self._ledger = ledger
        self._controls = controls or ledger.controls

    def of(self, scope: Scope) -> list[Quota]:
        """One for each limit that the file or an override sets."""
        limits = self._controls.limits(self._ledger.config, scope).items()
        return [
            self._quota(scope, key, each.value, each.origin) for key, each in limits if each.value is not None
        ]

    def for_planning(self, scope: Scope) -> list[Quota]:
        """Also a quota that guards a budget of money while a pilot's billing is unknown."""
        quotas = self.of(scope)
        if any(quota.measure == "amount" for quota in quotas):
            text = f"the budget of {scope} admits one pilot until its billing is known; or set pilot.billing"
            quotas.append(
                Quota(BUDGET, scope, 1, self._unbilled(scope), UNBILLED, text=text, live=quotas[0].live)
            )
        return quotas

    @cached_property
    def releasing(self) -> Counter[Scope]:
        """Pilots that are listed as held, but that a release may have made idle."""
        pilots = (pilot for tracker in self._ledger.trackers.values() for pilot in tracker.releasing)
        held = (pilot for pilot in pilots if pilot.state is State.HELD and not pilot.ending)
        return Counter(scope for pilot in held for scope in self._ledger.config.scopes_of(pilot.place))

    def _quota(self, scope: Scope, key: str, limit: Amount, note: str) -> Quota:
        ledger, live = self._ledger, self._ledger.pilots.by_client(scope)
        if key == BUDGET:
            measure = ledger.config.budgets[scope].measure
            use = ledger.budgets.use(scope, Decimal(limit), ledger.clock.time())
            unit = ledger.config.pricing.currency if measure == "amount" else measure.replace("_", " ")
            note = f"{unit}; each pilot reserves its full cost; {note}"
            return Quota(key, scope, limit, use.spent, measure, note, reopens=use.renews, live=live)
        kind, reopens = LIMITS[key], None
        if kind.window:
            used, wait = ledger.rates.use(scope, kind.window, int(limit), ledger.clock.monotonic())
            reopens = ledger.clock.time() + wait if limit else None
        else:
            used = ledger.pilots.used(scope, kind.measure) + (
                self.releasing[scope] if kind.measure == "idle" else 0
            )
        return Quota(key, scope, limit, used, kind.measure, note, reopens=reopens, live=live)

    def _unbilled(self, scope: Scope) -> int:
        """The pilots whose billing is still to show. A whole node's shows only when it starts."""
        ledger = self._ledger
        return sum(
            not pilot.listed or pilot.terms.whole_node
            for place in ledger.budgets.unbilled_places()
            if scope in ledger.config.scopes_of(place)
            for state in (State.IN_DOUBT, State.IDLE)
            for pilot in ledger.pilots.at(place, state)
        )
