"""Fetches ended pilots' cpu time beside the listings, since a site's accounting may be slow or down."""

import asyncio
from typing import Any

import structlog

from broker.backends.protocol import Backend, BackendError
from broker.model.text import brief
from broker.state.ledger import Ledger

log = structlog.get_logger()

_LONGEST_LAG = 3600  # Of an accounting that answers. After an outage it needs time to catch up.
_LONGEST_OUTAGE = 86400


async def keep_reading_cpu_times(backend: Backend[Any, Any], ledger: Ledger) -> None:
    tracker, clock = ledger.tracker(backend.name), ledger.clock
    failing, answers_since = False, clock.time()
    while True:
        await asyncio.sleep(ledger.config.broker.interval)
        pilots = list(tracker.without_cpu_time)
        try:
            found = await backend.cpu_times({p.ref: p.ending for p in pilots if p.ending}) if pilots else {}
            failing = False
        except Exception as error:
            if not failing:
                text, unexpected = "could not read pilots' cpu time", not isinstance(error, BackendError)
                log.warning(text, backend=backend.name, error=brief(str(error)), exc_info=unexpected)
            found, failing, answers_since = {}, True, clock.time()
        now = clock.time()
        for pilot in pilots:
            given_up = now - max(pilot.since, answers_since) >= _LONGEST_LAG
            if pilot.ref in found or given_up or now - pilot.since >= _LONGEST_OUTAGE:
                tracker.make_final(pilot, found.get(pilot.ref))
