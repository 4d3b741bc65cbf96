"""Writes standing overrides as TOML, for an overlay of the configuration."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

import tomlkit

from broker.config.effective import Config
from broker.config.errors import dotted
from broker.config.merging import leaves
from broker.engine.commands.errors import Conflict
from broker.model.controls import Override
from broker.model.limits import BUDGET, OVERRIDE_KEYS
from broker.model.scopes import NAME_PATTERN
from broker.model.units import format_time

_HEAD = """\
# Standing overrides. Save this as a new file among those of `[broker] overlay`, and reload.
# Then run `pilot-broker limits reset --redundant`: until then the overrides hide edits of this file.
"""


def as_overlay(config: Config, overrides: Iterable[Override]) -> str:
    settings, homeless = dict(_from_emptied_overlays(config)), list[str]()
    for each in overrides:
        note = f"{each.who}, {format_time(each.at)}" + (f": {each.reason}" if each.reason else "")
        if lack := _lack(config, each):
            every = f" every {each.every}" if each.every else ""
            homeless.append(_comment(f"Left out, as {lack}: {each.key} = {_value(each)}{every} ({note})"))
        else:
            settings[_key(config, each)] = f"{_value(each)}  {_comment(note)}"
    tables = defaultdict[str, list[str]](list)
    for key, text in sorted(settings.items()):
        if key[:-1] not in settings:  # A budget that is lifted has no keys.
            header = ".".join(tomlkit.key(part).as_string() for part in key[:-1])
            tables[header].append(f"{key[-1]} = {text}\n")
    blocks = (f"[{header}]\n{''.join(lines)}" for header, lines in sorted(tables.items()))
    return "\n".join([_HEAD, *blocks, *homeless]).rstrip() + "\n"


def _from_emptied_overlays(config: Config) -> Iterator[tuple[tuple[str, ...], str]]:
    """`limits export > FILE` empties the file first, and with it what an earlier export put there."""
    for path, document in config.overlays.items():
        if not os.path.isfile(path) or path.stat().st_size:  # noqa: PTH113 - `Path.is_file` can raise.
            continue
        for key, value in leaves(document):
            if key[-1] not in OVERRIDE_KEYS and key[-2:-1] != (BUDGET,):
                raise Conflict(
                    f"{path} is empty now, but had settings other than limits, such as {dotted(key)}. "
                    "They hold until a restart: put the file back, and export to another"
                )
            yield key, f"{tomlkit.item(value).as_string()}  {_comment(f'Kept from {path.name}')}"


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


def _key(config: Config, override: Override) -> tuple[str, ...]:
    table = override.scope.split("/")
    if override.every:
        return (*table, "limits", "every", override.every, override.key)
    if override.key != BUDGET:
        return (*table, "limits", override.key)
    if override.value is None:
        return (*table, BUDGET)
    return (*table, BUDGET, config.budgets[override.scope].measure)


def _value(override: Override) -> str:
    return '"none"' if override.value is None else f"{override.value.normalize():f}"


def _comment(text: str) -> str:
    """A line break would end it, and TOML forbids other control characters."""
    return "# " + "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
