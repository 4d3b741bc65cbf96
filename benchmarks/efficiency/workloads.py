"""The users' jobs. They were fixed before either system was tuned, so add a workload and change none."""

from random import Random
from typing import NamedTuple

SHORTEST, LONGEST = 5, 60
SIZES = (1, 2, 1, 4, 1, 2, 1)


class Job(NamedTuple):
    at: float  # Seconds from the start of the run to its submission.
    cores: int
    seconds: int


def _jobs(rng, times):
    """Lengths are spread evenly on a log scale and then shuffled, so that seeds bring like loads."""
    count = len(times)
    lengths = [round(SHORTEST * (LONGEST / SHORTEST) ** ((n + rng.random()) / count)) for n in range(count)]
    sizes = [SIZES[n % len(SIZES)] for n in range(count)]
    return list(map(Job, times, rng.sample(sizes, count), rng.sample(lengths, count)))


def _burst(rng, at, count):
    return _jobs(rng, [at] * count)


def _stream(rng, start, end, count):
    return _jobs(rng, [rng.uniform(start, end) for _ in range(count)])


def bursts(rng):
    """One burst takes half of the cluster, one most of it, and one is too large for it."""
    times = 0, rng.uniform(65, 85), rng.uniform(140, 160)
    counts = rng.sample((9, 15, 23), 3)
    return [job for at, count in zip(times, counts, strict=True) for job in _burst(rng, at, count)]


def steady(rng):
    """Random arrivals that keep half of the cluster busy on average."""
    return _stream(rng, 0, 160, 68)


def mixed(rng):
    """A large burst, a lull, a stream with a small burst in it, a lull and a last burst."""
    return [
        *_burst(rng, 0, 21),
        *_stream(rng, 70, 115, 14),
        *_burst(rng, rng.uniform(80, 100), 6),
        *_burst(rng, rng.uniform(155, 165), 11),
    ]


WORKLOADS = {each.__name__: each for each in (bursts, steady, mixed)}


def jobs_of(workload, seed):
    return sorted(WORKLOADS[workload](Random(f"{workload} {seed}")), key=lambda job: job.at)
