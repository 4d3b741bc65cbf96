"""An operator's arguments for a submit command, in which `%C` and the like stand for the pilot's shape."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import ceil
from typing import Any

from broker.backends.protocol import Batch
from broker.model.arguments import expand_arguments
from broker.model.units import megabytes

_KEYS = {"M": "memory", "T": "disk", "W": "walltime"}


def values(batch: Batch[Any]) -> dict[str, object]:
    """By letter. None where the pilot's settings give no value."""
    pilot = batch.pilot
    return {
        "C": pilot.cpus,
        "M": pilot.memory and megabytes(pilot.memory),
        "T": pilot.disk and megabytes(pilot.disk),
        "U": batch.id,
        "W": pilot.walltime and ceil(pilot.walltime / 60),
        "G": pilot.gpus,
    }


def expand(templates: Sequence[str], batch: Batch[Any]) -> Sequence[str]:
    return expand_arguments(templates, values(batch))


def problems(templates: Sequence[str], batch: Batch[Any]) -> Iterator[str]:
    known = values(batch)
    for before, template in pairwise(["", *templates]):
        try:
            expand_arguments([template], known)
        except ValueError as error:
            yield str(error)
        for letter in re.findall("%(.)", template):
            if letter in _KEYS and known[letter] is None:
                yield f"{template!r} uses %{letter}, so the pilot needs a {_KEYS[letter]}"
        if "\0" in template:
            yield "an argument cannot hold a NUL character"
        elif re.match(r"\s*-[\w-]+\s", template):
            yield f"{template!r} is one argument: make the option and its value two items of the list"
        elif not template.startswith("-") and not re.fullmatch(r"--?[A-Za-z][\w-]*", before):
            yield f"{template!r} follows no option, so it would run in place of the pilot"
