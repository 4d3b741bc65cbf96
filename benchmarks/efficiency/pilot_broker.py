"""The broker with a pool source, on its defaults at the benchmark's speed."""

import json
import socket
import sys
from pathlib import Path
from typing import get_args

from pydantic import BaseModel

from benchmarks.efficiency.site import GRID, MEMORY_PER_CORE, PILOT_CORES, PILOT_MINUTES, PILOTS, SCALE
from broker.backends.slurm import SlurmBackend
from broker.config.fields import Duration, DurationOrNever
from broker.config.tables import BrokerSettings, Glidein, Upkeep
from broker.demand.pool.source import PoolSettings

_READS_DURATION = [get_args(each)[1] for each in (Duration, DurationOrNever)]


def _is_duration(*annotations):
    return any(each in _READS_DURATION or _is_duration(*get_args(each)) for each in annotations)


def scaled_defaults(table):
    """Each default duration of a settings class. A `timeout` stays, since commands run no faster here."""
    found = {}
    for name, field in table.model_fields.items():
        if isinstance(field.default, BaseModel):
            found[name] = scaled_defaults(type(field.default))
        elif field.default and name != "timeout" and _is_duration(field.annotation, *field.metadata):
            found[field.alias or name] = f"{field.default / SCALE:f}s"
    return found


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value)


def write_config(site, port=0, **condor_settings):
    glidein = {
        "collector": site.collector,
        "token_file": str(site.token),
        "setup": [f"export TMPDIR={site.folder}"],
        "settings": {
            "NETWORK_INTERFACE": "127.0.0.1",
            "BIND_ALL_INTERFACES": False,
            "ENABLE_IPV6": False,
            # Probing the plug-ins costs each pilot a second of CPU, and here all nodes share one machine.
            "ENABLE_URL_TRANSFERS": False,
            **condor_settings,
        },
    }
    pilot = {
        "cpus": PILOT_CORES,
        "memory": f"{PILOT_CORES * MEMORY_PER_CORE}MB",
        "walltime": f"{PILOT_MINUTES}m",
        "glidein": glidein | scaled_defaults(Glidein),
    }
    entry = {"backend": "site", "limits": {"max_idle": PILOTS, "max_total": PILOTS}, "pilot": pilot}
    source = {"type": "pool", "client": "users", "collector": site.collector}
    config = {
        "broker": {"name": "efficiency", "state_dir": "state"} | scaled_defaults(BrokerSettings),
        "api": {"listen": f"127.0.0.1:{port}"},
        "backends": {"site": {"type": "slurm"} | scaled_defaults(SlurmBackend.Settings)},
        "entries": {"site": entry | scaled_defaults(Upkeep)},
        "demand": [source | scaled_defaults(PoolSettings)],
    }
    return site.write("broker.toml", "".join(f"{key} = {_toml(each)}\n" for key, each in config.items()))


class PilotBroker:
    name = "broker"
    ready = "started"  # In its log, once it has started.

    def command(self, site):
        with socket.create_server(("127.0.0.1", 0)) as free:
            config = write_config(site, free.getsockname()[1])
        program = Path(sys.executable).with_name("pilot-broker")
        return [GRID, "as-pilot", "env", f"PATH={site.path}", program, "run", "--config", config]
