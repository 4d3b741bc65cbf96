"""Reads the feeds again and again, and keeps the ledger's announced downtimes in step with them."""

import asyncio
from dataclasses import dataclass
from math import inf

import structlog

from broker.config.effective import Config
from broker.config.feeds import DowntimeFeed
from broker.downtimes import reader
from broker.downtimes.document import FeedError
from broker.downtimes.formats import Reading
from broker.downtimes.matching import Matcher
from broker.engine.parts import Service
from broker.model.controls import Closure, signature
from broker.model.units import format_duration, format_time
from broker.state.ledger import Ledger

log = structlog.get_logger()

FIRST_WAIT = 5  # Seconds for which a feed may hold up a start or a reload.
INTERVALS_BETWEEN_READS = 5


@dataclass
class _Attempt:
    """The outcome of one read. The ledger has yet to see it while `reading` is set."""

    began: float = -inf  # Monotonic.
    reading: Reading | None = None
    problem: str | None = None


class DowntimeFeeds(Service):
    on_standby = False  # The leader stores the downtimes, so the feeds need no second reader.

    def __init__(self, ledger: Ledger, shadow: bool) -> None:
        super().__init__(ledger, shadow)
        self._latest: dict[DowntimeFeed, _Attempt] = {}
        self._overdue: set[DowntimeFeed] = set()  # Slower than `FIRST_WAIT`, and so read again at once.
        self._last_matcher: Matcher | None = None
        self._reloaded = asyncio.Event()

    async def prepare(self, config: Config) -> None:
        # A shadow holds up no pilot, and `plan` has no later chance to read.
        waits = {
            feed: reader.TIMEOUT if self.shadow and self._is_awaited(feed) else FIRST_WAIT
            for feed in config.downtime_feeds
        }
        await asyncio.gather(*(self._read(feed, wait) for feed, wait in waits.items()))
        self._apply()

    def reconfigure(self) -> None:
        feeds = self.ledger.config.downtime_feeds
        self._latest = {feed: attempt for feed, attempt in self._latest.items() if feed in feeds}
        self._apply()
        self._reloaded.set()

    async def run(self) -> None:
        while True:
            self._reloaded.clear()
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._follow(f)) for f in set(self.ledger.config.downtime_feeds)]
                await self._reloaded.wait()
                for task in tasks:
                    task.cancel()

    async def _follow(self, feed: DowntimeFeed) -> None:
        due = feed in self._overdue
        while True:
            if due:
                await self._read(feed, reader.TIMEOUT)
                self._apply()
            await asyncio.sleep(INTERVALS_BETWEEN_READS * self.ledger.config.broker.interval)
            due = True

    async def _read(self, feed: DowntimeFeed, timeout: float) -> None:
        attempt = _Attempt(self.ledger.clock.monotonic())
        try:
            attempt.reading = await reader.read(feed, self.ledger.clock.time(), timeout)
            if problem := attempt.reading.problem:
                attempt.problem = f"in this downtime feed, {problem}"
        except FeedError as error:
            if isinstance(error, reader.TooSlow) and timeout < reader.TIMEOUT:
                self._overdue.add(feed)
                return
            known = feed.url in self.ledger.announcements.by_url
            result = "what it last said stands" if known else "none of its downtimes is known"
            attempt.problem = f"this downtime feed cannot be read, so {result}: {error}"
        self._overdue.discard(feed)
        # A reload's read may have overtaken this one.
        if attempt.began >= self._latest.get(feed, _Attempt()).began:
            self._latest[feed] = attempt

    def _is_awaited(self, feed: DowntimeFeed) -> bool:
        """Nothing of it is stored, and its first read has neither answered nor failed."""
        return feed not in self._latest and feed.url not in self.ledger.announcements.by_url

    def _apply(self) -> None:
        """Goes by the configuration in force, so a reload that is refused changes nothing."""
        ledger, feeds = self.ledger, self.ledger.config.downtime_feeds
        urls = {feed.url for feed in feeds}
        for url in ledger.announcements.by_url.keys() - urls:
            ledger.announcements.forget(url)
        closures = {feed: self._closures(feed) for feed in feeds}
        begun, ended = ledger.controls.follow([each for own in closures.values() for each in own])
        ledger.expire()  # So that those whose start has passed show as active at once.
        for event, changed in (("downtime withdrawn or changed", ended), ("downtime announced", begun)):
            for each in changed:
                log.info(event, scope=each.scope, start=format_time(each.start), set=signature(each))
        self._hold_back(next(filter(self._is_awaited, feeds), None))

        problems = {f.url: (f, text) for f in feeds if (text := self._latest.get(f, _Attempt()).problem)}
        for fault in ledger.faults:
            if fault.code == "feed" and fault.subject not in problems:
                ledger.faults.clear("feed", fault.subject)
        for url, (feed, problem) in problems.items():
            entries = {each.scope.entry for each in closures[feed] if each.scope.entry}
            ledger.faults.report("feed", url, problem, entries=entries)

    def _hold_back(self, feed: DowntimeFeed | None) -> None:
        """The entries that a feed could close wait for its first answer."""
        awaited = {}
        if feed:
            text = f"the {feed.type} feed {feed.url} has {format_duration(reader.TIMEOUT)} for a first answer"
            awaited = dict.fromkeys(self._matcher().entries(), text)
        if awaited != self.ledger.announcements.awaited:
            self.ledger.announcements.awaited = awaited
            self.ledger.marks.mark_everything()

    def _matcher(self) -> Matcher:
        if self._last_matcher is None or self._last_matcher.config is not self.ledger.config:
            self._last_matcher = Matcher(self.ledger.config)
        return self._last_matcher

    def _closures(self, feed: DowntimeFeed) -> list[Closure]:
        ledger, attempt = self.ledger, self._latest.get(feed, _Attempt())
        known = ledger.announcements.by_url.get(feed.url, [])
        if attempt.reading:
            known, attempt.reading = attempt.reading.after(known), None
            ledger.announcements.put(feed.url, known)
        now = ledger.clock.time()
        return list(self._matcher().closures(feed, (each for each in known if each.until > now)))
