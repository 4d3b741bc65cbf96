"""Why an entry has the pilots that it has, and no more."""

from collections import Counter
from collections.abc import Iterator

from broker.engine.engine import Engine
from broker.engine.releases import releasable
from broker.engine.stalls import stalls
from broker.model import scopes
from broker.model.messages import quoting
from broker.model.pilots import Outcome, State
from broker.model.records import Pilot
from broker.model.units import format_duration, format_time
from broker.policy.upkeep import is_curable
from broker.state.controls import signature
from broker.state.demand import added_up
from broker.store import queries
from broker.store.rows import Rows
from broker.web import status
from broker.web.models import Reply
from broker.web.routes import Call
from broker.web.selection import clients_at, known_entry, scopes_at

_LATEST_ENDINGS = 20
_MOST_TEXTS = 5  # A site may word its reason anew for each pilot.


class Finding(Reply):
    """`code` is a decision's, or one of:

    no_request, not_served, source, refused, waiting, stalled, held, at_site, leaving, ended.
    """

    code: str
    scope: str
    client: str | None = None
    text: str
    problem: bool = True


class Why(Reply):
    entry: str
    findings: list[Finding]


async def get_why(call: Call) -> Why:
    """The reasons for one entry, also where no limit binds."""
    name = known_entry(call.engine, call.path["entry"])
    found = findings(call.engine, name, call.now)
    rows = await call.read(lambda connection: queries.latest_endings(connection, name, _LATEST_ENDINGS))
    return Why(entry=name, findings=[*found, *_endings(name, rows, call.now)])


def findings(engine: Engine, name: str, now: float) -> list[Finding]:
    """All that the ledger knows, without the database."""
    decided = list(_decisions(engine, name))
    # What closes the entry matters also while nothing is wanted, but need not be said twice.
    said = {(each.code, each.scope) for each in decided}
    closed = [each for each in _closed(engine, name, now) if (each.code, each.scope) not in said]
    at_the_site = [*_cut_batches(engine, name), *_at_the_site(engine, name, now), *_left_alone(engine, name)]
    return [*decided, *_demand(engine, name, now), *closed, *at_the_site]


def _decisions(engine: Engine, name: str) -> Iterator[Finding]:
    for decision in engine.decisions.get(name, ()):
        reason, client, short = decision.reason, decision.client, decision.wanted - decision.submit
        text = f"{short} more wanted, but {reason.text}" if short > 0 else reason.text
        yield Finding(code=reason.code, scope=reason.scope, client=client, text=text, problem=short > 0)
        for other in dict.fromkeys(decision.blocked.values()):
            if other != reason:
                yield Finding(code=other.code, scope=other.scope, client=client, text=other.text)


def _demand(engine: Engine, name: str, now: float) -> Iterator[Finding]:
    demand, scope = engine.ledger.demand, scopes.entry(name)
    asking = demand.by_entry().get(name, {})
    seen = {client: at for (entry, client), at in demand.last_seen.items() if entry == name}
    for client in sorted(seen.keys() - asking.keys()):
        text = f"no request; the last was seen {_ago(seen[client], now)}"
        yield Finding(code="no_request", scope=scope, client=client, text=text, problem=not asking)
    if not asking and not seen:
        yield Finding(code="no_request", scope=scope, text="no request, and none has ever been seen")
    entry = engine.config.entries.get(name)
    for source, state in demand.sources.items():
        if state.error:
            yield Finding(code="source", scope=scope, text=f"{source} cannot be read: {state.error}")
        for notice in state.reading.notices:
            if notice.entry in (None, name) and entry and (not notice.client or entry.allows(notice.client)):
                yield Finding(code="not_served", scope=scope, client=notice.client, text=notice.text)


def _closed(engine: Engine, name: str, now: float) -> Iterator[Finding]:
    entry, within = engine.config.entries.get(name), scopes_at(engine, name)
    if entry is None or not entry.enabled:
        text = f"{name} is disabled in the file" if entry else f"{name} is no longer in the file"
        yield Finding(code="disabled", scope=scopes.entry(name), text=text)
    for scope in within:
        for closure in engine.ledger.controls.closures(scope):
            text = f"{scope} has a {closure.kind} from {format_time(closure.start)}, set {signature(closure)}"
            code = "downtime" if closure.kind == "downtime" else "paused"
            yield Finding(code=code, scope=scope, text=text, problem=closure.start <= now)
    for backend, condition in status.backends(engine).items():
        if condition.error and (scope := scopes.backend(backend)) in within:
            yield Finding(code="unlisted", scope=scope, text=f"{backend} cannot be listed: {condition.error}")
    for key, health in status.backed_off(engine, now):
        if key.entry == name and health.until is not None:
            how = f"is backed off until {format_time(health.until)}"
            how = how if health.until > now else "gets one probe pilot at a time"
            text, scope = f"{key.sub_entry} {how}, because {health.reason}", scopes.sub_entry(*key[:2])
            yield Finding(code="backoff", scope=scope, client=key.client, text=text)
    for each in status.credentials(engine, [name], now):
        if each.problem or each.expires_soon:
            text = each.problem or f"{each.file} expires at {format_time(each.expires or 0)}"
            yield Finding(code="credential", scope=scopes.entry(name), text=text)


