"""The Kubernetes back end."""

import base64
import time
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from math import inf
from pathlib import Path

from broker.backends import (
    NO_SHARED_ACCOUNT,
    OUTPUT_BYTES,
    Accepted,
    Backend,
    BackendError,
    Batch,
    Ending,
    Finding,
    InDoubt,
    Listing,
    Logs,
    PilotRef,
    Refused,
    Renewal,
    State,
)
from broker.backends.kubernetes import diagnosis, manifests, quotas, submission
from broker.backends.kubernetes.api import Api, ApiError, Json, for_each
from broker.backends.kubernetes.history import History
from broker.backends.kubernetes.logs import PodLogs
from broker.backends.kubernetes.pods import Pod, read_pod
from broker.backends.kubernetes.settings import KubernetesOptions, KubernetesSettings
from broker.backends.kubernetes.tags import Tags, batch_of, secret_name

_LOGIN_SECONDS = 300  # After so long, a listing reads the credentials again.
_LOG_WAIT = 300  # For so long after its end, a pod whose log cannot be read is kept.
_DELETION_TRIES = 3  # The scheduler's notes on a pod that still waits also change its version.


class KubernetesBackend(Backend[KubernetesSettings, KubernetesOptions]):
    Settings = KubernetesSettings
    Options = KubernetesOptions
    LISTING_FIX = (
        "check namespace and kubeconfig in [backends.{name}], that {user} can read that file, and that its "
        "account has the Role in kubernetes.yaml"
    )
    STARTER_SETTINGS = (
        'kubeconfig = "kubeconfig"  # docs/kubernetes.md shows how to make one.',
        'namespace = "pilots"',
    )
    STARTER_OPTIONS = (
        'kubernetes.image = "almalinux:9"  # The pilot is copied into a container of this image.',
        '# kubernetes.node_selector = { "kubernetes.io/arch" = "amd64" }',
    )

    def __init__(self, name: str, settings: KubernetesSettings, broker_name: str, state_dir: Path) -> None:
        super().__init__(name, settings, broker_name, state_dir)
        self._api = Api(settings)
        self._tags = Tags(broker_name, name)
        self._history = History(self._api, self._tags)
        self._logs = PodLogs(self._api, self.log_dir)
        self._logged_in = -inf
        self._quotas: set[quotas.Quota] | None = None  # At the last listing, and at each refusal since.
        self._finished: Sequence[Pod] = ()  # In the last listing.

    @property
    def queue(self) -> str:
        return f"{self.settings.namespace} {self.settings.kubeconfig or ''}"

    @property
    def max_batch(self) -> int:
        return 50  # Each pod takes a call of its own, and other entries wait for their turn.

    @property
    def secret_files(self) -> Sequence[Path]:
        return [self.settings.kubeconfig or Path("/var/run/secrets/kubernetes.io")]

    def account(self, options: KubernetesOptions) -> str:
        return NO_SHARED_ACCOUNT

    def renews(self, options: KubernetesOptions) -> bool:
        return True

    def problems(self, batch: Batch[KubernetesOptions]) -> Sequence[str]:
        found = [*super().problems(batch)]
        if not batch.options.image:
            found.append("a pod needs kubernetes.image")
        if batch.pilot.whole_node and batch.pilot.request:
            found.append("a pod cannot ask for a whole node: set pilot.cpus and memory to what a node offers")
        return found

    def render(self, batch: Batch[KubernetesOptions]) -> Mapping[str, object]:
        return {"submit": manifests.pod(batch, self._tags)}

    async def list(self, *, everything: bool) -> Listing:
        # Only a listing logs in anew, so that the broker sees a change of cluster before any pod goes there.
        logged_in, self._logged_in, self._finished = self._logged_in, -inf, ()
        async with self._api.deadline():
            listing = None
            if time.monotonic() < logged_in + _LOGIN_SECONDS:
                listing = await self._list_unless_expired()
            if listing is None:
                logged_in = time.monotonic()
                await self._api.log_in()
                listing = await self._list()
        self._logged_in = logged_in
        return listing

    async def _list_unless_expired(self) -> Listing | None:
        try:
            return await self._list()
        except ApiError as error:
            if error.status != 401:
                raise
            return None

    async def _list(self) -> Listing:
        pods, version = [], ""
        async for page in self._api.pages("pods", labelSelector=self._tags.selector):
            pods += [pod for item in page["items"] if (pod := read_pod(item, self._tags))]
            version = page["metadata"]["resourceVersion"]
        if not pods:  # A namespace that does not exist is listed as empty too.
            await self._api.call("GET", self._api.namespace_path)
        now = await quotas.read_quotas(self._api)
        before, self._quotas = self._quotas, set(now)
        self._history.listed(pods, version)
        self._finished = [pod for pod in pods if pod.finished]
        return Listing(
            [pod.seen for pod in pods if not pod.finished],
            queue=f"{self.settings.namespace} at {self._api.server}",
            more_room=before is None or quotas.have_eased(before, now),
            finished=[pod.seen for pod in self._finished],
        )

    async def submit(self, batch: Batch[KubernetesOptions]) -> Accepted | Refused | InDoubt:
        if problems := self.problems(batch):
            return Refused("; ".join(problems), taken=())
        answer = await submission.submit(self._api, self._tags, self._history, batch)
        if isinstance(answer, Refused) and answer.full:  # What fills and frees between two listings is room.
            with suppress(BackendError):
                async with self._api.deadline():
                    full = await quotas.read_quotas(self._api)
                self._quotas = {*(self._quotas or ()), *full}
        return answer

    async def _look_up(self, pilot: PilotRef) -> Pod | None:
        if batch_of(pilot.job_id) != pilot.batch:
            return None
        found = await self._api.call_if_there("GET", f"pods/{pilot.job_id}")
        return read_pod(found, self._tags) if found else None

    async def remove(self, pilots: Sequence[PilotRef], *, spare_started: bool, force: bool = False) -> None:
        async def remove(pilot: PilotRef) -> None:
            for _ in range(_DELETION_TRIES):
                pod = await self._look_up(pilot)
                # A finished pod is deleted once its ending is stored.
                if pod is None or ((pod.finished or pod.deleted) and not force):
                    return
                if spare_started and _may_have_started(pod, pilot):
                    return
                with suppress(BackendError):  # A full disk must not keep an operator from removing it.
                    await self._logs.keep(pod)
                if await self._delete(pod, unchanged=spare_started, force=force):
                    return

        async with self._api.deadline():
            await for_each(pilots, remove)

    async def _delete(self, pod: Pod, *, unchanged: bool = False, force: bool = False) -> bool:
        """False if the name is now another pod's; with `unchanged`, also if the pod has changed."""
        options: Json = {
            "preconditions": {"uid": pod.uid} | ({"resourceVersion": pod.version} if unchanged else {})
        }
        options |= {"gracePeriodSeconds": 0} if force else {}
        try:
            await self._api.call_if_there("DELETE", f"pods/{pod.name}", options)
        except ApiError as error:
            if error.status != 409:
                raise
            return False
        return True

    async def release(self, pilots: Sequence[PilotRef]) -> None:
        """Only a hold at submission can be lifted. A node retries its own faults."""

        async def release(pilot: PilotRef) -> None:
            if (pod := await self._look_up(pilot)) and pod.seen.state is State.HELD and not pod.seen.node:
                patch = {"spec": {"schedulingGates": [{"name": manifests.HOLD, "$patch": "delete"}]}}
                await self._api.call_if_there("PATCH", f"pods/{pod.name}", patch)

        async with self._api.deadline():
            await for_each(pilots, release)

    async def outcomes(self, pilots: Sequence[PilotRef]) -> Mapping[PilotRef, Ending]:
        return await self._history.endings(pilots)

    async def logs(self, pilot: PilotRef) -> Logs:
        if batch_of(pilot.job_id) != pilot.batch:
            return Logs()
        return Logs(await self._logs.read(pilot.batch, pilot.job_id, self._history.node(pilot.job_id)))

    async def outputs(self, pilots: Sequence[PilotRef]) -> Mapping[PilotRef, str]:
        found = {}

        async def read(pilot: PilotRef) -> None:
            if stdout := (await self.logs(pilot)).stdout:
                found[pilot] = stdout[-OUTPUT_BYTES:]

        with suppress(BackendError):  # A dead node costs only its own pilots' reports.
            async with self._api.deadline():
                await for_each(pilots, read)
        return found

    async def delete_finished(self, spared: Container[str]) -> None:
        async def delete(pod: Pod) -> None:
            ended = (pod.ending and pod.ending.ended) or 0
            if await self._logs.keep(pod) or time.time() > ended + _LOG_WAIT:
                await self._delete(pod)

        pods = [pod for pod in self._finished if not pod.deleted and pod.name not in spared]
        async with self._api.deadline():
            await for_each(pods, delete)

    async def renew(self, renewals: Mapping[str, Renewal]) -> None:
        async def renew(batch: str) -> None:
            path, fresh = f"secrets/{secret_name(batch)}", {}
            for key, copy in ((await self._api.call_if_there("GET", path)) or {}).get("data", {}).items():
                if key != manifests.PROGRAM and (
                    content := renewals[batch].replacement(base64.b64decode(copy))
                ):
                    fresh[key] = base64.b64encode(content).decode()
            if fresh:
                await self._api.call_if_there("PATCH", path, {"data": fresh})

        async with self._api.deadline():
            await for_each(renewals, renew)

    async def clean_up(self, batches: Sequence[str]) -> None:
        paths = {f"secrets/{secret_name(batch)}" for batch in batches}
        async with self._api.deadline():
            await for_each(paths, lambda path: self._api.call_if_there("DELETE", path))

    async def diagnose(self, batches: Sequence[Batch[KubernetesOptions]]) -> Sequence[Finding]:
        async with self._api.deadline():
            return await diagnosis.diagnose(self._api, self._tags, self.settings.namespace, batches)

    async def close(self) -> None:
        await self._api.close()


def _may_have_started(pod: Pod, pilot: PilotRef) -> bool:
    """A node reports a start late. So one that has been bound since its listing is left."""
    seen = pod.seen
    return seen.state not in (State.IDLE, State.HELD) or (seen.at_site and not pilot.at_site)
