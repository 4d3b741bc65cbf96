"""Orders: what the broker tells a running glidein, through the glidein's own pool."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple


class Order(NamedTuple):
    """It holds while it stands, so it can be taken back. It never evicts a payload before `end_by`."""

    retire_at: float | None = None  # From then on start no payload, and leave after the last.
    end_by: float | None = None  # Evict what still runs, so as to be gone by then.
    leave_if_idle: bool = False  # Leave now if no payload runs. Otherwise go on as before.
    # Start only payloads that ask for at least this much, so that a large one gets its turn.
    min_cpus: int = 0
    min_memory: int = 0  # MB
    min_gpus: int = 0
    sealed_token: str = ""  # Only in the order for a whole batch, which says nothing else.

    def merged(self, other: "Order") -> "Order":
        """The stricter of the two in every respect."""
        return Order(
            _earlier(self.retire_at, other.retire_at),
            _earlier(self.end_by, other.end_by),
            self.leave_if_idle or other.leave_if_idle,
            max(self.min_cpus, other.min_cpus),
            max(self.min_memory, other.min_memory),
            max(self.min_gpus, other.min_gpus),
        )


Orders = Mapping[tuple[str, str], Order]  # By back end, and job id or batch.


class Destination(NamedTuple):
    """One collector, and the token with which glideins join it."""

    collector: str
    token_file: Path


def _earlier(one: float | None, other: float | None) -> float | None:
    return other if one is None else one if other is None else min(one, other)
