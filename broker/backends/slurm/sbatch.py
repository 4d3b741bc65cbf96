"""The arguments of `sbatch`, its answers, and the time limits that they must meet."""

import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from math import inf
from typing import Annotated, Self

from pydantic import Field

from broker.backends import Batch, Items, templates
from broker.config.fields import ClientOptions
from broker.model.units import parse_slurm_duration

_Word = Annotated[str, Field(pattern=r"^[^\s\x00]+$")]

JOB_ID = re.compile(r"^(?:Submitted batch job )?(\d+)(?:;\S+| on cluster \S+)?\s*$", re.MULTILINE)
# The errors of Slurm's message layer (slurm_errno.c), and the kernel's errors for a socket, which that layer
# passes on. After "(connect failure)" nothing was sent.
COMMUNICATION_ERROR = re.compile(
    r"Socket timed out|Zero Bytes were|(send|receive|shutdown) failure|Unexpected (message|missing socket)"
    r"|Incompatible versions|Protocol authentication error|Insane message length|Header lengths are longer"
    r"|Unable to process (incoming|outgoing)|(Read|Write) would block|delayed socket error"
    r"|closing all communications|Connection (reset|timed out|rejected|forced closed)|connection abort"
    r"|Broken pipe|Transport endpoint|Network (is|dropped)|No route to host|Host is down"
    r"|Cannot allocate memory|submission failed: No error"
    # A reply that cannot be read may end as "Unspecified error", after a line from one of these functions.
    r"|unpack_header|slurm_unpack_received_msg|slurm_receive_msg"
)

# At a full cluster sbatch retries each second for two minutes, and no option prevents that. The watcher kills
# sbatch in its first sleep. It runs beside sbatch, since ending ssh would not end a remote command. `cat`
# lets a site's wrapper finish, in case the wrapper printed the message only after sbatch had ended.
_STOPPED = "the cluster is full (MaxJobCount) or busy, so sbatch was stopped"
_WATCHER = (
    'sed -uE "/(sleeping and|temporarily disabled,) retrying/q42"; if [ $? = 42 ]; then'
    f' timeout --foreground 0.1 cat || {{ echo "{_STOPPED}"; kill 0; }}; fi'
)
WITHOUT_RETRIES = ("bash", "--norc", "-c", f'exec "$0" "$@" 2> >({{ {_WATCHER}; }} >&2)')
# A bad option ends sbatch with 255, which is also the status of ssh.
REFUSAL = re.compile(rf'{re.escape(_STOPPED)}|Try "sbatch --help"|sbatch: error: [Ii]nvalid')

_LONGEST_NAME = 255  # Slurm silently cuts a longer job name.
_SHORT_FLAGS = "hHOQsvVW"  # These options take no value, so another letter may follow.
_FORBIDDEN = {
    ("job-name", "J"): "would overwrite the broker's tags",
    ("array", "a"): "would overwrite the number of pilots",
    ("clusters", "M"): "would put pilots where the broker does not look; set `cluster` in the back end",
    ("uid", ""): "would put pilots under an account that the broker does not list",
    ("wrap", ""): "would run in place of the pilot",
    ("quiet", "Q"): "would hide the job's id",
    ("wait", "W"): "would keep sbatch from answering",
    ("test-only", ""): "would submit nothing",
}


class SlurmOptions(ClientOptions):
    CLIENT_KEYS = ("account",)

    partition: _Word | None = None
    account: _Word | None = None
    arguments: Items[str] = ()

    def for_client(self) -> Self:
        if given(self.arguments, "account", "A") is None:
            return self
        last = f"--account={self.account}".replace("%", "%%")
        return self.model_copy(update={"arguments": (*self.arguments, last)})


