"""Orders: what the broker tells a running glidein, through the glidein's own pool."""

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
