"""How long a job asks to run, and how long its partitions allow."""

import re
from collections.abc import Sequence
from math import inf

from broker.backends.slurm import sbatch
from broker.model.units import parse_slurm_duration


def max_times(answer: str) -> dict[str, float]:
    """From `scontrol --oneliner show partition`, in seconds."""
    found = re.findall(r"^PartitionName=(\S+) .*?\bMaxTime=(\S+)", answer, re.MULTILINE)
    return {name: _seconds(text) for name, text in found}


def of_job(arguments: Sequence[str], test_only_answer: str) -> Sequence[str]:
    """The partitions that may start a job. sbatch names one, but knows the site's default and routing."""
    asked = re.findall(r"[^,]+", sbatch.given(arguments, "partition", "p") or "")
    chosen = re.findall(r" to start at .* in partition (\S+)", test_only_answer)
    return asked if set(chosen) <= set(asked) else chosen


def shortest_walltime(arguments: Sequence[str]) -> float:
    """The shortest time limit that the job accepts, in seconds. 0 if it takes the partition's default."""
    # `--time` would pass for an abbreviation of `--time-min`.
    others = [word for word in arguments if word.partition("=")[0] != "--time"]
    text = sbatch.given(others, "time-min") or sbatch.given(arguments, "time", "t")
    return _seconds(text) if text and _seconds(text) < inf else 0


def _seconds(text: str) -> float:
    duration = parse_slurm_duration(text)
    return duration.total_seconds() if duration else inf
