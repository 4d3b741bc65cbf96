"""Reads what `qstat -f -F json` prints, and PBS's spellings of times and amounts.

Up to OpenPBS 23.06 that is often not JSON. Any text that C takes for a number stands bare (`nan`, `007`,
`.5`), quotes and backslashes in a job's variables are escaped wrongly, and a key comes once for each of its
values. But every version gives each key a line and indents it by its depth, so this module goes by lines.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache

Record = Mapping[str, str]  # Keys as in qmgr, such as `Resource_List.walltime`.

_WHOLE = re.compile(r'^\{\n(\t| {4})"timestamp":.*^\}$', re.MULTILINE | re.DOTALL)
_LINE = re.compile(r'^([\t ]+)"([^"\n]*)":[\t ]*(.*)$', re.MULTILINE)
_JOB, _ATTRIBUTE, _RESOURCE = 2, 3, 4  # Depths. A queue or a server stands where a job does.
_SIZE = re.compile(r"(\d+)([kmgtp]?)([bw])", re.IGNORECASE)


def records(stdout: str) -> dict[str, Record] | None:
    """The jobs, queues or servers, by name. None unless the text is whole, as it is even after an error."""
    if not (whole := _WHOLE.search(stdout)):
        return None
    found: dict[str, Record] = {}
    record: dict[str, str] = {}
    group, step = "", len(whole[1])
    for line in _LINE.finditer(whole[0]):
        depth, key = len(line[1]) // step, line[2]
        if depth == _JOB:
            record = found[key] = {}
        elif depth == _ATTRIBUTE and line[3] == "{":
            group = key
        elif depth == _ATTRIBUTE or (depth == _RESOURCE and group != "Variable_List"):
            key, value = key if depth == _ATTRIBUTE else f"{group}.{key}", _text(line[3].removesuffix(","))
            record[key] = f"{record[key]},{value}" if key in record else value
    return found


def _text(value: str) -> str:
    if value.startswith('"') and "\\" in value:
        with suppress(ValueError):
            return str(json.loads(value, strict=False))
    return value.removeprefix('"').removesuffix('"')


@lru_cache(maxsize=4096)  # All subjobs of an array have the same few times.
def read_time(text: str | None) -> float | None:
    """qstat prints no zone, so it must have run in UTC."""
    with suppress(ValueError):
        return datetime.strptime(text or "", "%a %b %d %H:%M:%S %Y").replace(tzinfo=UTC).timestamp()
    return None


def amount(text: str | None) -> float | None:
    """A number, a duration in seconds or a size in bytes. None for anything else."""
    if size := _SIZE.fullmatch(text or ""):
        unit = 1 << 10 * " kmgtp".index(size[2].lower() or " ")
        return int(size[1]) * unit * (8 if size[3] in "wW" else 1)
    if duration := re.fullmatch(r"(?:(?:(\d+):)?(\d+):)?(\d+(?:\.\d+)?)", text or ""):
        return int(duration[1] or 0) * 3600 + int(duration[2] or 0) * 60 + float(duration[3])
    return None
