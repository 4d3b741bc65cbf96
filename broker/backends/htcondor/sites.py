"""What a grid job's attributes say about its copy at the site.

Each test is written twice: in Python for listings, and as a constraint for the schedd to apply in an action.
"""

import re
from collections.abc import Mapping
from typing import Any

Ad = Mapping[str, Any]  # Attribute names are in lower case, since HTCondor ignores their case.

_GRID_UNIVERSE = 9
# A `batch` job has HTCondor's own name in GridJobId until the site adds an id, which has a slash.
_ONLY_OUR_NAME = "^batch [^/]*$"
# Values of GridJobStatus: HTCondor's for the `condor` and `batch` types, and ARC's.
FINISHED = ("COMPLETED", "FINISHED")
_OVER = (*FINISHED, "REMOVED", "FAILED", "KILLED", "WIPED")
_STOPPED = (*_OVER, "HELD")


def _status_in(statuses: tuple[str, ...]) -> str:
    return "(" + " || ".join(f'GridJobStatus =?= "{status}"' for status in statuses) + ")"


def is_grid(ad: Ad) -> bool:
    return ad.get("jobuniverse") == _GRID_UNIVERSE


def job_id(ad: Ad) -> str:
    """The site's id for the job; empty until the site has the job."""
    grid_job_id: str = ad.get("gridjobid") or ""
    return "" if re.match(_ONLY_OUR_NAME, grid_job_id) else grid_job_id.rpartition(" ")[2]


def may_run(held: Ad) -> bool:
    """Whether a held job may be queued or running at its site, as after a hold for an expired proxy.

    At a CE a job has a status once its files arrive. A `batch` job can start before the first poll.
    """
    if not job_id(held):
        return False
    if status := held.get("gridjobstatus"):
        return status not in _STOPPED
    return bool(held["gridjobid"].startswith("batch "))


MAY_RUN = (
    f'(GridJobId isnt undefined && !regexp("{_ONLY_OUR_NAME}", GridJobId)'
    f' && (GridJobStatus isnt undefined ? !{_status_in(_STOPPED)} : regexp("^batch ", GridJobId)))'
)


def has_ended(held: Ad, code: object) -> bool:
    """Whether a held job's run at its site is over, so that a release would submit or start it anew.

    When the gridmanager finds a copy gone, it sets LastRemoteStatusUpdate to 0 and holds the job with code 0.
    """
    lost = (code, held.get("lastremotestatusupdate")) == (0, 0)
    over = lost or held.get("jobcurrentstartdate") or held.get("gridjobstatus") in _OVER
    return is_grid(held) and bool(over) and not may_run(held)


HAS_ENDED = (
    f"(JobUniverse =?= {_GRID_UNIVERSE} && !{MAY_RUN} && ((JobCurrentStartDate ?: 0) > 0"
    f" || HoldReasonCode =?= 0 && LastRemoteStatusUpdate =?= 0 || {_status_in(_OVER)}))"
)


def time_limit(ad: Ad) -> int | None:
    """The seconds that were asked of the site."""
    if arc := re.search(r"<WallTime>(\d+)</WallTime>", str(ad.get("arcresources"))):
        return int(arc[1])
    for name, unit in (("batchruntime", 1), ("maxwalltime", 60)):
        if isinstance(limit := ad.get(name), int):
            return limit * unit
    return None
