"""One task submits held pilots while another lists them. Then they are removed."""

import asyncio
import secrets
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from time import monotonic
from typing import Any

from broker import parts
from broker.backends.protocol import Backend, BackendError, Batch
from broker.bench.tally import Tally
from broker.config.effective import Config
from broker.config.tables import PilotSettings
from broker.engine.parts import stage_files
from broker.model.pilots import PilotRef, Place
from broker.model.replies import Accepted
from broker.model.units import format_duration

_PAUSE = 0.25  # Between listings.
_PAUSE_AFTER_FAILURE = 1.0
_TIMEOUTS_TO_LEAVE = 3  # How long pilots may stay after their removal, in units of `timeout`.


def trial_backend(config: Config, name: str) -> Backend[Any, Any]:
    """The back end under another broker name, so that trial and daemon do not see each other's pilots."""
    own = {"name": f"{config.broker.name}+bench", "state_dir": config.broker.state_dir / "bench" / name}
    return parts.make_backend(replace(config, broker=config.broker.model_copy(update=own)), name)


def trial_batch(config: Config, backend: Backend[Any, Any], entry: str | None) -> Batch[Any] | None:
    """An empty script with an entry's options and shape. None if the entry does not use the back end."""
    for place, launch in parts.sample_places(config):
        if place.backend == backend.name and entry in (None, place.entry):
            shape = launch.pilot.model_copy(update={"arguments": (), "glidein": None, "glideinwms": None})
            options = config.entries[place.entry].sub_entries[place.sub_entry].options_for(place.client)
            break
    else:
        if entry:
            return None
        shape, options = PilotSettings(), backend.Options()
    script, place = backend.state_dir / "pilot.sh", Place(backend.name, "bench", "default", "bench")
    return Batch("", place, 1, script, shape, options, held=True, generated={script: b"#!/bin/sh\n"})


class Trial:
    def __init__(self, backend: Backend[Any, Any], sample: Batch[Any], report: Callable[[str], None]) -> None:
        self.tally = Tally(backend.settings.timeout)
        self.problems: list[str] = []  # Why the trial was cut short, or left pilots behind.
        self._backend, self._sample, self._report = backend, sample, report
        self._over = asyncio.Event()
        self._listed = False  # The last listing succeeded, so the next may ask for differences.

    def stop(self, why: str) -> None:
        """Stop submitting. A call in progress may finish, so that no batch is left in doubt."""
        if why not in self.problems:
            self.problems.append(why)
        self._over.set()

    async def run(self, duration: float, count: int, batch_size: int) -> None:
        """Raises BackendError if the back end cannot be listed, or emptied, before the trial."""
        try:
            await self._remove_all(patience=0)  # Pilots that a killed trial left behind.
            timer = asyncio.get_running_loop().call_later(duration, self._over.set)
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._keep_submitting(count, batch_size))
                    tasks.create_task(self._keep_listing())
                await self._settle()
            finally:
                timer.cancel()
                if not (task := asyncio.current_task()) or not task.cancelling():
                    await self._clean_up()
        finally:
            await self._backend.close()

    async def _keep_submitting(self, count: int, batch_size: int) -> None:
        backend, tally = self._backend, self.tally
        while count and not self._over.is_set():
            size = min(count, batch_size, backend.max_batch)
            # Neighbouring batches have different tags, so that a mix-up shows.
            place = self._sample.place._replace(sub_entry=f"way{len(tally.batches) % 7}")
            batch = replace(self._sample, id=secrets.token_hex(8), place=place, count=size)
            try:
                stage_files(backend, batch)
            except OSError as error:
                self.stop(f"The test pilots' files cannot be written: {error}")
                break
            tally.sending(batch.id, place, size, monotonic())
            answer = await backend.submit(batch)
            tally.answered(batch.id, answer, monotonic())
            count -= tally.batches[batch.id].count
            await self._pause(0 if isinstance(answer, Accepted) else _PAUSE_AFTER_FAILURE)

    async def _keep_listing(self) -> None:
        while not self._over.is_set():
            await self._list()
            await self._pause(_PAUSE if self._listed else _PAUSE_AFTER_FAILURE)

    async def _pause(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._over.wait(), seconds)

    async def _list(self, *, everything: bool = False) -> None:
        tally, began = self.tally, monotonic()
        everything = everything or not self._listed
        calls = tally.full_listings if everything else tally.listings
        try:
            listing = await self._backend.list(everything=everything)
        except BackendError as error:
            calls.add(monotonic() - began, str(error))
            self._listed = False
            return
        calls.add(monotonic() - began)
        tally.take(listing, monotonic())
        self._listed = True
        self._report(f"{len(tally.accepted)} pilots submitted, {len(tally.seen)} seen")
        if tally.unheld:
            self.stop(
                "A test pilot was not held, so no more were sent: something overrides or ends the hold."
            )

    async def _settle(self) -> None:
        """As in the daemon, a pilot is missing only from a listing that begins `settle` after its call."""
        tally, settle = self.tally, self._backend.settings.settle
        while True:
            began = monotonic()
            await self._list(everything=True)
            awaited = tally.last_answer if tally.accepted - tally.seen else tally.last_doubt
            if awaited is None or began >= awaited + settle:
                break
            if self.problems:
                self.problems.append("More test pilots may yet arrive; the next `bench` removes them.")
                break
            self._report(
                f"waiting {format_duration(awaited + settle - began)} for pilots that may yet arrive"
            )
            await asyncio.sleep(_PAUSE_AFTER_FAILURE)
        if not self._listed:
            self.problems.append("The last listing failed, so pilots that count as lost may exist.")

    async def _clean_up(self) -> None:
        try:
            await self._remove_all(patience=self._backend.settings.timeout)
        except BackendError as error:
            self.problems.append(f"Test pilots may be left; the next `bench` removes them. {error}")
        else:
            shutil.rmtree(self._backend.state_dir, ignore_errors=True)

    async def _remove_all(self, patience: float) -> None:
        """After an error, keep trying for up to `patience` seconds."""
        backend, began, batches = self._backend, monotonic(), set(self.tally.batches)
        while True:
            try:
                if not (left := (await backend.list(everything=True)).pilots):
                    break
                self._report(f"removing {len(left)} test pilots")
                batches |= {pilot.batch for pilot in left}
                refs = [PilotRef(pilot.job_id, pilot.batch, pilot.submitted or 0) for pilot in left]
                await backend.remove(refs, spare_started=True, force=True)
            except BackendError:
                if monotonic() - began >= patience:
                    raise
            else:
                if monotonic() - began > _TIMEOUTS_TO_LEAVE * backend.settings.timeout:
                    raise BackendError(f"{len(left)} pilots of {backend.broker_name} do not leave the queue")
            await asyncio.sleep(_PAUSE_AFTER_FAILURE)
        with suppress(BackendError):  # Only empty folders stay behind.
            await backend.clean_up(sorted(batches))
