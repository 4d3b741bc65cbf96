"""What the exporter needs of a place that takes records."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from broker.model.records import Pilot


class ExportError(Exception):
    """The call failed as a whole. The text holds no secret."""


class Destination(ABC):
    """Its methods raise ExportError."""

    subject: str  # For an operator: what it is, and its address.

    @abstractmethod
    async def check(self) -> None:
        """Try it without sending a record."""

    @abstractmethod
    async def open(self) -> None:
        """Called before the first records, and again after each failure."""

    @abstractmethod
    async def send(self, pilots: Sequence[Pilot]) -> dict[int, str]:
        """Returns the pilots that were refused, by id, with the reason.

        After a crash the last pilots come again, and the destination must not then have them twice.
        """
