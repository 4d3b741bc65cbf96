"""What the engine asks of a source of demand."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar, Generic, Protocol, TypeVar

from broker.config.effective import Config
from broker.config.tables import Limits, SourceSettings
from broker.model.pilots import Counts, PilotRef, Place, State
from broker.model.requests import Reading
from broker.model.scopes import Scope

SettingsT = TypeVar("SettingsT", bound=SourceSettings)


class SourceError(Exception):
    """The source could not be read. Its last requests stay in force, and none of its pilots is excess."""


class View(Protocol):
    """What a source may see of the broker."""

    @property
    def config(self) -> Config: ...

    @property
    def shadow(self) -> bool:
        """True when nothing outside may be changed or advertised."""

    def counts(self, scope: Scope) -> Counts: ...

    def limits(self, scope: Scope) -> Limits:
        """With operators' overrides."""

    def places(self, entry: str) -> Iterable[Place]:
        """Those with live pilots."""

    def pilots(self, place: Place, state: State) -> Sequence[PilotRef]: ...

    def unsent(self, place: Place) -> int:
        """Idle pilots that have not been forwarded to a site."""

    def downtime(self, entry: str) -> str | None:
        """Why operators have closed every sub-entry to all clients; None if they have not."""

    def is_open(self, entry: str, client: str) -> bool:
        """False when the entry is disabled, paused, down, backed off or unlisted for this client."""

    def room(self, entry: str, client: str) -> int:
        """How many more pilots every limit, rate, budget and back-off would admit now."""


class Source(ABC, Generic[SettingsT]):
    """One `[[demand]]`. The constructor does no I/O. It is read once an interval, one call at a time."""

    Settings: ClassVar[type[SourceSettings]]

    def __init__(self, name: str, settings: SettingsT) -> None:
        self.name = name
        self.settings = settings

    def problems(self, config: Config) -> Sequence[tuple[str, str]]:
        """The keys of this source that conflict with the rest of the file, each with the problem."""
        return ()

    def speaks_for(self, client: str) -> bool:
        """Whether this source may hold demand of the client."""
        return True

    @abstractmethod
    async def read(self, view: View) -> Reading:
        """Never blocks the event loop, and has a timeout of its own."""

    async def close(self) -> None:
        """Returns within two seconds."""
        return
