"""The submit keys that the gridmanager puts into ARC's XML job description without escaping them."""

import re
from collections.abc import Iterator, Mapping
from xml.parsers import expat
from xml.sax.saxutils import escape

_NAMES = ("arc_rte", "batch_queue")
_XML = ("arc_resources", "arc_application", "arc_data_staging")
_QUOTED = re.compile(r"""(?<![^,\s])(["'])(.*?)\1(?![^,\s])""")


def unquoted(keys: Mapping[str, str]) -> dict[str, str]:
    """HTCondor would send the quotes to the site as a part of the name."""
    return {key: _QUOTED.sub(r"\2", value) if key.lower() in _NAMES else value for key, value in keys.items()}


def problems(keys: Mapping[str, str]) -> Iterator[str]:
    for key, value in keys.items():
        if "$" in value:  # Only HTCondor knows what its macros give.
            continue
        if key.lower() in _NAMES and (found := re.search(r"<|&(?!#?\w+;)", value)):
            yield f"{key} goes into ARC's XML as it is: write its {found[0]} as {escape(found[0])}"
        elif key.lower() in _XML and (fault := _xml_fault(value)):
            yield f"{key} must be XML, as in <WallTime>3600</WallTime>: {fault}"


def _xml_fault(text: str) -> str | None:
    try:
        expat.ParserCreate().Parse(f"<all>{text}</all>", True)
    except expat.ExpatError as error:
        return expat.ErrorString(error.code)
    return None
