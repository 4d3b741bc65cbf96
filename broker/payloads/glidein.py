"""`pilot.glidein`: the broker's own glidein script, with the settings of one entry written into it."""

import hashlib
import math
import re
import shlex
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from importlib import resources
from itertools import starmap

from broker.backends.protocol import Batch
from broker.config.effective import Config
from broker.config.fields import Scalar, Table
from broker.config.tables import Glidein, PilotSettings
from broker.demand.pool import slot
from broker.model.pilots import Place
from broker.model.requests import Request
from broker.payloads.protocol import Payload

_HEAD = """#!/bin/bash
# A glidein: joins an HTCondor pool, and offers this batch job's resources as one partitionable slot.
# Its exit status and its last line on standard error say why it ended.

"""
# The files in script/. Only the last does more than define things.
_PARTS = (
    "base",
    "node",
    "token",
    "lifetime",
    "htcondor",
    "daemons",
    "work",
    "orders",
    "payloads",
    "hook",
    "black_hole",
    "wrapper",
    "main",
)


class GlideinPayload(Payload):
    def build(self, batch: Batch[Table], config: Config, request: Request | None) -> Batch[Table]:
        pilot, glidein = batch.pilot, batch.pilot.glidein
        assert glidein
        if not (pilot.request or pilot.memory or pilot.whole_node):
            raise ValueError(
                "with request = false, the glidein cannot know how much memory to offer: "
                "set pilot.memory to what the site gives it"
            )
        settings = _settings(config, batch.place, pilot, glidein)
        script = f"{_HEAD}{settings}\n{_body()}".encode()
        path = config.broker.state_dir / "glideins" / f"glidein-{hashlib.sha256(script).hexdigest()[:16]}.sh"
        return replace(
            batch,
            executable=path,
            pilot=pilot.model_copy(update={"arguments": ()}),
            files=(glidein.token_file, *glidein.validate_scripts),
            generated={path: script},
        )


@cache
def _body() -> str:
    folder = resources.files("broker.payloads") / "script"
    return "\n".join((folder / f"{part}.sh").read_text(encoding="utf-8") for part in _PARTS)


def _settings(config: Config, place: Place, pilot: PilotSettings, glidein: Glidein) -> str:
    shape = slot.shape_of(pilot)
    attributes = slot.attributes_of(config, place.entry, place.client)
    # A configured value for what HTCondor detects is only the broker's guess.
    attributes = {name: value for name, value in attributes.items() if not slot.is_detected(name)}
    attributes |= {slot.SUB_ENTRY: place.sub_entry, slot.BACKEND: place.backend}
    startd_attrs = f"STARTD_ATTRS = {' '.join(attributes)}"
    values = {
        "collector": glidein.collector,
        "token": glidein.token_file.name,
        "tarball": glidein.tarball or "",
        "sha256": (glidein.tarball_sha256 or "").lower(),
        "idle_timeout": max(math.ceil(glidein.idle_timeout), 10),
        "interval": math.ceil(config.broker.interval),
        "walltime": int(pilot.walltime) if pilot.walltime else "",
        "order_for": f"{config.broker.name}/{place.backend}",
        "finishes_in_time": slot.FINISHES_IN_TIME,
        # With a whole node, HTCondor detects the resources.
        "cpus": "" if pilot.whole_node else shape.cpus,
        "memory": "" if pilot.whole_node else shape.memory,
        "disk": "" if pilot.whole_node or not pilot.disk else shape.disk,
        "gpus": "100%" if pilot.whole_node and shape.gpus else shape.gpus or "",
        "attributes": _lines([*starmap(_attribute, attributes.items()), startd_attrs]),
        "settings": _lines(f"{name} = {_plain(value)}" for name, value in glidein.settings.items()),
    }
    words = {name: shlex.quote(str(value)) for name, value in values.items()}
    words["setup"] = f"({shlex.join(glidein.setup)})"
    words["validate"] = f"({shlex.join(path.name for path in glidein.validate_scripts)})"
    return _lines(f"readonly glidein_{name}={word}" for name, word in words.items())


def _lines(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def _plain(value: Scalar) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _attribute(name: str, value: Scalar) -> str:
    """A line of HTCondor's configuration that advertises the value as it is."""
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError(f"a slot cannot advertise the attribute {name!r}: use letters, digits and _")
    if not isinstance(value, str):
        return f"{name} = {_plain(value)}"
    if re.search(r'[\x00-\x1f]|\\("|$)', value):
        problem = "it has a control character, or a backslash at its end or before a quote"
        raise ValueError(f"a slot cannot advertise the attribute {name}: {problem}")
    # Ending a literal after each dollar sign keeps the configuration from seeing a macro.
    literals = ['"' + part.replace('"', '\\"') + '"' for part in re.split(r"(?<=\$)", value)]
    return f"{name} = {literals[0]}" if len(literals) == 1 else f"{name} = strcat({', '.join(literals)})"
