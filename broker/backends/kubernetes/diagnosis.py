"""`check --live`: the broker's rights, whether the cluster would admit each pod, and the quotas."""

import asyncio
from collections.abc import Iterator, Sequence

from broker.backends import BackendError, Batch, Finding, Place, SiteLimit
from broker.backends.kubernetes import manifests
from broker.backends.kubernetes.api import Api, ApiError, Json, for_each
from broker.backends.kubernetes.quotas import OVER_QUOTA, Quota, read_quotas
from broker.backends.kubernetes.settings import KubernetesOptions
from broker.backends.kubernetes.submission import refusal
from broker.backends.kubernetes.tags import Tags

# As in deploy/kubernetes.yaml.
RIGHTS = {
    "pods": ("create", "get", "list", "watch", "patch", "delete"),
    "pods/log": ("get",),
    "secrets": ("create", "get", "patch", "delete"),
    "resourcequotas": ("list",),
    "namespaces": ("get",),
}


async def diagnose(
    api: Api, tags: Tags, namespace: str, batches: Sequence[Batch[KubernetesOptions]]
) -> list[Finding]:
    tried = await for_each(batches, lambda batch: _try(api, tags, batch))
    pods = {batch.place: pod for batch, (_, pod) in zip(batches, tried, strict=True) if pod}
    quotas = [finding for quota in await read_quotas(api) for finding in _limit(quota, pods)]
    findings = [Finding(f"namespace {namespace} at {api.server}"), await _rights(api, namespace)]
    return list(dict.fromkeys([*findings, *(finding for finding, _ in tried), *quotas]))


async def _rights(api: Api, namespace: str) -> Finding:
    async def lacks(right: tuple[str, str]) -> str:
        verb, (resource, _, part) = right[0], right[1].partition("/")
        asked = {"namespace": namespace, "verb": verb, "resource": resource, "subresource": part}
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        review = await api.call("POST", path, {"spec": {"resourceAttributes": asked}})
        return "" if review["status"]["allowed"] else " ".join(right)

    rights = [(verb, resource) for resource, verbs in RIGHTS.items() for verb in verbs]
    if missing := list(filter(None, await for_each(rights, lacks))):
        return Finding("rights", f"it may not {', '.join(missing)}", "grant it the Role in kubernetes.yaml")
    return Finding("rights")


async def _try(api: Api, tags: Tags, batch: Batch[KubernetesOptions]) -> tuple[Finding, Json | None]:
    """With the pod as the cluster would make it, which has the namespace's default resources."""
    subject, pod = f"pod for {batch.place.entry}/{batch.place.sub_entry}", manifests.pod(batch, tags)
    try:
        await asyncio.to_thread(manifests.secret, batch, tags)
    except BackendError as error:
        return Finding(subject, str(error), "make it readable; what is large belongs in the image"), None
    try:
        return Finding(subject), await api.call("POST", "pods", pod, dryRun="All", fieldValidation="Strict")
    except ApiError as error:
        if OVER_QUOTA in str(error):  # The last test that a pod has to pass.
            return Finding(subject, fix=f"there is no room for it now: {refusal(error)}"), pod
        return Finding(subject, refusal(error), "change the pilot's shape or its kubernetes table"), None


def _limit(quota: Quota, pods: dict[Place, Json]) -> Iterator[Finding]:
    rooms = {place: room for place, pod in pods.items() if (room := quota.room_for(pod)) is not None}
    subject = f"quota {quota.name}, {quota.used} of {quota.hard} {quota.resource} in use"
    if rooms and quota.scoped:
        yield Finding(subject, fix="it covers only some pods, so it is not compared with max_total")
    elif rooms:
        most = max(rooms.values())
        problem, fix = f"the quota has room for {most}", "lower max_total, or have the quota raised"
        yield SiteLimit(subject, problem, fix, max_pilots=most, places=tuple(rooms))
        for place in (place for place, room in rooms.items() if most and not room):
            yield Finding(subject, f"one pod of {place.entry}/{place.sub_entry} needs more", "have it raised")
