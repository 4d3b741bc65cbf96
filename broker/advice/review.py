"""Holds an entry's history against its settings of today."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from broker.advice import rules
from broker.advice.history import History
from broker.advice.rules import Proposal
from broker.engine.engine import Engine
from broker.model.controls import ClosureKind
from broker.model.requests import added_up
from broker.model.scopes import Scope


@dataclass
class Review:
    engine: Engine
    entry: str
    selected: set[Scope]  # Empty for all.

    def is_open(self, scope: Scope) -> bool:
        """A downtime passes. A pause or a drain is an operator's judgement already."""
        entry = self.engine.config.entries.get(self.entry)
        if not entry or not entry.enabled or (scope.client and not entry.allows(scope.client)):
            return False
        sub_entry = entry.sub_entries.get(scope.sub_entry or "")
        if scope.sub_entry and not (sub_entry and sub_entry.enabled):
            return False
        return all(each.kind is ClosureKind.DOWNTIME for each in self.engine.ledger.controls.closures(scope))

    def proposals(self, whole: History) -> Iterator[Proposal]:
        if self._is_selected(whole) and (useless := list(rules.no_work(whole))):
            yield from useless
            return
        parts = [*whole.by_sub_entry(self.entry), *whole.by_client(self.entry)]
        # One max_idle for the whole entry, where that will do.
        queues = [whole] if self._is_selected(whole) and rules.is_one_queue(whole) else parts
        for history in (whole, *parts):
            if not (self.is_open(history.scope) and self._is_selected(history)):
                continue
            if history is not whole and (useless := list(rules.no_work(history))):
                yield from useless
                continue
            yield from self._max_total(history)
            if any(history is each for each in queues):
                yield from self._max_idle(history)
            yield from self._idle_timeout(history)

    def limit(self, scope: Scope, key: str) -> int | None:
        value = self.engine.ledger.controls.limit(self.engine.config, scope, key).value
        return None if value is None else int(value)

    def _scopes_of(self, history: History) -> list[set[Scope]]:
        """For each of its places."""
        return [set(self.engine.config.scopes_of(place)) for place in history.places]

    def _is_selected(self, history: History) -> bool:
        """Only if all of its pilots are."""
        return not self.selected or all(self.selected & own for own in self._scopes_of(history))

    def _max_total(self, whole: History) -> Iterator[Proposal]:
        scope, limit = whole.scope, self.limit(whole.scope, "max_total")
        if limit and self._may_want_more(scope, limit) and (history := self._since_set(whole, "max_total")):
            around = product(sorted(set.intersection(*self._scopes_of(history))), ("max_total", "max_cores"))
            others = {each: value for each in around if (value := self.limit(*each)) is not None}
            others.pop((scope, "max_total"))
            yield from rules.max_total(history, limit, others, self.engine.config.broker.interval)

    def _max_idle(self, whole: History) -> Iterator[Proposal]:
        closures = map(self.engine.ledger.controls.closures, set.union(*self._scopes_of(whole)))
        if any(each.active for own in closures for each in own):  # No wonder that its queue stands still.
            return
        if (history := self._since_set(whole, "max_idle")) and rules.is_one_queue(history):
            limit = self.limit(whole.scope, "max_idle")
            yield from rules.max_idle(history, limit, self.engine.config.broker.interval)

    def _since_set(self, history: History, key: str) -> History | None:
        """What has happened since an operator set the limit. One that changes with time is left to them."""
        limit = self.engine.ledger.controls.limit(self.engine.config, history.scope, key)
        if any(each.until is not None or each.every for each in limit.layers):
            return None
        history = history.after(limit.override.at) if limit.override else history
        return history if rules.can_judge(history) else None

    def _may_want_more(self, scope: Scope, limit: int) -> bool:
        """Not if the requests themselves stop at the limit."""
        by_client = self.engine.ledger.demand.by_entry().get(self.entry, {})
        totals = [added_up(own)[1] for client, own in by_client.items() if scope.client in (None, client)]
        return None in totals or sum(filter(None, totals)) != limit

    def _idle_timeout(self, history: History) -> Iterator[Proposal]:
        if client := history.scope.client:
            launches = (
                sub.launch(client) for sub in self.engine.config.entries[self.entry].sub_entries.values()
            )
            glideins = [each.pilot.glidein for each in launches if each]
            # The setting would turn another sub-entry's executable into a glidein.
            if glideins and all(glideins):
                yield from rules.idle_timeout(history, max(each.idle_timeout for each in glideins if each))
