"""sacct lists a job in every period that it touches, so concatenated outputs repeat jobs."""

from collections.abc import Iterable, Iterator, Sequence

from broker.accounting.jobs import Job


class Repeats:
    """Drops repeated runs of a job. Requeues and `--truncate` make runs with different starts."""

    def __init__(self) -> None:
        self.dropped = 0
        self._ended: set[int] = set()  # Hashes, so that a million jobs take little memory.
        self._live: dict[int, Job] = {}  # Held back, since a later output may have their end.

    def unique(
        self, jobs: Iterable[Job], runs: Sequence[tuple[object, ...]], all_ended: bool
    ) -> Iterable[Job]:
        """`runs` has a tuple that identifies each job's run. Its last item is the start time."""
        keys = set(map(hash, runs))
        if all_ended and not self._live and len(keys) == len(runs) and self._ended.isdisjoint(keys):
            self._ended |= keys
            return jobs
        return self._one_by_one(jobs, runs)

    def _one_by_one(self, jobs: Iterable[Job], runs: Sequence[tuple[object, ...]]) -> Iterator[Job]:
        for job, run in zip(jobs, runs, strict=True):
            key, while_pending = hash(run), hash((*run[:-1], None))
            for earlier in (key, while_pending):
                self.dropped += self._live.pop(earlier, None) is not None
            if key in self._ended:
                self.dropped += 1
            elif job.outcome is None:
                self._live[key] = job
            else:
                self._ended.add(key)
                yield job

    def live(self) -> Iterable[Job]:
        """The jobs for which no row gave an end."""
        return self._live.values()
