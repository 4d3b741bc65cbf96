"""What happened, from the users' job log and the site's accounting. Neither system is asked."""

import re
from dataclasses import dataclass, field
from datetime import datetime
from math import inf

_EVENT = re.compile(r"^(\d{3}) \(([\d.]+)\) (\S+ \S+) (.*?)^\.\.\.$", re.MULTILINE | re.DOTALL)
_SUBMITTED, _STARTED, _ENDED = "000", "001", "005"
_INTERRUPTED = {"004", "007", "009", "012", "024"}  # Evicted, shadow failed, removed, held, not reconnected.


@dataclass
class Run:
    pilot: str
    cores: int
    start: float
    end: float = inf
    finished: bool = False


@dataclass
class Payload:
    submitted: float
    cores: int
    runs: list[Run] = field(default_factory=list)

    @property
    def finished(self):
        return bool(self.runs) and self.runs[-1].finished


@dataclass
class Pilot:
    submitted: float
    start: float  # Infinite if it has not happened, as is `end`.
    end: float


def read_payloads(job_log, jobs):
    """`jobs` are the workload's, in the order of their submission."""
    payloads = {}
    for code, job_id, stamp, text in _EVENT.findall(job_log):
        at = datetime.fromisoformat(stamp).timestamp()
        if code == _SUBMITTED:
            payloads[job_id] = Payload(at, jobs[len(payloads)].cores)
        payload = payloads[job_id]
        if code == _STARTED:
            payload.runs.append(Run(re.search(r'GLIDEIN_Job_Id = "(.*)"', text)[1], payload.cores, at))
        elif payload.runs and payload.runs[-1].end == inf and code in {_ENDED, *_INTERRUPTED}:
            payload.runs[-1].end, payload.runs[-1].finished = at, "(return value 0)" in text
    return list(payloads.values())


def read_pilots(sacct):
    """Slurm cuts off the fraction of a second, so each time is put in the middle of its second."""
    rows = (line.split("|") for line in sacct.splitlines())
    return {
        job_id: Pilot(*(int(each) + 0.5 if each.isdigit() else inf for each in times))
        for job_id, *times in rows
    }
