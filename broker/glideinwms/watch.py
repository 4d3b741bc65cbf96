"""Watches the staging area. While its web server is down, every pilot would fail at its site."""

import asyncio
from contextlib import suppress

from broker.engine.parts import Service
from broker.glideinwms.staging import copy_blacklists_back, startups
from broker.glideinwms.web import unserved
from broker.model import scopes
from broker.model.staging import StagingError
from broker.state.ledger import Ledger
from broker.state.staging import LOCAL

_PAUSE_AFTER_A_MISS = 3
_MISSES = 3  # In a row. One slow answer, or a restart of the server, is no outage.


class StageWatch(Service):
    """A firewall may keep this machine from an address that sites reach, so one that has never answered
    closes nothing."""

    def __init__(self, ledger: Ledger, shadow: bool) -> None:
        super().__init__(ledger, shadow)
        self._url = ""
        self._served_at: float | None = None
        self._misses = 0

    async def run(self) -> None:
        while True:
            with suppress(StagingError):  # The next batch reports a missing file.
                await self.check()
            if not self.shadow:
                await asyncio.to_thread(copy_blacklists_back, self.ledger.config)
            interval = self.ledger.config.broker.interval
            await asyncio.sleep(min(interval, _PAUSE_AFTER_A_MISS) if self._misses else interval)

    async def check(self) -> None:
        ledger, factory = self.ledger, self.ledger.config.glideinwms
        entries = {entry.name for entry, _ in startups(ledger.config)} if factory else set()
        is_set = factory and "stage_url" in factory.model_fields_set  # No site can use the default.
        url = factory.stage_url if factory and entries and is_set else ""
        if url != self._url:
            self._reopen()
            self._url, self._served_at = url, None
        if not (factory and url):
            return
        if self._served_at is None and not any(
            ledger.pilots.counts(scopes.entry(name)).running for name in entries
        ):
            ledger.faults.clear("staging", url)
        elif (problem := await unserved(factory)) is None:
            self._served_at = ledger.clock.time()
            self._reopen()
        elif self._served_at is None:
            ledger.faults.report("staging", url, f"from this machine, {problem}", "warning", entries)
        else:
            self._missed(problem, entries, self._served_at)

    def _missed(self, problem: str, entries: set[str], served_at: float) -> None:
        self._misses += 1
        if self._misses >= _MISSES:
            self.ledger.staging.begin_outage(problem, entries, served_at)
            self.ledger.faults.report("staging", self._url, f"{LOCAL}: {problem}", "error", entries)

    def _reopen(self) -> None:
        self._misses = 0
        self.ledger.staging.end_outage(self.ledger.clock.time())
        self.ledger.faults.clear("staging", self._url)
