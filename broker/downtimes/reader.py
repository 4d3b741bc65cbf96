"""Reads one feed over HTTP, page by page."""

import asyncio

from broker.config.feeds import DowntimeFeed
from broker.downtimes.document import FeedError
from broker.downtimes.formats import Reading, read_page
from broker.model.units import format_duration
from broker.process import http

TIMEOUT = 60  # Seconds, for all pages together.
MOST_BYTES = 20 * 1024**2
MOST_PAGES = 100
MOST_OUTAGES = 5_000


class TooSlow(FeedError):
    pass


async def read(feed: DowntimeFeed, now: float, timeout: float = TIMEOUT) -> Reading:
    """The whole feed, since what a part of it lacks would count as withdrawn. Raises FeedError."""
    try:
        async with asyncio.timeout(timeout):
            return await _read_pages(feed, now)
    except TimeoutError:
        raise TooSlow(f"it did not answer within {format_duration(timeout)}") from None
    except http.HttpError as error:
        raise FeedError(str(error)) from None


async def _read_pages(feed: DowntimeFeed, now: float) -> Reading:
    whole, url, size = Reading(), feed.url, 0
    for _ in range(MOST_PAGES):
        status, body = await http.call(
            "GET", url, timeout=TIMEOUT, limit=MOST_BYTES, ca_file=feed.ca_file, follow_redirects=True
        )
        if status != 200:
            raise FeedError(f"it answered with HTTP status {status}")
        if (size := size + len(body)) > MOST_BYTES:
            raise FeedError(f"its pages are longer than {MOST_BYTES:,} bytes")
        page, link = await asyncio.to_thread(read_page, feed.type, body, now)
        whole.records += page.records
        whole.outages += page.outages
        whole.unreadable += page.unreadable
        if len(whole.outages) > MOST_OUTAGES:
            raise FeedError(f"it announces more than {MOST_OUTAGES:,} outages")
        if link is None:
            return whole
        # Only the link's query is used: behind a proxy, the server does not know its own address.
        url = f"{feed.url.partition('?')[0]}?{link.partition('?')[2]}"
    raise FeedError(f"it has more than {MOST_PAGES} pages")
