"""What grid accounting is told of a pilot. APEL's and AUDITOR's records are both made from it."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, NamedTuple

import structlog

from broker.model.records import Pilot
from broker.policy.usage import cores_of, cpu_time_of, time_run, usage_of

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
    cpu_time: int
    # Where the batch system has no figure, the payloads' is the nearest that was measured. Else it is 0.
    cpu_time_is: Literal["", "payloads", "unknown"]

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
    usage = usage_of(pilot, ending.ended)
    wall = round(usage.allocated / cores)  # As `report` counts it.
    start = round(ending.ended - wall if pilot.started is None else pilot.started)
    run = Run(pilot, terms.site, terms.vo, terms.hepscore23, cores, start, start + wall, 0, "unknown")
    if ending.cpu_time is not None:
        return run._replace(cpu_time=round(ending.cpu_time), cpu_time_is="")
    if (of_payloads := cpu_time_of(pilot, usage)) is not None:
        return run._replace(cpu_time=round(of_payloads), cpu_time_is="payloads")
    return run


class Omissions:
    """What a round's records lack, compared with `report`, for one line in the log."""

    def __init__(self) -> None:
        self._no_cpu_time = Counter[str]()  # Pilots by entry.
        self._no_site: list[float] = []  # Each pilot's core seconds.

    def add(self, pilots: Iterable[Pilot]) -> None:
        for pilot in pilots:
            assert pilot.ending and pilot.ending.ended is not None
            if pilot.terms.site is None and pilot.started is not None and not pilot.ending.provisional:
                self._no_site.append(usage_of(pilot, pilot.ending.ended).allocated)
            elif (run := _run_of(pilot)) and run.cpu_time_is == "unknown":
                self._no_cpu_time[pilot.place.entry] += 1

    def log(self, subject: str) -> None:
        if self._no_site:
            text = "pilots that ended before their entry had a site, or are another factory's, are not sent"
            hours = round(sum(self._no_site) / 3600, 1)
            log.warning(text, to=subject, count=len(self._no_site), core_hours=hours)
        if self._no_cpu_time:
            text = "the cpu time of some pilots is unknown, and was sent as 0"
            log.warning(text, to=subject, count=self._no_cpu_time.total(), entries=sorted(self._no_cpu_time))
