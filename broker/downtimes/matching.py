"""Decides which entries and sub-entries an announcement closes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from broker import parts
from broker.config.effective import Config
from broker.config.feeds import DowntimeFeed
from broker.downtimes.formats import host_name
from broker.model import scopes
from broker.model.controls import Announcement, Closure, ClosureKind

SubEntries = set[tuple[str, str]]  # Each as its entry's name and its own.


class Matcher:
    """The sub-entries of one configuration, by host and by resource name."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._by_host: dict[str, SubEntries] = defaultdict(set)
        self._by_name: dict[str, SubEntries] = defaultdict(set)
        self._hostless: SubEntries = set()
        backends = {name: parts.make_backend(config, name) for name in config.backends}
        for entry in config.entries.values():
            names = [own for key, own in entry.attributes.items() if key.lower() == "glidein_resourcename"]
            for sub in entry.sub_entries.values():
                hosts = [host for backend in sub.backends for host in backends[backend].hosts(sub.options)]
                for host in hosts:
                    self._by_host[host_name(host)].add((entry.name, sub.name))
                for name in filter(None, (str(name).strip().lower() for name in names)):
                    self._by_name[name].add((entry.name, sub.name))
                if not hosts:
                    self._hostless.add((entry.name, sub.name))

    def entries(self) -> set[str]:
        """Those that a feed could close."""
        return {name for subs in (*self._by_host.values(), *self._by_name.values()) for name, _ in subs}

    def closures(self, feed: DowntimeFeed, announcements: Iterable[Announcement]) -> Iterator[Closure]:
        """One for each sub-entry that a downtime closes, or one for the entry if it closes them all."""
        down: dict[tuple[Announcement, str], set[str]] = defaultdict(set)
        for each in announcements:
            of_all_hosts = replace(each, host="", resource="", site="")
            for name, sub in self._closed_by(each):
                down[of_all_hosts, name].add(sub)
        for (each, name), subs in down.items():
            entry = self.config.entries[name]
            whole = subs == entry.sub_entries.keys()
            for scope in [scopes.entry(name)] if whole else (scopes.sub_entry(name, s) for s in sorted(subs)):
                yield Closure(
                    scope,
                    ClosureKind.DOWNTIME,
                    f"the {feed.type} feed {feed.url}",
                    each.start,
                    each.until,
                    f"announcement {each.id}" + (f": {each.text}" if each.text else ""),
                    entry.drain_ahead,
                    announcement=f"{feed.type} {each.id}",
                )

    def _closed_by(self, announcement: Announcement) -> SubEntries:
        at_host = self._by_host.get(announcement.host, set())
        named = self._by_name.get(announcement.resource.lower(), set())
        # Entries often share a name across gateways. If the host is one of those, the others are not down.
        if not named.isdisjoint(at_host):
            named = named & self._hostless
        # A site has gateways that no entry uses, so its name says nothing about a known host.
        at_site = self._by_name.get(announcement.site.lower(), set()) & self._hostless
        return at_host | named | at_site
