"""The places whose pilots' files cannot be made ready on this machine. No site is at fault."""

import asyncio
from collections import defaultdict
from typing import NamedTuple

from broker.config.effective import Config
from broker.model import scopes
from broker.model.pilots import Place
from broker.state.faults import Faults
from broker.state.marks import Marks


class StagingFault(NamedTuple):
    path: str  # All places that fail for one path have one fault.
    text: str
    batch: str  # The one that failed, and its `Request.tag`.
    request: str


class StagingFaults:
    def __init__(self, marks: Marks, faults: Faults) -> None:
        self.by_place: dict[Place, StagingFault] = {}  # Without a request's tag.
        self.reasons: dict[Place, str] = {}  # For the planner. Replaced, never changed.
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
            self._faults.report(
                "staging", path, f"a local fault holds back pilots: {text}", "error", entries[path]
            )
        for path in paths - texts.keys():
            self._faults.clear("staging", path)
        self.reasons = {place: fault.text for place, fault in self.by_place.items()}

    def reconfigure(self, config: Config) -> None:
        """Only a back end's own runner tries its places again."""
        self.record({place: None for place in self.by_place if place.backend not in config.backends})
