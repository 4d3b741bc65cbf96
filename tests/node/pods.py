"""What a kubelet derives from a pod: its status, its variables and its volumes' files."""

import base64
import hashlib
import re
from datetime import UTC, datetime

ADDRESS = "127.0.0.1"
DEADLINE = ("DeadlineExceeded", "Pod was active on the node longer than the specified deadline")
EVICTED = ("Evicted", "The node was low on resource: memory. Threshold quantity: 100Mi, available: 51200Ki. ")
NEVER_STARTED = {
    "exitCode": 137,
    "reason": "ContainerStatusUnknown",
    "message": "The container could not be located when the pod was terminated",
}


class Waiting(Exception):
    """Why the container cannot start yet: a reason, and perhaps a message."""

    @property
    def state(self):
        return {"waiting": dict(zip(("reason", "message"), self.args, strict=False))}


def now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def container_id(pod):
    return f"containerd://{hashlib.sha256(pod['metadata']['uid'].encode()).hexdigest()}"


def security(pod):
    return pod["spec"].get("securityContext", {}) | pod["spec"]["containers"][0].get("securityContext", {})


def identity(pod):
    """The user, and the groups with the main one first. The image's own user is root."""
    context = security(pod)
    more = [context["fsGroup"]] if "fsGroup" in context else []
    groups = [context.get("runAsGroup", 0), *more, *context.get("supplementalGroups", [])]
    return context.get("runAsUser", 0), list(dict.fromkeys(groups))


def status(pod, state, *, sandbox=True, failure=None, final=False):
    """A patch for the status of a pod whose one container is in `state`.

    `failure` is the reason and the message with which the kubelet itself has ended the pod. The phase
    follows a container's end only in the `final` status, once the pod's sandbox has stopped.
    """
    container, before = pod["spec"]["containers"][0], pod["status"]
    running, ended = "running" in state, state.get("terminated")
    phase = "Running" if running else before["phase"]
    # An evicted pod that exits with 0 has succeeded. Only its condition tells of the eviction.
    succeeded = bool(ended) and not ended["exitCode"] and failure != DEADLINE
    unready = {
        "reason": "ContainersNotReady",
        "message": f"containers with unready status: [{container['name']}]",
    }
    if ended and (failure or ended != NEVER_STARTED):
        unready = {"reason": "PodCompleted" if succeeded else "PodFailed"}
    if final:
        phase = "Succeeded" if succeeded else "Failed"

    def condition(kind, holds, reason=None, message=None):
        old = next((each for each in before.get("conditions", []) if each["type"] == kind), {})
        return {
            "type": kind,
            "status": str(holds),
            "observedGeneration": pod["metadata"]["generation"],
            "lastTransitionTime": old["lastTransitionTime"] if old.get("status") == str(holds) else now(),
            "reason": reason,
            "message": message,
        }

    conditions = [
        condition("PodReadyToStartContainers", sandbox and not final),
        condition("Initialized", True, "PodCompleted" if succeeded else None),
        *(condition(kind, running, **({} if running else unready)) for kind in ("Ready", "ContainersReady")),
        condition("PodScheduled", True),
    ]
    if failure == EVICTED:
        conditions.insert(0, condition("DisruptionTarget", True, "TerminationByKubelet", failure[1]))
    own = {"name": container["name"], "state": state, "lastState": {}, "ready": running, "started": running}
    own |= {"restartCount": 0, "image": container["image"], "imageID": ""}
    own["volumeMounts"] = [
        {key: mount[key] for key in ("name", "mountPath")}
        | ({"readOnly": True, "recursiveReadOnly": "Disabled"} if mount.get("readOnly") else {})
        for mount in container.get("volumeMounts", [])
    ]
    if running or "containerID" in (ended or {}):
        user, groups = identity(pod)
        digest = hashlib.sha256(container["image"].encode()).hexdigest()
        own |= {
            "containerID": container_id(pod),
            "imageID": f"{container['image'].rsplit(':', 1)[0]}@sha256:{digest}",
            "resources": container["resources"],
            "allocatedResources": container["resources"].get("requests"),
            "user": {"linux": {"uid": user, "gid": groups[0], "supplementalGroups": groups}},
        }
    return {
        "phase": phase,
        "observedGeneration": pod["metadata"]["generation"],
        "startTime": before.get("startTime") or now(),
        "conditions": conditions,
        "containerStatuses": [own],
        "hostIP": ADDRESS,
        "hostIPs": [{"ip": ADDRESS}],
        **({"podIP": ADDRESS, "podIPs": [{"ip": ADDRESS}]} if sandbox else {}),
        **dict(zip(("reason", "message"), failure if failure and phase == "Failed" else (), strict=False)),
    }


def expand(text, variables):
    """`$$` is `$`, and `$(NAME)` is the variable if there is one. Inside the brackets nothing is special."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[1] is None else variables.get(m[1], m[0]), text)


def field(pod, path):
    if match := re.fullmatch(r"metadata\.(labels|annotations)\['(.*)'\]", path):
        return pod["metadata"].get(match[1], {}).get(match[2], "")
    part, name = path.split(".")
    value = ADDRESS if part == "status" else pod[part].get(name, {})
    return value if isinstance(value, str) else "\n".join(f'{k}="{v}"' for k, v in sorted(value.items()))


def content(found):
    """Of a Secret or a ConfigMap."""
    data = found.get("data", {})
    return {key: base64.b64decode(text) if "type" in found else text.encode() for key, text in data.items()}


def environment(pod, find):
    """`find` takes "secret" or "configMap", and a name."""
    variables = {}
    for variable in pod["spec"]["containers"][0].get("env", []):
        name = variable["name"]
        match variable.get("valueFrom"):
            case None:
                variables[name] = expand(variable.get("value", ""), variables)
            case {"fieldRef": source}:
                variables[name] = field(pod, source["fieldPath"])
            case {"secretKeyRef": source}:
                data = content(find("secret", source["name"]) or {})
                if source["key"] in data:
                    variables[name] = data[source["key"]].decode()
                elif not source.get("optional"):
                    raise Waiting("CreateContainerConfigError", f'secret "{source["name"]}" not found')
            case other:
                raise NotImplementedError(other)
    return variables


def files(pod, volume, find, token):
    """Of a volume that is not an emptyDir, as {path: (content, mode)}. A kubelet names no cause to wait."""
    ((kind, settings),) = ((key, value) for key, value in volume.items() if key != "name")
    found = {}
    for source in settings["sources"] if kind == "projected" else [{kind: settings}]:
        ((part, source),) = source.items()
        if part == "serviceAccountToken":
            items = [(source, token.encode())]
        elif part == "downwardAPI":
            items = [(item, field(pod, item["fieldRef"]["fieldPath"]).encode()) for item in source["items"]]
        elif part in ("secret", "configMap"):
            holder = find(part, source.get("secretName") or source["name"])
            data = content(holder or {})
            wanted = source.get("items") or [{"key": key, "path": key} for key in data]
            items = [(item, data[item["key"]]) for item in wanted if item["key"] in data]
            if not source.get("optional") and (not holder or len(items) < len(wanted)):
                raise Waiting("ContainerCreating")
        else:
            raise NotImplementedError(part)
        found |= {item["path"]: (data, item.get("mode", settings["defaultMode"])) for item, data in items}
    return found
