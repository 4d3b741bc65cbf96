"""What grid accounting is told of a pilot. APEL's and AUDITOR's records are both made from it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import structlog

from broker.model.records import Pilot
from broker.policy.usage import cores_of, time_run, usage_of

log = structlog.get_logger()


class Run(NamedTuple):
    """Times are whole seconds."""

    pilot: Pilot
    site: str
    vo: str
    hepscore23: float
    cores: int
    start: int
    end: int
    cpu_time: int | None

    @property
    def id(self) -> str:
        """Made from what the queue shows, so it is the same after the database was restored or lost."""
        return f"{self.pilot.batch}-{self.pilot.job_id}"


def runs_of(pilots: Iterable[Pilot]) -> list[Run]:
    return [run for pilot in pilots if (run := _run_of(pilot))]


def _run_of(pilot: Pilot) -> Run | None:
    """None for a pilot that is not accounted. One with a provisional ending comes again when it is final."""
    terms, ending, cores = pilot.terms, pilot.ending, cores_of(pilot)
    assert ending and ending.ended is not None
    if ending.provisional or not (terms.site and terms.vo and terms.hepscore23 and cores):
        return None
    if not pilot.work and (pilot.started is None or time_run(pilot, ending.ended) is None):
        return None
    wall = round(usage_of(pilot, ending.ended).allocated / cores)  # As `report` counts it.
    start = round(ending.ended - wall if pilot.started is None else pilot.started)
    cpu_time = None if ending.cpu_time is None else round(ending.cpu_time)
    return Run(pilot, terms.site, terms.vo, terms.hepscore23, cores, start, start + wall, cpu_time)


def log_sent(subject: str, runs: Sequence[Run]) -> None:
    if unknown := [run.pilot.place.entry for run in runs if run.cpu_time is None]:
        text = "the cpu time of some pilots is unknown, and was sent as 0"
        log.warning(text, to=subject, count=len(unknown), entries=sorted(set(unknown)))
