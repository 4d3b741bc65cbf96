"""The arguments of `bsub`, and the patterns of its answers."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Annotated, Self

from pydantic import Field

from broker.backends import Batch, Items, templates
from broker.config.fields import ClientOptions
from broker.config.tables import PilotSettings

# bsub fails with 255, as ssh does, so only its message shows that it refused the job.
REFUSAL = re.compile(r"Job not submitted|Request aborted by esub|^Usage: bsub", re.MULTILINE)
# After one of these the job may exist, though bsub ends them with "Job not submitted" too.
COMMUNICATION_ERROR = re.compile(
    r"(End of file|internal error|LSF library call|System call failed|Cannot allocate memory|protocol error"
    r"|XDR|Communication|time ?out|timed out|connect|Broken pipe).*Job not submitted"
    r"|not responding|Cannot connect to LSF|LSF is (down|processing)",
    re.IGNORECASE,
)

_FORBIDDEN = {
    r"-J(?!d$).*": "would overwrite the broker's tags and the number of pilots",
    r"-K|-I[pSsX]*": "would keep bsub from answering",
    r"-h|-V": "would submit nothing",
    r"-pack|-json|-yaml|-jsdl|-jsdl_strict": "would submit other jobs in place of the pilot",
}


_Value = Annotated[str, Field(pattern=r"^[^\x00-\x20-][^\x00-\x1f]*$")]


class LsfOptions(ClientOptions):
    CLIENT_KEYS = ("project",)

    queue: _Value | None = None
    project: _Value | None = None
    arguments: Items[str] | None = None  # None means `default_templates`.

    def for_client(self) -> Self:
        if self.arguments is None:
            return self
        pairs = pairwise(["", *self.arguments])
        others = (word for before, word in pairs if before != "-P" and not word.startswith("-P"))
        return self.model_copy(update={"arguments": tuple(others)})


def default_templates(pilot: PilotSettings) -> list[str]:
    """Sizes carry their unit, since a bare number is KB at one site and GB at the next."""
    words = ["-o", "/dev/null"]  # Otherwise LSF sends a mail for each pilot.
    if not pilot.request:
        return words
    if pilot.whole_node:
        words += ["-x"]
    else:
        sizes = (("mem=%MMB", pilot.memory), ("tmp=%TMB", pilot.disk))
        usage = ":".join(template for template, size in sizes if size)
        words += ["-n", "%C", "-R", f"rusage[{usage}] span[hosts=1]" if usage else "span[hosts=1]"]
        words += ["-M", "%MMB"] if pilot.memory else []
    words += ["-W", "%W"] if pilot.walltime else []
    words += ["-gpu", "num=%G"] if pilot.gpus else []
    return words


def problems(batch: Batch[LsfOptions]) -> Iterator[str]:
    yield from templates.problems(batch.options.arguments or (), batch)
    for word in batch.options.arguments or ():
        for pattern, harm in _FORBIDDEN.items():
            if re.fullmatch(pattern, word):
                yield f"the argument {word} {harm}"
    pilot, own = batch.pilot, batch.options.arguments
    offers_memory = pilot.glidein and pilot.request and not pilot.whole_node
    if offers_memory and own is not None and not any(re.search(r"%M|^-M|\bmem=", word) for word in own):
        yield (
            "the arguments ask for none of the memory that the glidein offers: "
            'add "-R", "rusage[mem=%MMB]", or set pilot.memory and request = false'
        )


def arguments(batch: Batch[LsfOptions], name: str) -> list[str]:
    options = batch.options
    own = default_templates(batch.pilot) if options.arguments is None else options.arguments
    has_project = any(word.startswith("-P") for word in own)
    return [
        *("-J", f"{name}[1-{batch.count}]"),
        *(["-q", options.queue] if options.queue and "-q" not in own else []),
        *(["-P", options.project] if options.project and not has_project else []),
        *(["-H"] if batch.held else []),
        *templates.expand(own, batch),
    ]


def given(words: Sequence[str], option: str) -> str:
    """The last value of an option, or nothing."""
    return dict(pairwise(words)).get(option, "")


def walltime(words: Sequence[str]) -> float:
    """In seconds, from `-W [HOURS:]MINUTES`. 0 if that is absent or scaled to a host."""
    match = re.fullmatch(r"(?:(\d+):)?(\d+)", given(words, "-W"))
    return int(match[1] or 0) * 3600 + int(match[2]) * 60 if match else 0
