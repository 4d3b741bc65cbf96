"""A pilot's cores, GPUs, memory and wall time, from its entry's attrs and submit_attrs.

The shape is for accounting and matching: `request = false` keeps it out of the submission. An `rsl` says
nothing about it, since the factory submits none to a Condor or ARC site.
"""

import re
from collections.abc import Mapping

from broker.glideinwms.importer.notes import Notes


def exact_duration(seconds: int) -> str:
    parts = {"d": seconds // 86400, "h": seconds // 3600 % 24, "m": seconds // 60 % 60, "s": seconds % 60}
    return "".join(f"{count}{unit}" for unit, count in parts.items() if count)


def shape_of(
    attrs: Mapping[str, object], submit: Mapping[str, object], grid_type: str, entry: str, notes: Notes
) -> dict[str, object]:
    """Keys of `pilot`."""
    # HTCondor takes request_cpus, RequestCpus and +RequestCpus for the same.
    asked = {re.sub(r"^(\+|my\.)|_", "", key.lower()): _word(value) for key, value in submit.items()}
    offered, estimated = (_number(attrs.get(key)) for key in ("GLIDEIN_CPUS", "GLIDEIN_ESTIMATED_CPUS"))
    whole_node = asked.get("wantwholenode") == "true" or _word(attrs.get("GLIDEIN_CPUS")) in ("node", "-1")
    requested = 0 if whole_node else _number(asked.get("xcount")) or _number(asked.get("requestcpus"))
    cpus = offered or requested or estimated or (0 if whole_node else 1)
    if not cpus:
        notes.add("A whole node has no GLIDEIN_ESTIMATED_CPUS: for max_cores, set its pilot.cpus", entry)
    if offered and requested and offered != requested:
        notes.add("GLIDEIN_CPUS differs from the cores that are asked for; pilot.cpus is the former", entry)

    in_slots, gpus = _gpus_in(_word(attrs.get("GLIDEIN_Resource_Slots"))), _number(asked.get("requestgpus"))
    if in_slots and gpus and in_slots != gpus:
        notes.add("GLIDEIN_Resource_Slots differs from the GPUs asked for; pilot.gpus is the latter", entry)

    memory = _number(attrs.get("GLIDEIN_MaxMemMBs"))
    if not memory and not whole_node:
        times = cpus if grid_type == "arc" else 1  # ARC counts memory per core.
        memory = _number(asked.get("maxmemory")) or _number(asked.get("requestmemory")) * times
    shape = {
        "cpus": cpus,
        "gpus": gpus or in_slots,
        "memory": memory and f"{memory}MB",
        # Not from +maxWallTime: a pilot is removed by this, and in the factory only by the attr.
        "walltime": exact_duration(_number(attrs.get("GLIDEIN_Max_Walltime"))),
        "whole_node": whole_node,
    }
    return {"request": False} | {key: value for key, value in shape.items() if value}


def _gpus_in(resource_slots: str) -> int:
    """As in `ioslot,2;GPUs,3,type=main`. GPUs that are left to be discovered count as one."""
    for resource in resource_slots.replace(" ", "").split(";"):
        given = {}
        for position, word in zip(
            ("name", "number", "memory", "type", "disk"), resource.split(","), strict=False
        ):
            key, _, value = word.rpartition("=")
            given[key or position] = value
        if given.get("name") == "gpus":
            return 0 if given.get("number") == "0" else _number(given.get("number")) or 1
    return 0


def _word(value: object) -> str:
    return str(value).strip().strip('"').lower()


def _number(value: object) -> int:
    """0 for a keyword, an expression or no value."""
    return int(word) if re.fullmatch("[0-9]{1,8}", word := _word(value)) else 0
