"""`[[demand]] type = "frontend"`: serves GlideinWMS Frontends through the factory's collector."""

import asyncio
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from typing import Any

import structlog

from broker.backends.htcondor.worker import Worker
from broker.config.effective import Config, Entry
from broker.config.fields import Period
from broker.config.glideinwms import Factory
from broker.config.needs import Need, unmet_needs
from broker.config.tables import SourceSettings
from broker.demand.protocol import Source, SourceError, View
from broker.glideinwms.frontend import ads, files
from broker.glideinwms.frontend.requests import EntryRules, Rules
from broker.glideinwms.frontend.usage import FileUsage
from broker.glideinwms.main_files import Signature, main_signature
from broker.model.requests import Notice, Reading, Removal, Request
from broker.process.worker import WorkerError

log = structlog.get_logger()


class FrontendSettings(SourceSettings):
    allow_remove_running: bool = False
    max_age: Period = 1200.0
    timeout: Period = 60.0


class FrontendSource(Source[FrontendSettings]):
    Settings = FrontendSettings

    def __init__(self, name: str, settings: FrontendSettings) -> None:
        super().__init__(name, settings)
        self._worker = Worker("broker.glideinwms.frontend.collector:CollectorClient")
        self._described: dict[str, ads.Values] = {}
        self._described_from: tuple[Config | None, Signature | None] = (None, None)
        self._advertised: Rules | None = None
        self._call: asyncio.Task[Any] | None = None
        self._usage = FileUsage(settings.max_age)

    def problems(self, config: Config) -> Sequence[tuple[str, str]]:
        if config.glideinwms is None or not config.glideinwms.frontends:
            return [("type", "needs [glideinwms.frontends.NAME], with each Frontend's identity and classes")]
        if sum(isinstance(settings, FrontendSettings) for settings in config.demand) > 1:
            return [("type", 'one source of type "frontend" serves every Frontend; keep one')]
        return ()

    def speaks_for(self, client: str) -> bool:
        return ":" in client

    def may_ask_at(self, entry: Entry) -> bool:
        return ads.offer_of(entry) is not None

    async def read(self, view: View) -> Reading:
        config = view.config
        assert config.glideinwms
        rules = self.rules(config, config.glideinwms)
        try:
            reading, names = await self._call_worker("read", rules, view.shadow)
        except WorkerError as error:
            self._usage.mark_requests_unknown()
            raise SourceError(f"cannot read the Frontends' requests: {error}") from None
        problems = []
        if not view.shadow:
            if problem := await self._advertise(view, config, rules, reading.requests):
                problems.append(problem)
                # Frontends that see no ads send none, and another factory has requests of its own.
                self._usage.mark_requests_unknown()
            needed = self._usage.update(view, names)
            try:
                problems += await self._renew_files(view.config, reading.requests, names)
                if needed is not None and view.config is config:
                    await self._delete_files(rules, needed)
            except WorkerError as error:
                problems.append(f"cannot renew or delete credential files: {error}")
        return Reading(
            [*reading.requests, *self._without_ads(view, rules.factory, reading.requests)],
            [*reading.notices, *map(Notice, problems)],
        )

    async def close(self) -> None:
        with suppress(WorkerError, TimeoutError):  # The collector forgets the ads in time.
            async with asyncio.timeout(2):
                if self._call and self._advertised:
                    await asyncio.wait([self._call], timeout=0.8)
                    self._call.cancel()
                    await self._worker.call("withdraw", self._advertised, timeout=2)
        if self._call:
            self._call.cancel()
            await asyncio.gather(self._call, return_exceptions=True)
        await asyncio.gather(self._worker.close(), self._usage.close())

    async def _renew_files(self, config: Config, requests: Sequence[Request], names: Set[str]) -> list[str]:
        """Those of pilots that are queued under an entry's former name. Returns warnings for operators."""
        copies = files.renewals(config, self._usage.queued, requests, names)
        failures = await self._call_worker("renew", copies) if copies else {}
        return [f"credentials cannot be written to {folder}: {why}" for folder, why in failures.items()]

    async def _delete_files(self, rules: Rules, needed: Set[str]) -> None:
        deleted, errors = await self._call_worker("delete_all_but", rules, needed)
        if deleted:
            log.info("deleted credential files that nothing needs", count=deleted)
        for error in errors:
            log.warning("cannot delete credential files", error=error)

    async def _call_worker(self, method: str, *arguments: object) -> Any:
        """Shielded: cancelling kills the worker, and a new one might start too late to withdraw the ads."""
        self._call = asyncio.create_task(self._worker.call(method, *arguments, timeout=self.settings.timeout))
        return await asyncio.shield(self._call)

    def rules(self, config: Config, factory: Factory) -> Rules:
        return Rules(
            self.name,
            f"{factory.instance}@{config.broker.name}",
            factory,
            {
                e.name: EntryRules(startup.auth_method, e.allowed_clients, _left_to_requests(e))
                for e, startup, _ in ads.offered(config)
            },
            self.settings.max_age,
            Removal.RUNNING if self.settings.allow_remove_running else Removal.IDLE,
        )

    async def _advertise(
        self, view: View, config: Config, rules: Rules, requests: Sequence[Request]
    ) -> str | None:
        """Publish the ads. Returns a warning for operators, if there is one."""
        main = main_signature(rules.factory.work_dir)
        if self._described_from[0] is not config or self._described_from[1] != main:
            self._described = await asyncio.to_thread(ads.descriptions, config, rules.factory)
            self._described_from = config, main
        if view.config is not config:  # Reloaded meanwhile.
            return None
        current = list(ads.all_ads(view, rules.factory, self._described, requests))
        again, self._advertised = self._advertised is not None, rules
        try:
            rival = await self._call_worker("advertise", rules, current)
        except WorkerError as error:
            return f"cannot advertise to the Frontends: {error}"
        # The first time, the other ads may be left over from a stopped factory.
        return f"a factory also advertises as {rules.name}: stop one of the two" if rival and again else None

    def _without_ads(self, view: View, factory: Factory, requests: Sequence[Request]) -> Iterator[Request]:
        """Requests that neither add nor remove pilots, for groups that have pilots but no ad.

        Pilots of a credential that a group has replaced get no such request: they count toward the new one.
        """
        heard = {(each.entry, each.client, each.tag.partition("/")[0]) for each in requests}
        for entry in view.config.entries:
            for client, tag in dict.fromkeys((place.client, place.request) for place in view.places(entry)):
                is_frontends = "/" in tag and client.partition(":")[0] in factory.frontends
                if is_frontends and (entry, client, tag.partition("/")[0]) not in heard:
                    key = f"{client}/{entry}/{tag}"
                    yield Request(self.name, key, client, entry, 0, 0, removal=Removal.NONE, tag=tag)


def _left_to_requests(entry: Entry) -> list[Need]:
    """The needs that the entry meets for no client at any sub-entry. The planner checks the others."""
    subs = entry.sub_entries.values()
    first, *others = (unmet_needs(entry, sub, client, frozenset()) for sub in subs for client in sub.launches)
    return [need for need in first if all(need in each for each in others)]
