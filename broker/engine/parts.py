"""What the engine is handed, so that a simulation can run it unchanged."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from broker.backends.protocol import Backend, Batch, Logs
from broker.config.effective import Config, Entry
from broker.demand.protocol import Source
from broker.engine.credentials import ReadCredential
from broker.engine.orders import MakeSender
from broker.model.pilots import Ending, Place
from broker.model.requests import Request
from broker.state import credentials
from broker.state.ledger import Ledger


class Service(ABC):
    """A feature that works on the ledger beside the planner, such as the renewal of tokens.

    It reports what fails outside to `ledger.faults`. With `shadow` it only reads.
    """

    on_standby = True  # Whether a standby prepares it too. A standby's engine is made anew each interval.

    def __init__(self, ledger: Ledger, shadow: bool) -> None:
        self.ledger = ledger
        self.shadow = shadow

    async def prepare(self, config: Config) -> None:
        """Called before the first plan with a configuration, which waits for it: a few seconds at most."""
        return

    def reconfigure(self) -> None:
        """Called as soon as the ledger has a reloaded configuration."""
        return

    async def prepare_probe(self, entry: Entry) -> None:
        """Called before an operator's probe of an entry, which may be disabled."""
        return

    @abstractmethod
    async def run(self) -> None:
        """Until cancelled. An exception ends the daemon."""


def stage_files(backend: Backend[Any, Any], batch: Batch[Any]) -> None:
    """Make what the protocol says exists by the time of `submit`."""
    backend.log_dir(batch.id).mkdir(parents=True, exist_ok=True)
    for path, content in batch.generated.items():
        if not path.exists() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                file.write(content)
            Path(file.name).chmod(0o755)
            Path(file.name).replace(path)
        path.touch()  # Retention goes by the last use.


@dataclass(frozen=True, slots=True)
class Parts:
    """How the engine gets what a configuration names."""

    make_backend: Callable[[Config, str], Backend[Any, Any]]
    make_sources: Callable[[Config], Sequence[Source[Any]]]
    make_batch: Callable[[Config, Place, int, str, Request | None], Batch[Any]]
    stage: Callable[[Backend[Any, Any], Batch[Any]], None] = stage_files
    read_output: Callable[[Logs], Logs] = lambda logs: logs
    read_ending: Callable[[Ending, str], Ending] = lambda ending, stdout: ending
    read_credential: ReadCredential = credentials.read_credential
    make_sender: MakeSender | None = None  # Without it, glideins get no orders.
    services: Sequence[Callable[[Ledger, bool], Service]] = ()
