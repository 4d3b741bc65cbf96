"""What pilots have reserved and spent."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from decimal import Decimal

from broker.config.effective import Config
from broker.config.tables import PilotSettings
from broker.model.pilots import Place
from broker.model.records import Pilot, Spend, SpendKey, Terms
from broker.model.scopes import Scope
from broker.policy.spending import DAY, billing_key, known_billing, period_days, runs_out, terms_of
from broker.state.journal import Journal
from broker.store.changes import Saved

_DAYS_KEPT_APART = 40  # No period but `total` reaches further back.


@dataclass(frozen=True, slots=True)
class BudgetUse:
    """One budget, in its current period. `spent` includes the reservations of live pilots."""

    spent: Decimal
    runs_out: float | None
    renews: float | None


class Budgets:
    def __init__(self, config: Config, journal: Journal, saved: Saved) -> None:
        self._config = config
        self._journal = journal
        self._spending = saved.spending
        self._billing = {shape: Decimal(units) for shape, units in saved.notes.get("billing", {}).items()}
        self._billing_copy: Mapping[str, Decimal] | None = None
        self._unbilled: set[Place] = set()
        self._today: int | None = None
        self._spent: dict[str, Decimal] = {}
        self._first_day: dict[str, int] = {}

    def reconfigure(self, config: Config) -> None:
        self._config = config
        self._today, self._billing_copy, self._unbilled = None, None, set()
        for key in [key for key in self._spending if key.entry in config.renames]:
            self._merge(key, key._replace(entry=config.renames[key.entry]))

    def billing(self) -> Mapping[str, Decimal]:
        """A copy of the billing that queues have shown, for a snapshot."""
        if self._billing_copy is None:
            self._billing_copy = dict(self._billing) if self._config.budgets else {}
        return self._billing_copy

    def unbilled_places(self) -> Collection[Place]:
        """The places that have had pilots, but whose billing no queue has shown."""
        return self._unbilled

    def check_billing(self, place: Place) -> None:
        if (
            self._config.budgets
            and known_billing(self._billing, place, self._config.launch(place).pilot) is None
        ):
            self._unbilled.add(place)
        else:
            self._unbilled.discard(place)

    def saw_billing(self, pilot: Pilot) -> None:
        """Learn what a shape is billed from a listed pilot. A queue that shows no billing bills the cpus."""
        terms = pilot.terms
        if terms.cpus is not None:
            shape = billing_key(pilot.place, terms)
            units = self._billing.get(shape, Decimal(terms.cpus)) if pilot.billing is None else pilot.billing
            if pilot.started is None and pilot.billing is not None:
                # This is only what was requested. It may be less than is allocated: for a node, far less.
                if terms.whole_node:
                    return
                units = max(units, self._billing.get(shape, units))
            if self._billing.get(shape) != units:
                self._billing[shape], self._billing_copy = units, None
                self._journal.note("billing", shape, units)
                for place in [place for place in self._unbilled if place.entry == pilot.place.entry]:
                    self.check_billing(place)

    def terms(self, place: Place, pilot: PilotSettings) -> Terms:
        """The shape and price of a pilot that is sent now."""
        return terms_of(self._config, self._billing, place, pilot)

    def terms_in_file(self, place: Place) -> Terms:
        """For an adopted pilot. They are empty if the file has no pilot for the place."""
        pilot = self._config.launch(place).pilot
        return self.terms(place, pilot) if pilot.payload else Terms()

    def book(self, place: Place, submitted: float, change: Spend) -> None:
        """Add to what was spent on the day of the submission."""
        if any(change):
            key = SpendKey(int(submitted // DAY), place.entry, place.sub_entry, place.client)
            self._put(key, self._spending.get(key, Spend()).plus(change))
            if self._today is not None:
                self._count(key, change)

    def use(self, scope: Scope, limit: Decimal, now: float) -> BudgetUse:
        if self._today != now // DAY:
            self._recount(int(now // DAY))
        first, following = period_days(self._config.budgets[scope].period, now)
        spent = self._spent.get(scope, Decimal(0))
        since = (first or self._first_day.get(scope, 0)) * DAY
        return BudgetUse(spent, runs_out(limit - spent, spent, since, now), following and following * DAY)

    def fold_old_days(self, now: float) -> None:
        """Merge the old days of each sub-entry and client, so that the table stays small."""
        old: dict[tuple[str, ...], list[SpendKey]] = defaultdict(list)
        for key in self._spending:
            if key.day < now // DAY - _DAYS_KEPT_APART:
                old[key[1:]].append(key)
        for keys in old.values():
            first, *later = sorted(keys)
            for key in later:
                self._merge(key, first)

    def _recount(self, today: int) -> None:
        self._today, self._spent, self._first_day = today, {}, {}
        for key, spend in self._spending.items():
            self._count(key, spend)

    def _count(self, key: SpendKey, spend: Spend) -> None:
        budgets = self._config.budgets
        for scope in self._config.scopes_of(Place("", *key[1:])) if budgets else ():
            if (
                scope in budgets
                and key.day >= period_days(budgets[scope].period, (self._today or 0) * DAY)[0]
            ):
                self._spent[scope] = self._spent.get(scope, 0) + getattr(spend, budgets[scope].measure)
                self._first_day[scope] = min(self._first_day.get(scope, key.day), key.day)

    def _merge(self, key: SpendKey, into: SpendKey) -> None:
        self._put(into, self._spending.get(into, Spend()).plus(self._spending.pop(key)))
        self._journal.changes.spending[key] = None

    def _put(self, key: SpendKey, spend: Spend) -> None:
        self._spending[key] = self._journal.changes.spending[key] = spend