def given(words: Sequence[str], name: str, letter: str = "") -> str | None:
    """The last value of this option, in any spelling that sbatch takes. None if the option is absent."""
    value = None
    for word, following in zip_longest(words, words[1:], fillvalue=""):
        if (long := re.match(r"--([\w-]+)=?(.*)", word)) and name.startswith(long[1]):
            value = long[2] or following
        elif letter and (short := re.match(f"-[{_SHORT_FLAGS}]*{letter}(.*)", word)):
            value = short[1] or following
    return value


def problems(batch: Batch[SlurmOptions], name: str) -> Iterator[str]:
    yield from templates.problems(batch.options.arguments, batch)
    for (option, letter), harm in _FORBIDDEN.items():
        if given(batch.options.arguments, option, letter) is not None:
            yield f"the argument --{option}{f' (-{letter})' if letter else ''} {harm}"
    if len(name) > _LONGEST_NAME:
        yield f"the names of broker, entry, sub-entry and client are too long by {len(name) - _LONGEST_NAME}"


def arguments(batch: Batch[SlurmOptions], name: str, log_folder: str) -> list[str]:
    """Of two values for one option, sbatch takes the later."""
    options, stem = batch.options, f"{log_folder}/{'%A_%a' if batch.count > 1 else '%j'}"
    generated = {
        "parsable": True,
        "job-name": name,
        "comment": name,  # In case the site rewrites the name.
        "array": batch.count > 1 and f"0-{batch.count - 1}",
        "output": f"{stem}.out",
        "error": f"{stem}.err",
        "no-requeue": True,  # Whether to replace a pilot is the broker's decision.
        "hold": batch.held,
        "partition": options.partition,
        "account": options.account,
        **(_shape(batch) if batch.pilot.request else {}),
    }
    return [
        *(f"--{key}" if value is True else f"--{key}={value}" for key, value in generated.items() if value),
        *templates.expand(options.arguments, batch),
    ]


def _shape(batch: Batch[SlurmOptions]) -> dict[str, object]:
    pilot, values = batch.pilot, templates.values(batch)
    shape: dict[str, object] = {"nodes": 1, "time": values["W"], "gres": pilot.gpus and f"gpu:{pilot.gpus}"}
    if pilot.whole_node:
        shape |= {"exclusive": True, "mem": "0"}
    else:
        shape |= {"ntasks": 1, "cpus-per-task": pilot.cpus, "mem": values["M"] and f"{values['M']}M"}
    # An operator's option on the right clashes with the generated one, and does not override it.
    clashes = {
        "mem": r"--mem-per-",
        "gres": r"--gpus|-G",
        "cpus-per-task": r"--cpus-per-gpu",
        "exclusive": r"--oversubscribe|-s$",
    }
    for key, pattern in clashes.items():
        if any(re.match(pattern, word) for word in batch.options.arguments):
            shape.pop(key, None)
    return shape


def max_times(answer: str) -> dict[str, float]:
    """Each partition's MaxTime in seconds, from `scontrol --oneliner show partition`."""
    found = re.findall(r"^PartitionName=(\S+) .*?\bMaxTime=(\S+)", answer, re.MULTILINE)
    return {name: _seconds(text) for name, text in found}


def partitions(arguments: Sequence[str], test_only_answer: str) -> Sequence[str]:
    """The partitions that may start a job. sbatch names one, but knows the site's default and routing."""
    asked = re.findall(r"[^,]+", given(arguments, "partition", "p") or "")
    chosen = re.findall(r" to start at .* in partition (\S+)", test_only_answer)
    return asked if set(chosen) <= set(asked) else chosen


def shortest_walltime(arguments: Sequence[str]) -> float:
    """The shortest time limit that the job accepts, in seconds. 0 if it takes the partition's default."""
    # `--time` would pass for an abbreviation of `--time-min`.
    others = [word for word in arguments if word.partition("=")[0] != "--time"]
    text = given(others, "time-min") or given(arguments, "time", "t")
    return _seconds(text) if text and _seconds(text) < inf else 0


def _seconds(text: str) -> float:
    duration = parse_slurm_duration(text)
    return duration.total_seconds() if duration else inf
