"""What the engine asks of a source of demand."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import ClassVar, Generic, NamedTuple, Protocol, TypeVar

from broker.config.effective import Config, Entry
from broker.config.tables import Limits, SourceSettings
from broker.model.decisions import Reason
from broker.model.pilots import Counts, PilotRef, Place, State
from broker.model.records import Pilot
from broker.model.requests import Reading
from broker.model.scopes import Scope
from broker.model.slots import Learnt

SettingsT = TypeVar("SettingsT", bound=SourceSettings)


class SourceError(Exception):
    """The source could not be read. Its last requests stay in force, and none of its pilots is excess."""


class Room(NamedTuple):
    """How many more pilots of a client an entry would take."""

    closed: Reason | None  # It is disabled, paused, down, backed off or unlisted.
    now: int  # Under every limit, rate, budget and back-off.
    limit: Reason
    in_all: int  # If none of them stayed idle.
    price: Decimal  # Of a core for an hour, at its dearest sub-entry. Zero without a price.
    shared: Mapping[Hashable, int] = {}  # What fits under each limit that other entries share.


class View(Protocol):
    """What a source may see of the broker."""

    @property
    def config(self) -> Config: ...

    @property
    def now(self) -> float: ...

    @property
    def shadow(self) -> bool:
        """True when nothing outside may be changed or advertised."""

    def counts(self, scope: Scope) -> Counts: ...

    def limits(self, scope: Scope) -> Limits:
        """With operators' overrides."""

    def places(self, entry: str) -> Iterable[Place]:
        """Those with live pilots."""

    def pilots(self, place: Place, state: State) -> Sequence[PilotRef]: ...

    def live_pilots(self) -> Iterable[Pilot]:
        """All, also those of entries and back ends that have left the file."""

    def is_listed(self, backend: str) -> bool:
        """Whether its last listing succeeded, and no call has failed since."""

    def unsent(self, place: Place) -> int:
        """Idle pilots that have not been forwarded to a site."""

    def downtime(self, entry: str) -> str | None:
        """Why operators have closed every sub-entry to all clients; None if they have not."""

    def room(self, entry: str, client: str) -> Room: ...

    def learnt(self, entry: str, client: str) -> Learnt | None:
        """As a reading last had it, in this run or an earlier one."""

    def newly_ended(self, client: str) -> Sequence[Pilot]:
        """The pilots that have ended since this source last asked."""

    def is_wanted_by_others(self, source: str, entry: str, client: str, pilot: tuple[str, str]) -> bool:
        """Whether demand from elsewhere may need this idle pilot, given by back end and job id."""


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

    def may_ask_at(self, entry: Entry) -> bool:
        """Whether this source's trouble may cost the entry pilots."""
        return True

    @abstractmethod
    async def read(self, view: View) -> Reading:
        """Never blocks the event loop, and has a timeout of its own."""

    async def close(self) -> None:
        """Returns within two seconds."""
        return
