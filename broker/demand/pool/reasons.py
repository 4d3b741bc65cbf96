"""Finds out why a job does not fit a slot. Runs only in a worker process."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice

from classad2 import ClassAd, ClassAdException, ExprTree

from broker.demand.pool import ads, slot
from broker.demand.pool.messages import JobGroup, Offer
from broker.model.slots import Shape
from broker.model.units import format_duration

_MOST_REASONS = 20
_MOST_EXAMPLES = 3
_TOKEN = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|=\?=|&&|\|\||[][(){}?]""")
_REQUIREMENTS = ExprTree("MY.Requirements")
_START = ExprTree("MY.Start")
_IN_TIME = ExprTree(slot.FINISHES_IN_TIME)

Slot = tuple[ClassAd, Shape]


def explain(unmatched: Sequence[tuple[JobGroup, ClassAd, int]], slots: Sequence[Slot]) -> list[str]:
    """A sentence for each reason. Each group comes with its ad, and the number of its jobs that are left."""
    numbers: Counter[str] = Counter()
    examples: dict[str, list[str]] = defaultdict(list)
    for group, ad, left in unmatched:
        reason = misfit(ad, slots)
        numbers[reason] += left
        examples[reason].append(group.first)
    shown = numbers.most_common(_MOST_REASONS)
    lines = [
        f"no entry fits {n} idle job{'s' * (n != 1)}, "
        f"such as {', '.join(examples[reason][:_MOST_EXAMPLES])}: {reason}"
        for reason, n in shown
    ]
    if others := numbers.total() - sum(n for _, n in shown):
        lines.append(f"no entry fits {others} more, for other reasons")
    return lines


def may_fit(job: ClassAd, offered: ClassAd, offer: Offer) -> bool:
    """Whether the job fits the offer, apart from what only a real pilot can show."""
    stated = {"arch", "opsys", *map(str.lower, offer.attributes)}

    def is_open(clause: ExprTree) -> bool:
        return any(slot.is_detected(name) and name not in stated for name in ads.slot_references(job, clause))

    return bool(
        offer.shape.holds(ads.need_of(job, offered))
        and ads.evaluated(_START, offered, job) is True
        and all(map(is_open, _failing(job, offered).values()))
    )


def misfit(job: ClassAd, slots: Sequence[Slot]) -> str:
    """Why the job fits none of these slots."""
    if not slots:
        return "no entry that this source may use has a pilot for the client"
    needs = [ads.need_of(job, ad) for ad, _ in slots]
    grown = (
        (index, ads.sized(ads.parsed(repr(ad)), Shape(*map(max, shape, needs[index]))))
        for index, (ad, shape) in enumerate(slots)
        if not shape.holds(needs[index])
    )
    only_small = [index for index, ad in grown if ads.matches(job, ad)]
    large = [ad for (ad, shape), need in zip(slots, needs, strict=True) if shape.holds(need)]
    if only_small or not large:
        nearest = min(only_small or range(len(slots)), key=lambda i: _shortage(slots[i][1], needs[i]))
        return _too_small(job, *slots[nearest], needs[nearest])
    accepted = [ad for ad in large if not _failing(job, ad)]
    if accepted and ads.evaluated(_REQUIREMENTS, job, accepted[0]) is not True:
        return "its requirements cannot be evaluated"
    if any(ads.evaluated(_IN_TIME, ad, job) is True for ad in accepted):
        return "the START setting of each entry that it accepts refuses it"
    if accepted:
        run_time = format_duration(ads.amount(ads.evaluated(ExprTree(slot.RUN_TIME), accepted[0], job)))
        return f"it states a run time of {run_time}, and no pilot that it accepts has that long for a job"
    return _unmet(job, min(large, key=lambda ad: len(_failing(job, ad))))


def _shortage(shape: Shape, need: Shape) -> float:
    return sum(wanted / max(have, 1) for have, wanted in zip(shape, need, strict=True) if wanted > have)


def _too_small(job: ClassAd, ad: ClassAd, shape: Shape, need: Shape) -> str:
    short = [index for index in range(len(shape)) if need[index] > shape[index]]
    text = f"it needs {need.describe(short)}, and the nearest entry offers {shape.describe(short)}"
    return f"{text}, so {_listed(failing)} fails" if (failing := _failing(job, ad)) else text


def _unmet(job: ClassAd, nearest: ClassAd) -> str:
    failing = _failing(job, nearest)
    names = sorted({name for clause in failing.values() for name in ads.slot_references(job, clause)})
    facts = [f"{name} = {nearest.lookup(name)!r:.100}" if name in nearest else f"no {name}" for name in names]
    has = f", which has {' and '.join(facts[:_MOST_EXAMPLES])}" if facts else ""
    return f"of its requirements, {_listed(failing)} fails at the nearest entry{has}"


def _listed(clauses: Iterable[str]) -> str:
    return " && ".join(f"({clause:.200})" for clause in islice(clauses, _MOST_EXAMPLES))


def _failing(job: ClassAd, at: ClassAd) -> dict[str, ExprTree]:
    clauses = _clauses(repr(job.lookup("Requirements"))) if "Requirements" in job else ()
    return {text: clause for text, clause in clauses if ads.evaluated(clause, job, at) is not True}


@lru_cache(maxsize=1024)
def _clauses(requirements: str) -> list[tuple[str, ExprTree]]:
    """The parts that must all be true. The bindings cannot take an expression apart."""
    found, todo = [], [requirements]
    while todo:
        text = todo.pop().strip()
        tokens = list(_outermost_tokens(text))
        cuts = [token.start() for token in tokens if token[0] == "&&"]
        if cuts and not any(token[0] in ("||", "?") for token in tokens):
            ends = zip([-2, *cuts], [*cuts, len(text)], strict=True)
            todo += reversed([text[start + 2 : end] for start, end in ends])
        elif [token.start() for token in tokens] == [0, len(text) - 1] and text[0] == "(":
            todo.append(text[1:-1])
        else:
            with suppress(ClassAdException):
                found.append((text, ExprTree(text)))
    return found


def _outermost_tokens(text: str) -> Iterator[re.Match[str]]:
    """The operators, strings and brackets that are inside no bracket."""
    depth = 0
    for token in _TOKEN.finditer(text):
        depth -= token[0] in (")", "]", "}")
        if not depth:
            yield token
        depth += token[0] in ("(", "[", "{")
