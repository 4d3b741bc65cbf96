"""All that can be wrong with the broker, or worth telling about an entry. Each condition is one function.

A fault is something wrong: it is among the warnings, and `why` gives it for the entries that it affects.
A note only explains, so it is computed for one entry, by `why`. `why` keeps the order of this file.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from broker.engine.commands.base import cooperatively
from broker.engine.orders import TAKE_NO_ORDERS
from broker.engine.upkeep import check_releases
from broker.model import scopes
from broker.model.controls import signature
from broker.model.health import HealthKey
from broker.model.messages import quoting
from broker.model.pilots import Outcome, State
from broker.model.records import Pilot
from broker.model.requests import added_up
from broker.model.scopes import Scope
from broker.model.units import format_duration, format_time
from broker.policy.orders import is_retiring
from broker.policy.releases import is_curable
from broker.status.picture import Backoff, EntryPicture, Picture
from broker.store.rows import Rows

# An error stops pilots from being sent, and a forecast will. Notes have the last two levels: an obstacle
# holds pilots back, perhaps because an operator wants that.
FaultLevel = Literal["error", "warning", "forecast"]
Level = FaultLevel | Literal["obstacle", "info"]
# Warnings of one level are shown in this order.
FaultCode = Literal[
    "database", "backend", "budget", "source", "notice", "credential", "orders", "backoff", "held", "stall"
]

_BUDGET_AHEAD = 7 * 86400  # For a budget that never renews.
_MOST_REASONS = 5  # A site may word its reason anew for each pilot.


@dataclass(frozen=True, slots=True)
class Condition:
    level: Level
    code: str
    scope: str  # A Scope; or the name of a source, a file, or "database".
    text: str
    client: str | None = None
    entries: Sequence[str] = ()  # Those affected, if the scope does not tell.
    count: int = 0  # Of the clients or pilots affected, for a metric.
    details: Sequence["Condition"] | None = None  # If given, `why` shows these in its place.


Found = Iterator[Condition]
_FAULTS: list[Callable[[Picture], Found]] = []
_FOR_WHY: list[Callable[[Picture], Found]] = []


def _fault(find: Callable[[Picture], Found]) -> None:
    _FAULTS.append(find)
    _FOR_WHY.append(lambda picture: _at_entry(find(picture), picture.entries[0]))


def _warning_only(find: Callable[[Picture], Found]) -> None:
    """A fault that `why` already gives through a decision or a note."""
    _FAULTS.append(find)


def _note(find: Callable[[EntryPicture], Found]) -> None:
    _FOR_WHY.append(lambda picture: find(picture.entries[0]))


async def faults(picture: Picture) -> list[Condition]:
    return [each async for each in cooperatively(each for find in _FAULTS for each in find(picture))]


def explanation(picture: Picture, endings: Rows) -> list[Condition]:
    """For a picture of one entry, and that entry's latest pilots to end."""
    [entry] = picture.entries
    decided = list(_decisions(entry))
    # What closes the entry matters also while nothing is wanted, but need not be said twice.
    said = {(each.code, each.scope) for each in decided}
    others = [each for find in _FOR_WHY for each in find(picture) if (each.code, each.scope) not in said]
    return [*decided, *others, *_endings(entry, endings)]


def _at_entry(found: Found, entry: EntryPicture) -> Found:
    for fault in found:
        scope = fault.scope if isinstance(fault.scope, Scope) else entry.scope
        if scope in entry.scopes and (not fault.entries or entry.name in fault.entries):
            shown = [fault] if fault.details is None else fault.details
            yield from (replace(each, scope=scope) for each in shown)


def _obstacle_if(holds_back: bool) -> Level:
    return "obstacle" if holds_back else "info"


def _reworded(fault: Condition, code: str, text: str) -> Condition:
    """The fault, with the code and text that `why` shows for it."""
    return replace(fault, details=[replace(fault, code=code, text=text)])


