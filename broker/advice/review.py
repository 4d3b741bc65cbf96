"""Holds an entry's history against its settings of today."""

from collections.abc import Iterator
from dataclasses import dataclass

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
        if useless := list(rules.no_work(whole)):
            yield from useless
            return
        yield from self._for_limits(whole)
        for part in (*whole.by_sub_entry(self.entry), *whole.by_client(self.entry)):
            if self.is_open(part.scope):
                yield from list(rules.no_work(part)) or [*self._for_limits(part), *self._for_glideins(part)]

    def limit(self, scope: Scope, key: str) -> int | None:
        limit = self.engine.ledger.controls.limits(self.engine.config, scope).get(key)
        return None if limit is None or limit.value is None else int(limit.value)

    def _for_limits(self, whole: History) -> Iterator[Proposal]:
        scope, limit = whole.scope, self.limit(whole.scope, "max_total")
        if limit and self._may_want_more(scope, limit) and (history := self._since_set(whole, "max_total")):
            yield from rules.max_total(history, limit)
        if not scope.sub_entry and not scope.client and (history := self._since_set(whole, "max_idle")):
            yield from rules.max_idle(
                history, self.limit(scope, "max_idle"), self.engine.config.broker.interval
            )

    def _since_set(self, history: History, key: str) -> History | None:
        """What has happened since an operator set the limit. One that was set for a while is left to them."""
        limit = self.engine.ledger.controls.limits(self.engine.config, history.scope).get(key)
        if limit and limit.override:
            if limit.override.until is not None or limit.override.every:
                return None
            history = history.after(limit.override.at)
        return history if rules.can_judge(history) else None

    def _may_want_more(self, scope: Scope, limit: int) -> bool:
        """Not if the requests themselves stop at the limit."""
        by_client = self.engine.ledger.demand.by_entry().get(self.entry, {})
        totals = [added_up(own)[1] for client, own in by_client.items() if scope.client in (None, client)]
        return None in totals or sum(filter(None, totals)) != limit

    def _for_glideins(self, history: History) -> Iterator[Proposal]:
        if client := history.scope.client:
            launches = (
                sub.launch(client) for sub in self.engine.config.entries[self.entry].sub_entries.values()
            )
            glideins = [each.pilot.glidein for each in launches if each]
            # The setting would turn another sub-entry's executable into a glidein.
            if glideins and all(glideins):
                yield from rules.idle_timeout(history, max(each.idle_timeout for each in glideins if each))
