"""Decodes what glidein_startup.sh prints: its result, and the logs that it packs into standard error."""

import base64
import re
import zlib
from dataclasses import replace
from typing import NamedTuple

from broker.backends.protocol import Logs
from broker.model.pilots import Ending, Outcome
from broker.model.work import NO_PAYLOAD

MAX_UNPACKED_BYTES = 16 * 1024**2  # For all of a pilot's logs together.

_PACKED = re.compile(
    r"^(?:=+ gzip \| uuencode =+\n)?begin-base64 644 -\n((?:[A-Za-z0-9+/][A-Za-z0-9+/=]*\n)*+)(====$)?",
    re.MULTILINE,
)
_RESULT = "=== XML description of glidein activity ==="
_RESULT_END = "=== End XML description of glidein activity ==="
_NO_ACTIVATIONS = "\nTotal number of activations/claims: 0\n"
_METRIC = re.compile(r'<metric name="([^"<>]*)"[^<>]*>([^<]*)<')
_NODE = re.compile(r'<env name="hostname">(\w[\w.-]{0,254})</env>', re.ASCII)
_SCRATCH_FOLDER = re.compile(r"\bglide_\w{6,}", re.ASCII)  # Its name is random.
_LONGEST_TEST, _LONGEST_DETAIL = 100, 400
# A site can lose the exit status. Any other outcome has a cause that the script does not know.
_BY_ITSELF = (Outcome.FAILED, Outcome.COMPLETED, Outcome.UNKNOWN)


class _Result(NamedTuple):
    status: str
    metrics: list[tuple[str, str]]
    detail: list[str]
    node: str


def explain(ending: Ending, stdout: str) -> Ending:
    """Take the node from the script's result, and from a bad one the test that failed and its detail."""
    if (result := _result(stdout)) is None:
        return ending
    ending = replace(ending, node=ending.node or result.node)
    if result.status == "OK" and ending.outcome is Outcome.COMPLETED and _ran_no_job(stdout):
        return replace(ending, message=NO_PAYLOAD)
    if result.status != "ERROR" or ending.outcome not in _BY_ITSELF:
        return ending
    test = dict(reversed(result.metrics)).get("TestID", "")
    what = f"validation failed in {_line(test, _LONGEST_TEST)}" if test else "glidein_startup.sh failed"
    detail = " ".join(result.detail).removeprefix(f"Validation failed in {test}.")
    detail = _line(_SCRATCH_FOLDER.sub("glide_*", detail), _LONGEST_DETAIL)
    return replace(ending, outcome=Outcome.FAILED, message=f"{what}: {detail}" if detail else what)


def _ran_no_job(stdout: str) -> bool:
    """Its count comes from the startd's log, which may have been rotated; so its list of jobs counts too."""
    return _NO_ACTIVATIONS in stdout and " Starting job " not in stdout


def _line(text: str, longest: int) -> str:
    """A node can print anything."""
    printable = "".join(letter if letter.isprintable() else " " for letter in text[:longest])
    return " ".join(printable.split()) + "..." * (len(text) > longest)


def decode(logs: Logs) -> Logs:
    """Append the result in words to standard output, and unpack the logs in standard error."""
    budget = MAX_UNPACKED_BYTES

    def unpack(match: re.Match[str]) -> str:
        nonlocal budget
        data, complete = _unpack(match[1], budget)
        budget -= len(data)
        if not data and not complete and budget:
            return match[0]
        return data.decode(errors="replace").rstrip("\n") + ("" if complete else "\n[the rest is missing]\n")

    return Logs(logs.stdout + _in_words(_result(logs.stdout)), _PACKED.sub(unpack, logs.stderr))


def _unpack(text: str, budget: int) -> tuple[bytes, bool]:
    """At most `budget` bytes of consecutive gzip files, and whether they are complete."""
    digits = "".join(text.split())
    data = bytearray()
    try:
        rest = base64.b64decode(digits[: len(digits) // 4 * 4])
        while rest and len(data) < budget:
            member = zlib.decompressobj(wbits=31)
            data += member.decompress(rest, budget - len(data))
            if not member.eof:
                return bytes(data), False
            rest = member.unused_data
    except (ValueError, zlib.error):
        return bytes(data), False
    return bytes(data), not rest


def _result(stdout: str) -> _Result | None:
    """The script does not escape the text in its XML, so an XML parser would fail."""
    _, found, xml = stdout.rpartition(_RESULT)
    if found:
        head, _, detail = xml.partition("<detail>")
        status = "".join(re.findall(r"<status>(\w+)</status>", head)[:1])
    elif _RESULT_END in stdout and "</detail>" in stdout:  # Only an error's detail can be this long.
        head, status, detail = "", "ERROR", stdout
    else:
        return None
    lines = [line.strip() for line in detail.rpartition("</detail>")[0].splitlines() if line.strip()]
    node = _NODE.search(head)
    return _Result(status, _METRIC.findall(head), lines, node[1] if node else "") if status else None


def _in_words(result: _Result | None) -> str:
    if result is None:
        return ""
    lines = [*(f"{name}: {value}" for name, value in result.metrics), *result.detail]
    return "".join([f"\nResult: {result.status}\n", *(f"  {line}\n" for line in lines)])
