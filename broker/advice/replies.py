"""The reply of `advise`: each proposal with the ways to apply it."""

import shlex
from functools import partial
from typing import Literal

import tomlkit
from pydantic import Field

from broker.advice.history import read_histories
from broker.advice.review import Review
from broker.advice.rules import LEAST_PILOTS, Code, Proposal, can_judge
from broker.engine import Broker, Reply
from broker.engine.commands.base import cooperatively
from broker.engine.commands.models import Lifetime, Time
from broker.engine.commands.selection import Selection, entries_in, select
from broker.model import scopes
from broker.model.text import listed
from broker.model.units import format_duration


class Period(Selection):
    within: Lifetime = Field(7 * 86400.0, description="How much history to read. Default: 7d.")


class SetLimits(Reply):
    """For `PATCH /limits`."""

    action: Literal["limits"] = "limits"
    limits: dict[str, int]
    expected: dict[str, dict[str, int | None]]


class Pause(Reply):
    action: Literal["pause"] = "pause"


class Item(Reply):
    code: Code
    entry: str
    scope: str
    summary: str
    evidence: str
    effect: str
    core_hours: float = Field(description="What it would have gained or saved in the period, at most.")
    command: str
    setting: str = Field(description="The same, as a line of an overlay.")
    change: SetLimits | Pause | None = Field(description="Null for a setting that only the file has.")


class Advice(Reply):
    """The best first. `judged` counts the entries that have enough history; closed ones are left out."""

    since: Time
    judged: int
    too_little_history: list[str]
    note: str
    advice: list[Item]


async def advice(broker: Broker, where: Period) -> Advice:
    """Changes that the history speaks for. Nothing is changed."""
    engine, now = broker.engine, broker.now
    selected = await select(engine, where) if where.selects else None
    entries = await entries_in(engine, selected)
    names = list(entries) if selected else None
    histories, since = await broker.read(
        partial(read_histories, entries=names, since=now - where.within, now=now)
    )
    items, judged, unjudged, chosen = [], 0, [], set(selected or ())
    async for name in cooperatively(entries):
        review, history = Review(engine, name, chosen), histories.get(name)
        if not review.is_open(scopes.entry(name)):
            continue
        if history and can_judge(history):
            judged += 1
            items += [_item(review, each) for each in review.proposals(history)]
        else:
            unjudged.append(name)
    items.sort(key=lambda each: -each.core_hours)
    note = _too_little(unjudged, now - since) if unjudged else ""
    return Advice(since=since, judged=judged, too_little_history=unjudged, note=note, advice=items)


def _too_little(entries: list[str], period: float) -> str:
    lack = f"fewer than {LEAST_PILOTS} pilots started in the last {format_duration(period)}"
    return f"Too little history to judge {listed(entries)}: {lack}."


def _item(review: Review, proposal: Proposal) -> Item:
    code, scope, value = proposal.code, proposal.scope, proposal.value
    table = ".".join(tomlkit.key(part).as_string() for part in scope.split("/"))
    change: SetLimits | Pause | None = None
    if value is None:
        change, command = Pause(), _command("pause", scope, "--reason", "its pilots do nothing")
        setting = f"{table}.limits.max_total = 0" if scope.client else f"{table}.enabled = false"
    elif code == "idle_timeout":
        key, duration = f"{table}.pilot.glidein.idle_timeout", format_duration(value)
        command = f"{_command('set', f'{key}={duration}')} && {_command('reload')}"
        setting = f'{key} = "{duration}"'
    else:
        change = SetLimits(limits={code: value}, expected={scope: {code: review.limit(scope, code)}})
        command = _command("limits", "set", scope, f"{code}={value}", "--reason", "advised")
        setting = f"{table}.limits.{code} = {value}"
    shown = proposal._asdict() | {"core_hours": round(proposal.core_hours, 1)}
    return Item(**shown, entry=review.entry, command=command, setting=setting, change=change)


def _command(*words: str) -> str:
    return shlex.join(["pilot-broker", *words])
