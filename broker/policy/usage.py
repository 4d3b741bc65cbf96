"""Where pilots' allocated core time went. Reports, metrics, the API and the simulator all add it up here."""

from collections.abc import Iterable
from typing import NamedTuple

from broker.model.pilots import Outcome
from broker.model.records import Pilot

_LARGEST_NODE = 4096  # Cores. A report that claims more is not believed.
# Each use of core time: its heading in a table, and its name in a field.
USES = {
    "busy": "busy",
    "start-up": "startup",
    "waiting": "waiting",
    "draining": "draining",
    "lost": "failed",
    "unknown": "unmeasured",
}


class Usage(NamedTuple):
    """Of one pilot or of many. The six core times are in seconds, and add up to the allocated time."""

    reported: int = 0  # Pilots with a report.
    unreported: int = 0  # Pilots without one, which have or may have started.
    empty: int = 0  # Pilots whose final report has no payload.
    jobs: int = 0
    failed: int = 0
    busy: float = 0
    startup: float = 0
    waiting: float = 0
    draining: float = 0
    lost: float = 0
    unmeasured: float = 0  # No report covers it.

    @property
    def measured(self) -> float:
        return self.busy + self.startup + self.waiting + self.draining + self.lost

    @property
    def allocated(self) -> float:
        return self.measured + self.unmeasured

    @property
    def core_seconds(self) -> dict[str, float]:
        """By the name of each use, as users see it."""
        wasted = {"startup": self.startup, "waiting": self.waiting, "draining": self.draining}
        return {"busy": self.busy, **wasted, "failed": self.lost, "unmeasured": self.unmeasured}

    @property
    def efficiency(self) -> float | None:
        return self.busy / self.measured if self.measured else None

    def plus(self, other: "Usage", times: int = 1) -> "Usage":
        return Usage._make([mine + theirs * times for mine, theirs in zip(self, other, strict=True)])

    def figures(self) -> dict[str, float | None]:
        """Under the names that users see. Where pilots ran and none reported, nothing is known."""
        known = {
            "payload_jobs": self.jobs,
            "payload_failed": self.failed,
            "empty_pilots": self.empty,
            "efficiency": self.efficiency and round(self.efficiency, 4),
            **{f"{use}_core_hours": _hours(seconds) for use, seconds in self.core_seconds.items()},
        }
        return {
            **(known if self.reported or not self.unreported else dict.fromkeys(known)),
            "unmeasured_core_hours": _hours(self.unmeasured),
            "unmeasured_pilots": self.unreported,
        }


def total(parts: Iterable[Usage]) -> Usage:
    return Usage(*map(sum, zip(*parts, strict=True)))


def usage_of(pilot: Pilot, now: float) -> Usage:
    """Payloads can forge a report, so its times are cut down to what the batch system allocated."""
    work, elapsed, cores = pilot.work, time_run(pilot, now), cores_of(pilot) or 0
    if work is None:
        never_started = elapsed == 0 and pilot.started is None
        return Usage() if never_started else Usage(unreported=1, unmeasured=(elapsed or 0) * cores)
    if elapsed is None or pilot.started is None:  # The report is the only record of its run.
        end = (pilot.ending.ended or pilot.since) if pilot.ending else now
        elapsed = min(work.age, max(end - (pilot.started or pilot.submitted), 0))
    offered = min(work.cpus, cores)
    claimed = work.busy + work.startup + work.waiting + work.draining + work.lost
    covered = min(claimed, min(work.age, elapsed) * offered)
    scale = covered / claimed if claimed else 0
    # Nobody says how much of the time around a final report came before it, so each end gets half.
    around = elapsed * offered - covered if work.final else 0
    return Usage(
        reported=1,
        empty=int(work.final and not work.jobs),
        jobs=work.jobs,
        failed=work.failed,
        busy=work.busy * scale,
        startup=work.startup * scale + around / 2,
        waiting=work.waiting * scale,
        draining=work.draining * scale + around / 2,
        lost=work.lost * scale,
        unmeasured=max(elapsed * cores - covered - around, 0),
    )


def cores_of(pilot: Pilot) -> int | None:
    """Those that it asked for. Only its report tells how many a whole node has."""
    terms, work = pilot.terms, pilot.work
    if work and (terms.whole_node or terms.cpus is None) and work.cpus <= _LARGEST_NODE:
        return work.cpus
    return terms.cpus


def cpu_time_of(pilot: Pilot, usage: Usage) -> float | None:
    """The seconds of CPU that its ended payloads used."""
    claimed = pilot.work.cpu_time if pilot.work else None
    return None if claimed is None else round(min(claimed, usage.allocated), 3)


def time_run(pilot: Pilot, now: float) -> float | None:
    """By the batch system's record; for a live pilot, so far."""
    ending = pilot.ending
    if ending and ending.outcome is Outcome.UNKNOWN:
        return None
    if pilot.started is None:
        # A short grid job can end with no start time; only a removed one surely never ran.
        return 0 if ending is None or ending.outcome is Outcome.REMOVED else None
    return round(max(((ending and ending.ended) or now) - pilot.started, 0), 3)


def _hours(seconds: float) -> float:
    return round(seconds / 3600, 3)
