"""Decodes what glidein_startup.sh prints: its result, and the logs that it packs into standard error."""

import base64
import html
import re
import zlib

from broker.backends.protocol import Logs

MAX_UNPACKED_BYTES = 16 * 1024**2  # For all of a pilot's logs together.

_PACKED = re.compile(
    r"^(?:=+ gzip \| uuencode =+\n)?begin-base64 644 -\n((?:[A-Za-z0-9+/][A-Za-z0-9+/=]*\n)*+)(====$)?",
    re.MULTILINE,
)
_RESULT = "=== XML description of glidein activity ==="
_METRIC = re.compile(r'<metric name="([^"<>]*)"[^<>]*>([^<]*)<')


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

    return Logs(logs.stdout + _result(logs.stdout), _PACKED.sub(unpack, logs.stderr))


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


def _result(stdout: str) -> str:
    """The script does not escape the text in its XML, so an XML parser would fail."""
    _, found, xml = stdout.rpartition(_RESULT)
    status = re.search(r"<status>(\w+)</status>", xml)
    if not found or not status:
        return ""
    detail = xml.partition("<detail>")[2].partition("</detail>")[0]
    lines = [f"{name}: {value}" for name, value in _METRIC.findall(xml)]
    lines += [line.strip() for line in detail.splitlines() if line.strip()]
    return html.unescape("".join([f"\nResult: {status[1]}\n", *(f"  {line}\n" for line in lines)]))
