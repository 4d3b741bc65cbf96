"""Takes in pilots that a queue lists under the broker's tags, but the database does not know."""

import sys
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

import structlog

from broker.model.pilots import Place, Seen, State
from broker.model.records import BatchRecord, Pilot, Spend, Terms
from broker.policy.spending import charge, reservation

if TYPE_CHECKING:
    from broker.state.ledger import Ledger
    from broker.state.tracker import Tracker

log = structlog.get_logger()


def adopt(ledger: "Ledger", found: Sequence[Seen], now: float) -> list[Pilot]:
    """Record listed pilots that the database does not know, and charge them as the file would today."""
    if ledger.last_id == 0:
        log.warning(
            "the queue has pilots that this database never knew. They count toward the file's limits; "
            "if the database was deleted, overrides and what ended pilots had spent are lost"
        )
    dropped = [tracker for tracker in ledger.trackers.values() if tracker.name not in ledger.config.backends]
    terms = cache(ledger.budgets.terms_in_file)
    pilots, uncounted = [], Counter[tuple[str, Place, float, Terms]]()
    for seen in found:
        place, batch, submitted = ledger.renamed(seen.place), sys.intern(seen.batch), seen.submitted or now
        own = ledger.live_batches[batch].terms if batch in ledger.live_batches else terms(place)
        pilot = ledger.new_pilot(place, batch, own, submitted, seen.state)
        pilot.since = min(submitted if seen.state is State.IDLE else seen.started or now, now)
        pilot.started = seen.started
        pilots.append(pilot)
        if not any(_take_over(ledger, tracker, seen, pilot) for tracker in dropped):
            uncounted[batch, place, submitted, own] += 1
    recent, monotonic = [], ledger.clock.monotonic()
    for (batch, place, submitted, own), count in uncounted.items():
        ledger.budgets.check_billing(place)
        ledger.budgets.book(place, submitted, Spend().plus(reservation(own), count))
        landed = min(submitted + 1, now)  # A queue's times are whole seconds.
        recent.append((monotonic - (now - landed), place, count))
        if batch:
            first = BatchRecord(batch, place, 0, submitted, own, result="accepted", landed=landed)
            record = ledger.live_batches.setdefault(batch, first)
            record.count += count
            ledger.store_batch(record)
    ledger.rates.add_past(recent)
    return pilots


def _take_over(ledger: "Ledger", tracker: "Tracker", seen: Seen, pilot: Pilot) -> bool:
    """Whether the pilot was known, and charged, under a former name of its back end."""
    twin = tracker.by_job.get(seen.job_id)
    if twin is None or twin.batch != seen.batch:
        return False
    ledger.pilots.discard(pilot)
    pilot.terms, pilot.on_node = twin.terms, twin.on_node
    pilot.work, twin.work = twin.work, None  # Its later reports include this one.
    ledger.pilots.add(pilot)
    tracker.forget(twin, f"it is now followed through the back end {seen.place.backend}")
    ledger.recharge(pilot, charge(twin))
    return True