def _decisions(entry: EntryPicture) -> Found:
    for decision in entry.decisions:
        reason, client, short = decision.reason, decision.client, decision.wanted - decision.submit
        text = f"{short} more wanted, but {reason.text}" if short > 0 else reason.text
        yield Condition(_obstacle_if(short > 0), reason.code, reason.scope, text, client)
        for other in dict.fromkeys(decision.blocked.values()):
            if other != reason:
                yield Condition("obstacle", other.code, other.scope, other.text, client)


@_note
def _no_request(entry: EntryPicture) -> Found:
    seen = entry.engine.ledger.demand.last_seen(entry.name)
    for client in sorted(seen.keys() - entry.requests.keys()):
        when = f"{format_duration(entry.now - seen[client])} ago, at {format_time(seen[client])}"
        text = f"no request; the last was seen {when}"
        yield Condition(_obstacle_if(not entry.requests), "no_request", entry.scope, text, client)
    if not entry.requests and not seen:
        yield Condition("obstacle", "no_request", entry.scope, "no request, and none has ever been seen")


@_warning_only
def _database(picture: Picture) -> Found:
    if error := picture.database.error:
        yield Condition("error", "database", "database", f"nothing is submitted: {error}")


@_fault
def _sources(picture: Picture) -> Found:
    for name, source in picture.sources.items():
        if source.error:
            fault = Condition("error", "source", name, f"this source cannot be read: {source.error}")
            yield _reworded(fault, "source", f"{name} cannot be read: {source.error}")
        for notice in source.notices:
            client, entries = notice.client, [notice.entry] if notice.entry else []
            fault = Condition("warning", "notice", name, notice.text, client, entries, details=())
            # `why` asks about one entry, and leaves out demand that this entry could never serve.
            entry = picture.entries[0].settings if picture.entries else None
            servable = entry and (not client or entry.allows(client))
            yield _reworded(fault, "not_served", notice.text) if servable else fault


@_note
def _closed(entry: EntryPicture) -> Found:
    if not entry.settings or not entry.settings.enabled:
        how = "disabled in" if entry.settings else "no longer in"
        yield Condition("obstacle", "disabled", entry.scope, f"{entry.name} is {how} the file")
    for scope in entry.scopes:
        for closure in entry.engine.ledger.controls.closures(scope):
            text = f"{scope} has a {closure.kind} from {format_time(closure.start)}, set {signature(closure)}"
            if closure.deadline is not None:
                text += f"; what still runs at {format_time(closure.deadline)} is removed"
            code = "downtime" if closure.kind == "downtime" else "paused"
            yield Condition(_obstacle_if(closure.start <= entry.now), code, scope, text)


@_note
def _retiring(entry: EntryPicture) -> Found:
    ledger, due, told = entry.engine.ledger, Counter[str](), Counter[str]()
    for place in ledger.pilots.places(entry.name):
        if closures := ledger.controls.retiring_at(ledger.config, place):
            running = ledger.pilots.at(place, State.RUNNING)
            pilots = [each for each in running if is_retiring(closures, each, entry.now)]
            due[place.client] += len(pilots)
            told[place.client] += sum(map(entry.engine.orders.takes_orders, pilots))
    for client in sorted(due):
        scope = scopes.entry_client(entry.name, client)
        if told[client]:
            text = f"{told[client]} running are told to retire: to start no payload, and leave after the last"
            yield Condition("info", "retiring", scope, text, client)
        if untold := due[client] - told[client]:
            text = f"{untold} running cannot be told to retire, as they {TAKE_NO_ORDERS}"
            yield Condition("info", "retiring", scope, text, client)


@_fault
def _orders(picture: Picture) -> Found:
    for destination, outbox in picture.engine.orders.outboxes.items():
        if outbox.error:
            text = f"orders for glideins do not reach the collector {destination.collector}: {outbox.error}"
            # A daemon that withdraws its predecessor's orders does not know whose they were.
            entries, details = sorted(outbox.entries), None if outbox.entries else ()
            yield Condition("warning", "orders", destination.collector, text, None, entries, details=details)


