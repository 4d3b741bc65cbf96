"""Operators' overrides and closures."""

from collections.abc import Collection, Iterable, Iterator
from copy import copy
from dataclasses import replace
from decimal import Decimal
from math import inf
from typing import Self

import structlog

from broker.config.effective import NO_LIMITS, Config
from broker.model.controls import IN_FILE, Closure, ClosureKind, Control, Occurrence, Override, end_of
from broker.model.limits import BUDGET, LIMITS
from broker.model.pilots import Place
from broker.model.recurrence import Recurrence
from broker.model.scopes import Scope
from broker.policy.announced import with_overrules
from broker.policy.limits import Limit
from broker.policy.orders import retiring_closures
from broker.state.journal import Journal, from_note
from broker.state.marks import Marks
from broker.store.changes import Saved

log = structlog.get_logger()


def _subject(change: Control) -> str:
    """A control hides the others of its scope that have the same subject. Downtimes hide none."""
    every = f" every {change.every}" if change.every else ""
    if isinstance(change, Override):
        return change.key + every
    if change.announcement:
        return f"{change.kind} {change.start} announced as {change.announcement}"
    if change.kind is ClosureKind.DOWNTIME:
        return f"{change.kind} {change.start}{every}" + (" in the file" if change.who == IN_FILE else "")
    return change.kind


def _began(change: Control) -> float:
    return change.at if isinstance(change, Override) else change.start


def _is_downtime(change: Control) -> bool:
    return isinstance(change, Closure) and change.kind is ClosureKind.DOWNTIME


