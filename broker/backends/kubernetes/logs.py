"""Pods' output: from their nodes while they exist, and afterwards from a copy on this machine."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from broker.backends import OUTPUT_BYTES, BackendError
from broker.backends.kubernetes.api import Api, ApiError
from broker.backends.kubernetes.pods import Pod
from broker.backends.kubernetes.settings import CONTAINER
from broker.backends.output import LOG_BYTES, save, tail

_NODE_TIMEOUT = 10  # The API server would wait for a dead node for far longer.
_NO_LOG = (400, 404)  # Its container has not started, or the pod has gone.


class PodLogs:
    def __init__(self, api: Api, log_dir: Callable[[str], Path]) -> None:
        self._api = api
        self._log_dir = log_dir

    async def _fetch(self, name: str) -> str:
        """The last LOG_BYTES. The server can cut a log's start only by lines."""
        kept = bytearray()
        try:
            async with (
                self._api.deadline(_NODE_TIMEOUT),
                self._api.open("GET", f"pods/{name}/log", container=CONTAINER, tailLines=OUTPUT_BYTES) as log,
            ):
                async for chunk in log.content.iter_any():
                    kept += chunk
                    del kept[:-LOG_BYTES]
        except ApiError as error:
            if error.status not in _NO_LOG:
                raise
        return kept.decode(errors="replace")

    async def read(self, batch: str, name: str) -> str:
        copy = await asyncio.to_thread(tail, self._path(batch, name))
        try:
            return await self._fetch(name) or copy
        except BackendError:
            if not copy:
                raise
            return copy

    async def keep(self, pod: Pod) -> None:
        """Before a pod is deleted. A dead node must not hold that up, so its fault stands in for the log."""
        path = self._path(pod.seen.batch, pod.name)
        try:
            text = await self._fetch(pod.name) if pod.seen.started else ""
        except BackendError as error:
            text = await asyncio.to_thread(tail, path) or f"The pod's log could not be read: {error}\n"
        if text:
            await asyncio.to_thread(save, {path: text})

    def _path(self, batch: str, name: str) -> Path:
        return self._log_dir(batch) / f"{name}.out"
