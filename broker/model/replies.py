"""What a back end answers to a submission and to a listing."""

from collections.abc import Sequence
from dataclasses import dataclass

from broker.model.pilots import Seen


@dataclass(frozen=True, slots=True)
class Accepted:
    job_ids: Sequence[str]  # One for each pilot, spelled as listings will spell it.


@dataclass(frozen=True, slots=True)
class Refused:
    """Certainly, no pilot of the batch exists or ever will, apart from those in `taken`."""

    reason: str
    # Only from a site that takes pilots one by one: the job ids of those that it took, if any.
    # A smaller batch would fare no better there, so none is tried.
    taken: Sequence[str] | None = None
    full: bool = False  # For lack of room, so that `Listing.more_room` ends the wait.
    out_of_time: bool = False  # The site refused nothing: the rest was not tried, and goes in the next batch.


@dataclass(frozen=True, slots=True)
class InDoubt:
    """Some or all of the batch may exist. The process that made the call is dead or has answered."""

    reason: str


@dataclass(frozen=True, slots=True)
class Listing:
    """Every pilot in the queue; or, where `gone` is given, what differs from the last listing.

    Either way it is complete, and no older than the start of the call.
    """

    pilots: Sequence[Seen]
    gone: Sequence[str] | None = None
    # In place of `Backend.queue`, where the settings alone do not say which queue answers.
    queue: str | None = None
    more_room: bool = False  # The site's limits have eased since the last listing, or a later refusal.
    # Jobs that have ended, where the queue keeps them. They may be all that shows of a batch in doubt.
    finished: Sequence[Seen] = ()
