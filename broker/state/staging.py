"""The places whose pilots' files cannot be made ready on this machine. No site is at fault."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Set
from math import inf
from typing import NamedTuple

from broker.config.effective import Config
from broker.model import scopes
from broker.model.pilots import Ending, Outcome, Place
from broker.model.records import Pilot
from broker.state.faults import Faults
from broker.state.marks import Marks

LOCAL = "a local fault holds back pilots"
_OUTAGES_KEPT = 20


class StagingFault(NamedTuple):
    path: str  # All places that fail for one path have one fault.
    text: str
    batch: str  # The one that failed, and its `Request.tag`.
    request: str


class Outage(NamedTuple):
    """A time in which these entries' pilots could not download their files from this machine."""

    text: str
    entries: Set[str]
    start: float
    end: float = inf


class StagingFaults:
    def __init__(self, marks: Marks, faults: Faults) -> None:
        self.by_place: dict[Place, StagingFault] = {}  # Without a request's tag.
        self.outage: Outage | None = None
        self.reasons: dict[Place | str, str] = {}  # By place or entry. Replaced, never changed.
        self._past: deque[Outage] = deque(maxlen=_OUTAGES_KEPT)
        self.any = asyncio.Event()
        self._marks = marks
        self._faults = faults

    def record(self, found: dict[Place, StagingFault | None]) -> None:
        """None opens a place again."""
        paths = {fault.path for fault in self.by_place.values()}
        for place, fault in found.items():
            if fault != self.by_place.get(place):
                self._marks.mark(scopes.entry(place.entry))
            if fault:
                self.by_place[place] = fault
                self.any.set()
            else:
                self.by_place.pop(place, None)
        texts: dict[str, str] = {}
        entries = defaultdict(set)
        for place, fault in self.by_place.items():
            texts.setdefault(fault.path, fault.text)
            entries[fault.path].add(place.entry)
        for path, text in texts.items():
            self._faults.report("staging", path, f"{LOCAL}: {text}", "error", entries[path])
        for path in paths - texts.keys():
            self._faults.clear("staging", path)
        self._update_reasons()

    def begin_outage(self, text: str, entries: Set[str], start: float) -> None:
        self._set_outage(Outage(text, entries, start))

    def end_outage(self, now: float) -> None:
        if self.outage:
            self._past.append(self.outage._replace(end=now))
            self._set_outage(None)

    def excuses(self, pilot: Pilot, ending: Ending) -> bool:
        """Whether the pilot may have failed for an outage, which says nothing about its site."""
        started, ended = pilot.started or pilot.submitted, ending.ended or inf
        return ending.outcome is Outcome.FAILED and any(
            pilot.place.entry in each.entries and started <= each.end and ended >= each.start
            for each in filter(None, (self.outage, *self._past))
        )

    def reconfigure(self, config: Config) -> None:
        """Only a back end's own runner tries its places again."""
        self.record({place: None for place in self.by_place if place.backend not in config.backends})

    def _set_outage(self, outage: Outage | None) -> None:
        if outage != self.outage:
            self.outage = outage
            self._update_reasons()
            self._marks.mark_everything()

    def _update_reasons(self) -> None:
        self.reasons = {place: fault.text for place, fault in self.by_place.items()}
        if self.outage:
            self.reasons.update(dict.fromkeys(self.outage.entries, self.outage.text))
