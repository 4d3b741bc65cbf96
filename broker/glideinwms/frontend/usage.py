"""Follows which credential files are in use, by requests and by the pilots in each schedd.

Only the jobs' own ads say which files they name: a factory may have submitted them, under another name
of their entry, and with a credential that its Frontend has since replaced. So each schedd is asked once
in a period. A file can go at the end of a period in which no request had it and no schedd named it.
"""

import asyncio
from collections.abc import Set

import structlog

from broker.backends.htcondor.backend import HTCondorSettings
from broker.backends.htcondor.worker import Worker
from broker.config.effective import Config
from broker.demand.protocol import View
from broker.glideinwms.frontend.files import Queued, named_by_entries
from broker.model.pilots import State
from broker.process.worker import WorkerError

log = structlog.get_logger()


class FileUsage:
    def __init__(self, period: float) -> None:
        self._period = period
        self._began: float | None = None
        self._knows_requests = True
        self._config: Config | None = None
        self._requested: set[str] = set()  # In this period.
        self._last_requested: Set[str] = frozenset()
        self._queued: dict[str, list[Queued]] = {}  # By back end: its last answer.
        self._complete: set[str] = set()  # The back ends whose answer has all pilots from before this period.
        self._asking: dict[str, asyncio.Task[None]] = {}
        self._errors: dict[str, str] = {}

    @property
    def queued(self) -> list[Queued]:
        return [pilots for answer in self._queued.values() for pilots in answer]

    def mark_requests_unknown(self) -> None:
        """No file goes at the end of this period."""
        self._knows_requests = False

    def update(self, view: View, requested: Set[str]) -> set[str] | None:
        """Take the file names of a reading. At the end of a period, returns all that are still needed."""
        config, needed = view.config, None
        schedds = {name: each for name, each in config.backends.items() if isinstance(each, HTCondorSettings)}
        if config is not self._config:  # An entry may have been renamed, or a back end changed.
            self._config = config
            self._queued = {name: answer for name, answer in self._queued.items() if name in schedds}
            self._ask_anew()
        self._requested |= requested
        if self._began is None:
            self._began = view.now
        elif view.now - self._began >= self._period and not self._asking:
            if (
                self._knows_requests
                and self._complete >= schedds.keys()
                and _all_in_view(view, schedds.keys())
            ):
                needed = self._requested.union(
                    named_by_entries(config), *(each.names for each in self.queued)
                )
            # Pilots are submitted for the last reading until this one has replaced it.
            self._requested = {*self._last_requested, *requested}
            self._began, self._knows_requests = view.now, True
            self._ask_anew()
        self._last_requested = requested
        for name in schedds.keys() - self._complete - self._asking.keys():
            if view.is_listed(name):
                self._asking[name] = asyncio.create_task(self._ask(view, name, schedds[name], self._began))
        return needed

    async def close(self) -> None:
        tasks = list(self._asking.values())
        self._ask_anew()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _ask_anew(self) -> None:
        self._complete.clear()
        while self._asking:
            self._asking.popitem()[1].cancel()

    async def _ask(self, view: View, name: str, schedd: HTCondorSettings, began: float) -> None:
        """In a task of its own, so that a schedd that hangs delays no reading."""
        in_doubt = (p for p in view.live_pilots() if p.state is State.IN_DOUBT and p.place.backend == name)
        may_yet_arrive = any(pilot.submitted <= began for pilot in in_doubt)
        target = "broker.glideinwms.frontend.queues:QueueReader"
        worker = Worker(target, schedd.schedd, schedd.collector, view.config.broker.name)
        try:
            self._queued[name] = await worker.call("queued", timeout=schedd.timeout)
        except WorkerError as error:
            if self._errors.get(name) != str(error):
                log.warning("cannot learn which credentials pilots name", backend=name, error=str(error))
            self._errors[name] = str(error)
        else:
            self._errors.pop(name, None)
            if not may_yet_arrive:
                self._complete.add(name)
        finally:
            await worker.close()
        del self._asking[name]


def _all_in_view(view: View, schedds: Set[str]) -> bool:
    """Whether every back end is listed, and no pilot that may have a Frontend's files is in another queue."""
    backends = view.config.backends
    return all(map(view.is_listed, backends)) and all(
        pilot.place.backend in schedds or (pilot.place.backend in backends and not pilot.place.request)
        for pilot in view.live_pilots()
    )
