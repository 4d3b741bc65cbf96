"""COBalD/TARDIS, with the broker's glidein as its drone."""

import json
from pathlib import Path
from typing import NamedTuple

from benchmarks.efficiency.pilot_broker import write_config
from benchmarks.efficiency.site import GRID, MEMORY_PER_CORE, PILOT_CORES, PILOT_MINUTES, PILOTS, SCALE
from broker import parts


class Variant(NamedTuple):
    """In production's time. The defaults are those of TARDIS and of the examples in its manual."""

    low_utilisation: float = 0.9
    high_allocation: float = 0.9
    rate: float = 1  # Cores a second.
    surplus: int = PILOTS * PILOT_CORES  # Cores that it may ask for beyond those that it has.
    heartbeat: int = 60
    max_age: int = 60


_QUICK = {"heartbeat": 10, "max_age": 30}
VARIANTS = {
    "manual": Variant(),
    "half-fast": Variant(0.5, 0.5, 1, surplus=8, **_QUICK),
    "half-medium": Variant(0.5, 0.5, 3 / 30, **_QUICK),
    "half-slow": Variant(0.5, 0.5, 1 / 30, **_QUICK),
    "band-fast": Variant(0.5, 0.8, 1, surplus=8, **_QUICK),
    "band-medium": Variant(0.5, 0.8, 3 / 30, **_QUICK),
    "band-slow": Variant(0.5, 0.8, 1 / 30, **_QUICK),
    "high-medium": Variant(0.7, 0.9, 3 / 30, **_QUICK),
    "strict-slow": Variant(0.9, 0.9, 1 / 30, **_QUICK),
}
BEST = "strict-slow"  # The most efficient. "high-medium" starts jobs sooner.


def _write_drone(site):
    additions = {
        "TardisDroneUuid": '"$ENV(TardisDroneUuid)"',
        "STARTD_ATTRS": "$(STARTD_ATTRS) TardisDroneUuid",
        "MAXJOBRETIREMENTTIME": PILOT_MINUTES * 60,  # Else its `condor_drain -graceful` evicts running jobs.
    }
    config = parts.load_config(write_config(site, **additions))
    [(place, _)] = parts.sample_places(config)
    batch = parts.make_batch(config, place._replace(client="users"), 1, parts.SAMPLE_BATCH_ID)
    for path, content in batch.generated.items():
        site.write(path.name, content, 0o755)
    variables = f"PILOT_JOB_ID=$SLURM_JOB_ID PILOT_FILES={site.folder}"
    return site.write("drone.sh", f"#!/bin/sh\n{variables} exec {site.folder / batch.executable.name}\n")


class Tardis:
    ready = "Starting daemon services"

    def __init__(self, cobald, variant):
        self.name, self.cobald, self.variant = f"tardis-{variant}", cobald, VARIANTS[variant]

    def command(self, site):
        """It runs as root, the pool's administrator, who may drain. The testbed's sbatch becomes `pilot`."""
        for tool in ("condor_status", "condor_drain"):
            site.write(f"bin/{tool}", f'#!/bin/sh\nexec {GRID} exec {tool} "$@"\n', 0o755)
        site.write("tardis.json", json.dumps(self._settings(_write_drone(site)), indent=2))
        pipeline = Path(__file__).with_name("tardis_pipeline.py")
        return ["env", f"PATH={site.path}", self.cobald, "--log-level=INFO", pipeline]

    def _settings(self, drone):
        variant = self.variant
        ratios = {
            "cpu_ratio": "Real(TotalSlotCpus-Cpus)/TotalSlotCpus",
            "memory_ratio": "Real(TotalSlotMemory-Memory)/TotalSlotMemory",
        }
        site = {
            "name": "Site",
            "adapter": "Slurm",
            "quota": PILOTS * PILOT_CORES,
            "drone_heartbeat_interval": variant.heartbeat // SCALE,
        }
        job = {"Walltime": PILOT_MINUTES, "Partition": "a", "StartupCommand": str(drone)}
        shape = {"Cores": PILOT_CORES, "Memory": PILOT_CORES * MEMORY_PER_CORE / 1024, "Disk": 1}
        return {
            "controller": {
                "low_utilisation": variant.low_utilisation,
                "high_allocation": variant.high_allocation,
                "rate": variant.rate * SCALE,
                "interval": 1 / SCALE,
            },
            "limits": {"minimum": 1, "maximum": site["quota"], "surplus": variant.surplus},
            "scale": SCALE,
            "tardis": {
                "BatchSystem": {
                    "adapter": "HTCondor",
                    "max_age": variant.max_age / 60 / SCALE,
                    "ratios": ratios,
                },
                "Sites": [site],
                "Site": {
                    # The heartbeat is in whole seconds. The wait for a bulk of queries makes up the rest.
                    "bulk_delay": max(variant.heartbeat % SCALE, 1) / SCALE,
                    "MachineTypes": ["glidein"],
                    "MachineTypeConfiguration": {"glidein": job},
                    "MachineMetaData": {"glidein": shape},
                },
            },
        }
