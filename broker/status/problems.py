"""Makes one problem of all the conditions that have one cause."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import get_args

from broker.engine.commands.base import cooperatively
from broker.model.scopes import Scope
from broker.model.text import listed
from broker.status.conditions import Condition, failures, faults, unmet
from broker.status.picture import Picture
from broker.status.replies import FaultCode, Problem, ProblemLevel

_LEVELS, _CODES = get_args(ProblemLevel), get_args(FaultCode)
_INTENDED = ("paused", "downtime")
# By the code of a fault: the reason for which it holds back requests.
_CONSEQUENCE = {"backend": "unlisted", "database": "unlisted", "held": "max_held"}


def rank(condition: Condition | Problem) -> tuple[int, int]:
    """The worst first. A closure is what an operator wanted, so it is the last of its level."""
    code = condition.code
    place = _CODES.index(code) if code in _CODES else len(_CODES) + (code in _INTENDED)
    return _LEVELS.index(condition.level), place


async def problems(picture: Picture) -> list[Problem]:
    found = await faults(picture)
    found += [each async for each in cooperatively(failures(picture))]
    explained: dict[str, set[str]] = defaultdict(set)  # By reason: the entries at which a fault gives it.
    async for fault in cooperatively(each for each in found if each.level != "forecast"):
        entries = picture.entries_of(fault.scope, fault.entries)
        everywhere = [each.name for each in picture.entries] if fault.code == "database" else ()
        explained[_CONSEQUENCE.get(fault.code, fault.code)].update(entries, everywhere)
    async for each in cooperatively(unmet(picture)):
        if explained[each.code].isdisjoint(picture.entries_of(each.scope)):
            found.append(each)
    groups: dict[Hashable, list[Condition]] = defaultdict(list)
    for number, each in enumerate(found):
        groups[number if each.cause is None else each.cause].append(each)
    merged = [_merged(picture, group) async for group in cooperatively(groups.values())]
    return sorted(merged, key=lambda each: (rank(each), -len(each.entries)))


def _merged(picture: Picture, group: list[Condition]) -> Problem:
    group.sort(key=lambda each: (rank(each), -each.count))
    entries = _once(name for each in group for name in picture.entries_of(each.scope, each.entries))
    places = _once(picture.shortest(each.scope) for each in group)
    hosts = _once(host for each in group for host in each.hosts)
    return Problem(
        level=group[0].level,
        code=group[0].code,
        text=group[0].text if len(group) == 1 else _text(group),
        where=_where(places, entries, hosts if all(each.hosts for each in group) else ()),
        scopes=[each for each in places if isinstance(each, Scope)],
        entries=entries,
        clients=sorted({client for each in group for client in each.clients}),
        hosts=hosts,
    )


def _once(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _where(places: Sequence[str], entries: Sequence[str], hosts: Sequence[str]) -> str:
    if len(places) == 1:
        return places[0]
    if len(hosts) == 1:
        return hosts[0]
    return f"entries/{entries[0]}" if len(entries) == 1 else f"{len(entries)} entries"


def _text(group: Sequence[Condition]) -> str:
    """What the cause has done in all, and the words of its worst case."""
    # A back-off only repeats the words of the pilots that caused it.
    telling = [each for each in group if each.code != "backoff"] or group
    reasons = _once(each.reason or each.text for each in telling if each.code == telling[0].code)
    reason = "e.g. " * (len(reasons) > 1) + reasons[0]
    counts: Counter[str] = Counter()
    for each in group:
        counts[each.code] += each.count
    if group[0].level == "unmet":
        return f"{counts.total()} more wanted, but {reason}"
    backed_off = len({each.scope for each in group if each.code == "backoff"})
    at_limit = all(each.level == "error" for each in group if each.code == "held")
    nodes = [node for node, _ in Counter(node for each in group for node in each.nodes).most_common()]
    effects = {
        "failed": f"{counts['failed']} failed" + (f" on {listed(nodes)}" if nodes else ""),
        "backoff": f"{backed_off} sub-entries backed off" if backed_off > 1 else "backed off",
        "held": f"{counts['held']} held" + ", and max_held is reached" * at_limit,
        "stall": f"{counts['stall']} idle are stalled",
        "credential": f"{counts['credential']} files",
        "overlay": f"{counts['overlay']} tables",
        "notice": f"{counts['notice']} times",
    }
    said = ", ".join(effects[code] for code in counts if code in effects)
    return f"{said}: {reason}" if said else reason
