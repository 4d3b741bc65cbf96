"""Keeps what real pilots show of an entry: the slots that they offer, and how long they take to come."""

from collections import Counter
from dataclasses import replace

from broker.model.slots import Learnt, SeenSlot

_MOST_SLOTS = 4
_MOST_ALIKE = 2  # More than one, so that a job that rules out one node does not rule out the entry.
_OUTDATED_AFTER = 86400  # Counted back from the newest slot.
_WEIGHT_OF_NEWEST = 0.3


def valid_for(learnt: Learnt | None, settings: str, now: float) -> Learnt:
    """Slots are forgotten when the entry's settings change. The site's queue stays what it was."""
    if learnt is None:
        return Learnt(settings)
    return learnt if learnt.settings == settings else Learnt(settings, now, (), learnt.lead_time)


def with_slot(learnt: Learnt, new: SeenSlot, submitted: float, now: float) -> Learnt:
    if submitted < learnt.since:
        return learnt
    others = (each for each in learnt.slots if each.at > now - _OUTDATED_AFTER)
    kept: list[tuple[int, SeenSlot]] = []
    alike = Counter[str]()
    for each in (replace(new, at=now), *others):
        if not kept or (each.node, each.hardware) != (new.node, new.hardware):
            alike[each.hardware] += 1
            kept.append((alike[each.hardware], each))
    # Variety goes before a second of a kind.
    chosen = [each for nth, each in sorted(kept, key=lambda pair: pair[0]) if nth <= _MOST_ALIKE]
    return replace(learnt, slots=tuple(chosen[:_MOST_SLOTS]))


def with_lead_time(learnt: Learnt, seconds: float) -> Learnt:
    before = learnt.lead_time or seconds
    return replace(learnt, lead_time=before + (seconds - before) * _WEIGHT_OF_NEWEST)
