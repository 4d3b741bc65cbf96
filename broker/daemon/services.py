"""The features that work beside the planner."""

import asyncio

from broker.accounting.export.service import Exports
from broker.downtimes.service import DowntimeFeeds
from broker.engine.parts import Service
from broker.tokens.service import TokenService


class _StageWatchOnceNeeded(Service):
    """A daemon that replaces no GlideinWMS Factory does not load that package."""

    async def run(self) -> None:
        while not self.ledger.config.glideinwms:
            await asyncio.sleep(self.ledger.config.broker.interval)
        from broker.glideinwms.watch import StageWatch

        await StageWatch(self.ledger, self.shadow).run()


SERVICES = (TokenService, DowntimeFeeds, Exports, _StageWatchOnceNeeded)
