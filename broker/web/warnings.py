"""What is wrong now, and where. A limit that binds and a closure are operators' wishes, and so no warning."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal, get_args

from broker.engine.engine import Engine
from broker.engine.stalls import stalls
from broker.model import scopes
from broker.model.health import HealthKey
from broker.model.pilots import State
from broker.model.units import format_duration, format_time
from broker.web import status
from broker.web.models import Reply
from broker.web.routes import Call
from broker.web.selection import entry_names, scopes_at

_BUDGET_AHEAD = 7 * 86400  # For a budget that never renews.

Level = Literal["error", "warning", "forecast"]
Code = Literal["database", "backend", "source", "credential", "budget", "backoff", "held", "stall", "notice"]


class Item(Reply):
    """An `error` stops pilots from being sent. `where` is a scope, a source, a file or `database`."""

    level: Level
    code: Code
    where: str
    text: str
    entries: list[str]


class Warnings(Reply):
    """Errors come first, and forecasts last."""

    warnings: list[Item]


async def get_warnings(call: Call) -> Warnings:
    """What is wrong now, and at which entries."""
    engine, now = call.engine, call.now
    found = [*_shared(engine, now), *_sources(engine), *_credentials(engine, now), *_sites(engine, now)]
    return Warnings(warnings=sorted(found, key=lambda each: get_args(Level).index(each.level)))


def stalled(engine: Engine, now: float) -> Iterator[tuple[HealthKey, int]]:
    """Where a client's pilots wait and none starts, with how many wait."""
    for entry in engine.config.entries.values():
        for client in sorted({place.client for place in engine.ledger.pilots.places(entry.name)}):
            for sub_entry, idle in stalls(engine.ledger, entry, client, now)[0].items():
                if status.in_use(engine, key := HealthKey(entry.name, sub_entry, client), now):
                    yield key, idle


def _item(level: Level, code: Code, where: str, text: str, entries: Iterable[str] = ()) -> Item:
    return Item(level=level, code=code, where=where, text=text, entries=list(entries))


def _binding(engine: Engine, code: str) -> set[str]:
    """The scopes in which a limit of this kind holds back a request."""
    return {
        each.reason.scope
        for decisions in engine.decisions.values()
        for each in decisions
        if each.reason.code == code
    }


def _shared(engine: Engine, now: float) -> list[Item]:
    """The database, back ends and budgets, each with the entries that depend on it."""
    found = [*_backends(engine), *_budgets(engine, now)]
    by_scope = {each.where: each for each in found}
    for name in entry_names(engine) if found else ():
        for scope in by_scope.keys() & scopes_at(engine, name):
            by_scope[scope].entries.append(name)
    if error := engine.ledger.journal.error:
        found.insert(0, _item("error", "database", "database", f"nothing is submitted: {error}"))
    return found


def _backends(engine: Engine) -> Iterator[Item]:
    for name, backend in status.backends(engine).items():
        if not backend.ok:
            level: Level = "error" if backend.error else "warning"
            yield _item(level, "backend", scopes.backend(name), backend.error or "it has not been listed yet")


def _budgets(engine: Engine, now: float) -> Iterator[Item]:
    binding = _binding(engine, "budget")
    for budget in status.budgets(engine, engine.config.budgets, now):
        used = f"{round(budget.used or 0, 2):,} of {budget.limit or 0:,} {budget.unit} are used"
        if budget.scope in binding:
            yield _item("error", "budget", budget.scope, f"its budget holds back pilots: {used}")
        elif budget.runs_out is not None and budget.runs_out < (budget.renews or now + _BUDGET_AHEAD):
            when = format_time(budget.runs_out).partition(" ")[0]
            yield _item(
                "forecast", "budget", budget.scope, f"at this pace its budget runs out on {when}: {used}"
            )


def _sources(engine: Engine) -> Iterator[Item]:
    for name, source in status.sources(engine).items():
        if source.error:
            yield _item("error", "source", name, f"this source cannot be read: {source.error}")
        for notice in source.notices:
            yield _item("warning", "notice", name, notice.text, filter(None, [notice.entry]))


def _credentials(engine: Engine, now: float) -> Iterator[Item]:
    for each in status.credentials(engine, entry_names(engine), now):
        if each.problem:
            yield _item("error", "credential", each.file, each.problem, each.entries)
        elif each.expires_soon and each.expires:
            text = f"this {each.kind} expires in {format_duration(each.expires - now)}"
            yield _item("forecast", "credential", each.file, text, each.entries)


def _sites(engine: Engine, now: float) -> Iterator[Item]:
    """One of each kind for a sub-entry, however many clients it hits."""
    census = engine.ledger.pilots
    failing: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for key, health in status.backed_off(engine, now):
        failing[key.entry, key.sub_entry][key.client] = health.reason
    for (entry, sub), reasons in failing.items():
        text = f"backed off for {', '.join(reasons)}, because {next(iter(reasons.values()))}"
        yield _item("error", "backoff", scopes.sub_entry(entry, sub), text, [entry])

    full = _binding(engine, "max_held")
    for entry in census.entries():
        if held := census.counts(scopes.entry(entry)).held:
            pilots = (pilot for place in census.places(entry) for pilot in census.at(place, State.HELD))
            [(reason, _)] = Counter(pilot.reason for pilot in pilots).most_common(1)
            stops = bool(full and full.intersection(scopes_at(engine, entry)))
            text = (
                f"{held} held" + (", and max_held is reached" if stops else "") + (reason and f": {reason}")
            )
            yield _item("error" if stops else "warning", "held", scopes.entry(entry), text, [entry])

    waiting: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    for key, idle in stalled(engine, now):
        waiting[key.entry, key.sub_entry][key.client] = idle
    for (entry, sub), idle_of in waiting.items():
        after = format_duration(engine.config.upkeep_of(entry).stall_after or 0)
        text = (
            f"stalled for {', '.join(idle_of)}: {sum(idle_of.values())} idle, and none has started in {after}"
        )
        yield _item("warning", "stall", scopes.sub_entry(entry, sub), text, [entry])
