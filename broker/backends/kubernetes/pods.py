"""Reads a pod's state, and how it ended."""

from datetime import datetime
from typing import NamedTuple

from broker.backends import Ending, Outcome, Seen, State
from broker.backends.kubernetes.api import Json
from broker.backends.kubernetes.manifests import HOLD
from broker.backends.kubernetes.settings import CONTAINER
from broker.backends.kubernetes.tags import Tags

_ON_ITS_WAY = (None, "ContainerCreating", "PodInitializing")  # Any other reason to wait is a fault.


class Pod(NamedTuple):
    seen: Seen
    uid: str
    version: str
    finished: bool  # The pilot runs no more, though the pod may stay.
    deleted: bool  # Its deletion has begun.
    ending: Ending | None  # Set if either of those is.

    @property
    def name(self) -> str:
        return self.seen.job_id


def read_pod(pod: Json, tags: Tags, *, gone: bool = False) -> Pod | None:
    """None for a pod that is not this broker's."""
    metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status", {})
    if (own := tags.read(metadata)) is None:
        return None
    states = {each["name"]: each.get("state", {}) for each in status.get("containerStatuses", ())}
    container, node = states.get(CONTAINER, {}), spec.get("nodeName", "")
    # A sidecar that the site adds may keep the pod running. Otherwise the cause comes only with the phase.
    finished = status.get("phase") in ("Succeeded", "Failed") or (
        "terminated" in container and len(states) > 1
    )
    deleted = gone or "deletionTimestamp" in metadata
    started = _time((container.get("running") or container.get("terminated") or {}).get("startedAt"))
    if deleted or finished or "terminated" in container:
        state, native, reason = State.LEAVING, "Terminating", ""
    else:
        state, native, reason = _live_state(spec, status, container)
    seen = Seen(
        metadata["name"],
        *own,
        state,
        native,
        _time(metadata.get("creationTimestamp")),
        started,
        reason,
        at_site=bool(node) and state is State.IDLE,  # Its node may have started it by now.
        node=node,
    )
    ending = _ending(status, container.get("terminated", {}), seen, deleted) if finished or deleted else None
    return Pod(seen, metadata["uid"], metadata["resourceVersion"], finished, deleted, ending)


def _live_state(spec: Json, status: Json, container: Json) -> tuple[State, str, str]:
    """With Kubernetes' own word, and the reason."""
    phase = status.get("phase", "Pending")
    if "running" in container:
        return State.RUNNING, "Running", ""
    if any(gate["name"] == HOLD for gate in spec.get("schedulingGates", ())):
        return State.HELD, "SchedulingGated", "submitted on hold"
    for each in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        waiting = each.get("state", {}).get("waiting", {})
        if waiting.get("reason") not in _ON_ITS_WAY:
            return State.HELD, waiting["reason"], _explained(waiting)
    if phase != "Pending":
        return State.RUNNING if phase == "Running" else State.UNKNOWN, phase, ""
    if spec.get("nodeName"):
        return State.IDLE, "ContainerCreating", "its node is starting it"
    return State.IDLE, phase, _explained(_condition(status, "PodScheduled", "False"))


def _ending(status: Json, terminated: Json, seen: Seen, deleted: bool) -> Ending:
    # The kubelet makes up a status for a container that it has lost, or has never made.
    exit_code = None if terminated.get("reason") == "ContainerStatusUnknown" else terminated.get("exitCode")
    disruption, message = _condition(status, "DisruptionTarget", "True"), _explained(status)
    if disruption:
        outcome, message = Outcome.PREEMPTED, message or _explained(disruption)
    elif status.get("reason") == "DeadlineExceeded" and seen.started:
        outcome = Outcome.TIMED_OUT
    elif status.get("reason") == "DeadlineExceeded":
        outcome, message = Outcome.FAILED, "its wall time passed before its container could start"
    elif status.get("reason"):  # Its node turned it away, or it used more disk than it asked for.
        outcome = Outcome.FAILED
    elif terminated.get("reason") == "OOMKilled" and exit_code:
        outcome, message = Outcome.OUT_OF_MEMORY, "OOMKilled"
    elif deleted:
        outcome, message = Outcome.REMOVED, "its pod was deleted"
    elif exit_code == 0 or status.get("phase") == "Succeeded":
        outcome = Outcome.COMPLETED
    else:
        outcome, message = Outcome.FAILED, _failure(status, terminated)
    return Ending(outcome, seen.started, _time(terminated.get("finishedAt")), exit_code, message, seen.node)


def _failure(status: Json, terminated: Json) -> str:
    for each in status.get("initContainerStatuses", ()) if not terminated else ():
        if code := each.get("state", {}).get("terminated", {}).get("exitCode"):
            return f"the init container {each['name']} failed with status {code}"
    return str(terminated.get("message", "")).strip().rpartition("\n")[2]  # The end of its log.


def _condition(status: Json, kind: str, value: str) -> Json:
    return next((c for c in status.get("conditions", ()) if (c["type"], c["status"]) == (kind, value)), {})


def _explained(part: Json) -> str:
    return ": ".join(filter(None, (part.get("reason"), part.get("message"))))


def _time(text: str | None) -> float | None:
    """A container that could not be started has the start of the epoch."""
    return (datetime.fromisoformat(text).timestamp() or None) if text else None
