"""Keeps each pilot's latest report, and the sums over each entry's ended pilots."""

from collections.abc import Callable, Mapping

from broker.config.effective import Config
from broker.model.records import Pilot
from broker.model.work import Work
from broker.policy.spending import DAY
from broker.policy.usage import Usage, total, usage_of
from broker.state.journal import Journal
from broker.state.tracker import Tracker
from broker.store.changes import Saved

_STORED_EVERY = 600  # Seconds of a pilot's age.


class WorkLog:
    """No plan depends on a report, so nothing here marks a scope."""

    def __init__(self, journal: Journal, saved: Saved) -> None:
        self.since_start: dict[str, Usage] = {}  # By entry. It never falls.
        self._journal = journal
        self._by_day: dict[str, Usage] = {  # By "DAY/ENTRY", for the day on which they were seen to end.
            key: Usage(*value) for key, value in saved.notes.get("usage", {}).items()
        }

    def read_from_pool(
        self,
        reports: Mapping[tuple[str, str], Work],
        trackers: Mapping[str, Tracker],
        speaks_for: Callable[[str], bool],
    ) -> None:
        """A pool is believed only about its own clients' pilots."""
        for (backend, job_id), work in reports.items():
            pilot = trackers[backend].by_job.get(job_id) if backend in trackers else None
            if pilot and _is_later(work, pilot.work) and speaks_for(pilot.place.client):
                if pilot.work is None or _milestone(work) != _milestone(pilot.work):
                    self._journal.pilot(pilot)
                pilot.work, pilot.node = work, pilot.node or work.node

    def read_from_output(self, pilot: Pilot, work: Work | None) -> None:
        if work and (work.final or _is_later(work, pilot.work)):
            pilot.work, pilot.node = work, pilot.node or work.node

    def count_ended(self, pilot: Pilot, counted: Usage) -> None:
        """`counted` is what was counted for it before a late record corrected its end."""
        entry, change = pilot.place.entry, usage_of(pilot, pilot.since).plus(counted, -1)
        if any(change):
            rise = Usage._make(max(each, 0) for each in change)
            self.since_start[entry] = self.since_start.get(entry, Usage()).plus(rise)
            self._add(f"{pilot.since // DAY:.0f}/{entry}", change)

    def recent(self, entry: str, now: float) -> Usage:
        """Of the pilots that have ended since `recent_from(now)`."""
        days = (recent_from(now) // DAY, now // DAY)
        return total(self._by_day.get(f"{day:.0f}/{entry}", Usage()) for day in days)

    def reconfigure(self, config: Config) -> None:
        for key in list(self._by_day) if config.renames else ():
            day, _, entry = key.partition("/")
            if entry in config.renames:
                self._add(f"{day}/{config.renames[entry]}", self._forget(key))

    def forget_old_days(self, now: float) -> None:
        for key in [key for key in self._by_day if int(key.partition("/")[0]) * DAY < recent_from(now)]:
            self._forget(key)

    def _add(self, key: str, usage: Usage) -> None:
        self._by_day[key] = self._by_day.get(key, Usage()).plus(usage)
        self._journal.changes.notes["usage", key] = list(self._by_day[key])

    def _forget(self, key: str) -> Usage:
        self._journal.note("usage", key, None)
        return self._by_day.pop(key)


def recent_from(now: float) -> float:
    """The start of yesterday, in UTC."""
    return (now // DAY - 1) * DAY


def _is_later(work: Work, known: Work | None) -> bool:
    return known is None or (work.final, work.age) > (known.final, known.age)


def _milestone(work: Work) -> tuple[float, ...]:
    """A report is stored when this changes. Age alone changes it as it doubles, and then at a slow pace."""
    return work.final, work.jobs, work.failed, int(work.age).bit_length(), work.age // _STORED_EVERY
