"""A batch as Kubernetes objects: a pod for each pilot, and one Secret with the program and its files."""

import base64
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from broker.backends import CREDENTIAL_VARIABLES, BackendError, Batch
from broker.backends.kubernetes.api import Json
from broker.backends.kubernetes.settings import CONTAINER, KubernetesOptions
from broker.backends.kubernetes.tags import PREFIX, Tags, pod_name, secret_name
from broker.config.tables import PilotSettings
from broker.model.units import megabytes

HOLD = f"{PREFIX}hold"  # The scheduling gate of a pilot that is submitted on hold.
PROGRAM = "program"  # Its key in the Secret.
_LARGEST_SECRET = 1024**2
_ROOT = "/pilot-broker"
_WORK = f"{_ROOT}/work"
_NOBODY = 65534  # Nearly every image has a name for it, which HTCondor and others need.

# The deadline runs while the image is pulled. The working folder was made when it began.
_TELL_DEADLINE = f"""\
began=$(date -r {_WORK} +%s) && mkdir {_WORK}/.jobfeatures && export JOBFEATURES={_WORK}/.jobfeatures &&
  echo "$began" >"$JOBFEATURES/jobstart_secs" && echo {{}} >"$JOBFEATURES/wall_limit_secs"
"""
# Grid clients refuse a proxy that is not the user's own, as no file in a Secret is.
_OWN_PROXY = f"""\
copy() (umask 077 && cat {_ROOT}/credentials/proxy_file >"$1.new" && mv -f "$1.new" "$1")
export X509_USER_PROXY={_WORK}/.proxy
copy "$X509_USER_PROXY"
(while sleep 10; do copy "$X509_USER_PROXY"; done >/dev/null 2>&1 &)
"""


class _File(NamedTuple):
    key: str  # In the Secret.
    source: Path
    folder: str
    name: str


def _files(batch: Batch[KubernetesOptions]) -> Iterator[_File]:
    yield _File(PROGRAM, batch.executable, "bin", batch.executable.name)
    for number, path in enumerate(batch.files):
        yield _File(f"file-{number}", path, "files", path.name)
    for key, path in batch.credential_files.items():
        yield _File(key, path, "credentials", key)


def secret(batch: Batch[KubernetesOptions], tags: Tags) -> Json:
    """It reads the files. Raises BackendError."""
    data, room = {}, _LARGEST_SECRET
    for file in _files(batch):
        try:
            if (content := batch.generated.get(file.source)) is None:
                with file.source.open("rb") as stream:
                    content = stream.read(room + 1)
        except OSError as error:
            raise BackendError(f"cannot read {file.source}: {error.strerror}") from None
        if (room := room - len(content)) < 0:
            raise BackendError(f"with {file.source}, the pilot's files exceed the 1 MB that a Secret holds")
        data[file.key] = base64.b64encode(content).decode()
    metadata = tags.metadata(secret_name(batch.id), batch)
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data}


def pod(batch: Batch[KubernetesOptions], tags: Tags, index: int = 0) -> Json:
    options, walltime = batch.options, batch.pilot.walltime if batch.pilot.request else None
    folders: dict[str, list[Json]] = {}
    for file in _files(batch):
        folders.setdefault(file.folder, []).append({"key": file.key, "path": file.name})
    # The files belong to root, so the pod's one user can read them only if everybody can.
    volumes: dict[str, Json] = {
        folder: {"secret": {"secretName": secret_name(batch.id), "items": items, "defaultMode": 0o555}}
        for folder, items in folders.items()
    }
    volumes["work"] = {"emptyDir": {}}
    variables = {"HOME": _WORK, "TMPDIR": _WORK} | ({"PILOT_FILES": f"{_ROOT}/files"} if batch.files else {})
    variables |= {CREDENTIAL_VARIABLES[key]: f"{_ROOT}/credentials/{key}" for key in batch.credential_files}
    container = {
        "name": CONTAINER,
        "image": options.image,
        "command": _command(batch, walltime),
        "workingDir": _WORK,
        "env": [
            {"name": "PILOT_JOB_ID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
            *({"name": name, "value": value} for name, value in variables.items()),
        ],
        "resources": {"requests": _resources(batch.pilot), "limits": _resources(batch.pilot)},
        "volumeMounts": [
            {"name": f"pilot-broker-{name}", "mountPath": f"{_ROOT}/{name}"} for name in volumes
        ],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    optional = {
        "activeDeadlineSeconds": walltime and math.ceil(walltime),
        "nodeSelector": options.node_selector,
        "tolerations": [each.model_dump(exclude_none=True) for each in options.tolerations],
        "priorityClassName": options.priority_class,
        "schedulingGates": batch.held and [{"name": HOLD}],
    }
    spec = {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "shareProcessNamespace": True,  # As process 1, a pilot would ignore SIGTERM and have to reap orphans.
        "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}, **_user(options)},
        "containers": [container],
        "volumes": [{"name": f"pilot-broker-{name}", **source} for name, source in volumes.items()],
        **{key: value for key, value in optional.items() if value},
    }
    metadata = tags.metadata(pod_name(batch.id, index), batch)
    own = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
    whole: Json = _merged(own, options.template.model_dump())
    return whole


def _command(batch: Batch[KubernetesOptions], walltime: float | None) -> list[str]:
    script = "exec 2>&1\n"  # The log has both streams, and keeps their order only if they are one.
    script += _TELL_DEADLINE.format(math.ceil(walltime)) if walltime else ""
    script += _OWN_PROXY if "proxy_file" in batch.credential_files else ""
    program = f"{_ROOT}/bin/{batch.executable.name}"
    words = ["/bin/sh", "-c", script + 'exec "$@"', "pilot", program, *batch.pilot.arguments]
    return [word.replace("$", "$$") for word in words]  # The kubelet expands $(NAME).


def _resources(pilot: PilotSettings) -> dict[str, str]:
    amounts = {
        "cpu": str(pilot.cpus),
        "memory": pilot.memory and f"{megabytes(pilot.memory)}Mi",
        "ephemeral-storage": pilot.disk and f"{megabytes(pilot.disk)}Mi",
        "nvidia.com/gpu": pilot.gpus,
    }
    return {name: str(amount) for name, amount in amounts.items() if amount and pilot.request}


def _user(options: KubernetesOptions) -> Json:
    """A template that sets runAsNonRoot leaves the choice of a user to the image, or to the cluster."""
    given = options.template.spec.get("securityContext")
    if isinstance(given, dict) and "runAsNonRoot" in given:
        return {}
    return {"runAsNonRoot": True, "runAsUser": _NOBODY, "runAsGroup": _NOBODY}


def _merged(own: Any, added: Any) -> Any:
    """Tables merge by key, and lists grow. An item merges with the broker's of the same name."""
    if isinstance(own, dict) and isinstance(added, dict):
        return own | {key: _merged(own.get(key), value) for key, value in added.items()}
    if not (isinstance(own, list) and isinstance(added, list)):
        return added
    items, places = list(own), {_name(item): index for index, item in enumerate(own) if _name(item)}
    for item in added:
        if (index := places.get(_name(item))) is None:
            items.append(item)
        else:
            items[index] = _merged(items[index], item)
    return items


def _name(item: object) -> str:
    """One volume may be mounted at several paths."""
    return str(item.get("mountPath") or item.get("name", "")) if isinstance(item, dict) else ""
