"""What a trial sent and saw, and the figures that follow from it. No I/O."""

from collections import Counter
from dataclasses import dataclass, field
from math import ceil
from typing import Any

from broker.model.pilots import Place, Seen, State
from broker.model.replies import Accepted, InDoubt, Listing, Refused

_SHORTEST_INTERVAL = 5
_PAUSE_PER_LISTING = 10  # The suggested interval keeps the queue busy with listings a tenth of the time.
_SHARE_OF_RATE = 0.5  # The suggested rates leave the rest to the queue's other users.


@dataclass(slots=True)
class Calls:
    """All calls of one kind."""

    timeout: float
    seconds: list[float] = field(default_factory=list)  # Of the calls that succeeded.
    timeouts: int = 0
    failures: int = 0
    errors: Counter[str] = field(default_factory=Counter)

    def add(self, seconds: float, error: str | None = None) -> None:
        if error is None:
            self.seconds.append(seconds)
            return
        self.errors[error] += 1
        if seconds >= self.timeout:
            self.timeouts += 1
        else:
            self.failures += 1

    def figures(self) -> dict[str, Any]:
        return {
            "calls": len(self.seconds) + self.timeouts + self.failures,
            "timeouts": self.timeouts,
            "failures": self.failures,
            "seconds": percentiles(self.seconds),
            "errors": dict(self.errors.most_common(3)),
        }


def percentiles(values: list[float]) -> dict[str, float | None]:
    """By nearest rank, so each percentile is a time that was measured."""
    ordered, ranks = sorted(values), {"p50": 50, "p90": 90, "p99": 99, "max": 100}
    return {
        name: round(ordered[ceil(len(ordered) * rank / 100) - 1], 4) if ordered else None
        for name, rank in ranks.items()
    }


@dataclass(slots=True)
class _Sent:
    place: Place
    count: int  # The most that may appear.
    began: float
    job_ids: set[str] = field(default_factory=set)  # As listed.


class Tally:
    """Times are monotonic. A pilot is known by its job id."""

    def __init__(self, timeout: float) -> None:
        self.submissions, self.listings, self.full_listings = Calls(timeout), Calls(timeout), Calls(timeout)
        self.batches: dict[str, _Sent] = {}
        self.view: dict[str, Seen] = {}  # The queue, according to the listings so far.
        self.accepted: set[str] = set()
        self.seen: set[str] = set()
        self.unheld = False  # A pilot was free to start.
        self.last_answer = 0.0
        self.last_doubt: float | None = None
        self._last_arrival = 0.0
        self._delays: list[float] = []
        self._lost: set[str] = set()
        self._doubled: set[str] = set()
        self._mistagged: set[str] = set()

    def sending(self, batch: str, place: Place, count: int, now: float) -> None:
        self.batches[batch] = _Sent(place, count, now)

    def answered(self, batch: str, answer: Accepted | Refused | InDoubt, now: float) -> None:
        sent, self.last_answer = self.batches[batch], now
        error, job_ids = None, list[str]()
        if isinstance(answer, Accepted):
            job_ids += answer.job_ids
        elif isinstance(answer, Refused):
            job_ids += answer.taken or ()
            error, sent.count = None if answer.out_of_time else answer.reason, len(job_ids)
        else:
            error, self.last_doubt = answer.reason, now
        self.submissions.add(now - sent.began, error)
        self._doubled |= self.accepted.intersection(job_ids)
        self.accepted.update(job_ids)

    def take(self, listing: Listing, now: float) -> None:
        """Nothing removes a pilot during a trial, so a pilot that goes is lost."""
        listed = {pilot.job_id: pilot for pilot in listing.pilots}
        if len(listed) < len(listing.pilots):
            self._doubled |= {key for key, n in Counter(p.job_id for p in listing.pilots).items() if n > 1}
        for job_id in self.view.keys() - listed.keys() if listing.gone is None else listing.gone:
            self.view.pop(job_id, None)
            self._lost.add(job_id)
        self.view |= listed
        for job_id, pilot in listed.items():
            sent = self.batches.get(pilot.batch)
            self.unheld |= pilot.state in (State.IDLE, State.RUNNING)
            if sent is None or pilot.place != sent.place:
                self._mistagged.add(job_id)
            if sent and job_id not in self.seen:
                sent.job_ids.add(job_id)
                self._delays.append(now - sent.began)
                self._last_arrival = now
            self.seen.add(job_id)

    def figures(self) -> dict[str, Any]:
        began = min((sent.began for sent in self.batches.values()), default=0)
        surplus = sum(max(len(sent.job_ids) - sent.count, 0) for sent in self.batches.values())
        rate = len(self.accepted) / (self.last_answer - began) if self.accepted else 0
        seen_rate = len(self._delays) / (self._last_arrival - began) if self._delays else 0
        return {
            "submitted": len(self.accepted),
            "submitted_per_second": round(rate, 1),
            "seen": len(self.seen),
            "seen_per_second": round(seen_rate, 1),
            "seconds_until_seen": percentiles(self._delays),
            "submit": self.submissions.figures(),
            "list": self.listings.figures(),
            "full_list": self.full_listings.figures(),
            "data_errors": {
                "lost": len(self._lost | (self.accepted - self.seen)),
                "doubled": len(self._doubled) + surplus,
                "wrong_tags": len(self._mistagged),
            },
            "suggested": self._suggestions(rate),
        }

    def _suggestions(self, rate: float) -> dict[str, Any] | None:
        slow = percentiles(self.listings.seconds or self.full_listings.seconds)["p90"]
        if not rate or slow is None:
            return None
        return {
            "interval": f"{max(ceil(slow * _PAUSE_PER_LISTING), _SHORTEST_INTERVAL)}s",
            "max_per_minute": ceil(rate * _SHARE_OF_RATE * 60),
            "max_per_hour": ceil(rate * _SHARE_OF_RATE * 3600),
        }