@_fault
def _backends(picture: Picture) -> Found:
    for name, backend in picture.backends.items():
        if backend.error:
            fault = Condition("error", "backend", scopes.backend(name), backend.error)
            yield _reworded(fault, "unlisted", f"{name} cannot be listed: {backend.error}")
        elif not backend.ok:
            text = "it has not been listed yet"
            yield Condition("warning", "backend", scopes.backend(name), text, details=())


@_warning_only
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


@_fault
def _backoffs(picture: Picture) -> Found:
    """One for each sub-entry, however many clients it fails."""
    failing: dict[Scope, list[Backoff]] = defaultdict(list)
    for backoff in (each for entry in picture.entries for each in entry.backed_off):
        failing[scopes.sub_entry(backoff.entry, backoff.sub_entry)].append(backoff)
    for scope, own in failing.items():
        details = []
        for each in own:
            closed = f"is backed off until {format_time(each.until)}"
            how = closed if each.until > picture.now else "gets one probe pilot at a time"
            text = f"{each.sub_entry} {how}, because {each.reason}"
            details.append(Condition("error", "backoff", scope, text, each.client))
        text = f"backed off for {', '.join(each.client for each in own)}, because {own[0].reason}"
        yield Condition("error", "backoff", scope, text, count=len(own), details=details)


@_fault
def _credentials(picture: Picture) -> Found:
    for each in picture.credentials:
        if each.problem:
            yield Condition("error", "credential", each.file, each.problem, entries=each.entries)
        elif each.expires_soon and each.expires:
            text = f"this {each.kind} expires in {format_duration(each.expires - picture.now)}"
            fault = Condition("forecast", "credential", each.file, text, entries=each.entries)
            yield _reworded(fault, "credential", f"{each.file} expires at {format_time(each.expires)}")


@_warning_only
def _held(picture: Picture) -> Found:
    full, live = picture.scopes_limited_by("max_held"), picture.engine.ledger.pilots
    for entry in picture.entries:
        if held := live.counts(entry.scope).held:
            pilots = (pilot for place in live.places(entry.name) for pilot in live.at(place, State.HELD))
            [(reason, _)] = Counter(pilot.reason for pilot in pilots).most_common(1)
            reason = reason and f": {reason}"
            if full.isdisjoint(entry.scopes):
                yield Condition("warning", "held", entry.scope, f"{held} held{reason}")
            else:
                yield Condition("error", "held", entry.scope, f"{held} held, and max_held is reached{reason}")


@_warning_only
def _stalls(picture: Picture) -> Found:
    """One for each sub-entry."""
    for entry in (each for each in picture.entries if each.stalled):
        waiting: dict[str, dict[str, int]] = defaultdict(dict)
        for key in filter(entry.wants_pilots, entry.stalled):
            waiting[key.sub_entry][key.client] = entry.stalled[key]
        after = format_duration(picture.engine.config.upkeep_of(entry.name).stall_after or 0)
        for sub_entry, by_client in waiting.items():
            scope, idle = scopes.sub_entry(entry.name, sub_entry), sum(by_client.values())
            text = f"stalled for {', '.join(by_client)}: {idle} idle, and none has started in {after}"
            yield Condition("warning", "stall", scope, text, count=idle)


@_note
def _smaller_batches(entry: EntryPicture) -> Found:
    for place, refusal in entry.engine.ledger.batch_sizes.recent().items():
        if place.entry == entry.name:
            text = f"{place.sub_entry} gets smaller batches, as it refused {refusal.pilots}: {refusal.reason}"
            scope = scopes.sub_entry(entry.name, place.sub_entry)
            yield Condition("info", "refused", scope, text, place.client)


@_note
def _learnt(entry: EntryPicture) -> Found:
    for client in sorted(entry.engine.ledger.demand.last_seen(entry.name)):
        if (learnt := entry.engine.ledger.demand.learnt(entry.name, client)) and learnt.slots:
            slot = learnt.slots[0]
            resources = slot.shape.describe(range(4 if slot.shape.gpus else 3))
            text = f"a recent pilot offered {resources} on {slot.node}"
            if learnt.lead_time:
                text += f"; a new one takes about {format_duration(learnt.lead_time)} to join the pool"
            yield Condition("info", "learnt", scopes.entry_client(entry.name, client), text, client)


