"""Prints what a change of limits or closures has done, in one screen however many scopes it had."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

from broker.cli.common import safe, say
from broker.cli.remote import Json
from broker.cli.tables import or_none, print_closures, print_limits, table, when
from broker.model.text import listed

T = TypeVar("T")

_FEW = 5
_MOST_ROWS = 10
_MOST_NAMES_IN_DRY_RUN = 30  # It is there to check a selection.
_DIRECTIONS = ("lowered", "raised", "left")


def print_change(action: str, reply: Json) -> None:
    scopes = list(dict.fromkeys(each["scope"] for each in (*reply["set"], *reply["lifted"])))
    if reply["dry_run"]:
        say("A dry run, so nothing has changed. The result would be:\n")
    if not scopes:
        say("No limit had to change." if reply["changed"] else "There was nothing to lift.")
    elif reply["dry_run"] or len(scopes) <= _FEW:
        say(f"{action} {listed(scopes, _MOST_NAMES_IN_DRY_RUN)}.")
    else:
        say(f"{action} {len(scopes)} scopes.")
    _print_changed(reply)
    if reply["removes"]:
        say(f"Pilots to be removed: {reply['removes']}.")
    if reply["retires"]:
        say(f"Glideins told to retire: {reply['retires']}.")
    _some(reply["warnings"], _print_warnings, "warnings")
    if "limits" in action and len(reply["scopes"]) <= _FEW:
        print_limits(reply["limits"])
    _some(reply["closures"], print_closures, "closures")
    _some(reply["effects"], _print_effects, "requests")
    if reply["dry_run"] and not reply["effects"]:
        say("\nThe next cycle would submit the same.")


def _print_changed(reply: Json) -> None:
    """Scopes with the same values share a line. Those that were lowered come first."""
    groups = {direction: defaultdict[str, list[str]](list) for direction in _DIRECTIONS}
    for each in reply["changed"]:
        text = f"{each['key']} {or_none(each['before'])} -> {or_none(each['after'])}"
        groups[_direction(each)][text].append(each["scope"])
    if reply["changed"] and (every := reply["set"] and reply["set"][0]["every"]):
        until = reply["set"][0]["until"]
        say(f"Every {every}" + (f", until {when(until)}:" if until else ":"))
    if reply["changed"] and (windows := [each["every"] for each in reply["lifted"] if each["every"]]):
        say(f"That includes the overrides for every {listed(windows)}. At present:")
    for direction, own in groups.items():
        by_size = sorted(own.items(), key=lambda each: -len(each[1]))
        lines = [f"  {direction:8}{text}  at {listed(scopes)}" for text, scopes in by_size]
        _some(lines, lambda some: say("\n".join(some)), f"values {direction}", _FEW)
    if len(reply["changed"]) > 1:
        counts = Counter(map(_direction, reply["changed"]))
        say(f"Limits raised: {counts['raised']}, lowered: {counts['lowered']}, left: {counts['left']}.")


def _direction(changed: Json) -> str:
    before, after = (math.inf if changed[side] is None else changed[side] for side in ("before", "after"))
    return "lowered" if after < before else "raised" if after > before else "left"


def _some(items: Sequence[T], show: Callable[[Sequence[T]], None], what: str, most: int = _MOST_ROWS) -> None:
    if items:
        show(items[:most])
    if len(items) > most:
        say(f"  ... and {len(items) - most} more {what}; --json has all.")


def _print_warnings(warnings: Sequence[str]) -> None:
    for warning in warnings:
        say(f"! {safe(warning)}.")


def _print_effects(effects: Sequence[Json]) -> None:
    table(
        effects,
        "entry client wanted submits_now would_submit reason",
        submits_now="before",
        would_submit="after",
        reason=lambda each: each["reason"]["text"],
    )
