"""Writes ClassAd constraints, without the bindings."""

from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from itertools import groupby

from broker.model.pilots import PilotRef


def quote(text: str) -> str:
    """A string literal."""
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def _search(steps: Sequence[tuple[int, str]]) -> str:
    """Each step's condition holds from its cluster up to the next step's.

    The schedd evaluates a constraint for every job in its queue, so this is a binary search, not a list.
    """
    if len(steps) < 2:
        return f"({steps[0][1] if steps else 'false'})"
    half = len(steps) // 2
    return f"(ClusterId < {steps[half][0]} ? {_search(steps[:half])} : {_search(steps[half:])})"


def in_clusters(chosen: Set[int], others: Iterable[int]) -> str:
    """True in the chosen clusters and false in the others. In any other cluster it may be either."""
    runs = groupby(sorted({*chosen, *others}), key=chosen.__contains__)
    return _search([(next(run), str(is_chosen)) for is_chosen, run in runs])


def among(pilots: Iterable[PilotRef]) -> str:
    """True for these pilots, and not for another batch's jobs that have their ids."""
    processes: dict[tuple[int, str], list[str]] = defaultdict(list)
    for pilot in pilots:
        cluster, _, process = pilot.job_id.partition(".")
        processes[int(cluster), pilot.batch].append(str(int(process)))
    conditions: dict[int, list[str]] = defaultdict(list)
    for (cluster_id, batch), numbers in processes.items():
        tag = quote(batch) if batch else "undefined"
        conditions[cluster_id].append(f"member(ProcId, {{{','.join(numbers)}}}) && GlideinBatch =?= {tag}")
    return _search(
        [
            (key, f"ClusterId == {key} && ({' || '.join(either)})")
            for key, either in sorted(conditions.items())
        ]
    )
