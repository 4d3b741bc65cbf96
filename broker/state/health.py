"""Follows each sub-entry's health for each client."""

import heapq
import random
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

import structlog

from broker.config.effective import Config
from broker.model import scopes
from broker.model.health import Health, HealthKey, health_key
from broker.model.messages import quoting
from broker.model.pilots import Ending, Outcome, Place, State
from broker.model.records import Pilot
from broker.model.units import format_duration
from broker.model.work import NO_PAYLOAD
from broker.policy import backoff
from broker.policy.orders import is_retiring
from broker.policy.pool_tokens import had_expired_token
from broker.state.controls import Controls
from broker.state.demand import Demand
from broker.state.journal import Journal, from_note
from broker.state.marks import Marks
from broker.state.pilots import LivePilots
from broker.store.changes import Saved

log = structlog.get_logger()

_SUCCESSES = (Outcome.COMPLETED, Outcome.TIMED_OUT, Outcome.PREEMPTED)
_UNTRIED = Health()
_AVOID_SECONDS = 300


class SiteHealth:
    def __init__(
        self,
        config: Config,
        journal: Journal,
        marks: Marks,
        controls: Controls,
        demand: Demand,
        pilots: LivePilots,
        saved: Saved,
        rng: random.Random,
    ) -> None:
        self._config = config
        self._journal = journal
        self._marks = marks
        self._controls = controls
        self._demand = demand
        self._pilots = pilots
        self._rng = rng
        self._health = {
            HealthKey(*key.rsplit("/", 2)): from_note(Health, value)
            for key, value in saved.notes.get("health", {}).items()
        }
        self._avoided: dict[Place, float] = {}  # A pool's back ends that refused, and until when.
        self._other_refusals: set[Place] = set()  # Last refused, but not for lack of room.
        self._proofs: list[tuple[float, int, Pilot]] = []  # Running pilots, by when they count as sound.
        for pilot in saved.pilots:
            if pilot.on_node and self[health_key(pilot.place)].until is not None:
                self._credit_later(pilot, pilot.since)

    def __getitem__(self, key: HealthKey) -> Health:
        return self._health.get(key, _UNTRIED)

    def backed_off(self) -> Iterable[tuple[HealthKey, Health]]:
        return [(key, health) for key, health in self._health.items() if health.until is not None]

    def reconfigure(self, config: Config) -> None:
        self._config = config
        for key in [key for key in self._health if key.entry not in config.entries]:
            health = self._health.pop(key)
            self._journal.note("health", "/".join(key), None)
            if key.entry in config.renames:
                self._keep(key._replace(entry=config.renames[key.entry]), health)

    def shift(self, seconds: float) -> None:
        """The clock has been set, and every wait keeps its length."""
        for key, health in self._health.items():
            self._keep(key, backoff.shifted(health, seconds))
        self._avoided = {place: until + seconds for place, until in self._avoided.items()}
        self._proofs = [(due + seconds, number, pilot) for due, number, pilot in self._proofs]

    def rewind(self, now: float) -> None:
        """An event dated in the future happened under another clock, so it counts from now."""
        for key, health in self._health.items():
            if (ahead := max(health.since, health.last_start) - now) > 0:
                self._keep(key, backoff.shifted(health, -ahead))

    def avoided(self, now: float) -> dict[Place, float]:
        return {place: until for place, until in self._avoided.items() if until > now}

    def refused(self, place: Place, reason: str, now: float, *, full: bool = False) -> None:
        (self._other_refusals.discard if full else self._other_refusals.add)(place._replace(request=""))
        # In a pool the fault may be one back end's, so the others are tried before the sub-entry is blamed.
        if (sub_entry := self._config.sub_entry(place)) and len(sub_entry.backends) > 1:
            again = self._avoided.get(place._replace(request=""), 0) > now
            self._avoided[place._replace(request="")] = now + _AVOID_SECONDS
            self._marks.mark(scopes.entry_client(place.entry, place.client))
            if not again:
                log.warning("avoiding", backend=place.backend, **health_key(place)._asdict(), reason=reason)
                return
        health, settings = self[health_key(place)], self._config.upkeep_of(place.entry).backoff
        # An accepted call does not clear a back-off that began with failing pilots.
        only_calls_fail = health.until is None or health.refused
        struck = backoff.struck(health, reason, now, settings, self._rng)
        self._update(place, replace(struck, refused=only_calls_fail, empty=False))

    def accepted(self, place: Place) -> None:
        self._avoided.pop(place._replace(request=""), None)
        if (health := self[health_key(place)]).refused:
            self._update(place, backoff.reopened(health))

    def more_room(self, backend: str, now: float) -> None:
        """The back end's site may now take what it has refused for lack of room."""
        for place in self._avoided.keys() - self._other_refusals:
            if place.backend == backend:
                del self._avoided[place]
                self._marks.mark(scopes.entry_client(place.entry, place.client))
        for key, health in self.backed_off():
            sub_entry = self._config.sub_entry(place := Place(backend, *key))
            if sub_entry and backend in sub_entry.backends and place not in self._other_refusals:
                self._update(place, backoff.retried_early(health, now))

    def started(self, pilot: Pilot, now: float) -> None:
        health = backoff.retried_early(self[health_key(pilot.place)], now)
        wait = max(min(pilot.started or now, now) - pilot.submitted, 0)
        self._update(pilot.place, replace(health, last_start=now, last_wait=wait))
        if pilot.ending is None:
            self._credit_later(pilot, now)

    def held(self, pilot: Pilot, now: float) -> None:
        health = replace(self[health_key(pilot.place)], empty=False)
        self._failed(pilot, health, f"pilots are held: {pilot.reason}", now)

    def ended(self, pilot: Pilot, ending: Ending, now: float) -> None:
        health = backoff.retried_early(self[health_key(pilot.place)], now)
        ran = max((ending.ended or now) - (pilot.started or now), 0)
        proven_after = self._config.upkeep_of(pilot.place.entry).backoff.proven_after
        if had_expired_token(ending, now):
            self._update(pilot.place, health)
        elif failure := _failure(pilot, ending, ran, proven_after):
            reason = quoting(failure, ending.message)
            self._failed(pilot, replace(health, failed_after=ran, empty=False), reason, now)
        elif (
            ending.outcome is Outcome.COMPLETED
            and _ran_nothing(pilot, ending)
            and self._would_be_replaced(pilot, now)
            and not self._older_ones_work(pilot)
        ):
            reason = "pilots leave without a payload"
            self._failed(pilot, replace(health, failed_after=ran, empty=True), reason, now)
        elif ending.outcome in _SUCCESSES:
            self._update(pilot.place, backoff.ended_well(health, pilot))
        else:
            self._update(pilot.place, health)

    def credit_running(self, now: float) -> None:
        """Count as successes the pilots that have now run long enough."""
        while self._proofs and self._proofs[0][0] <= now:
            pilot = heapq.heappop(self._proofs)[2]
            if pilot.on_node and pilot.ending is None:
                self._update(pilot.place, backoff.proved(self[health_key(pilot.place)], pilot))

    def _would_be_replaced(self, pilot: Pilot, now: float) -> bool:
        """Whether its own request knows nothing of jobs, and still asks for such pilots."""
        requests = self._demand.of(pilot.place.entry, pilot.place.client)
        own = [each for each in requests if each.tag == pilot.place.request] or requests
        asked = any(each.idle and not each.follows_jobs for each in own)
        return asked and not is_retiring(self._controls.retiring_at(self._config, pilot.place), pilot, now)

    def _older_ones_work(self, empty: Pilot) -> bool:
        """glidein_startup.sh makes no reports, but one that outlives a younger, idle one has a job."""
        place, margin = empty.place, self._config.upkeep_of(empty.place.entry).backoff.proven_after
        return empty.work is None and any(
            oldest.since + margin < (empty.started or 0)
            for other in self._pilots.clients(place.entry).get(place.client, ())
            if other.sub_entry == place.sub_entry
            for oldest in islice(self._pilots.at(other, State.RUNNING), 1)
        )

    def _credit_later(self, pilot: Pilot, now: float) -> None:
        settings = self._config.upkeep_of(pilot.place.entry).backoff
        due = now + backoff.proof_time(self[health_key(pilot.place)], settings)
        heapq.heappush(self._proofs, (due, pilot.id, pilot))

    def _failed(self, pilot: Pilot, health: Health, reason: str, now: float) -> None:
        settings = self._config.upkeep_of(pilot.place.entry).backoff
        self._update(pilot.place, backoff.failed(health, reason, pilot, now, settings, self._rng))

    def _update(self, place: Place, health: Health) -> None:
        key = health_key(place)
        before = self[key]
        if health == before:
            return
        self._keep(key, health)
        if health.until is None and before.until is not None:
            log.info("reopened", **key._asdict())
        elif health.until is not None and health.since != before.since:
            wait = format_duration(health.until - health.since)
            log.warning("backing off", **key._asdict(), wait=wait, reason=health.reason)

    def _keep(self, key: HealthKey, health: Health) -> None:
        self._health[key] = health
        self._marks.mark(scopes.entry_client(key.entry, key.client))
        self._journal.note("health", "/".join(key), health)


def _ran_nothing(pilot: Pilot, ending: Ending) -> bool:
    if pilot.work is None:
        return ending.message == NO_PAYLOAD
    return pilot.work.final and not pilot.work.jobs


def _failure(pilot: Pilot, ending: Ending, ran: float, proven_after: float) -> str | None:
    """What went wrong, if the pilot's end counts against its sub-entry."""
    if pilot.removal and not pilot.ended_at_site:
        return None
    if ending.by_operator and pilot.started is None:  # One that has started may have removed itself.
        return None
    match ending.outcome:
        case Outcome.FAILED if ending.exit_code is None:
            return "pilots fail"
        case Outcome.FAILED | Outcome.OUT_OF_MEMORY:
            status = ending.outcome.value if ending.exit_code is None else f"exit status {ending.exit_code}"
            return f"pilots fail ({status})"
        case Outcome.REMOVED if ran < proven_after:
            return "the site removes pilots before they can work"
        case Outcome.PREEMPTED if pilot.started is not None and ran < proven_after:
            return "the site preempts pilots before they can work"
        case Outcome.UNKNOWN if (
            pilot.job_id and pilot.since - (pilot.started or pilot.submitted) < proven_after
        ):
            return "pilots leave the queue at once, with no record"
    return None
