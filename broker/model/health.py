"""How a sub-entry has treated one client's pilots."""

from dataclasses import dataclass
from typing import NamedTuple

from broker.model.pilots import Place


class HealthKey(NamedTuple):
    entry: str
    sub_entry: str
    client: str


def health_key(place: Place) -> HealthKey:
    return HealthKey(place.entry, place.sub_entry, place.client)


@dataclass(frozen=True, slots=True)
class Health:
    """Open while `until` is None. Otherwise closed until then, and afterwards open to one probe pilot."""

    strikes: int = 0
    since: float = 0
    until: float | None = None
    reason: str = ""
    refused: bool = False  # The back-off is for a refusal, so an accepted batch ends it.
    latest: str = ""  # F or S for each of the latest pilots: it failed, or it succeeded.
    latest_ids: tuple[int, ...] = ()  # Their ids, so that no pilot counts twice.
    failed_after: float = 0  # How long the last pilot that failed had run.
    last_start: float = 0
    empty: bool = False  # That pilot only lacked a payload, which does not bind demand that follows jobs.
    last_wait: float = 0  # How long the pilot of `last_start` had been in the queue.
