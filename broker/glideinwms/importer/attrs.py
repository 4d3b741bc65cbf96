"""Reads <attrs>: each attribute's value, and the flags that say where it is published."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from broker.glideinwms.importer.xml import Element

_REFERENCE = re.compile(r"\$(\$?)\(([^)]*)\)")
_MAX_LENGTH = 100_000


class Attr(NamedTuple):
    value: str | int
    flags: list[str]
    element: Element


def read_attrs(parent: Element) -> dict[str, Attr]:
    attrs: dict[str, Attr] = {}
    for element in parent.items("attrs", "attr"):
        name, attr = element.text("name"), _read(element)
        first = attrs.setdefault(name, attr)
        if first.value != attr.value:
            raise element.error(f"gives {name} another value than line {first.element.line} does")
        first.flags.extend([flag for flag in attr.flags if flag not in first.flags])
    return attrs


def _read(element: Element) -> Attr:
    if "value" not in element.values:
        raise element.error("needs value")
    kind = element.get("type", "string")
    if kind not in ("string", "int", "expr"):
        raise element.error(f"has type={kind!r}: write string, int or expr")
    publish, parameter, const = (element.flag(name, True) for name in ("publish", "parameter", "const"))
    if not ((const or parameter) if publish else (const and parameter)):
        raise element.error("has a mix of publish, parameter and const that the factory refuses too")
    flags = {
        "slot": element.flag("glidein_publish", False),
        "job": element.flag("job_publish", False),
        "expression": kind == "expr",
        "parameter": not const,
        "unpublished": not publish,
    }
    value = element.number("value", 0, least=-(10**12)) if kind == "int" else element.get("value")
    return Attr(value, [flag for flag, is_set in flags.items() if is_set], element)


def expand(attrs: Mapping[str, Attr], built_in: Mapping[str, str]) -> dict[str, Attr]:
    """Resolve `$(NAME)` and the quoting `$$(NAME)`, as `enable_attribute_expansion` does."""
    known = {name: attr.value for name, attr in attrs.items()} | dict(built_in)
    done: dict[str, str | int] = {"DOLLAR": "$"}

    def resolve(name: str, within: tuple[str, ...], element: Element) -> str | int:
        def replace(match: re.Match[str]) -> str:
            value = resolve(match[2], (*within, name), element)
            if match[1] and isinstance(value, str):
                return '"{}"'.format(value.replace('"', '\\"'))
            return str(value)

        if name not in done:
            if name not in known or name in within or len(within) > 50:
                raise element.error(f"refers to {name}, which is not defined or refers to itself")
            value = known[name]
            done[name] = _REFERENCE.sub(replace, value) if isinstance(value, str) else value
            if len(str(done[name])) > _MAX_LENGTH:
                raise element.error(f"expands to more than {_MAX_LENGTH} characters")
        return done[name]

    return {name: attr._replace(value=resolve(name, (), attr.element)) for name, attr in attrs.items()}