def _at_the_site(engine: Engine, name: str, now: float) -> Iterator[Finding]:
    ledger, entry = engine.ledger, engine.config.entries.get(name)
    for client in clients_at(engine, name):
        stalled = stalls(ledger, entry, client, now)[0] if entry else {}
        groups: dict[tuple[str, State], list[Pilot]] = {}
        for pilot in ledger.pilots.of(name, client, *(state for state in State if state != State.RUNNING)):
            groups.setdefault((pilot.place.sub_entry, pilot.state), []).append(pilot)
        for (sub, state), pilots in sorted(groups.items()):
            longest = format_duration(now - min(pilot.since for pilot in pilots))
            text = f"{len(pilots)} {state.replace('_', ' ')} at {sub}, for up to {longest}"
            code = "waiting" if state in (State.IDLE, State.IN_DOUBT) else state.value
            if state is State.IDLE and sub in stalled:
                code, text = "stalled", f"{text}, and none has started there lately"
            words = Counter(p.reason or (p.native_state if state is State.UNKNOWN else "") for p in pilots)
            yield Finding(
                code=code,
                scope=scopes.sub_entry(name, sub),
                client=client,
                text=text + _counted(words),
                problem=code not in ("waiting", "leaving") or (state is State.IN_DOUBT and bool(words)),
            )


def _cut_batches(engine: Engine, name: str) -> Iterator[Finding]:
    for place, refusal in engine.ledger.batch_sizes.recent().items():
        if place.entry == name:
            text = f"{place.sub_entry} gets smaller batches, as it refused {refusal.pilots}: {refusal.reason}"
            yield Finding(
                code="refused",
                scope=scopes.sub_entry(name, place.sub_entry),
                client=place.client,
                text=text,
                problem=False,
            )


def _left_alone(engine: Engine, name: str) -> Iterator[Finding]:
    """Why upkeep does not release or remove pilots."""
    ledger, settings = engine.ledger, engine.config.upkeep_of(name)
    for client in clients_at(engine, name):
        scope = scopes.entry_client(name, client)
        curable = [p for p in ledger.pilots.of(name, client, State.HELD) if is_curable(p, settings.held)]
        if reasons := Counter(releasable(ledger, curable).withheld.values()):
            text = f"{reasons.total()} held cannot be released now{_counted(reasons)}"
            yield Finding(code="held", scope=scope, client=client, text=text)
        idle = list(ledger.pilots.of(name, client, State.IDLE))
        at_site = 0 if settings.remove_at_site else sum(pilot.at_site for pilot in idle)
        if at_site > (requested := added_up(ledger.demand.of(name, client))[0]):
            text = (
                f"{requested} idle are requested, but {at_site} have reached their site and may be running; "
                "upkeep removes such pilots only with remove_at_site"
            )
            yield Finding(code="at_site", scope=scope, client=client, text=text, problem=False)


def _endings(name: str, rows: Rows, now: float) -> Iterator[Finding]:
    """Rows come newest first."""
    by_outcome: dict[str, Rows] = {}
    for row in rows:
        by_outcome.setdefault(row["outcome"], []).append(row)
    for outcome, [last, *others] in by_outcome.items():
        exited = f" with exit status {last['exit_code']}" if last["exit_code"] else ""
        text = (
            f"{len(others) + 1} of the last {len(rows)} to end: {outcome.replace('_', ' ')}; most recently "
            f"pilot {last['id']} at {last['sub_entry']}, {format_duration(now - last['ended'])} ago{exited}"
        )
        yield Finding(
            code="ended",
            scope=scopes.entry(name),
            text=quoting(text, last["message"]),
            problem=outcome in (Outcome.FAILED, Outcome.OUT_OF_MEMORY),
        )


def _counted(words: Counter[str]) -> str:
    alike = len(words) == 1
    del words[""]
    parts = [text if alike else f"{text} ({count})" for text, count in words.most_common(_MOST_TEXTS)]
    parts += [f"and {len(words) - _MOST_TEXTS} more reasons"] if len(words) > _MOST_TEXTS else []
    return f": {'; '.join(parts)}" if parts else ""


def _ago(at: float, now: float) -> str:
    return f"{format_duration(now - at)} ago, at {format_time(at)}"
