"""Makes a batch's files ready on this machine. What fails here closes the place, and blames no site."""

import asyncio
import os
import stat
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from broker.backends.protocol import Backend, Batch
from broker.engine.parts import Parts
from broker.model.pilots import Place
from broker.model.requests import Request
from broker.model.staging import StagingError, blamed_on
from broker.model.units import format_duration
from broker.orders.sealing import KEY_FILE, write_key
from broker.state.ledger import Ledger
from broker.state.staging import StagingFault

_PAUSE = 3  # Seconds between tries; one more for each _PLACES_A_SECOND.
_PLACES_A_SECOND = 50
_THREADS = ThreadPoolExecutor(64, "staging")  # Not the shared pool, which a hung file system would fill.


class Stager:
    def __init__(self, backend: Backend[Any, Any], ledger: Ledger, parts: Parts) -> None:
        self._backend = backend
        self._ledger = ledger
        self._parts = parts
        self._hung: dict[Path, asyncio.Future[None]] = {}  # By executable.

    def make_batch(
        self, place: Place, count: int, batch_id: str, lender: Request | None = None
    ) -> Batch[Any]:
        requests = self._ledger.demand.of(place.entry, place.client)
        request = lender or next((each for each in requests if each.tag == place.request), None)
        batch = self._parts.make_batch(self._ledger.config, place, count, batch_id, request)
        if not (batch.pilot.glidein and self._backend.renews_through_collector):
            return batch
        folder = self._backend.log_dir(batch_id)  # It lasts as long as the batch, and retention deletes it.
        prepare = partial(write_key, folder, batch_id, batch.pilot.glidein.token_file)
        return replace(batch, files=(*batch.files, folder / KEY_FILE), prepare=prepare)

    async def stage(self, batch: Batch[Any]) -> str | None:
        """Returns what failed. The place is then closed until `keep_retrying` finds that mended."""
        try:
            await self._stage(batch)
        except StagingError as error:
            return self.failed(batch.place, batch.id, error)
        return None

    def failed(self, place: Place, batch_id: str, error: StagingError) -> str:
        fault = StagingFault(str(error.path), str(error), batch_id, place.request)
        self._ledger.staging.record({place._replace(request=""): fault})
        return fault.text

    async def keep_retrying(self) -> None:
        """A try reserves and submits nothing."""
        staging = self._ledger.staging
        while await staging.any.wait():
            await asyncio.sleep(_PAUSE + len(staging.by_place) / _PLACES_A_SECOND)
            own = [each for each in staging.by_place.items() if each[0].backend == self._backend.name]
            if own:
                staging.record({place: await self._retry(place, fault) for place, fault in own})
            if not staging.by_place:
                staging.any.clear()

    async def _retry(self, place: Place, fault: StagingFault) -> StagingFault | None:
        try:
            await self._stage(self.make_batch(place._replace(request=fault.request), 1, fault.batch))
        except StagingError as error:
            return fault._replace(path=str(error.path), text=str(error))
        except Exception:  # The configuration has changed. A submission will say how.
            return None
        return None

    async def _stage(self, batch: Batch[Any]) -> None:
        if token := batch.credentials.scitoken_file:
            clutter = self._ledger.credentials[token, "scitoken"].clutter
            if clutter and self._backend.sends_with_token(batch.options, clutter):
                raise StagingError(token, f"{token} holds {clutter}, which the CE would get and refuse")
        with blamed_on(self._backend.state_dir, "cannot be written"):
            self._parts.stage(self._backend, batch)
        if (files := self._backend.local_files(batch)) or batch.prepare:
            await self._in_thread(batch, self._backend.log_dir(batch.id), files)

    async def _in_thread(self, batch: Batch[Any], logs: Path, files: Mapping[Path, int]) -> None:
        """While a file system hangs, the other batches of that executable fail at once."""
        timeout, loop = self._backend.settings.timeout, asyncio.get_running_loop()
        self._hung = {path: work for path, work in self._hung.items() if not work.done()}
        if batch.executable not in self._hung:
            work = loop.run_in_executor(_THREADS, self._check, batch, logs, files)
            work.add_done_callback(asyncio.Future.exception)  # Nobody may be waiting for it by then.
            if (await asyncio.wait([work], timeout=timeout))[0]:
                return work.result()
            self._hung[batch.executable] = work
        text = f"{batch.executable} or a file that goes with it gave no answer in {format_duration(timeout)}"
        raise StagingError(batch.executable, text)

    def _check(self, batch: Batch[Any], logs: Path, files: Mapping[Path, int]) -> None:
        # On a full disk the pilots would run, and then be held as their output came back.
        with (
            blamed_on(self._backend.state_dir, "cannot be written"),
            tempfile.TemporaryFile(dir=logs) as file,
        ):
            file.write(b"\n")
        if batch.prepare:
            batch.prepare()
        for path, access in files.items():
            with blamed_on(path, "cannot be read"):
                _try_file(path, access)


def _try_file(path: Path, access: int) -> None:
    try:
        mode = path.stat().st_mode
    except PermissionError:
        if access == os.F_OK:  # The service's sandbox closes /home, but not to a schedd.
            return
        raise
    if not stat.S_ISREG(mode):
        raise StagingError(path, f"{path} is not a file")
    path.open("rb").close()
    if access & os.X_OK and not os.access(path, os.X_OK):
        raise StagingError(path, f"{path} is not an executable file")
