"""What closes a sub-entry to a client, whatever room it has."""

from functools import cached_property

from broker.config.effective import Entry, SubEntry
from broker.model import scopes
from broker.model.controls import ClosureKind
from broker.model.decisions import Reason
from broker.model.pilots import Place
from broker.model.scopes import Scope
from broker.model.units import format_time
from broker.state.controls import Controls, signature
from broker.state.ledger import Ledger
from broker.state.pilots import health_key
from broker.state.quotas import Quotas

_COUNTED = {"max_idle", "max_total", "max_held"}


class Gates:
    def __init__(
        self, ledger: Ledger, controls: Controls, rooms: Quotas, now: float, changes: list[float]
    ) -> None:
        self._ledger = ledger
        self._controls = controls
        self._rooms = rooms
        self._now = now
        self._changes = changes

    def closed(self, entry: Entry, sub: SubEntry, place: Place, probe: bool = False) -> Reason | None:
        return self.closed_apart_from_health(entry, sub, place, probe) or (
            None if probe else self._backoff(place)
        )

    def closed_apart_from_health(
        self, entry: Entry, sub: SubEntry, place: Place, probe: bool = False
    ) -> Reason | None:
        launch, client = sub.launch(place.client), place.client
        if not entry.allows(client):
            return Reason("disabled", scopes.entry(entry.name), f"{client} is not in its allowed_clients")
        if not probe and not entry.enabled:
            return Reason("disabled", scopes.entry(entry.name), f"{entry.name} is disabled in the file")
        if not probe and not sub.enabled:
            return Reason(
                "disabled", scopes.sub_entry(entry.name, sub.name), f"{sub.name} is disabled in the file"
            )
        if launch is None:
            return Reason(
                "disabled", scopes.entry_client(entry.name, client), f"no pilot is set for {client}"
            )
        within = self._ledger.config.scopes_of(place)
        if probe:
            return self._unlisted(place, within)
        return self._closure(within, launch.pilot.walltime) or self._unlisted(place, within)

    def _closure(self, within: tuple[Scope, ...], walltime: float | None) -> Reason | None:
        for scope in reversed(within):
            for closure in self._controls.closures(scope):
                code = "downtime" if closure.kind is ClosureKind.DOWNTIME else "paused"
                if closure.start <= self._now:
                    what = {"pause": "is paused", "drain": "is being drained"}.get(
                        closure.kind, "is in a downtime set"
                    )
                    return Reason(code, scope, f"{scope} {what} {signature(closure)}")
                if closure.drain_ahead:
                    # A pilot with no wall time could run into any downtime.
                    if walltime is None or closure.start - walltime <= self._now:
                        text = f"a pilot would run into the downtime from {format_time(closure.start)}"
                        return Reason(code, scope, f"{text}, set for {scope} {signature(closure)}")
                    self._changes.append(closure.start - walltime)
        return None

    def _unlisted(self, place: Place, within: tuple[Scope, ...]) -> Reason | None:
        backend = scopes.backend(place.backend)
        if why := self._ledger.tracker(place.backend).unlisted:
            return Reason("unlisted", backend, f"nothing is submitted to {place.backend}: {why}")
        if self._ledger.tracker(place.backend).busy:
            return Reason("unlisted", backend, f"{place.backend} has yet to answer the last submission")
        if error := self._ledger.journal.error:
            return Reason("unlisted", backend, f"a batch could not be recorded: {error}")
        for scope in within if self._blind else ():
            blind = self._blind.get(scope)
            if scope == scopes.client(place.client):
                blind = blind or self._blind.get(scopes.client("*"))
            if blind and _COUNTED & {room.key for room in self._rooms.of(scope)}:
                return Reason("unlisted", scope, f"the pilots of {scope} at {blind} are not known yet")
        return None

    @cached_property
    def _blind(self) -> dict[str, str]:
        """The scopes that include a back end of which no pilots are known, each with that back end."""
        config = self._ledger.config
        unknown = {name for name in config.backends if self._ledger.tracker(name).queue is None}
        return {
            scope: backend
            for entry in (config.entries.values() if unknown else ())
            for sub in entry.sub_entries.values()
            for backend in sub.backends
            if backend in unknown
            for client in entry.allowed_clients or ["*"]
            for scope in config.scopes_of(Place(backend, entry.name, sub.name, client))
        }

    def _backoff(self, place: Place) -> Reason | None:
        health = self._ledger.health[health_key(place)]
        if health.until is None or health.until <= self._now:
            return None
        self._changes.append(health.until)
        text = f"{place.sub_entry} is backed off until {format_time(health.until)}, because {health.reason}"
        return Reason("backoff", scopes.sub_entry(place.entry, place.sub_entry), text)