class Controls:
    """A timed override, pause or drain hides those that outlast it, and they are back when it ends."""

    def __init__(self, journal: Journal, marks: Marks, saved: Saved, now: float) -> None:
        self._journal: Journal | None = journal
        self._marks = marks
        self._now = now  # Of the last `expire`. What has run out by then is hidden until it is deleted.
        self._by_scope: dict[Scope, dict[str, Control]] = {}  # Then by the key of its note.
        self._in_file: Collection[Recurrence] = ()  # The windows of the file's recurring limits.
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

    def __iter__(self) -> Iterator[Override | Occurrence]:
        found: list[Override | Occurrence] = []
        for scope in self._by_scope:
            found += self.overrides(scope)
            found += self.closures(scope)
        return iter(found)

    def overrides(self, scope: Scope) -> list[Override]:
        return [each for each in self._of(scope) if isinstance(each, Override)]

    def closures(self, scope: Scope) -> list[Occurrence]:
        """Also those that have not begun. Of one that recurs, the present or the next occurrence."""
        found = (each.occurrence(self._now) for each in self._of(scope) if isinstance(each, Closure))
        return [each for each in found if each]

    def retiring(self) -> dict[Scope, list[Occurrence]]:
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
        changes = (each for each in self._by_scope[scope].values() if end_of(each) > self._now)
        return sorted(changes, key=end_of, reverse=True)

    def _stored(self) -> list[Control]:
        return [change for changes in self._by_scope.values() for change in changes.values()]

    def limits(self, config: Config, scope: Scope) -> dict[str, Limit]:
        """Each limit that the file or an override gives the scope, its budget included."""
        table = config.limits_of(scope) or NO_LIMITS
        limits = {key: Limit(value) for key in LIMITS if (value := getattr(table, key)) is not None}
        if budget := config.budgets.get(scope):
            limits[BUDGET] = Limit(budget.limit)
        recurring = [
            Override(scope, key, None if value is None else Decimal(value), IN_FILE, 0, every=every)
            for (every, key), value in table.recurring.items()
        ]
        for layer in (*recurring, *self.overrides(scope)):
            if layer.key != BUDGET or budget:  # An override changes only a budget's amount.
                below = limits.get(layer.key, Limit(None))
                limits[layer.key] = Limit(below.in_file, (*below.layers, layer), self._now)
        return limits

    def limit(self, config: Config, scope: Scope, key: str) -> Limit:
        return self.limits(config, scope).get(key, Limit(None))

    def put(self, change: Control, *, beneath: bool = False) -> list[Control]:
        """It replaces those of its subject that it outlasts; a downtime, the one with the same start.

        With `beneath`, those that end sooner stay on top of it. Returns what it has replaced.
        """
        replaced = [
            other
            for other in self._by_scope.get(change.scope, {}).values()
            if _subject(other) == _subject(change)
            and (
                _is_downtime(change)
                or end_of(other) == end_of(change)
                or (end_of(other) < end_of(change) and not beneath)
            )
        ]
        for other in replaced:
            self.drop(other)
        key = f"{change.scope} {_subject(change)} until {change.until}"
        self._by_scope.setdefault(change.scope, {})[key] = change
        self._note(change, key, change)
        self._marks.expire_at(self._next_time(change))
        return [each for each in replaced if end_of(each) > self._now]

    def drop(self, change: Control) -> None:
        change = change.closure if isinstance(change, Occurrence) else change
        changes = self._by_scope[change.scope]
        key = next(key for key, each in changes.items() if each == change)
        del changes[key]
        self._note(change, key, None)

    def reconfigure(self, config: Config) -> None:
        for change in sorted(self._stored(), key=end_of, reverse=True):
            if name := config.renames.get(change.scope.entry or ""):
                self.drop(change)
                renamed = replace(change, scope=Scope.of(**change.scope.names | {"entry": name}))
                self.put(renamed, beneath=True)
        skipped = {}
        for change in self._stored():
            if isinstance(change, Closure) and change.who == IN_FILE:
                skipped[change.scope, change.every] = change.skipped
                self.drop(change)
        # Of two that start together the longer must stay.
        for downtime in sorted(config.downtimes, key=end_of):
            self.put(replace(downtime, skipped=skipped.get((downtime.scope, downtime.every))))
        self._in_file = config.recurrences
        self._marks.expire_at(self._next_edge_in_file())

    def follow(self, announced: Iterable[Closure]) -> tuple[list[Closure], list[Closure]]:
        """Make these the downtimes from feeds. Returns those that have come, and those that have gone."""
        stored = (each for each in self._stored() if isinstance(each, Closure) and each.announcement)
        old = dict.fromkeys(each for each in stored if end_of(each) > self._now)
        new = dict.fromkeys(with_overrules(announced, old, self._now))
        come, gone = [each for each in new if each not in old], [each for each in old if each not in new]
        for each in gone:
            self.drop(each)
        for each in come:
            self.put(each)
        return [e for e in come if e.occurrence(self._now)], [e for e in gone if e.occurrence(self._now)]

    def overruled(self, scope: Scope) -> list[Closure]:
        """The announced downtimes that an operator keeps open."""
        own = (each for each in self._of(scope) if isinstance(each, Closure) and each.overruled_by)
        return [each for each in own if (each.skipped or 0) > max(self._now, each.start)]

    def shift(self, seconds: float) -> None:
        """The clock has been set. What was given a length keeps it; a downtime keeps its dates."""
        timed = [each for each in self._stored() if end_of(each) > self._now and not _is_downtime(each)]
        for change in timed:
            self.drop(change)
        self._now += seconds
        for change in timed:
            self.put(_shifted(change, seconds), beneath=True)
        self._marks.orders_changed.set()

    def rewind(self) -> None:
        """A control dated in the future was set under another clock, so it runs from now."""
        early = [each for each in self._stored() if _began(each) > self._now and not _is_downtime(each)]
        for change in early:
            self.drop(change)
        for change in early:
            self.put(_shifted(change, self._now - _began(change)), beneath=True)

    def expire(self, now: float) -> float:
        """Mark what has begun or run out. Returns when the next control does."""
        for change in self._stored():
            if self._now < end_of(change) <= now:
                log.info("ran out", scope=change.scope, what=_subject(change).split()[0], who=change.who)
            if self._next_time(change) <= now:
                self._mark(change)
        if self._next_edge_in_file() <= now:
            self._marks.mark_everything()
        self._now = now
        return min([self._next_edge_in_file(), *map(self._next_time, self._stored())])

    def tidy(self, proven: float) -> None:
        """Delete what has surely run out."""
        for change in self._stored():
            if end_of(change) <= proven:
                self.drop(change)

    def _next_time(self, change: Control) -> float:
        times = [end_of(change)]
        if isinstance(change, Closure):
            times += [change.start, change.deadline or inf, change.skipped or inf]
        if change.every and end_of(change) > self._now:
            times.append(change.every.next_edge(self._now))
        return min((time for time in times if time > self._now), default=inf)

    def _next_edge_in_file(self) -> float:
        return min((each.next_edge(self._now) for each in self._in_file), default=inf)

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
