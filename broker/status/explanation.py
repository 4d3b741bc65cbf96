"""All that is worth telling about one entry: its decisions, the faults that affect it, and notes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace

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
from broker.status import conditions
from broker.status.conditions import Condition, Found, Level
from broker.status.picture import EntryPicture, Picture, closure_reason
from broker.store.rows import Rows

_MOST_REASONS = 5  # A site may word its reason anew for each pilot.


def explanation(picture: Picture, endings: Rows) -> list[Condition]:
    """For a picture of one entry, and that entry's latest pilots to end."""
    [entry] = picture.entries
    decided = list(_decisions(entry))
    others = [
        *_no_request(entry),
        *_not_served(picture),
        *_closed(entry),
        *_retiring(entry),
        # The other faults show in a decision or a note.
        *_faults(
            picture,
            conditions.services,
            conditions.orders,
            conditions.backends,
            conditions.backoffs,
            conditions.credentials,
        ),
        *_smaller_batches(entry),
        *_learnt(entry),
        *_not_running(entry),
        *_left_by_upkeep(entry),
    ]
    # What closes the entry matters also while nothing is wanted, but need not be said twice.
    said = {(each.code, each.scope) for each in decided}
    others = [each for each in others if (each.code, each.scope) not in said]
    return [*decided, *others, *_endings(entry, endings)]


def _faults(picture: Picture, *finders: Callable[[Picture], Found]) -> Found:
    for fault in (each for find in finders for each in find(picture)):
        scope = fault.scope if isinstance(fault.scope, Scope) else picture.entries[0].scope
        shown = [fault] if fault.details is None else fault.details
        yield from (replace(each, scope=scope) for each in shown)


def _not_served(picture: Picture) -> Found:
    """One notice for each cause, the entry's own first."""
    alike: dict[Hashable, list[Condition]] = defaultdict(list)
    for each in sorted(_faults(picture, conditions.sources), key=lambda each: not each.entries):
        if each.code == "notice":
            alike[each.cause, *each.clients].append(each)
        else:
            yield each
    general: Counter[tuple[str, ...]] = Counter()  # By client.
    for first, *others in alike.values():
        general[*first.clients] += not first.entries
        if general[*first.clients] <= _MOST_REASONS:
            text = first.text + (f" (and {len(others)} more like it)" if others else "")
            yield replace(first, code="not_served", text=text)
    for clients, count in general.items():
        if count > _MOST_REASONS:
            text = (
                f"{count - _MOST_REASONS} more reasons for demand that is not served: see `status --problems`"
            )
            yield Condition("obstacle", "not_served", picture.entries[0].scope, text, clients)


def _obstacle_if(holds_back: bool) -> Level:
    return "obstacle" if holds_back else "info"


def _decisions(entry: EntryPicture) -> Found:
    for decision in entry.decisions:
        reason, client, short = decision.reason, decision.client, decision.wanted - decision.submit
        text = f"{short} more wanted, but {reason.text}" if short > 0 else reason.text
        yield Condition(_obstacle_if(short > 0), reason.code, reason.scope, text, [client])
        for other in dict.fromkeys(decision.blocked.values()):
            if other != reason:
                yield Condition("obstacle", other.code, other.scope, other.text, [client])


def _no_request(entry: EntryPicture) -> Found:
    seen = entry.last_seen()
    for client in sorted(seen.keys() - entry.requests.keys()):
        when = f"{format_duration(entry.now - seen[client])} ago, at {format_time(seen[client])}"
        text = f"no request; the last was seen {when}"
        yield Condition("info", "no_request", entry.scope, text, [client])
    if not entry.requests and not seen:
        yield Condition("info", "no_request", entry.scope, "no request, and none has ever been seen")


def _closed(entry: EntryPicture) -> Found:
    if not entry.settings or not entry.settings.enabled:
        how = "disabled in" if entry.settings else "no longer in"
        yield Condition("obstacle", "disabled", entry.scope, f"{entry.name} is {how} the file")
    for scope in entry.scopes:
        for closure in entry.engine.ledger.controls.closures(scope):
            reason = closure_reason(closure)
            yield Condition(_obstacle_if(closure.start <= entry.now), reason.code, scope, reason.text)
        for each in entry.engine.ledger.controls.overruled(scope):
            text = f"{each.overruled_by} has overruled the downtime of {scope} set {signature(each)}"
            yield Condition("info", "downtime", scope, text)


