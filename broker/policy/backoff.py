"""When a sub-entry is sick for a client, and how long it is left alone."""

import random
from dataclasses import replace

from broker.config.tables import BackoffSettings
from broker.model.health import Health
from broker.model.records import Pilot

# A sub-entry is sick when most of its latest pilots went wrong, and enough of them to mean something.
LATEST_PILOTS = 10
FEWEST_FAILURES = 3
JITTER = 0.2
LONGEST_PROOF = 3600


def wait_after(strikes: int, settings: BackoffSettings) -> float:
    return min(settings.first * 2.0 ** min(strikes, 40), settings.ceiling)


def struck(health: Health, reason: str, now: float, settings: BackoffSettings, rng: random.Random) -> Health:
    """Back off for twice as long as the last time, up to the ceiling."""
    until = now + wait_after(health.strikes, settings) * (1 - JITTER * rng.random())
    return replace(health, strikes=health.strikes + 1, since=now, until=until, reason=reason, refused=False)


def failed(
    health: Health, reason: str, pilot: Pilot, now: float, settings: BackoffSettings, rng: random.Random
) -> Health:
    """A pilot failed or was held. During a back-off for failures, only a probe's failure counts."""
    if _is_failing(health):
        return struck(health, reason, now, settings, rng) if pilot.submitted >= health.since else health
    health = _tallied(health, pilot, "F")
    failures = health.latest.count("F")
    if failures >= FEWEST_FAILURES and failures * 2 > len(health.latest):
        return struck(health, reason, now, settings, rng)
    return health


def reopened(health: Health) -> Health:
    """End the back-off. The strikes stay until a pilot ends well, so the next one is longer."""
    if not health.refused:  # An accepted call says nothing of how pilots fare.
        health = replace(health, latest="", latest_ids=())
    return replace(health, until=None, reason="", refused=False)


def retried_early(health: Health, now: float) -> Health:
    """A site that refused may have room again. If it has none, the next wait is no longer than this one."""
    if not health.refused or health.until is None or health.until <= now:
        return health
    return replace(health, until=now, strikes=max(health.strikes - 1, 0))


def shifted(health: Health, seconds: float) -> Health:
    """Move the times along with a clock that has been set."""
    until = None if health.until is None else health.until + seconds
    last_start = health.last_start and health.last_start + seconds
    return replace(health, since=health.since + seconds, until=until, last_start=last_start)


def is_probe(pilot: Pilot, health: Health) -> bool:
    """Whether a live pilot will show if its backed-off sub-entry has recovered."""
    # When the clock is set back, a pilot's `since` moves with it, and its time of submission does not.
    is_new = min(pilot.submitted, pilot.since) > health.since
    # Where pilots fail, an older one that still waits will tell as much as a new one.
    return is_new or not (health.refused or pilot.on_node)


def proof_time(health: Health, settings: BackoffSettings) -> float:
    """How long a pilot must run to count as sound. Some sleep for many minutes after they fail."""
    if health.empty:  # One that outlives an idle one has work.
        return health.failed_after + settings.proven_after
    return max(settings.proven_after, min(2 * health.failed_after, LONGEST_PROOF))


def proved(health: Health, pilot: Pilot) -> Health:
    """Count a pilot that has run for `proof_time` as a success."""
    if _is_failing(health):
        return reopened(health) if pilot.submitted >= health.since else health
    return _tallied(health, pilot, "S")


def ended_well(health: Health, pilot: Pilot) -> Health:
    health = proved(health, pilot)
    return health if _is_failing(health) else replace(health, strikes=0, failed_after=0, empty=False)


def _is_failing(health: Health) -> bool:
    return health.until is not None and not health.refused


def _tallied(health: Health, pilot: Pilot, letter: str) -> Health:
    """A pilot counts once, by its latest result."""
    letters, ids = list(health.latest), list(health.latest_ids)
    if pilot.id in ids:
        from_end = ids.index(pilot.id) - len(ids)
        del letters[from_end], ids[from_end]
    latest = "".join([*letters, letter][-LATEST_PILOTS:])
    return replace(health, latest=latest, latest_ids=(*ids, pilot.id)[-LATEST_PILOTS:])
