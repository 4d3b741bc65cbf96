"""What a pilot takes from budgets, and the periods that budgets run over."""

from collections.abc import Mapping
from datetime import date, timedelta
from decimal import Decimal

from broker.config.effective import Config
from broker.config.tables import PilotSettings
from broker.model.pilots import Outcome, Place
from broker.model.records import Pilot, Spend, Terms
from broker.policy.prices import cost, hours, price_of, tier_of
from broker.policy.quota import Amount

DAY = 86400
UNBILLED = "unbilled"  # The measure of pilots whose billing no queue has shown yet.
_EPOCH = date(1970, 1, 1)


def spend(terms: Terms, seconds: float, billing: Decimal | None) -> Spend:
    amount = cost(seconds, billing, terms.price) if billing and terms.price else Decimal(0)
    # Rounded to a fixed place, so that adding and taking back leaves no residue.
    return Spend(amount, round(hours(seconds, terms.cpus or 0), 9), round(hours(seconds, terms.gpus or 0), 9))


def billing_key(place: Place, shape: PilotSettings | Terms) -> str:
    """Billing weights belong to a partition, so equal shapes at two sub-entries may differ."""
    return "/".join(map(str, (*place[:3], shape.cpus, shape.gpus, shape.memory, shape.whole_node)))


def known_billing(learned: Mapping[str, Decimal], place: Place, pilot: PilotSettings) -> Decimal | None:
    return learned.get(billing_key(place, pilot)) if pilot.billing is None else pilot.billing


def terms_of(config: Config, learned: Mapping[str, Decimal], place: Place, pilot: PilotSettings) -> Terms:
    """The shape and price of a pilot that is sent now. `learned` is the billing that queues have shown."""
    pricing, sub_entry = config.pricing, config.sub_entry(place)
    account = config.client(place.client).account
    tier = tier_of(pricing, account)
    cluster = (sub_entry and sub_entry.cluster) or place.backend
    billing = known_billing(learned, place, pilot)
    terms = Terms(
        *(pilot.cpus, pilot.gpus, pilot.memory, pilot.disk, pilot.walltime, pilot.whole_node),
        Decimal(pilot.cpus) if billing is None else billing,
        *(account, tier, cluster, price_of(pricing, tier, cluster), pricing.currency),
    )
    return with_site(terms, config, place)


def with_site(terms: Terms, config: Config, place: Place) -> Terms:
    """Adds what the file says for grid accounting."""
    sub_entry = config.sub_entry(place)
    own = sub_entry.accounting if sub_entry else None
    if own and not own.enabled:
        return terms._replace(site="")
    if own and own.site and own.hepscore23:
        vo = config.client(place.client).vo or place.client
        return terms._replace(site=own.site, hepscore23=own.hepscore23, vo=vo)
    return terms


def budget_costs(config: Config, learned: Mapping[str, Decimal], place: Place) -> dict[str, Amount | None]:
    """What a new pilot reserves, by each measure of a budget. None where that cannot be told."""
    pilot = config.launch(place).pilot
    terms = terms_of(config, learned, place, pilot)
    costs = dict.fromkeys(Spend._fields) if terms.walltime is None else reservation(terms)._asdict()
    if terms.price is None:
        costs["amount"] = None
    return costs | {UNBILLED: int(known_billing(learned, place, pilot) is None)}


def core_price(terms: Terms) -> Decimal:
    """For an hour; zero where there is no price."""
    return (terms.price or Decimal(0)) * (terms.billing or 0) / (terms.cpus or 1)


def time_limit(terms: Terms) -> float:
    """Batch systems keep limits in whole minutes, rounded up."""
    return -(-(terms.walltime or 0) // 60) * 60


def reservation(terms: Terms) -> Spend:
    return spend(terms, time_limit(terms), terms.billing)


def seconds_charged(pilot: Pilot) -> float:
    """How long the pilot ran; its time limit until that is known."""
    ending = pilot.ending
    if ending is None or ending.ended is None or ending.outcome is Outcome.UNKNOWN:
        return time_limit(pilot.terms)
    if pilot.started is None:
        # A short grid job can end with no start time; only a removed one surely never ran.
        elapsed = 0 if ending.outcome is Outcome.REMOVED else ending.ended - pilot.submitted
    else:
        elapsed = ending.ended - pilot.started
    # A queue takes a moment to stop a pilot at its limit; that is not charged, as it was never reserved.
    return min(max(elapsed, 0), time_limit(pilot.terms) or elapsed)


def charge(pilot: Pilot) -> Spend:
    billing = pilot.terms.billing if pilot.billing is None else pilot.billing
    if pilot.started is None and billing is not None:
        # A site may allocate more than was requested, so nothing is given back before the start.
        billing = max(billing, pilot.terms.billing or billing)
    return spend(pilot.terms, seconds_charged(pilot), billing)


def spent_before_hold(pilot: Pilot) -> Spend:
    """What a held pilot spent between its start and its hold."""
    ran = 0 if pilot.started is None else max(pilot.since - pilot.started, 0)
    return spend(pilot.terms, min(ran, time_limit(pilot.terms) or ran), pilot.billing or pilot.terms.billing)


def period_days(period: str, now: float) -> tuple[int, int | None]:
    """The first day of the current period and of the next, in UTC. Weeks begin on Monday."""
    today = _EPOCH + timedelta(days=now // DAY)
    match period:
        case "day":
            first, following = today, today + timedelta(days=1)
        case "week":
            first = today - timedelta(days=today.weekday())
            following = first + timedelta(days=7)
        case "month":
            first = today.replace(day=1)
            following = (first + timedelta(days=31)).replace(day=1)
        case _:
            return 0, None
    return (first - _EPOCH).days, (following - _EPOCH).days


def runs_out(left: Decimal, spent: Decimal, since: float, now: float) -> float | None:
    """When `left` will be gone at the pace so far; None if that is never, or beyond a century."""
    if left <= 0:
        return now
    if spent <= 0:
        return None
    # A pace measured over less than a day would take one morning's reservations for an hourly habit.
    seconds = float(left / spent) * max(now - since, DAY)
    return now + seconds if seconds < 36500 * DAY else None
