"""Efficiency and waits, and where the core time and the waiting went."""

from collections import Counter
from dataclasses import dataclass
from math import ceil
from statistics import mean

from benchmarks.efficiency.site import PILOT_CORES, PILOTS

TIMES_EFFICIENCY, SHARE_OF_WAIT = 1.5, 0.6  # The goal.
_TICK = 0.1
_START_UP = 5  # A pilot that is older than this when a job arrives had joined, even if it had run nothing.
_USES = (
    "busy",
    "before the first job",
    "free between jobs",
    "after the last job",
    "empty pilots",
    "lost runs",
)
_CAUSES = ("cluster full", "no pilot sent", "site's queue", "pilot starting", "cores busy", "matching")


@dataclass
class Figures:
    payloads: list
    pilots: dict
    start: float
    end: float

    def __post_init__(self):
        self.runs = {job_id: [] for job_id in self.pilots}
        for payload in self.payloads:
            for run in payload.runs:
                self.runs[run.pilot].append(run)
        self.started = {key: each for key, each in self.pilots.items() if self._span(each.start, each.end)}
        self.waits = sorted(self._first_start(each) - each.submitted for each in self.payloads)
        self.core_time = self._core_time()
        self.efficiency = self.core_time["busy"] / (self.core_time.total() or 1)
        self.mean_wait = mean(self.waits)
        self.unfinished = sum(not each.finished for each in self.payloads)
        self.restarted = sum(len(each.runs) > 1 for each in self.payloads)

    def _span(self, start, end):
        return max(min(end, self.end) - max(start, self.start), 0)

    def _first_start(self, payload):
        return payload.runs[0].start if payload.runs else self.end

    def _core_time(self):
        uses = Counter()
        for job_id, pilot in self.started.items():
            allocated = PILOT_CORES * self._span(pilot.start, pilot.end)
            if not (runs := self.runs[job_id]):
                uses["empty pilots"] += allocated
                continue
            own = Counter()
            for run in runs:
                own["busy" if run.finished else "lost runs"] += run.cores * self._span(run.start, run.end)
            own["before the first job"] = PILOT_CORES * self._span(
                pilot.start, min(run.start for run in runs)
            )
            own["after the last job"] = PILOT_CORES * self._span(max(run.end for run in runs), pilot.end)
            own["free between jobs"] = allocated - own.total()
            uses.update(own)
        return uses

    def _cause(self, payload, now):
        """Why a job waited at that moment, judged by the pilot that it got in the end."""
        full = sum(each.start <= now < each.end for each in self.pilots.values()) >= PILOTS
        pilot = self.pilots[payload.runs[0].pilot] if payload.runs else None
        if not pilot or now < pilot.start:
            sent = pilot and pilot.submitted <= now
            return "cluster full" if full else "site's queue" if sent else "no pilot sent"
        runs = self.runs[payload.runs[0].pilot]
        if all(now < run.start for run in runs) and pilot.start > payload.submitted - _START_UP:
            return "pilot starting"
        if sum(run.cores for run in runs if run.start <= now < run.end) + payload.cores <= PILOT_CORES:
            return "matching"
        return "cluster full" if full else "cores busy"

    def rows(self):
        runs = [run for payload in self.payloads for run in payload.runs]
        last_end = max((run.end for run in runs), default=self.end)
        early = PILOT_CORES * sum(
            self._span(each.start, min(each.end, last_end)) for each in self.started.values()
        )
        ticks = Counter(
            self._cause(each, each.submitted + (n + 0.5) * _TICK)
            for each in self.payloads
            for n in range(round((self._first_start(each) - each.submitted) / _TICK))
        )
        allocated = self.core_time.total()
        return {
            "efficiency": f"{self.efficiency:.3f}",
            "  up to the last job's end": f"{self.core_time['busy'] / (early or 1):.3f}",
            "mean wait, s": f"{self.mean_wait:.1f}",
            **{f"  {cause}": f"{ticks[cause] * _TICK / len(self.payloads):.1f}" for cause in _CAUSES},
            "95th percentile wait, s": f"{self.waits[ceil(0.95 * len(self.waits)) - 1]:.1f}",
            "allocated core seconds": f"{allocated:.0f}",
            **{f"  {use}": f"{self.core_time[use]:.0f}" for use in _USES},
            "pilots submitted": len(self.pilots),
            "  started": len(self.started),
            "  empty": sum(not self.runs[job_id] for job_id in self.started),
            "  still there at the end": sum(each.end > self.end for each in self.started.values()),
            "jobs": len(self.payloads),
            "  unfinished": self.unfinished,
            "  restarted": self.restarted,
            "  runs cut short": sum(not run.finished and run.end <= self.end for run in runs),
        }


def print_table(title, results):
    columns = [{"": name} | figures.rows() for name, figures in results.items()]
    print(f"\n{title}")
    for label in columns[0]:
        print(f"{label:28}" + "".join(f"{each[label]:>{max(len(each['']), 6) + 2}}" for each in columns))


def meets_goal(ours, theirs, name):
    efficiency, wait = ours.efficiency / (theirs.efficiency or 1e-9), ours.mean_wait / theirs.mean_wait
    met = efficiency >= TIMES_EFFICIENCY and wait <= SHARE_OF_WAIT and not ours.restarted + ours.unfinished
    print(
        f"{'met   ' if met else 'MISSED'} against {name}: {efficiency:.2f} times its efficiency "
        f"(at least {TIMES_EFFICIENCY}), {wait:.2f} of its mean wait (at most {SHARE_OF_WAIT}), "
        f"{ours.restarted} jobs restarted and {ours.unfinished} unfinished (none)"
    )
    return met
