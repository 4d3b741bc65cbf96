"""All that can be wrong with the broker. Each kind of fault is one function, which sees only the picture."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from broker.config.errors import dotted
from broker.engine.commands.base import cooperatively
from broker.model import scopes
from broker.model.decisions import Reason
from broker.model.health import HealthKey, health_key
from broker.model.limits import OVERRIDE_KEYS
from broker.model.messages import quoted, quoting
from broker.model.pilots import Outcome, State
from broker.model.scopes import Scope
from broker.model.units import format_duration, format_time
from broker.status.causes import gist, without_names
from broker.status.picture import EntryPicture, Picture
from broker.status.replies import Backoff, ProblemLevel

# Only `why` has the last two. An obstacle holds pilots back, perhaps because an operator wants that.
Level = ProblemLevel | Literal["obstacle", "info"]

_BUDGET_AHEAD = 7 * 86400  # For a budget that never renews.
_FAILURES_SHOWN_FOR = 3600
_COMPLETED_TO_CLEAR = 10
_HELD = "pilots are held: "  # How the reason of a back-off begins, if holds caused it.


@dataclass(frozen=True, slots=True)
class Condition:
    level: Level
    code: str
    scope: str  # A Scope; or the name of a source, a file, or "database".
    text: str
    clients: Sequence[str] = ()
    entries: Sequence[str] = ()  # Those affected, if the scope does not tell.
    hosts: Sequence[str] = ()  # That the affected pilots go through.
    nodes: Sequence[str] = ()  # On which they failed.
    count: int = 1  # Of the pilots affected; for a back-off, of the clients.
    cause: Hashable = None  # Equal in conditions that are one problem. None is equal to no other.
    reason: str = ""  # The part of the text that gives the cause, if that is not all of it.
    details: Sequence["Condition"] | None = None  # If given, `why` shows these in its place.


Found = Iterator[Condition]


async def faults(picture: Picture) -> list[Condition]:
    return [each async for each in cooperatively(each for find in _FAULTS for each in find(picture))]


def _reworded(fault: Condition, code: str, text: str) -> Condition:
    """The fault, with the code and text that `why` shows for it."""
    return replace(fault, details=[replace(fault, code=code, text=text)])


def _database(picture: Picture) -> Found:
    if error := picture.database.error:
        yield Condition("error", "database", "database", f"nothing is submitted: {error}")


def sources(picture: Picture) -> Found:
    names = {each.name for each in picture.entries}
    for name, source in picture.sources.items():
        if source.error and picture.depends_on(name):
            fault = Condition("error", "source", name, f"this source cannot be read: {source.error}")
            yield _reworded(fault, "source", f"{name} cannot be read: {source.error}")
        for notice in source.notices:
            clients = [notice.client] if notice.client else []
            entries = [notice.entry] if notice.entry in names else []
            reason = notice.text.replace(f"the ad {notice.ad!r}", "an ad")
            # Of its other notices, a source has itself added up those that are alike.
            cause = name, gist(reason, [notice.entry or ""]) if notice.entry or notice.ad else reason
            yield Condition(
                "warning", "notice", name, notice.text, clients, entries, cause=cause, reason=reason
            )


def orders(picture: Picture) -> Found:
    for (collector, _), outbox in picture.engine.orders.outboxes.items():
        if outbox.error:
            text = f"orders for glideins do not reach the collector {collector}: {outbox.error}"
            own = (each for each in picture.entries if each.name in outbox.entries)
            entries = sorted(each.name for each in own if each.only is None or collector in each.collectors())
            # A daemon that withdraws its predecessor's orders does not know whose they were.
            if entries or picture.scopes is None:
                cause = collector, gist(outbox.error)
                yield Condition("warning", "orders", collector, text, entries=entries, cause=cause)


def services(picture: Picture) -> Found:
    for fault in picture.engine.ledger.faults:
        entries = [name for name in picture.by_name if name in fault.entries]
        if entries or picture.scopes is None:
            found = Condition(fault.level, fault.code, fault.subject, fault.text, entries=entries)
            yield _reworded(found, fault.code, f"{fault.subject}: {fault.text}")


def backends(picture: Picture) -> Found:
    for name, backend in picture.backends.items():
        if backend.ok or not picture.includes(scope := scopes.backend(name)):
            continue
        if backend.error:
            fault = Condition("error", "backend", scope, backend.error)
            yield _reworded(fault, "unlisted", f"{name} cannot be listed: {backend.error}")
        else:
            yield Condition("warning", "backend", scope, "it has not been listed yet", details=())


def _budgets(picture: Picture) -> Found:
    exhausted = picture.scopes_limited_by("budget") if picture.budgets else ()
    for budget in picture.budgets:
        scope = Scope.parse(budget.scope)
        used = f"{round(budget.used or 0, 2):,} of {budget.limit or 0:,} {budget.unit} are used"
        if budget.scope in exhausted:
            yield Condition("error", "budget", scope, f"its budget holds back pilots: {used}")
        elif budget.runs_out is not None and budget.runs_out < (budget.renews or picture.now + _BUDGET_AHEAD):
            text = f"at this pace its budget runs out on {format_time(budget.runs_out).split()[0]}: {used}"
            yield Condition("forecast", "budget", scope, text)


def backoffs(picture: Picture) -> Found:
    """One for each cause at a sub-entry, however many clients it fails."""
    for entry in picture.entries:
        failing: dict[tuple[str, str], list[Backoff]] = defaultdict(list)
        for each in entry.backed_off:
            failing[each.sub_entry, _gist_at(entry, each.sub_entry, each.reason)].append(each)
        for (sub_entry, cause), own in failing.items():
            scope, details = scopes.sub_entry(entry.name, sub_entry), []
            for each in own:
                closed = f"is backed off until {format_time(each.until)}"
                how = closed if each.until > picture.now else "gets one probe pilot at a time"
                text = f"{sub_entry} {how}, because {each.reason}"
                details.append(Condition("error", "backoff", scope, text, [each.client]))
            clients = [each.client for each in own]
            yield Condition(
                "error",
                "backoff",
                scope,
                f"backed off for {', '.join(clients)}, because {own[0].reason}",
                clients,
                hosts=entry.hosts(sub_entry),
                count=len(own),
                cause=cause,
                reason=own[0].reason,
                details=details,
            )


def credentials(picture: Picture) -> Found:
    for each in picture.credentials:
        if picture.engine.ledger.credentials[Path(each.file), each.kind].lapse:
            continue  # Its issuer has one condition for all its tokens.
        # Files that are named after their entries have one renewer.
        files = without_names(each.file, each.entries[:1] if len(each.entries) == 1 else ())
        if each.problem:
            cause = files, gist(each.problem, [each.file])
            yield Condition("error", "credential", each.file, each.problem, entries=each.entries, cause=cause)
        elif each.expires_soon and each.expires:
            text = f"this {each.kind} expires in {format_duration(each.expires - picture.now)}"
            fault = Condition(
                "forecast",
                "credential",
                each.file,
                text,
                entries=each.entries,
                cause=(files, "expires"),
                reason=f"{each.file} expires at {format_time(each.expires)}",
            )
            yield _reworded(fault, "credential", fault.reason)


def _held(picture: Picture) -> Found:
    """One for each cause at a sub-entry."""
    full = picture.scopes_limited_by("max_held")
    for entry in (each for each in picture.entries if each.counts().held):
        found: dict[tuple[str, str], Counter[tuple[str, str]]] = defaultdict(Counter)
        held = Counter((each.place, each.reason) for each in entry.pilots(State.HELD))
        for (place, reason), count in held.items():
            cause = _gist_at(entry, place.sub_entry, reason)
            found[place.sub_entry, cause][place.client, reason] += count
        at_limit = not full.isdisjoint(entry.scopes)
        for (sub_entry, cause), own in found.items():
            [((_, reason), _)] = own.most_common(1)
            text = f"{own.total()} held" + ", and max_held is reached" * at_limit + (reason and f": {reason}")
            yield Condition(
                "error" if at_limit else "warning",
                "held",
                entry.scope_of(sub_entry),
                text,
                sorted({client for client, _ in own}),
                hosts=entry.hosts(sub_entry),
                count=own.total(),
                cause=cause,
                reason=reason or "no reason is given",
            )


def _stalls(picture: Picture) -> Found:
    """One for each sub-entry."""
    unlisted = {name for name, each in picture.backends.items() if each.error}
    for entry in (each for each in picture.entries if each.stalled):
        waiting: dict[str, dict[str, int]] = defaultdict(dict)
        for key in filter(entry.wants_pilots, entry.stalled):
            waiting[key.sub_entry][key.client] = entry.stalled[key]
        after = format_duration(picture.engine.config.upkeep_of(entry.name).stall_after or 0)
        for sub_entry, by_client in waiting.items():
            pilots = [each for each in entry.pilots(State.IDLE) if each.place.sub_entry == sub_entry]
            said = next((text for text, _ in Counter(each.reason for each in pilots).most_common()), "")
            idle, reason = sum(by_client.values()), f"none has started in {after}" + (said and f": {said}")
            # Pilots wait either behind their gateway, or in the back end's own queue.
            hosts, queues = entry.hosts(sub_entry), frozenset(each.place.backend for each in pilots)
            if queues and queues <= unlisted:  # Its last known pilots only seem to wait.
                continue
            where = tuple(hosts) if any(each.at_site for each in pilots) else queues
            yield Condition(
                "warning",
                "stall",
                scopes.sub_entry(entry.name, sub_entry),
                f"stalled for {', '.join(by_client)}: {idle} idle, and {reason}",
                list(by_client),
                hosts=hosts,
                count=idle,
                cause=(where, _gist_at(entry, sub_entry, said)),
                reason=reason,
            )


def _overlays(picture: Picture) -> Found:
    for each in picture.engine.config.warnings if picture.scopes is None else ():
        text, cause = f"{dotted(each.key)} {each.text}", (each.file, each.key[0], len(each.key))
        yield Condition("warning", "overlay", str(each.file), text, cause=cause)


def failures(picture: Picture) -> Found:
    """One for each pilot that failed lately with a message, until enough later ones have completed."""
    completed = Counter[HealthKey]()
    for pilot in list(picture.engine.ledger.latest_ended):
        ending, key = pilot.ending, health_key(pilot.place)
        completed[key] += bool(ending and ending.outcome is Outcome.COMPLETED)
        if not (ending and ending.outcome is Outcome.FAILED and ending.message):
            continue
        entry, recent = picture.by_name.get(key.entry), picture.now - pilot.since < _FAILURES_SHOWN_FOR
        if entry and recent and completed[key] < _COMPLETED_TO_CLEAR and entry.wants_pilots(key):
            reason, node = quoting("pilots fail", ending.message), ending.node or pilot.node
            yield Condition(
                "warning",
                "failed",
                entry.scope_of(key.sub_entry),
                quoting("1 failed" + (node and f" on {node}"), ending.message),
                [key.client],
                hosts=entry.hosts(key.sub_entry),
                nodes=[node] if node else [],
                cause=_gist_at(entry, key.sub_entry, reason),
                reason=reason,
            )


def unmet(picture: Picture) -> Found:
    """Requests that get fewer pilots than they lack."""
    for entry in picture.entries:
        # A deal that fell on a full sub-entry leaves a request short only until the next.
        for decision in (each for each in entry.held_back if each.reason.code != "met"):
            reason, short = decision.reason, decision.wanted - decision.submit
            yield Condition(
                "unmet",
                reason.code,
                reason.scope,
                f"{short} more wanted, but {reason.text}",
                [decision.client],
                [entry.name],
                count=short,
                cause=(reason.code, _origin(entry, reason)),
                reason=reason.text,
            )


def _origin(entry: EntryPicture, reason: Reason) -> Hashable:
    """What entries that are held back by one setting, or by one command, have in common."""
    scope, engine = reason.scope, entry.engine
    if scope.entry is None:
        return scope
    if reason.code not in OVERRIDE_KEYS:
        return without_names(reason.text, [scope, entry.name, scope.sub_entry or ""])
    # A sub-entry without a limit of its own has a share of its entry's.
    limits = (engine.ledger.controls.limits(engine.config, each) for each in (scope, entry.scope))
    override = next((each[reason.code].override for each in limits if reason.code in each), None)
    return scope.client, override and (override.who, override.reason)


def _gist_at(entry: EntryPicture, sub_entry: str, reason: str) -> str:
    """Of the site's own words, which held and failed pilots share with the back-off that they cause."""
    names, reason = [entry.name, *entry.hosts(sub_entry)], quoted(reason.removeprefix(_HELD))
    return gist(reason, [*names, sub_entry] if len(entry.sub_entries) > 1 else names)


_FAULTS = (
    _database,
    sources,
    services,
    orders,
    backends,
    _budgets,
    backoffs,
    credentials,
    _held,
    _stalls,
    _overlays,
)
