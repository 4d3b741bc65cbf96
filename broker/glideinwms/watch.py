"""Watches the web server of the staging area. While it is down, every pilot would fail at its site."""

import asyncio
from contextlib import suppress

from broker.engine.parts import Service
from broker.glideinwms.staging import startups
from broker.glideinwms.web import unserved
from broker.model import scopes
from broker.model.staging import StagingError
from broker.state.ledger import Ledger
from broker.state.staging import LOCAL

_PAUSE_WHILE_DOWN = 3


class StageWatch(Service):
    """A firewall may keep this machine from an address that sites reach, so one that has never answered
    closes nothing."""

    def __init__(self, ledger: Ledger, shadow: bool) -> None:
        super().__init__(ledger, shadow)
        self._url = ""
        self._served_at: float | None = None

    async def run(self) -> None:
        while True:
            with suppress(StagingError):  # The next batch reports a missing file.
                await self.check()
            interval = self.ledger.config.broker.interval
            await asyncio.sleep(min(interval, _PAUSE_WHILE_DOWN) if self.ledger.staging.outage else interval)

    async def check(self) -> None:
        ledger, factory = self.ledger, self.ledger.config.glideinwms
        entries = {entry.name for entry, _ in startups(ledger.config)} if factory else set()
        url = factory.stage_url if factory and entries else ""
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
            ledger.staging.begin_outage(problem, entries, self._served_at)
            ledger.faults.report("staging", url, f"{LOCAL}: {problem}", "error", entries)

    def _reopen(self) -> None:
        self.ledger.staging.end_outage(self.ledger.clock.time())
        self.ledger.faults.clear("staging", self._url)
