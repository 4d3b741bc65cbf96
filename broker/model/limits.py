"""The table of limits. Configuration, API, commands, dashboard and planner all read it."""

from typing import Literal, NamedTuple

BUDGET = "budget"  # An override takes this key too, but its unit and period are the file's.
LARGEST_LIMIT = 10**12
NO_LIMIT = ("none", "unlimited")  # As operators write it.


class LimitKind(NamedTuple):
    key: str
    measure: Literal["idle", "total", "held", "cores", "submitted"]
    summary: str
    window: int | None = None  # For "submitted": over how many seconds.


LIMITS = {
    kind.key: kind
    for kind in (
        LimitKind("max_idle", "idle", "Pilots that wait in a queue."),
        LimitKind("max_total", "total", "Live pilots in any state."),
        LimitKind("max_cores", "cores", "The cpus of live pilots in any state."),
        LimitKind("max_held", "held", "Held pilots at which submission stops."),
        LimitKind("max_per_minute", "submitted", "Submissions in any minute.", 60),
        LimitKind("max_per_hour", "submitted", "Submissions in any hour.", 3600),
    )
}
OVERRIDE_KEYS = (*LIMITS, BUDGET)
LONGEST_WINDOW = max(kind.window or 0 for kind in LIMITS.values())
