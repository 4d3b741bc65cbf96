"""Slots: their resources, and what real pilots have shown of an entry's."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


class Shape(NamedTuple):
    """In HTCondor's units: memory in MB, disk in KB."""

    cpus: int
    memory: int
    disk: int
    gpus: int

    def holds(self, need: "Shape") -> int:
        """How many jobs fit. Each needs at least a core."""
        jobs = self.cpus // need.cpus  # A plain loop, since this runs for each group of jobs at each slot.
        for have, wanted in zip(self, need, strict=True):
            if have < wanted * jobs:
                jobs = have // wanted if wanted else jobs
        return max(jobs, 0)

    def less(self, need: "Shape", times: int = 1) -> "Shape":
        return Shape(*(have - wanted * times for have, wanted in zip(self, need, strict=True)))

    def describe(self, which: Iterable[int]) -> str:
        """In words, the resources at these positions."""
        cpus, memory, disk, gpus = self
        sizes = f"{memory} MB of memory", f"{-(-disk // 1024)} MB of disk"
        words = f"{cpus} core{'s' * (cpus != 1)}", *sizes, f"{gpus} GPU{'s' * (gpus != 1)}"
        *first, last = (words[index] for index in which)
        return f"{', '.join(first)} and {last}" if first else last


@dataclass(frozen=True, slots=True)
class SeenSlot:
    """The slot of a real pilot, as it would be without payloads."""

    ad: str
    shape: Shape
    node: str
    hardware: str  # Equal for slots that differ only in their node and its free disk.
    at: float = 0  # When it was learnt.


@dataclass(frozen=True, slots=True)
class Learnt:
    """What one client's pilots have shown of an entry."""

    settings: str  # A digest of what they were sent with.
    since: float = 0  # Pilots from before then had other settings.
    slots: tuple[SeenSlot, ...] = ()  # The newest first.
    lead_time: float = 0  # From a submission until the pilot is in its pool; 0 while unknown.
