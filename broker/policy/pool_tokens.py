"""Whether a pool token that cannot be renewed would outlast a glidein's wait in the queue."""

import re
from datetime import UTC, datetime
from math import inf
from pathlib import Path
from typing import NamedTuple

from broker.config.tables import Upkeep
from broker.model.health import Health
from broker.model.pilots import Ending
from broker.model.units import format_duration, format_time

_DEFAULT_MARGIN = Upkeep().stall_after or 0
_LEAST_MARGIN = 300  # Even at an empty site, a pilot takes minutes to pass a CE and join its pool.
_EXPIRED_STATUS = 19
_EXPIRED = re.compile(r"glidein: its token expired at ([\d-]{10}T[\d:]{8})Z")


class FixedToken(NamedTuple):
    """The token that a place's next glidein would have to keep, since its route cannot renew one."""

    path: Path
    expires: float
    lifetime: float
    idle_since: float | None = None  # Of the client's pilot that has waited longest at the sub-entry.


def shortage(token: FixedToken, health: Health, settings: Upkeep, now: float) -> str | None:
    """Why the token is not to be sent, and what to do."""
    wait = _observed_wait(token, health, now)
    needed = wait + _margin(token, settings)
    if settings.remove_at_site and settings.idle_lifetime is not None:
        needed = min(needed, settings.idle_lifetime)
    if token.expires - now > needed:
        return None
    # No figure that changes by the second, so that the reason is logged once.
    basis = "the wait seen here plus" if wait else "at least"
    remedy = "renew it earlier" if token.lifetime > needed else "make tokens that live longer"
    return (
        f"{token.path} expires at {format_time(token.expires)}, and this route cannot renew the token of a "
        f"queued glidein, so it must last {basis} {format_duration(_margin(token, settings))}: {remedy}"
    )


def next_change(token: FixedToken, health: Health, settings: Upkeep, now: float, interval: float) -> float:
    """When to ask `shortage` again."""
    if shortage(token, health, settings, now):
        return now + interval  # The file may be renewed, or what was seen may lapse.
    # The life that is left falls, and the wait may grow as fast.
    spare = token.expires - now - _margin(token, settings) - _observed_wait(token, health, now)
    return now + max(spare / 2, interval)


def had_expired_token(ending: Ending, now: float) -> bool:
    """Whether a glidein left for that reason, and rightly: a node's fast clock is the site's fault."""
    said = _EXPIRED.search(ending.message) if ending.exit_code == _EXPIRED_STATUS else None
    return said is not None and said[1] <= f"{datetime.fromtimestamp(now, UTC):%FT%T}"


def _margin(token: FixedToken, settings: Upkeep) -> float:
    """Short tokens serve a site that starts pilots quickly, so they are sent while they are fresh."""
    most = _DEFAULT_MARGIN if settings.stall_after is None else settings.stall_after
    return min(most, max(round(token.lifetime / 2), _LEAST_MARGIN))


def _observed_wait(token: FixedToken, health: Health, now: float) -> float:
    """Both observations lapse, since none would follow while nothing is submitted."""
    last = health.last_wait if now < health.last_start + health.last_wait else 0
    going_on = now - max(token.idle_since or inf, health.last_start)
    return max(last, going_on if going_on < 2 * token.lifetime else 0, 0)
