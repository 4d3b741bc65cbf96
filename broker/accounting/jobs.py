"""The record from which reports and exported documents are made."""

from datetime import date, datetime, timedelta
from decimal import Decimal
from itertools import compress
from typing import NamedTuple

from broker.model.pilots import Outcome
from broker.model.records import Pilot
from broker.policy.spending import time_limit
from broker.policy.usage import Usage, cores_of, cpu_time_of, time_run, usage_of

FAILURES = frozenset({Outcome.FAILED, Outcome.OUT_OF_MEMORY})
EPOCH = datetime(1970, 1, 1)


class Part(NamedTuple):
    """Marks what a job has in one stretch of time. Its times are cut down to that stretch."""

    since: datetime
    is_first: bool  # In this report.
    has_submission: bool  # The job counts here, with its reserved cost.
    has_end: bool
    elapsed_before: float
    whole_elapsed: float | None


class Job(NamedTuple):
    """A pilot of the broker's history, or a job of a sacct file. None means not known, never zero."""

    id: str
    client: str = ""
    entry: str = ""
    account: str = ""
    cluster: str = ""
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
    usage: Usage | None = None  # Only the broker's own pilots have it.
    site: str = ""
    # In this order, with no zone: UTC for a pilot. A live job's end is the last that is known of it.
    submitted: datetime | None = None
    started: datetime | None = None
    ended: datetime | None = None
    part: Part | None = None  # None for the whole job.

    @property
    def day(self) -> date | None:
        since = self.part.since if self.part else self.submitted
        return since and since.date()

    @property
    def month(self) -> str | None:
        return day.isoformat()[:7] if (day := self.day) else None

    @property
    def whole_elapsed(self) -> float | None:
        return self.part.whole_elapsed if self.part else self.elapsed


def pricing_faults(*missing: bool) -> list[str]:
    """Why a job lacks a cost, given whether its billing, time limit, elapsed time and price are missing."""
    return list(compress(("no billing", "no time limit", "no time run", "no price"), missing))


def as_job(pilot: Pilot, now: float, site: str = "") -> Job:
    """Uses the price at submission and, for a live pilot, the time that it has run so far."""
    terms, ending, elapsed = pilot.terms, pilot.ending, time_run(pilot, now)
    usage, cpus = usage_of(pilot, now), cores_of(pilot)
    exit_code = f"exit code {ending.exit_code}" if ending and ending.exit_code else ""
    # A site's clock may lag the broker's, so that a start seems to come before its submission.
    ended = (ending.ended or pilot.since) if ending else max(now, pilot.started or pilot.submitted)
    if ending is None and pilot.started is None and not pilot.work:
        ended = pilot.submitted  # It has nothing but its submission so far.
    started = None if pilot.started is None else min(pilot.started, ended)
    return Job(
        id=pilot.job_id,
        client=pilot.place.client,
        entry=pilot.place.entry,
        account=terms.account or "",
        cluster=terms.cluster or pilot.place.backend,
        message=(ending.message or exit_code or pilot.reason) if ending else "",
        node=pilot.node,
        outcome=ending.outcome if ending else None,
        wait=None if pilot.started is None else max(pilot.started - pilot.submitted, 0),
        elapsed=elapsed,
        limit=time_limit(terms) or None,
        cpu_seconds=None
        if cpus is None or (elapsed is None and not pilot.work)
        else round(usage.allocated, 3),
        total_cpu_seconds=cpu_time_of(pilot, usage),
        cpus=cpus,
        memory=terms.memory,
        billing=terms.billing if pilot.billing is None else pilot.billing,
        price=terms.price,
        currency=terms.currency or "",
        usage=usage,
        site=site,
        submitted=utc(min(pilot.submitted, started or ended)),
        started=None if started is None else utc(started),
        ended=utc(ended),
    )


def utc(seconds: float) -> datetime:
    return EPOCH + timedelta(0, seconds)
