"""How operators' overrules carry over when feeds change their downtimes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from broker.model.controls import Closure, end_of
from broker.model.scopes import Scope

MOST_IN_A_SCOPE = 20  # The soonest count, and the others follow as those end.


def with_overrules(announced: Iterable[Closure], before: Iterable[Closure], now: float) -> Iterator[Closure]:
    """An overrule lasts to the end that the operator saw, so only an extension beyond it closes again."""
    overrules: dict[tuple[str | None, str | None], list[Closure]] = defaultdict(list)
    for each in before:
        if each.skipped is not None and each.skipped > now:
            overrules[each.announcement, each.scope.entry].append(each)
    unused = dict.fromkeys(each for own in overrules.values() for each in own)
    for closure in _soonest(announced):
        own = overrules.get((closure.announcement, closure.scope.entry), ())
        # An entry's overrule covers its sub-entries. A sub-entry's must not open the others.
        if found := [each for each in own if each.scope.sub_entry in (None, closure.scope.sub_entry)]:
            last = max(found, key=lambda each: each.skipped or 0)
            closure = replace(closure, skipped=last.skipped, overruled_by=last.overruled_by)
            for each in found:
                unused.pop(each, None)
        yield closure
    # A feed may drop a downtime and list it again. Until then its overrule is kept, and closes nothing.
    yield from (replace(each, start=each.skipped or 0, until=each.skipped) for each in unused)


def _soonest(announced: Iterable[Closure]) -> Iterator[Closure]:
    """Two feeds may list one downtime, and then the later end counts."""
    by_scope: dict[Scope, dict[tuple[str | None, float], Closure]] = defaultdict(dict)
    for each in sorted(announced, key=lambda each: (each.start, -end_of(each))):
        if len(own := by_scope[each.scope]) < MOST_IN_A_SCOPE:
            own.setdefault((each.announcement, each.start), each)
    return (each for own in by_scope.values() for each in own.values())
