"""Keeps track of pilots that qmove or peer scheduling has taken to another server.

Without job history, no listing has them.
"""

import random
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress

from broker.backends import BackendError, PilotRef, Seen, match_pilots
from broker.backends.pbs.jobs import Job, whole_id, whole_ids
from broker.backends.pbs.marks import Marks, ending
from broker.backends.pbs.qstat import Record
from broker.backends.pbs.queries import Queries


class Moves:
    def __init__(
        self, ask: Queries, marks: Marks, ours: Callable[[Mapping[str, Record]], Awaitable[Sequence[Job]]]
    ) -> None:
        self.away: set[PilotRef] = set()  # What `follow` last returned.
        self._ask, self._marks, self._ours = ask, marks, ours

    async def follow(self, pilots: Mapping[PilotRef, Seen]) -> Sequence[Seen]:
        old = [pilot for pilot in pilots if pilot in self.away]
        new = [] if self._ask.has_history else [pilot for pilot in pilots if pilot not in self.away]
        ended = await self._ended([*new, *old])
        random.shuffle(old)  # A server that hangs must not hide the same jobs each time.
        asked = [*(pilot for pilot in new if pilot not in ended), *old]
        records, unanswered = await self._ask.follow(whole_ids(asked))
        live = {(job.job_id, job.batch): job.seen() for job in await self._ours(records) if not job.finished}
        moved = match_pilots(asked, live)
        silent = {pilot for pilot in asked if whole_id(pilot.job_id) in unanswered} - ended
        for pilot in silent - await self._marks.stopped(silent):
            why = unanswered[whole_id(pilot.job_id)]
            moved[pilot] = pilots[pilot]._replace(reason=f"it may have moved to another server: {why}")
        self.away = set(moved)
        return list(moved.values())

    async def _ended(self, pilots: Sequence[PilotRef]) -> set[PilotRef]:
        """Those that have noted their end, as far as can be read. It saves a qstat for each."""
        with suppress(BackendError):
            return {pilot for pilot, text in (await self._marks.runs(pilots)).items() if ending(text)}
        return set()
