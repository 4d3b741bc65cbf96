"""The record from which reports and exported documents are made."""

from datetime import UTC, date, datetime
from decimal import Decimal
from itertools import compress
from typing import NamedTuple

from broker.model.pilots import Outcome
from broker.model.records import Pilot
from broker.policy.spending import time_limit

FAILURES = frozenset({Outcome.FAILED, Outcome.OUT_OF_MEMORY})


class Job(NamedTuple):
    """A pilot of the broker's history, or a job of a sacct file. None means not known, never zero."""

    id: str
    client: str = ""
    entry: str = ""
    account: str = ""
    cluster: str = ""
    day: date | None = None  # The day of submission, to which the job's cost is booked.
    message: str = ""
    node: str = ""
    outcome: Outcome | None = None  # None until it has ended.
    wait: float | None = None  # Seconds, as are the next four.
    elapsed: float | None = None
    limit: float | None = None
    cpu_seconds: float | None = None  # Allocated.
    total_cpu_seconds: float | None = None  # Really used.
    cpus: int | None = None
    memory: int | None = None  # Bytes requested on each node.
    billing: Decimal | None = None
    price: Decimal | None = None
    currency: str = ""


def pricing_faults(*missing: bool) -> list[str]:
    """Why a job lacks a cost, given whether its billing, time limit, elapsed time and price are missing."""
    return list(compress(("no billing", "no time limit", "no time run", "no price"), missing))


def as_job(pilot: Pilot, now: float) -> Job:
    """Uses the price at submission and, for a live pilot, the time that it has run so far."""
    terms, ending, elapsed = pilot.terms, pilot.ending, _time_run(pilot, now)
    exit_code = f"exit code {ending.exit_code}" if ending and ending.exit_code else ""
    return Job(
        id=pilot.job_id,
        client=pilot.place.client,
        entry=pilot.place.entry,
        account=terms.account or "",
        cluster=terms.cluster or pilot.place.backend,
        day=datetime.fromtimestamp(pilot.submitted, UTC).date(),
        message=(ending.message or exit_code or pilot.reason) if ending else "",
        node=pilot.node,
        outcome=ending.outcome if ending else None,
        wait=None if pilot.started is None else max(pilot.started - pilot.submitted, 0),
        elapsed=elapsed,
        limit=time_limit(terms) or None,
        cpu_seconds=None if elapsed is None or terms.cpus is None else elapsed * terms.cpus,
        cpus=terms.cpus,
        memory=terms.memory,
        billing=terms.billing if pilot.billing is None else pilot.billing,
        price=terms.price,
        currency=terms.currency or "",
    )


def _time_run(pilot: Pilot, now: float) -> float | None:
    ending = pilot.ending
    if ending and ending.outcome is Outcome.UNKNOWN:
        return None
    if pilot.started is None:
        # A short grid job can end with no start time; only a removed one surely never ran.
        return 0 if ending is None or ending.outcome is Outcome.REMOVED else None
    return round(max(((ending and ending.ended) or now) - pilot.started, 0), 3)
