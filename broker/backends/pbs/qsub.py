"""The arguments of `qsub`, and the patterns of its answers."""

import re
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from math import ceil
from typing import Annotated

from pydantic import Field

from broker.backends import Batch, ClientOptions, Items, templates
from broker.backends.pbs.qstat import amount

# qsub's exit status is PBS's error number modulo 256. These errors fall where ssh's and signals' do.
REFUSAL = re.compile(
    r"^qsub: .*(cannot connect to server|Unknown (queue|resource)|Queue is not enabled|No default queue"
    r"|violates queue|Maximum number of jobs|Illegal attribute|Cannot set attribute|Undefined attribute"
    r"|Unauthorized Request|Access (to queue is denied|from host not allowed)|Bad [UG]ID|Invalid Account"
    r"|Invalid credential|rejected by all possible destinations)",
    re.MULTILINE,
)
# The errors of PBS's wire format, and the bare numbers that qsub prints when no reply came.
COMMUNICATION_ERROR = re.compile(
    r"Error \(-?\d+\) submitting|End of File|Premature end|Protocol (error|failure)|Communication failure"
    r"|Bad DIS|Non-digit found|System error|internal error|timed out|Connection reset|Broken pipe"
    r"|Failed to save",
    re.IGNORECASE,
)

_LONGEST_NAME = 230
_NOWHERE = "localhost:/dev/null"  # With no host, the node tries for minutes to scp to the submitting one.
_OTHER_OPTIONS = ("-p", "-v", "-m", "-M", "-W")  # The rest would change what the broker relies on.

_Word = Annotated[str, Field(pattern=r"^[^\x00-\x20-][^\x00-\x20]*$")]
_Resources = dict[Annotated[str, Field(pattern=r"^[A-Za-z][\w-]*$")], str | int | bool]


class PbsOptions(ClientOptions):
    CLIENT_KEYS = ("account", "project")

    queue: _Word | None = None
    account: _Word | None = None
    project: _Word | None = None
    chunk: _Resources = Field(default_factory=dict)
    resources: _Resources = Field(default_factory=dict)
    arguments: Items[str] = ()

    @property
    def shrinks_to_fit(self) -> bool:
        return "min_walltime" in self.resources


def _shape(batch: Batch[PbsOptions]) -> tuple[dict[str, str], dict[str, str]]:
    """What the pilot's settings ask for: in its one chunk, and for the job as a whole."""
    pilot, chunk, job = batch.pilot, {}, {}
    if pilot.request:
        megabytes = templates.values(batch)["M"]
        cpus = 0 if pilot.cores_unknown else pilot.cpus
        wanted = {"ncpus": cpus, "mem": megabytes and f"{megabytes}mb", "ngpus": pilot.gpus}
        chunk = {key: str(value) for key, value in wanted.items() if value}
        if pilot.walltime:
            minutes, seconds = divmod(ceil(pilot.walltime), 60)
            key = "max_walltime" if batch.options.shrinks_to_fit else "walltime"
            job[key] = f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
    return chunk, job


def requested(batch: Batch[PbsOptions]) -> tuple[dict[str, str], dict[str, str]]:
    """As `_shape`, with what the options add."""

    def expanded(table: Mapping[str, object]) -> dict[str, str]:
        return dict(zip(table, templates.expand([*map(str, table.values())], batch), strict=True))

    chunk, job = _shape(batch)
    if batch.pilot.request and batch.pilot.whole_node:
        job["place"] = "exclhost"
    return chunk | expanded(batch.options.chunk), job | expanded(batch.options.resources)


def arguments(batch: Batch[PbsOptions], name: str) -> list[str]:
    options, (chunk, job) = batch.options, requested(batch)
    if chunk or batch.pilot.request:
        job = {"select": ":".join(["1", *(f"{key}={value}" for key, value in chunk.items())])} | job
    named = {"-q": options.queue, "-A": options.account, "-P": options.project}
    return [
        *("-f", "-N", name),  # Without -f, qsub leaves a process behind that makes later submissions.
        # Whether to replace a pilot is the broker's decision, but PBS takes only arrays that it may rerun.
        *(["-J", f"1-{batch.count}", "-r", "y"] if batch.count > 1 else ["-r", "n"]),
        *("-o", _NOWHERE, "-e", _NOWHERE, "-m", "n"),
        *(["-h"] if batch.held else []),
        *(word for option, value in named.items() if value for word in (option, value)),
        *(word for key, value in job.items() for word in ("-l", f"{key}={value}")),
        *templates.expand(options.arguments, batch),
    ]


def problems(batch: Batch[PbsOptions], name: str) -> Iterator[str]:
    options = batch.options
    if len(name) > _LONGEST_NAME:
        yield f"the names of broker, entry, sub-entry and client are too long by {len(name) - _LONGEST_NAME}"
    if "@" in (options.queue or ""):
        yield "a queue at another server is not listed: send the back end's commands there, with ssh"
    yield from _resource_problems(batch)
    yield from templates.problems(options.arguments, batch)
    for option, value in zip_longest(options.arguments[::2], options.arguments[1::2]):
        if option not in _OTHER_OPTIONS or value is None:
            yield (
                f"arguments takes only {', '.join(_OTHER_OPTIONS)}, each followed by its value, "
                f"not {option!r}; see the keys queue, account, project, chunk and resources"
            )
        elif option == "-W" and re.search(r"(^|,)\s*(block|interactive)\s*=", value, re.IGNORECASE):
            yield f"the argument -W {value} would keep qsub from answering"


def _resource_problems(batch: Batch[PbsOptions]) -> Iterator[str]:
    options, (chunk, job) = batch.options, _shape(batch)
    taken = {*chunk, *job, *(["walltime"] if job else []), *(["select"] if batch.pilot.request else [])}
    for name, table, separators in (("chunk", options.chunk, ",:+="), ("resources", options.resources, ",")):
        for key, value in table.items():
            yield from templates.problems(["-l", str(value)], batch)
            if key.lower() in taken:
                yield f"{name}.{key} comes from the pilot's shape: change that, or set pilot.request = false"
            elif not re.fullmatch(rf"[^\x00-\x20'\"{separators}]+", str(value)):
                yield f"{name}.{key} must be one word, without quotes or any of {separators}"
            elif key.endswith("walltime") and "%" not in str(value) and not _is_duration(str(value)):
                yield f'{name}.{key} must be written as PBS does, such as "02:30:00"'
    shortest, longest = amount(str(options.resources.get("min_walltime"))), amount(job.get("max_walltime"))
    if shortest and longest and shortest > longest:
        yield "resources.min_walltime is more than the pilot's walltime"


def _is_duration(text: str) -> bool:
    return bool(re.fullmatch(r"\d+(:\d+){0,2}", text))
