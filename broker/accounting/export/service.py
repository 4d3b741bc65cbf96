"""Runs one exporter for each destination of the configuration."""

import asyncio

from broker.accounting.export.destination import ExportError
from broker.accounting.export.exporter import Exporter, make_destination
from broker.backends.protocol import Finding
from broker.config.effective import Config
from broker.config.exports import ApelSettings, DestinationSettings, destinations
from broker.engine.parts import Service
from broker.policy.spending import with_site
from broker.state.ledger import Ledger


class Exports(Service):
    def __init__(self, ledger: Ledger, shadow: bool) -> None:
        super().__init__(ledger, shadow)
        self._reloaded = asyncio.Event()

    def reconfigure(self) -> None:
        self._reloaded.set()

    async def run(self) -> None:
        """A reload that changes a destination ends even a call that hangs, and leaves the others alone."""
        ledger, running = self.ledger, dict[DestinationSettings, tuple[Exporter, asyncio.Task[None]]]()
        async with asyncio.TaskGroup() as group:
            while not self.shadow:
                self._reloaded.clear()
                self._give_sites()
                wanted = destinations(ledger.config)
                for settings in running.keys() - wanted:
                    exporter, task = running.pop(settings)
                    task.cancel()
                    ledger.faults.clear("export", exporter.subject)
                for settings in set(wanted) - running.keys():
                    exporter = Exporter(ledger.journal.store, settings, ledger.config.broker.name)
                    running[settings] = exporter, group.create_task(exporter.run(ledger.faults))
                await self._reloaded.wait()

    def _give_sites(self) -> None:
        """To the live batches that were sent before their entry had one."""
        ledger, given = self.ledger, set[str]()
        for batch in ledger.live_batches.values():
            if batch.terms.site is None:
                terms = with_site(batch.terms, ledger.config, ledger.renamed(batch.place))
                if terms.site is not None:
                    batch.terms = terms
                    ledger.store_batch(batch)
                    given.add(batch.id)
        for pilot in ledger.pilots.by_id.values() if given else ():
            if pilot.batch in given:
                pilot.terms = ledger.live_batches[pilot.batch].terms


async def findings(config: Config) -> list[Finding]:
    """For `check --live`. It sends no record."""

    async def finding(settings: DestinationSettings) -> Finding:
        destination = make_destination(settings, config.broker.name)
        try:
            await destination.check()
        except ExportError as error:
            if isinstance(settings, ApelSettings):
                fix = f"as root: install -d -o pilot-broker -g apel -m 2770 {settings.directory}"
            else:
                fix = "check its url and the files for it, and that the server lets this host in"
            return Finding(destination.subject, str(error), fix)
        return Finding(destination.subject)

    return await asyncio.gather(*map(finding, destinations(config)))