def _retiring(entry: EntryPicture) -> Found:
    ledger, due, told = entry.engine.ledger, Counter[str](), Counter[str]()
    for place in entry.places():
        if closures := ledger.controls.retiring_at(ledger.config, place):
            running = ledger.pilots.at(place, State.RUNNING)
            pilots = [each for each in running if is_retiring(closures, each, entry.now)]
            due[place.client] += len(pilots)
            told[place.client] += sum(map(entry.engine.orders.takes_orders, pilots))
    for client in sorted(due):
        scope = scopes.entry_client(entry.name, client)
        if told[client]:
            text = f"{told[client]} running are told to retire: to start no payload, and leave after the last"
            yield Condition("info", "retiring", scope, text, [client])
        if untold := due[client] - told[client]:
            text = f"{untold} running cannot be told to retire, as they {TAKE_NO_ORDERS}"
            yield Condition("info", "retiring", scope, text, [client])


def _smaller_batches(entry: EntryPicture) -> Found:
    for place, refusal in entry.engine.ledger.batch_sizes.recent().items():
        if place.entry == entry.name and entry.shows(place.client):
            text = f"{place.sub_entry} gets smaller batches, as it refused {refusal.pilots}: {refusal.reason}"
            scope = scopes.sub_entry(entry.name, place.sub_entry)
            yield Condition("info", "refused", scope, text, [place.client])


def _learnt(entry: EntryPicture) -> Found:
    for client in sorted(entry.last_seen()):
        if (learnt := entry.engine.ledger.demand.learnt(entry.name, client)) and learnt.slots:
            slot = learnt.slots[0]
            resources = slot.shape.describe(range(4 if slot.shape.gpus else 3))
            text = f"a recent pilot offered {resources} on {slot.node}"
            if learnt.lead_time:
                text += f"; a new one takes about {format_duration(learnt.lead_time)} to join the pool"
            yield Condition("info", "learnt", scopes.entry_client(entry.name, client), text, [client])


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
        yield Condition(_obstacle_if(not normal), code, scope, text + _listed(reasons), [client])


def _left_by_upkeep(entry: EntryPicture) -> Found:
    """Why upkeep does not release or remove pilots."""
    ledger, upkeep = entry.engine.ledger, entry.engine.config.upkeep_of(entry.name)
    for client in entry.clients:
        scope = scopes.entry_client(entry.name, client)
        curable = [p for p in ledger.pilots.of(entry.name, client, State.HELD) if is_curable(p, upkeep.held)]
        if reasons := Counter(check_releases(ledger, curable).withheld.values()):
            text = f"{reasons.total()} held cannot be released now{_listed(reasons)}"
            yield Condition("obstacle", "held", scope, text, [client])
        at_site = sum(pilot.at_site for pilot in ledger.pilots.of(entry.name, client, State.IDLE))
        requested, _ = added_up(entry.requests.get(client, ()))
        if at_site > requested and not upkeep.remove_at_site:
            text = (
                f"{requested} idle are requested, but {at_site} have reached their site and may be running; "
                "upkeep removes such pilots only with remove_at_site"
            )
            yield Condition("info", "at_site", scope, text, [client])


def _endings(entry: EntryPicture, newest_first: Rows) -> Found:
    by_outcome: dict[str, Rows] = defaultdict(list)
    newest_first = [row for row in newest_first if entry.shows(row["client"])]
    for row in newest_first:
        by_outcome[row["outcome"]].append(row)
    for outcome, rows in by_outcome.items():
        last, ago = rows[0], format_duration(entry.now - rows[0]["ended"])
        exited = f" with exit status {last['exit_code']}" if last["exit_code"] else ""
        node = f" on {last['node']}" if last["node"] else ""
        text = (
            f"{len(rows)} of the last {len(newest_first)} to end: {outcome.replace('_', ' ')}; most recently "
            f"pilot {last['id']} at {last['sub_entry']}{node}, {ago} ago{exited}"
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
