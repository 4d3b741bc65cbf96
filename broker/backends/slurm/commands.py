"""Slurm's commands, without the environment variables that would change what they do or print."""

from broker.backends import Command
from broker.backends.slurm.sbatch import WITHOUT_RETRIES

# Each is named, since `env -u` on a login node takes no pattern.
_READ_BY = {
    "sbatch": """ACCOUNT ACCTG_FREQ ARRAY_INX BATCH BURST_BUFFER CLUSTERS CLUSTER_CONSTRAINT CONSTRAINT
        CONTAINER CONTAINER_ID CORE_SPEC CPUS_PER_GPU CPU_FREQ_REQ DEBUG DELAY_BOOT DISTRIBUTION ERROR
        EXCLUSIVE EXPORT GET_USER_ENV GPUS GPUS_PER_NODE GPUS_PER_SOCKET GPUS_PER_TASK GPU_BIND GPU_FREQ GRES
        GRES_FLAGS HINT IGNORE_PBS INPUT JOB_NAME MEM_BIND MEM_PER_CPU MEM_PER_GPU MEM_PER_NODE NETWORK
        NO_KILL NO_REQUEUE OPEN_MODE OUTPUT OVERCOMMIT PARTITION POWER PROFILE QOS REQUEUE REQ_SWITCH
        RESERVATION SEGMENT_SIZE SIGNAL SPREAD_JOB THREADS_PER_CORE THREAD_SPEC TIMELIMIT TRES_BIND
        TRES_PER_TASK USE_MIN_NODES WAIT WAIT4SWITCH WAIT_ALL_NODES WCKEY""",
    "squeue": """ACCOUNT ARRAY FEDERATION FORMAT FORMAT2 LICENSES NAMES PARTITION PRIORITY QOS SIB SIBLING
        SORT STATES USERS""",
    "scancel": "ACCOUNT BATCH CRON CTLD FULL HURRY INTERACTIVE NAME PARTITION QOS STATE USER WCKEY",
    "sacct": "FEDERATION FORMAT",
    "scontrol": "FEDERATION SIBLING",
}
# Whole ranges of tasks, and epoch seconds. Without TZ, printing times doubles how long squeue takes.
_WHOLE_ANSWERS = {"SLURM_BITSTR_LEN": "0", "SLURM_TIME_FORMAT": "%s", "TZ": "UTC0"}


def command(cluster: str | None, name: str, *arguments: str) -> Command:
    """A `cluster` of None is the one that the login node belongs to."""
    words = [name, *([f"--clusters={cluster}"] if cluster else []), *arguments]
    unset = ["SLURM_CLUSTERS", *(f"{name.upper()}_{option}" for option in _READ_BY[name].split())]
    variables = _WHOLE_ANSWERS if name in ("squeue", "sacct") else {}
    return Command(words, variables, unset, WITHOUT_RETRIES if name == "sbatch" else ())
