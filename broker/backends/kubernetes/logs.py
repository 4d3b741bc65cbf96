"""Pods' output: from their nodes while they exist, and afterwards from a copy on this machine."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path

from broker.backends import OUTPUT_BYTES, BackendError
from broker.backends.kubernetes.api import Api, ApiError
from broker.backends.kubernetes.pods import Pod
from broker.backends.kubernetes.settings import CONTAINER
from broker.backends.output import LOG_BYTES, save, tail

_NODE_TIMEOUT = 10  # The API server would wait for a dead node for far longer.
_NODE_PAUSE = 60  # For so long, a node that has not answered is not asked about its other pods.
_NO_LOG = (400, 404)  # Its container has not started, or the pod has gone.
_LOST_LOG = b"unable to retrieve container logs for "  # With status 200, once the node has deleted it.


class PodLogs:
    def __init__(self, api: Api, log_dir: Callable[[str], Path]) -> None:
        self._api = api
        self._log_dir = log_dir
        self._silent: dict[str, float] = {}  # Nodes, and until when they are not asked; monotonic.

    async def _fetch(self, name: str, node: str) -> str:
        """The last LOG_BYTES. The server can cut a log's start only by lines."""
        self._silent = {each: until for each, until in self._silent.items() if until > time.monotonic()}
        if node and node in self._silent:
            raise BackendError(f"its node, {node}, does not answer")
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
        except BackendError:
            self._silent[node] = time.monotonic() + _NODE_PAUSE
            raise
        return "" if kept.startswith(_LOST_LOG) else kept.decode(errors="replace")

    async def read(self, batch: str, name: str, node: str) -> str:
        copy = await asyncio.to_thread(tail, self._path(batch, name))
        try:
            return await self._fetch(name, node) or copy
        except BackendError:
            if not copy:
                raise
            return copy

    async def keep(self, pod: Pod) -> bool:
        """Before a pod is deleted. False if its node gave no log: then the fault stands in for it."""
        path, fetched = self._path(pod.seen.batch, pod.name), True
        try:
            text = await self._fetch(pod.name, pod.seen.node) if pod.seen.started else ""
        except BackendError as error:
            fetched = False
            text = await asyncio.to_thread(tail, path) or f"The pod's log could not be read: {error}\n"
        if text:
            await asyncio.to_thread(save, {path: text})
        return fetched

    def _path(self, batch: str, name: str) -> Path:
        return self._log_dir(batch) / f"{name}.out"
