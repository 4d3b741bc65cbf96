"""A pilot's cpus, memory, disk, wall time and GPUs, in the form that each grid type reads."""

from math import ceil

from broker.backends.htcondor.ads import HELD, OUT_OF_TIME
from broker.config.tables import PilotSettings
from broker.model.units import megabytes

Keys = dict[str, object]  # A value of None is not sent.

# HTCondor holds a job that passes its time; the pilot has ended, so it should leave the queue.
_LEAVE_ON_TIMEOUT = f"JobStatus == {HELD} && member(HoldReasonCode, {{{', '.join(map(str, OUT_OF_TIME))}}})"
# ARC reads ExclusiveExecution only where the other two stand beside it.
_ARC_WHOLE_NODE = (
    "<SlotRequirement><NumberOfSlots>1</NumberOfSlots><SlotsPerHost>1</SlotsPerHost>"
    "<ExclusiveExecution>true</ExclusiveExecution></SlotRequirement>"
)


def shape_keys(pilot: PilotSettings, grid_type: str | None) -> dict[str, str]:
    write = {None: _vanilla, "condor": _condor, "arc": _arc, "batch": _batch}.get(grid_type)
    if write is None or not pilot.request:
        return {}
    if pilot.whole_node:  # The sizes are then only estimates.
        pilot = pilot.model_copy(update={"cpus": None, "memory": None, "disk": None})
    return {key: str(value) for key, value in write(pilot).items() if value is not None}


def _megabytes(size: int | None) -> int | None:
    return size and megabytes(size)


def _seconds(pilot: PilotSettings, unit: int = 1) -> int | None:
    """The wall time in units of so many seconds, rounded up."""
    return ceil(pilot.walltime / unit) if pilot.walltime else None


def _requests(pilot: PilotSettings) -> Keys:
    return {
        "request_cpus": pilot.cpus,
        "request_memory": _megabytes(pilot.memory),
        "request_disk": pilot.disk and megabytes(pilot.disk) * 1024,
        "request_gpus": pilot.gpus or None,
    }


def _time_limit(pilot: PilotSettings, *keys: str) -> Keys:
    """Two keys are needed: the limit on execution misses a job that starts within a second of its shadow."""
    return {**dict.fromkeys(keys, _seconds(pilot)), "periodic_remove": pilot.walltime and _LEAVE_ON_TIMEOUT}


def _vanilla(pilot: PilotSettings) -> Keys:
    keys = _requests(pilot) | _time_limit(pilot, "allowed_execute_duration", "allowed_job_duration")
    if pilot.whole_node:
        keys |= {"request_cpus": "TARGET.TotalCpus", "request_memory": "TARGET.Memory"}
    return keys


def _condor(pilot: PilotSettings) -> Keys:
    """A plain schedd reads the requests; an HTCondor-CE replaces them by the attributes."""
    return {
        **_requests(pilot),
        **_time_limit(pilot, "MY.remote_AllowedExecuteDuration", "MY.remote_AllowedJobDuration"),
        "MY.xcount": pilot.cpus,
        "MY.maxMemory": _megabytes(pilot.memory),
        "MY.maxWallTime": _seconds(pilot, 60),
        "MY.WantWholeNode": "true" if pilot.whole_node else None,
    }


def _arc(pilot: PilotSettings) -> Keys:
    """HTCondor passes no disk and no GPUs to ARC. Those two requests are only for `condor_q` to show."""
    resources = _ARC_WHOLE_NODE if pilot.whole_node else ""
    if pilot.walltime:
        resources += f"<WallTime>{_seconds(pilot)}</WallTime>"
    return _requests(pilot) | {
        "request_memory": pilot.memory and ceil(megabytes(pilot.memory) / pilot.cpus),  # ARC counts per core.
        "arc_resources": resources or None,
    }


def _batch(pilot: PilotSettings) -> Keys:
    minutes = _seconds(pilot, 60)
    return {
        "MY.NodeNumber": pilot.cpus,  # Despite its name, the number of tasks.
        "MY.SMPGranularity": pilot.cpus,
        "MY.WholeNodes": "true" if pilot.whole_node else None,
        "MY.HostNumber": 1 if pilot.whole_node else None,
        "MY.GPUNumber": pilot.gpus or None,
        "request_memory": _megabytes(pilot.memory),
        "batch_runtime": minutes and minutes * 60,  # It is rounded down to minutes, and 0 means no limit.
    }
