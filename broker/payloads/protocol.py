"""What the broker asks of a payload: the program that a pilot runs."""

from abc import ABC, abstractmethod

from broker.backends.protocol import Batch, Logs
from broker.config.effective import Config
from broker.config.fields import Table
from broker.model.pilots import Ending
from broker.model.requests import Request


class Payload(ABC):
    @abstractmethod
    def build(self, batch: Batch[Table], config: Config, request: Request | None) -> Batch[Table]:
        """Add the executable and its files to a batch that has only its place, settings and credentials.

        Writes nothing. Raises ValueError for a setting that the program cannot take.
        """

    def read_output(self, logs: Logs) -> Logs:
        """Make this payload's output readable, and leave any other as it is. It is called in a thread."""
        return logs

    def read_ending(self, ending: Ending, stdout: str) -> Ending:
        """Add what the end of this payload's output says of a failure and its node. It must be quick."""
        return ending