@_note
def _not_running(entry: EntryPicture) -> Found:
    """The live pilots that do not run, by client, sub-entry and state."""
    groups: dict[tuple[str, str, State], list[Pilot]] = defaultdict(list)
    for client in entry.clients:
        for pilot in entry.engine.ledger.pilots.of(entry.name, client, *(set(State) - {State.RUNNING})):
            groups[client, pilot.place.sub_entry, pilot.state].append(pilot)
    for (client, sub_entry, state), pilots in sorted(groups.items()):
        longest = format_duration(entry.now - min(pilot.since for pilot in pilots))
        text = f"{len(pilots)} {state.replace('_', ' ')} at {sub_entry}, for up to {longest}"
        code = "waiting" if state in (State.IDLE, State.IN_DOUBT) else state.value
        if state is State.IDLE and HealthKey(entry.name, sub_entry, client) in entry.stalled:
            code, text = "stalled", f"{text}, and none has started there lately"
        reasons = Counter(p.reason or (p.native_state if state is State.UNKNOWN else "") for p in pilots)
        normal = code in ("waiting", "leaving") and not (state is State.IN_DOUBT and any(reasons))
        scope = scopes.sub_entry(entry.name, sub_entry)
        yield Condition(_obstacle_if(not normal), code, scope, text + _listed(reasons), client)


@_note
def _left_by_upkeep(entry: EntryPicture) -> Found:
    """Why upkeep does not release or remove pilots."""
    ledger, upkeep = entry.engine.ledger, entry.engine.config.upkeep_of(entry.name)
    for client in entry.clients:
        scope = scopes.entry_client(entry.name, client)
        curable = [p for p in ledger.pilots.of(entry.name, client, State.HELD) if is_curable(p, upkeep.held)]
        if reasons := Counter(check_releases(ledger, curable).withheld.values()):
            text = f"{reasons.total()} held cannot be released now{_listed(reasons)}"
            yield Condition("obstacle", "held", scope, text, client)
        at_site = sum(pilot.at_site for pilot in ledger.pilots.of(entry.name, client, State.IDLE))
        requested, _ = added_up(entry.requests.get(client, ()))
        if at_site > requested and not upkeep.remove_at_site:
            text = (
                f"{requested} idle are requested, but {at_site} have reached their site and may be running; "
                "upkeep removes such pilots only with remove_at_site"
            )
            yield Condition("info", "at_site", scope, text, client)


def _endings(entry: EntryPicture, newest_first: Rows) -> Found:
    by_outcome: dict[str, Rows] = defaultdict(list)
    for row in newest_first:
        by_outcome[row["outcome"]].append(row)
    for outcome, rows in by_outcome.items():
        last, ago = rows[0], format_duration(entry.now - rows[0]["ended"])
        exited = f" with exit status {last['exit_code']}" if last["exit_code"] else ""
        text = (
            f"{len(rows)} of the last {len(newest_first)} to end: {outcome.replace('_', ' ')}; most recently "
            f"pilot {last['id']} at {last['sub_entry']}, {ago} ago{exited}"
        )
        level = _obstacle_if(outcome in (Outcome.FAILED, Outcome.OUT_OF_MEMORY))
        yield Condition(level, "ended", entry.scope, quoting(text, last["message"]))


def _listed(reasons: Counter[str]) -> str:
    """The most common reasons, to append to a sentence. If they differ, each has its count."""
    alike = len(reasons) == 1
    del reasons[""]
    parts = [text if alike else f"{text} ({count})" for text, count in reasons.most_common(_MOST_REASONS)]
    parts += [f"and {len(reasons) - _MOST_REASONS} more reasons"] if len(reasons) > _MOST_REASONS else []
    return f": {'; '.join(parts)}" if parts else ""
