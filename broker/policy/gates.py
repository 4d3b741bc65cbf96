"""What closes a sub-entry to a client, whatever its quotas have left."""

from collections.abc import Sequence
from math import inf

from broker.config import needs
from broker.model import scopes
from broker.model.controls import ClosureKind, signature
from broker.model.decisions import Reason
from broker.model.health import Health
from broker.model.limits import LIMITS
from broker.model.pilots import Place
from broker.model.requests import Request
from broker.model.units import format_time
from broker.policy import pool_tokens
from broker.policy.snapshot import Snapshot

_CLOSED = {
    ClosureKind.PAUSE: ("paused", "is paused"),
    ClosureKind.DRAIN: ("paused", "is being drained"),
    ClosureKind.DOWNTIME: ("downtime", "is in a downtime set"),
}


class Gates:
    """Each method gives the reason that a place is closed, or None. An operator's `probe` passes more."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._config = snapshot.config
        self._unknown = [name for name, backend in snapshot.backends.items() if not backend.known]

    def to_new_pilots(
        self, place: Place, health: Health, requests: Sequence[Request], probe: bool = False
    ) -> Reason | None:
        return (
            self.to_releases(place, probe)
            or self._unmet_needs(place, requests)
            or (None if probe else self._feed(place) or self._staging(place) or self._backoff(place, health))
            or self._credential(place, requests)
            or (None if probe else self._short_token(place, health))
            or self._unknown_cores(place)
        )

    def next_change(self, place: Place, health: Health) -> float:
        """When time alone may change the answer for new pilots. The ledger watches closures' own times."""
        now, closures = self._snapshot.now, self._snapshot.closures
        soonest = health.until if health.until is not None and health.until > now else inf
        if closures and (walltime := self._config.launch(place).pilot.walltime):
            for closure in (each for at in self._config.scopes_of(place) for each in closures.get(at, ())):
                if closure.drain_ahead and closure.start - walltime > now:
                    soonest = min(soonest, closure.start - walltime)
        if token := self._snapshot.fixed_tokens.get(place):
            settings, interval = self._config.upkeep_of(place.entry), self._config.broker.interval
            soonest = min(soonest, pool_tokens.next_change(token, health, settings, now, interval))
        return soonest

    def to_releases(self, place: Place, probe: bool = False) -> Reason | None:
        """Back-off does not bind a release: holds cause it, and a release may cure them."""
        entry = self._config.entries.get(place.entry)
        if entry and not entry.allows(place.client):
            return Reason(
                "disabled", scopes.entry(entry.name), f"{place.client} is not in its allowed_clients"
            )
        return self.set_by_operators(place, probe) or self._unlisted(place.backend) or self._uncounted(place)

    def set_by_operators(self, place: Place, probe: bool = False) -> Reason | None:
        name, client = place.entry, place.client
        entry, sub = self._config.entries.get(name), self._config.sub_entry(place)
        if entry is None or sub is None:
            return Reason(
                "disabled", scopes.entry(name), f"{name}/{place.sub_entry} is no longer in the file"
            )
        if not probe and not entry.enabled:
            return Reason("disabled", scopes.entry(name), f"{name} is disabled in the file")
        if not probe and not sub.enabled:
            return Reason("disabled", scopes.sub_entry(name, sub.name), f"{sub.name} is disabled in the file")
        if (launch := sub.launch(client)) is None:
            text = f"no pilot is set for {client}"
            if any(each.oauth for each in sub.launches.values()):
                text += ", or its credentials.oauth lacks issuer, client_id or client_secret_file"
            return Reason("disabled", scopes.entry_client(name, client), text)
        return self._closure(place, launch.pilot.walltime) if self._snapshot.closures and not probe else None

    def _closure(self, place: Place, walltime: float | None) -> Reason | None:
        now = self._snapshot.now
        for scope in reversed(self._config.scopes_of(place)):
            for closure in self._snapshot.closures.get(scope, ()):
                code, words = _CLOSED[closure.kind]
                if closure.start <= now:
                    return Reason(code, scope, f"{scope} {words} {signature(closure)}")
                # A pilot with no wall time could run into any downtime.
                if closure.drain_ahead and (walltime is None or closure.start - walltime <= now):
                    text = f"a pilot would run into the downtime from {format_time(closure.start)}"
                    return Reason(code, scope, f"{text}, set for {scope} {signature(closure)}")
        return None

    def _unlisted(self, name: str) -> Reason | None:
        backend = self._snapshot.backends.get(name)
        if backend is None or backend.unlisted:
            why = backend.unlisted if backend else "it is no longer in the file"
            text = f"nothing is submitted to {name}: {why}"
        elif backend.busy:
            text = f"{name} has yet to answer the last submission"
        elif self._snapshot.database_error:
            text = f"a batch could not be recorded: {self._snapshot.database_error}"
        else:
            return None
        return Reason("unlisted", scopes.backend(name), text)

    def _uncounted(self, place: Place) -> Reason | None:
        """A limit on live pilots cannot be kept while its scope includes a back end that was never listed."""
        for scope in self._config.scopes_of(place) if self._unknown else ():
            quotas = self._snapshot.quotas.get(scope, ())
            if any(quota.key in LIMITS and quota.measure != "submitted" for quota in quotas):
                for backend in self._unknown:
                    if self._config.includes(scope, backend):
                        return Reason(
                            "unlisted", scope, f"the pilots of {scope} at {backend} are not known yet"
                        )
        return None

    def _unknown_cores(self, place: Place) -> Reason | None:
        """`check` refuses this in the file, so the limit is an operator's."""
        for scope in self._config.scopes_of(place) if self._config.launch(place).pilot.cores_unknown else ():
            if any(quota.key == "max_cores" for quota in self._snapshot.quotas.get(scope, ())):
                text = f"max_cores of {scope} cannot count whole nodes of unknown size"
                return Reason(
                    "max_cores", scope, f"{text}: set pilot.cpus in {place.entry} to a node's cores"
                )
        return None

    def _feed(self, place: Place) -> Reason | None:
        if (feed := self._snapshot.awaited_feeds.get(place.entry)) is None:
            return None
        return Reason("feed", scopes.entry(place.entry), f"downtimes are not known yet: {feed}")

    def _staging(self, place: Place) -> Reason | None:
        faults = self._snapshot.staging_faults
        if (fault := faults.get(place) or faults.get(place.entry)) is None:
            return None
        return Reason("staging", scopes.entry(place.entry), f"a local fault holds back pilots: {fault}")

    def _backoff(self, place: Place, health: Health) -> Reason | None:
        if health.until is None or health.until <= self._snapshot.now:
            return None
        text = f"{place.sub_entry} is backed off until {format_time(health.until)}, because {health.reason}"
        return Reason("backoff", scopes.sub_entry(place.entry, place.sub_entry), text)

    def _unmet_needs(self, place: Place, requests: Sequence[Request]) -> Reason | None:
        """A pilot without a token, or without a pool to join, could only fail at its site."""
        entry = self._config.entries[place.entry]
        for brought in [each.supplies for each in requests if each.supplies] or [frozenset()]:
            if text := needs.refusal(entry, entry.sub_entries[place.sub_entry], place.client, brought):
                return Reason("credential", scopes.entry_client(place.entry, place.client), text)
        return None

    def _short_token(self, place: Place, health: Health) -> Reason | None:
        token, settings = self._snapshot.fixed_tokens.get(place), self._config.upkeep_of(place.entry)
        text = token and pool_tokens.shortage(token, health, settings, self._snapshot.now)
        return Reason("credential", scopes.entry_client(place.entry, place.client), text) if text else None

    def _credential(self, place: Place, requests: Sequence[Request]) -> Reason | None:
        if not self._snapshot.credential_problems:
            return None
        files = [file for request in requests for file in request.credential_files]
        if not (requests and all(request.credential_files for request in requests)):
            files += self._config.launch(place).credential_files
        problem = self._snapshot.credential_problem(files)
        return (
            Reason("credential", scopes.entry_client(place.entry, place.client), problem) if problem else None
        )
