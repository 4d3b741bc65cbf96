"""The room that each limit has at one moment."""

from collections import Counter
from collections.abc import Collection
from decimal import Decimal
from functools import cached_property

from broker.config.effective import Entry
from broker.config.tables import PilotSettings
from broker.model import scopes
from broker.model.pilots import Place, State
from broker.model.scopes import Scope
from broker.model.units import format_duration, format_time
from broker.policy.quota import Quota
from broker.policy.selection import depth_fill_share, glideinwms_share
from broker.policy.spending import reservation
from broker.state.controls import Controls, Limit
from broker.state.ledger import Ledger
from broker.state.pilots import health_key
from broker.state.rates import WINDOWS


class Quotas:
    """Each limit has one Quota, shared by all places in its scope. `changes` gets the times they change."""

    def __init__(self, ledger: Ledger, controls: Controls, now: float, changes: list[float]) -> None:
        self._ledger = ledger
        self._controls = controls
        self._now = now
        self._changes = changes
        self._limits: dict[str, dict[str, Limit]] = {}
        self._binding: dict[str, list[Quota]] = {}
        self._costs: dict[tuple[Place, str], Decimal | None] = {}
        self._unknown_billing: dict[str, Quota] = {}

    def limits(self, scope: Scope) -> dict[str, Limit]:
        if scope not in self._limits:
            self._limits[scope] = self._controls.limits(self._ledger.config, scope)
        return self._limits[scope]

    def of(self, scope: Scope) -> list[Quota]:
        limits = self.limits(scope).items()
        return [
            self._room(scope, key, each.value, each.origin) for key, each in limits if each.value is not None
        ]

    def at(self, place: Place, probe: bool = False) -> list[Quota]:
        """All that bind a new pilot, derived limits aside."""
        rooms = [self._one_probe(place)] if self.is_probing(place) and not probe else []
        for scope in self._ledger.config.scopes_of(place):
            if scope not in self._binding:
                # A new pilot is not held, so `max_held` binds only once it is reached.
                self._binding[scope] = [r for r in self.of(scope) if r.key != "max_held" or r.used >= r.limit]
            rooms += self._binding[scope]
        if self._ledger.config.budgets:
            rooms += self._until_billing_is_known(place, rooms)
        return rooms

    def derived(self, entry: Entry, shut: Collection[str]) -> dict[str, list[Quota]]:
        """What the entry's selection derives for each sub-entry, while those in `shut` are not open."""
        own = {name: scopes.sub_entry(entry.name, name) for name in entry.sub_entries}
        idle, total = (self._value(scopes.entry(entry.name), key) for key in ("max_idle", "max_total"))
        derived: dict[str, list[Quota]] = {name: [] for name in own}
        if entry.selection == "glideinwms":
            note = "derived: the entry's, divided by its sub-entries"
            for name, scope in own.items():
                counts = self._ledger.pilots.counts(scope)
                rows = ("max_idle", idle, counts.idle), ("max_total", total, counts.idle + counts.running)
                for key, limit, used in rows:
                    if limit is not None:
                        derived[name].append(Quota(key, scope, glideinwms_share(limit, len(own)), used, note))
        elif idle is not None:
            note = "a derived limit: an even share of the entry's"
            limits = {name: self._value(scope, "max_idle") for name, scope in own.items()}
            share = depth_fill_share(idle, [limit for name, limit in limits.items() if name not in shut])
            for name, scope in own.items():
                if limits[name] is None:
                    derived[name].append(self._room(scope, "max_idle", share, note))
        return derived

    def is_probing(self, place: Place) -> bool:
        return self._ledger.health[health_key(place)].until is not None

    @cached_property
    def _releasing(self) -> Counter[str]:
        """By scope: pilots that are listed as held, but that a release may have made idle."""
        pilots = (pilot for tracker in self._ledger.trackers.values() for pilot in tracker.releasing)
        held = (pilot for pilot in pilots if pilot.state is State.HELD and not pilot.ending)
        return Counter(scope for pilot in held for scope in self._ledger.config.scopes_of(pilot.place))

    def _value(self, scope: Scope, key: str) -> int | None:
        limit = self.limits(scope).get(key)
        return None if limit is None or limit.value is None else int(limit.value)

    def _room(self, scope: Scope, key: str, limit: int | Decimal, note: str) -> Quota:
        if key == "budget":
            return self._budget(scope, Decimal(limit), note)
        if key not in WINDOWS:
            counted = getattr(self._ledger.pilots.counts(scope), key.removeprefix("max_"))
            return Quota(
                key, scope, limit, counted + (self._releasing[scope] if key == "max_idle" else 0), note
            )
        used, wait = self._ledger.rates.use(scope, WINDOWS[key], int(limit), self._ledger.clock.monotonic())
        if wait is None and limit:
            # If this plan fills the window, it next has room when its oldest pilot leaves it.
            wait = (
                self._ledger.rates.use(scope, WINDOWS[key], used, self._ledger.clock.monotonic())[1]
                or WINDOWS[key]
            )
        if wait is not None:
            self._changes.append(self._now + wait)
            note += f"; the next pilot is due at {format_time(self._now + wait)}, in {format_duration(wait)}"
        return Quota(key, scope, limit, used, note)

    def _budget(self, scope: Scope, limit: Decimal, note: str) -> Quota:
        config = self._ledger.config
        budget = config.budgets[scope]
        standing = self._ledger.budgets.standing(scope, limit, self._now)
        unit = config.pricing.currency if budget.measure == "amount" else budget.measure.replace("_", " ")
        note = f"{unit}; each pilot reserves its full cost; {note}"
        if standing.renews is not None:
            self._changes.append(standing.renews)
            note += f"; it renews at {format_time(standing.renews)}"
        return Quota(
            "budget", scope, limit, standing.spent, note, cost=lambda at: self._cost(at, budget.measure)
        )

    def _cost(self, place: Place, measure: str) -> Decimal | None:
        if (place, measure) not in self._costs:
            terms = self._ledger.budgets.terms(place, self._pilot(place))
            unknown = terms.walltime is None or (measure == "amount" and terms.price is None)
            self._costs[place, measure] = None if unknown else getattr(reservation(terms), measure)
        return self._costs[place, measure]

    def _pilot(self, place: Place) -> PilotSettings:
        sub_entry = self._ledger.config.sub_entry(place)
        launch = sub_entry and sub_entry.launch(place.client)
        return launch.pilot if launch else PilotSettings()

    def _until_billing_is_known(self, place: Place, rooms: list[Quota]) -> list[Quota]:
        budgets = self._ledger.config.budgets
        scope = next(
            (r.scope for r in rooms if r.key == "budget" and budgets[r.scope].measure == "amount"), None
        )
        if scope is None or self._ledger.budgets.known_billing(place, self._pilot(place)) is not None:
            return []
        if scope not in self._unknown_billing:
            config, census = self._ledger.config, self._ledger.pilots
            unlisted = sum(
                not pilot.listed or pilot.terms.whole_node
                for entry in census.entries()
                for at in census.places(entry)
                if scope in config.scopes_of(at)
                and self._ledger.budgets.known_billing(at, self._pilot(at)) is None
                for state in (State.IN_DOUBT, State.IDLE)
                for pilot in census.at(at, state)
            )
            text = f"the budget of {scope} admits one pilot until its billing is known; or set pilot.billing"
            self._unknown_billing[scope] = Quota("budget", scope, 1, unlisted, text=text)
        return [self._unknown_billing[scope]]

    def _one_probe(self, place: Place) -> Quota:
        health = self._ledger.health[health_key(place)]
        pilots = self._ledger.pilots.of(place.entry, place.client, State.IN_DOUBT, State.IDLE, State.RUNNING)
        # Where pilots fail, an older one that still waits will tell as much as a new one.
        # When the clock is set back, a pilot's `since` moves with it, and its time of submission does not.
        probes = sum(
            min(pilot.submitted, pilot.since) > health.since or not (health.refused or pilot.on_node)
            for pilot in pilots
            if pilot.place.sub_entry == place.sub_entry
        )
        text = f"{place.sub_entry} gets one probe pilot at a time, because {health.reason}"
        return Quota("backoff", scopes.sub_entry(place.entry, place.sub_entry), 1, probes, text=text)
