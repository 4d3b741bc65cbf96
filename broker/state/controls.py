"""Operators' overrides and closures."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from decimal import Decimal
from math import inf
from typing import Self

import structlog

from broker.config.effective import Config
from broker.model.controls import IN_FILE, Closure, ClosureKind, Control, Override, signature
from broker.model.limits import BUDGET
from broker.model.pilots import Place
from broker.model.scopes import Scope
from broker.policy.orders import retiring_closures
from broker.state.journal import Journal, from_note
from broker.state.marks import Marks
from broker.store.changes import Saved

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Limit:
    """One limit as it binds now."""

    value: int | Decimal | None
    in_file: int | Decimal | None
    override: Override | None = None
    beneath: Override | None = None  # It is back when `override` ends.

    @property
    def origin(self) -> str:
        if self.override is None:
            return "from the file"
        origin = f"override {signature(self.override)}"
        if self.beneath:
            value = "no limit" if self.beneath.value is None else self.beneath.value
            origin += f"; then {value}, {signature(self.beneath)}"
        return origin


def _subject(change: Control) -> str:
    """A control hides the others of its scope that have the same subject. Downtimes hide none."""
    if isinstance(change, Override):
        return change.key
    if change.kind is ClosureKind.DOWNTIME:
        return f"{change.kind} {change.start}" + (" in the file" if change.who == IN_FILE else "")
    return change.kind


def _end(change: Control) -> float:
    return inf if change.until is None else change.until


def _is_downtime(change: Control) -> bool:
    return isinstance(change, Closure) and change.kind is ClosureKind.DOWNTIME


class Controls:
    """A timed override, pause or drain hides those that outlast it, and they are back when it ends."""

    def __init__(self, journal: Journal, marks: Marks, saved: Saved, now: float) -> None:
        self._journal: Journal | None = journal
        self._marks = marks
        self._now = now  # Of the last `expire`. What has run out by then is hidden until it is deleted.
        self._by_scope: dict[Scope, dict[str, Control]] = {}  # Then by the key of its note.
        stored: dict[str, Control] = {}
        stored |= {key: from_note(Override, value) for key, value in saved.notes.get("override", {}).items()}
        stored |= {key: from_note(Closure, value) for key, value in saved.notes.get("closure", {}).items()}
        for key, change in stored.items():
            self._by_scope.setdefault(change.scope, {})[key] = change

    def draft(self) -> Self:
        """A copy to try changes on. Nothing done to it is stored."""
        draft = copy(self)
        draft._journal, draft._marks = None, Marks()
        draft._by_scope = {scope: dict(each) for scope, each in self._by_scope.items()}
        return draft

    def __iter__(self) -> Iterator[Control]:
        return iter([change for scope in self._by_scope for change in self._of(scope)])

    def overrides(self, scope: Scope) -> list[Override]:
        return [each for each in self._of(scope) if isinstance(each, Override)]

    def closures(self, scope: Scope) -> list[Closure]:
        """Also those that have not begun."""
        return [each for each in self._of(scope) if isinstance(each, Closure)]

    def retiring(self) -> dict[Scope, list[Closure]]:
        """All closures of each scope in which one retires glideins, now or later."""
        found = ((scope, self.closures(scope)) for scope in self._by_scope)
        return {scope: own for scope, own in found if any(each.retire or each.drain_ahead for each in own)}

    def retiring_at(self, config: Config, place: Place) -> list[Closure]:
        """The closures that retire the glideins at a place, now or later."""
        closures = {scope: self.closures(scope) for scope in config.scopes_of(place)}
        return list(retiring_closures(config, closures, place))

    def _of(self, scope: Scope) -> list[Control]:
        """The longest first, so that the last of each subject is the one in force."""
        if scope not in self._by_scope:
            return []
        changes = (each for each in self._by_scope[scope].values() if _end(each) > self._now)
        return sorted(changes, key=_end, reverse=True)

    def _stored(self) -> list[Control]:
        return [change for changes in self._by_scope.values() for change in changes.values()]

    def limits(self, config: Config, scope: Scope) -> dict[str, Limit]:
        """Each limit that the file or an override gives the scope, its budget included."""
        in_file = vars(table) if (table := config.limits_of(scope)) else {}
        limits = {key: Limit(value, value) for key, value in in_file.items() if value is not None}
        if budget := config.budgets.get(scope):
            limits[BUDGET] = Limit(budget.limit, budget.limit)
        for override in self.overrides(scope):
            key = override.key
            beneath = limits[key].override if key in limits else None
            if key != BUDGET:
                value = None if override.value is None else int(override.value)
                limits[key] = Limit(value, in_file.get(key), override, beneath)
            elif budget:  # An override changes the amount; measure and period are the file's.
                limits[key] = Limit(override.value, budget.limit, override, beneath)
        return limits

    def put(self, change: Control) -> None:
        """It replaces those of its subject that it outlasts; a downtime, the one with the same start."""
        for other in list(self._by_scope.get(change.scope, {}).values()):
            if _subject(other) == _subject(change) and (_end(other) <= _end(change) or _is_downtime(change)):
                self.drop(other)
        key = f"{change.scope} {_subject(change)} until {change.until}"
        self._by_scope.setdefault(change.scope, {})[key] = change
        self._note(change, key, change)
        self._marks.expire_at(self._next_time(change))

    def drop(self, change: Control) -> None:
        changes = self._by_scope[change.scope]
        key = next(key for key, each in changes.items() if each == change)
        del changes[key]
        self._note(change, key, None)

    def reconfigure(self, config: Config) -> None:
        for change in sorted(self._stored(), key=_end, reverse=True):
            if change.who == IN_FILE:
                self.drop(change)
            elif name := config.renames.get(change.scope.entry or ""):
                self.drop(change)
                self.put(replace(change, scope=Scope.of(**change.scope.names | {"entry": name})))
        # Of two that start together the longer must stay.
        for downtime in sorted(config.downtimes, key=_end):
            self.put(downtime)

    def shift(self, seconds: float) -> None:
        """The clock has been set. What was given a length keeps it; a downtime keeps its dates."""
        timed = [change for change in self if not _is_downtime(change)]
        for change in timed:
            self.drop(change)
        self._now += seconds
        for change in timed:
            self.put(_shifted(change, seconds))

    def rewind(self) -> None:
        """A control dated in the future was set under another clock, so it runs from now."""
        for change in self:
            ahead = (change.at if isinstance(change, Override) else change.start) - self._now
            if ahead > 0 and not _is_downtime(change):
                self.drop(change)
                self.put(_shifted(change, -ahead))

    def expire(self, now: float) -> float:
        """Mark what has begun or run out. Returns when the next control does."""
        for change in self._stored():
            if self._now < _end(change) <= now:
                log.info("ran out", scope=change.scope, what=_subject(change).split()[0], who=change.who)
            if self._next_time(change) <= now:
                self._mark(change)
        self._now = now
        return min(map(self._next_time, self._stored()), default=inf)

    def tidy(self, proven: float) -> None:
        """Delete what has surely run out."""
        for change in self._stored():
            if _end(change) <= proven:
                self.drop(change)

    def _next_time(self, change: Control) -> float:
        times = [_end(change)]
        if isinstance(change, Closure):
            times += [change.start, change.deadline or inf]
        return min((time for time in times if time > self._now), default=inf)

    def _mark(self, change: Control) -> None:
        self._marks.mark(change.scope)
        if isinstance(change, Closure):
            self._marks.orders_changed.set()

    def _note(self, change: Control, key: str, value: Control | None) -> None:
        self._mark(change)
        if self._journal is not None:
            self._journal.note("override" if isinstance(change, Override) else "closure", key, value)


def _shifted(change: Control, seconds: float) -> Control:
    until = None if change.until is None else change.until + seconds
    if isinstance(change, Override):
        return replace(change, at=change.at + seconds, until=until)
    deadline = None if change.deadline is None else change.deadline + seconds
    return replace(change, start=change.start + seconds, until=until, deadline=deadline)
