"""The slot that a pilot offers. The glidein advertises it, and the pool source matches jobs against it."""

import re

from broker.config.effective import Config
from broker.config.fields import Scalar
from broker.config.launches import MEMORY_PER_CPU
from broker.config.tables import PilotSettings
from broker.model.slots import Shape
from broker.model.units import megabytes

ANY_DISK = 2**50  # KB, for a pilot that states none: it offers what its node has.

NEVER = 2**31 - 1  # The time at which a pilot with no wall time retires.

FACTORY = "GLIDEIN_Factory"
ENTRY = "GLIDEIN_Entry_Name"
SUB_ENTRY = "GLIDEIN_Sub_Entry"
CLIENT = "GLIDEIN_Client"
BACKEND = "GLIDEIN_Backend"
JOB_ID = "GLIDEIN_Job_Id"
WORK = "GLIDEIN_Work"  # Its latest report, as `parse_work` reads it.

# A part of every glidein's START. A job's run time has several names; the first that is set counts.
_RUN_TIMES = ("MaxRuntime", "MaxWallTimeMins * 60", "AllowedExecuteDuration", "AllowedJobDuration")
RUN_TIME = "".join(f"isReal(TARGET.{each} * 1.0) ? TARGET.{each} : " for each in _RUN_TIMES) + "0"
FINISHES_IN_TIME = f"time() + ({RUN_TIME}) <= GLIDEIN_ToDie"

_DETECTED = re.compile(
    r"Machine|Name|Arch|Microarch|OpSys\w*|Utsname\w*|Kernel\w*|Condor(Version|Platform)|CPU(Family|ModelNumber)"
    r"|has_(avx|sse|ssse)\w*|Has(Container|Singularity|Docker|DockerURL|SIF|SandboxImage|Java|UserNamespaces)"
    r"|CpuCacheSize|Has(Sshd|VM|RotationalScratch)"
    r"|HasFileTransferPluginMethods|(Singularity|Docker|Java)Version|AvailableGPUs|GPUs_\w+",
    re.IGNORECASE,
)


def is_detected(attribute: str) -> bool:
    """Whether HTCondor finds it out on the node. A configured value is then only the broker's first guess."""
    return bool(_DETECTED.fullmatch(attribute))


def shape_of(pilot: PilotSettings) -> Shape:
    return Shape(
        pilot.cpus,
        megabytes(pilot.memory or MEMORY_PER_CPU * pilot.cpus),
        megabytes(pilot.disk) * 1024 if pilot.disk else ANY_DISK,
        pilot.gpus,
    )


def lifetime(walltime: float) -> tuple[int, int]:
    """Seconds from a pilot's start until it takes no more jobs, and until it evicts those that remain."""
    return int(walltime * 0.8), int(walltime - min(walltime / 10, 300))


def attributes_of(config: Config, entry: str, client: str) -> dict[str, Scalar]:
    """What every slot of a client at an entry advertises. Names ignore case, and a later one wins."""
    return {
        "IS_GLIDEIN": True,
        "GLIDEIN_Site": entry,
        **config.entries[entry].attributes,
        FACTORY: config.broker.name,
        ENTRY: entry,
        CLIENT: client,
    }
