"""For `check --live`: reads each feed, and counts the downtimes that match."""

import asyncio
import time

from broker.backends.protocol import Finding
from broker.config.effective import Config
from broker.config.feeds import DowntimeFeed
from broker.downtimes import reader
from broker.downtimes.document import FeedError
from broker.downtimes.matching import Matcher


async def findings(config: Config) -> list[Finding]:
    if not config.downtime_feeds:
        return []
    matcher = Matcher(config)
    return await asyncio.gather(*(_finding(feed, matcher) for feed in config.downtime_feeds))


async def _finding(feed: DowntimeFeed, matcher: Matcher) -> Finding:
    subject = f"downtime feed {feed.url}"
    try:
        reading = await reader.read(feed, time.time())
    except FeedError as error:
        return Finding(subject, str(error), "check its type, url and ca_file in [[downtime_feeds]]")
    closures = list(matcher.closures(feed, reading.outages))
    matching, entries = {each.announcement for each in closures}, {each.scope.entry for each in closures}
    announced = {each.id for each in reading.outages}
    subject += f": {len(matching)} of {len(announced)} compute outages match; entries: {len(entries)}"
    return Finding(subject, fix=reading.problem)
