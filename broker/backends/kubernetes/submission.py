"""Creates a batch's Secret, and then its pods until one is refused."""

import asyncio
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from broker.backends import Accepted, BackendError, Batch, InDoubt, Refused
from broker.backends.kubernetes import manifests
from broker.backends.kubernetes.api import CALLS_AT_ONCE, Api, ApiError, for_each
from broker.backends.kubernetes.history import History
from broker.backends.kubernetes.pods import Pod, read_pod
from broker.backends.kubernetes.quotas import OVER_QUOTA
from broker.backends.kubernetes.settings import KubernetesOptions
from broker.backends.kubernetes.tags import Tags, secret_name

_CREATION_TRIES = 5  # Where creations race to update a quota's count, the loser gets 409.


async def submit(
    api: Api, tags: Tags, history: History, batch: Batch[KubernetesOptions]
) -> Accepted | Refused | InDoubt:
    try:
        secret = await asyncio.to_thread(manifests.secret, batch, tags)
    except BackendError as error:
        return Refused(str(error), taken=())
    pods: list[Pod] = []
    refusals: list[str] = []
    try:
        async with api.deadline():
            # The Secret comes first: if the daemon died in between, a pod without it would block its node.
            try:
                await api.call("POST", "secrets", secret)
            except ApiError as error:
                if error.status >= 500:
                    raise
                return _refused(f"no Secret could be made for them: {refusal(error)}", ())
            while len(pods) < batch.count and not refusals:
                # One goes ahead, so that a full quota costs the server one refusal.
                some = range(len(pods), min(len(pods) + (CALLS_AT_ONCE if pods else 1), batch.count))
                for answer in await for_each(some, partial(_create, api, tags, batch)):
                    if isinstance(answer, str):
                        refusals.append(answer)
                    else:
                        pods.append(answer)
                        history.created(answer)
    except BackendError as error:  # Also with no pod sent: `clean_up` must wait for a late Secret.
        return InDoubt(str(error))
    with suppress(BackendError):  # `clean_up` deletes the Secret in any case.
        async with api.deadline():
            await _tie_secret(api, batch.id, pods)
    names = [pod.name for pod in pods]
    return _refused(refusals[0], names) if refusals else Accepted(names)


def _refused(reason: str, taken: Sequence[str]) -> Refused:
    return Refused(reason, taken, full=OVER_QUOTA in reason)


def refusal(error: BackendError) -> str:
    """Without the object's name, which differs each time."""
    return re.sub(r'^\w+ "[^"]*" is (forbidden|invalid): ', "", str(error))


async def _create(api: Api, tags: Tags, batch: Batch[KubernetesOptions], index: int) -> Pod | str:
    """The pod, or why it certainly does not exist."""
    manifest = manifests.pod(batch, tags, index)
    path = f"pods/{manifest['metadata']['name']}"
    for tries_left in reversed(range(_CREATION_TRIES)):
        try:
            created = await api.call("POST", "pods", manifest, fieldValidation="Strict")
            break
        except ApiError as error:
            if error.status >= 500:
                raise
            # A proxy may have sent the request twice, and a full quota answers before a name in use does.
            if found := await api.call_if_there("GET", path):
                return read_pod(found, tags) or refusal(error)
            if error.status != 409 or not tries_left:
                return refusal(error)
    if (pod := read_pod(created, tags)) is None:  # No listing would show it, so no limit would count it.
        await api.call("DELETE", path)
        return "the cluster strips the broker's labels or annotations from new pods"
    return pod


async def _tie_secret(api: Api, batch: str, pods: Sequence[Pod]) -> None:
    """The cluster deletes it with the last of its owners, even if the broker has gone for good."""
    path = f"secrets/{secret_name(batch)}"
    if owners := [{"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid} for pod in pods]:
        await api.call("PATCH", path, {"metadata": {"ownerReferences": owners}})
    else:
        await api.call("DELETE", path)
