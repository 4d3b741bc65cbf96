"""Writes standing overrides as TOML, for an overlay of the configuration."""

import re
from collections.abc import Iterable
from itertools import groupby

import tomlkit

from broker.config.effective import Config
from broker.model.controls import Override
from broker.model.limits import BUDGET
from broker.model.scopes import NAME_PATTERN
from broker.model.units import format_time

_HEAD = """\
# Standing overrides. Save this as a new file among those of `[broker] overlay`, and reload.
# Then run `pilot-broker limits reset --redundant`: until then the overrides hide edits of this file.
"""


def as_overlay(config: Config, overrides: Iterable[Override]) -> str:
    lines, tables, homeless = [_HEAD], list[tuple[str, str]](), list[str]()
    for each in overrides:
        note = f"{each.who}, {format_time(each.at)}" + (f": {each.reason}" if each.reason else "")
        if lack := _lack(config, each):
            every = f" every {each.every}" if each.every else ""
            homeless.append(_comment(f"Left out, as {lack}: {each.key} = {_value(each)}{every} ({note})"))
        else:
            path, key = _place(config, each)
            header = ".".join(tomlkit.key(part).as_string() for part in path)
            tables.append((header, f"{key} = {_value(each)}  {_comment(note)}"))
    for header, own in groupby(sorted(tables), lambda each: each[0]):
        lines += [f"[{header}]", *(line for _, line in own), ""]
    return "\n".join([*lines, *homeless]).rstrip() + "\n"


def is_in_file(config: Config, override: Override) -> bool:
    """Whether it is a standing override that the file repeats, so that nothing changes without it."""
    if override.until is not None or (table := config.limits_of(override.scope)) is None:
        return False
    if override.key == BUDGET:
        budget = config.budgets.get(override.scope)
        return override.value == (budget.limit if budget else None)
    if override.every:
        return ((override.every, override.key), override.value) in table.recurring.items()
    return bool(getattr(table, override.key) == override.value)


def _lack(config: Config, override: Override) -> str | None:
    """Why the override would make the configuration invalid."""
    scope = override.scope
    named = all(re.fullmatch(NAME_PATTERN, name) and len(name) <= 128 for name in scope.names.values())
    if not named or config.limits_of(scope) is None:
        return f"the configuration has no {scope}"
    if override.key == BUDGET and override.value is not None and scope not in config.budgets:
        return f"the configuration gives {scope} no budget"
    return None


def _place(config: Config, override: Override) -> tuple[list[str], str]:
    """The table and the key."""
    path = override.scope.split("/")
    if override.key != BUDGET:
        return [*path, "limits", *(("every", override.every) if override.every else ())], override.key
    if override.value is None:
        return path, BUDGET
    return [*path, BUDGET], config.budgets[override.scope].measure


def _value(override: Override) -> str:
    return '"none"' if override.value is None else f"{override.value.normalize():f}"


def _comment(text: str) -> str:
    """A line break would end it, and TOML forbids other control characters."""
    return "# " + "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
