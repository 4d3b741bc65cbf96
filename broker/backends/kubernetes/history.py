"""Finds out how pods ended. Kubernetes keeps no record of one that was deleted, as by an eviction."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from broker.backends import BackendError, Ending, PilotRef
from broker.backends.kubernetes.api import Api
from broker.backends.kubernetes.pods import Pod, read_pod
from broker.backends.kubernetes.tags import Tags

_LISTINGS_KEPT = 50  # For so many listings after it has gone, a pod can be asked about.
_REPLAY_SECONDS = 10


class _Listing(NamedTuple):
    number: int = 0
    version: str = ""
    server: str = ""


class _Sighting(NamedTuple):
    listing: _Listing  # The last one that showed the pod, or the one before its creation.
    pod: Pod


class History:
    def __init__(self, api: Api, tags: Tags) -> None:
        self._api = api
        self._tags = tags
        self._listing = _Listing()
        self._last: dict[str, _Sighting] = {}

    def listed(self, pods: Iterable[Pod], version: str) -> None:
        now = self._listing = _Listing(self._listing.number + 1, version, self._api.server)
        self._last = {
            name: each
            for name, each in self._last.items()
            if each.listing.server == now.server and each.listing.number >= now.number - _LISTINGS_KEPT
        }
        for pod in pods:
            # The first sight of its end stands: a later deletion would make it look removed.
            known = self._last.get(pod.name)
            self._last[pod.name] = _Sighting(now, known.pod if known and known.pod.finished else pod)

    def created(self, pod: Pod) -> None:
        self._last.setdefault(pod.name, _Sighting(self._listing, pod))

    def node(self, name: str) -> str:
        return self._last[name].pod.seen.node if name in self._last else ""

    async def endings(self, pilots: Sequence[PilotRef]) -> Mapping[PilotRef, Ending]:
        known = [
            p for p in pilots if p.job_id in self._last and self._last[p.job_id].pod.seen.batch == p.batch
        ]
        if unseen := {p.job_id for p in known if not self._last[p.job_id].pod.finished}:
            with suppress(BackendError):  # Then the last listing has to do.
                async with self._api.deadline(_REPLAY_SECONDS):
                    await self._replay(unseen)
        return {pilot: ending for pilot in known if (ending := self._last[pilot.job_id].pod.ending)}

    async def _replay(self, names: set[str]) -> None:
        """The server remembers some minutes of changes, and a watch from the past goes through them."""
        while names:
            since = min(self._last[name].listing for name in names)
            await self._watch(since, names)
            names = {name for name in names if self._last[name].listing != since}

    async def _watch(self, since: _Listing, names: set[str]) -> None:
        """Takes from `names` the pods whose end it finds."""
        query = {"watch": "true", "resourceVersion": since.version, "labelSelector": self._tags.selector}
        async with self._api.open("GET", "pods", **query) as response:
            async for line in response.content:
                if (event := json.loads(line))["type"] == "ERROR":  # Those changes are forgotten.
                    return
                gone = event["type"] == "DELETED"
                pod = read_pod(event["object"], self._tags, gone=gone)
                if pod and pod.name in names and (gone or pod.finished):
                    self._last[pod.name] = self._last[pod.name]._replace(pod=pod._replace(finished=True))
                    names.remove(pod.name)
                if not names:
                    return
