"""Live limits and closures. Each is one kind of change: put some controls, and drop others."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Self

from pydantic import AwareDatetime, Field, model_validator

from broker.config.tables import with_limit_fields
from broker.engine.chores import may_be_running
from broker.engine.engine import Engine
from broker.model import controls as stored
from broker.model import decisions
from broker.model.controls import IN_FILE, ClosureKind
from broker.model.pilots import State
from broker.model.scopes import Scope
from broker.model.units import format_time
from broker.state.controls import Control, Controls
from broker.state.quotas import Quotas
from broker.web import status
from broker.web.models import (
    Closure,
    DryRun,
    Explained,
    Lifetime,
    Limit,
    LimitKey,
    Override,
    Reason,
    Reply,
    Text,
)
from broker.web.routes import API, Call, Problem
from broker.web.selection import Selection, clients_at, entries_in, entry_names, existing, scopes_at, select

Moment = Annotated[
    AwareDatetime, Field(gt=datetime(2000, 1, 1, tzinfo=UTC), lt=datetime(2200, 1, 1, tzinfo=UTC))
]


class Target(Selection, DryRun):
    pass


class Reset(DryRun):
    key: list[LimitKey] = Field(default=[], description="Only these; without any, all.")
    reason: Text = ""


class SelectedReset(Selection, Reset):
    pass


class Cancellation(Target):
    reason: Text = ""


class Temporary(Explained):
    ttl: Lifetime | None = Field(None, description="How long it lasts; without it, until it is lifted.")


class NewLimits(with_limit_fields(Temporary)):  # type: ignore[misc]
    """A key that is absent stays as it is; null lifts the limit."""

    budget: Annotated[float, Field(ge=0, le=1e15)] | None = Field(
        None, description="In the unit and for the period of the scope's budget in the file."
    )

    @property
    def values(self) -> dict[str, Decimal | None]:
        given = self.model_dump(exclude_unset=True, exclude={"ttl", "reason"})
        return {
            key: None if value is None else Decimal(str(value).removesuffix(".0"))
            for key, value in given.items()
        }

    @model_validator(mode="after")
    def _has_a_limit(self) -> Self:
        if not self.values:
            raise ValueError('give a limit, such as {"max_idle": 5}')
        return self


class Drain(Temporary):
    running: bool = Field(False, description="Also remove pilots that have started.")


class Downtime(Temporary):
    """It ends at `until`, or `ttl` after its start, or never."""

    start: Moment | None = Field(None, description="Without it, now.")
    until: Moment | None = None
    drain_ahead: bool = Field(False, description="Hold back pilots whose wall time would run into it.")


class Effect(Reply):
    """The next cycle would submit `after` pilots in place of `before`."""

    entry: str
    client: str
    wanted: int
    before: int
    after: int
    reason: Reason


class Limits(Reply):
    limits: list[Limit]


class Change(Limits):
    """`limits` and `closures` are as they stand afterwards. Only a dry run has `effects`."""

    dry_run: bool
    scopes: list[str]
    set: list[Override | Closure]
    lifted: list[Override | Closure]
    closures: list[Closure]
    effects: list[Effect]
    removes: int = Field(description="The pilots that a drain removes.")
    warnings: list[str]


async def get_limits(call: Call) -> Limits:
    """One scope's limits, and where each comes from."""
    return Limits(limits=status.limits(call.engine, [_scope(call)], call.now))


async def get_selected_limits(call: Call, query: Selection) -> Limits:
    """Every limit that binds the selected scopes' entries; without a selection, all."""
    engine = call.engine
    selected = select(engine, query) if query.selects else [each.scope for each in call.ledger.controls]
    names = entries_in(engine, selected) if query.selects else entry_names(engine)
    return Limits(limits=status.limits(engine, _around(engine, selected, names), call.now))


async def set_limits(call: Call, query: DryRun, body: NewLimits) -> Change:
    """Override limits of one scope. Lowering a limit removes no pilot."""
    return await _set_limits(call, [_scope(call)], query.dry_run, body)


async def set_selected_limits(call: Call, query: Target, body: NewLimits) -> Change:
    """Override limits in each selected scope."""
    return await _set_limits(call, select(call.engine, query), query.dry_run, body)


async def reset_limits(call: Call, query: Reset) -> Change:
    """Go back to the file's limits in one scope."""
    return await _reset_limits(call, [_scope(call)], query)


async def reset_selected_limits(call: Call, query: SelectedReset) -> Change:
    """Go back to the file's limits in each selected scope."""
    return await _reset_limits(call, select(call.engine, query), query)


async def pause(call: Call, query: Target, body: Temporary) -> Change:
    """Stop submission."""
    return await _close(call, query, _closure(call, ClosureKind.PAUSE, call.now, body))


async def drain(call: Call, query: Target, body: Drain) -> Change:
    """Stop submission, and remove idle pilots."""
    closure = _closure(call, ClosureKind.DRAIN, call.now, body)
    return await _close(call, query, replace(closure, remove_running=body.running))


async def downtime(call: Call, query: Target, body: Downtime) -> Change:
    """Stop submission between two times."""
    if body.until and body.ttl:
        raise Problem(400, "give the downtime an end or a length, not both")
    closure = _closure(call, ClosureKind.DOWNTIME, body.start.timestamp() if body.start else call.now, body)
    until = body.until.timestamp() if body.until else closure.until
    if until is not None and until <= max(closure.start, call.now):
        past = "has passed" if until <= call.now else "is not after its start"
        raise Problem(400, f"the downtime's end, {format_time(until)}, {past}")
    return await _close(call, query, replace(closure, until=until, drain_ahead=body.drain_ahead))


async def cancel_downtime(call: Call, query: Cancellation) -> Change:
    """Lift the selected scopes' downtimes, also those that have not begun."""
    selected = select(call.engine, query)
    lifted = [each for each in _liftable(call, selected) if each.kind is ClosureKind.DOWNTIME]
    return await _change(call, "cancel downtime", selected, query.dry_run, query.reason, drop=lifted)


async def resume(call: Call, query: Target, body: Explained) -> Change:
    """Lift the selected scopes' pauses and drains, and their downtimes that have begun."""
    selected = select(call.engine, query)
    lifted = [each for each in _liftable(call, selected) if each.start <= call.now]
    return await _change(call, "resume", selected, query.dry_run, body.reason, drop=lifted)


def _scope(call: Call) -> Scope:
    return existing(call.engine, call.url_path.removeprefix(f"{API}/").removesuffix("/limits"))


def _liftable(call: Call, selected: Iterable[Scope]) -> list[stored.Closure]:
    """The file's downtimes would come back with the next reload."""
    closures = (each for scope in selected for each in call.ledger.controls.closures(scope))
    return [each for each in closures if each.who != IN_FILE]


def _closure(call: Call, kind: ClosureKind, start: float, body: Temporary) -> stored.Closure:
    return stored.Closure(
        Scope.of(), kind, call.caller.name, start, body.ttl and start + body.ttl, body.reason
    )


async def _close(call: Call, query: Target, closure: stored.Closure) -> Change:
    selected = select(call.engine, query)
    closures = [replace(closure, scope=scope) for scope in selected]
    return await _change(call, closure.kind.value, selected, query.dry_run, closure.reason, put=closures)


async def _set_limits(call: Call, selected: list[Scope], dry_run: bool, body: NewLimits) -> Change:
    values, until = body.values, body.ttl and call.now + body.ttl
    for scope in selected if "budget" in values else ():
        if scope not in call.engine.config.budgets:
            raise Problem(409, f"{scope} has no budget in the file, so its unit and period are unknown")
    overrides = [
        stored.Override(scope, key, value, call.caller.name, call.now, until, body.reason)
        for scope in selected
        for key, value in values.items()
    ]
    return await _change(call, "set limits", selected, dry_run, body.reason, put=overrides)


async def _reset_limits(call: Call, selected: list[Scope], query: Reset) -> Change:
    overrides = [each for scope in selected for each in call.ledger.controls.overrides(scope)]
    lifted = [each for each in overrides if not query.key or each.key in query.key]
    return await _change(call, "reset limits", selected, query.dry_run, query.reason, drop=lifted)


async def _change(
    call: Call,
    action: str,
    selected: list[Scope],
    dry_run: bool,
    reason: str,
    *,
    put: Sequence[Control] = (),
    drop: Sequence[Control] = (),
) -> Change:
    engine, ledger = call.engine, call.ledger
    warnings = [f"{scope} names a client that has no request and no pilot" for scope in _idle(call, selected)]
    removes, spared = _drained(engine, put)
    if spared:
        warnings.append(
            f"{spared} idle pilots stay, as they have reached their site and may be running: "
            "`remove --state idle --running` takes them"
        )
    controls = ledger.controls.draft() if dry_run else ledger.controls
    for control in drop:
        controls.drop(control)
    for control in put:
        controls.put(control)
    around = _around(engine, selected, entries_in(engine, selected))
    reply = Change(
        dry_run=dry_run,
        scopes=selected,
        set=list(map(_shown, put)),
        lifted=list(map(_shown, drop)),
        limits=status.limits(engine, selected, call.now, Quotas(ledger, controls, call.now, [])),
        closures=[Closure.model_validate(each) for scope in around for each in controls.closures(scope)],
        effects=_effects(engine, controls) if dry_run else [],
        removes=removes,
        warnings=warnings,
    )
    if not dry_run:
        for scope, detail in _details(put, drop).items():
            call.audit(action, scope, detail | {"reason": reason})
        await call.commit()
    return reply


def _shown(control: Control) -> Override | Closure:
    return (Override if isinstance(control, stored.Override) else Closure).model_validate(control)


def _around(engine: Engine, selected: Iterable[Scope], entries: Iterable[str]) -> list[Scope]:
    return list(dict.fromkeys([*(scope for name in entries for scope in scopes_at(engine, name)), *selected]))


def _idle(call: Call, selected: Collection[Scope]) -> list[str]:
    """A client need not be declared, so a misspelt one cannot be refused."""
    clients = {scope: scope.client for scope in selected if scope.client}
    names = entry_names(call.engine) if clients else ()
    known = {*call.engine.config.clients, *(each for name in names for each in clients_at(call.engine, name))}
    return [scope for scope, client in clients.items() if client not in known]


def _details(put: Sequence[Control], drop: Sequence[Control]) -> dict[str, dict[str, object]]:
    """What the audit keeps, by scope."""
    details: dict[str, dict[str, object]] = {}
    for control in put:
        shown = _shown(control).model_dump(mode="json", exclude={"scope", "who", "at", "kind", "reason"})
        if isinstance(control, stored.Override):
            shown = {shown["key"]: shown["value"], "until": shown["until"]}
        details.setdefault(control.scope, {}).update(shown)
    for control in drop:
        what = control.key if isinstance(control, stored.Override) else control.kind.value
        details.setdefault(control.scope, {})[what] = "lifted"
    return details


def _effects(engine: Engine, draft: Controls) -> list[Effect]:
    def gist(decision: decisions.Decision) -> tuple[int, str, str]:
        return decision.submit, decision.reason.code, decision.reason.scope

    before = {(each.entry, each.client): each for each in engine.preview(engine.ledger.controls)}
    return [
        Effect(
            entry=new.entry,
            client=new.client,
            wanted=new.wanted,
            before=old.submit,
            after=new.submit,
            reason=Reason.model_validate(new.reason),
        )
        for new in engine.preview(draft)
        if (old := before.get((new.entry, new.client))) and gist(old) != gist(new)
    ]


def _drained(engine: Engine, put: Sequence[Control]) -> tuple[int, int]:
    """The pilots that a drain removes, and the idle ones that it leaves because they may be running."""
    drains = [each for each in put if isinstance(each, stored.Closure) and each.kind is ClosureKind.DRAIN]
    if not drains:
        return 0, 0
    census, drained, running = engine.ledger.pilots, {each.scope for each in drains}, drains[0].remove_running
    pilots = [
        pilot
        for entry in census.entries()
        for place in census.places(entry)
        if drained.intersection(engine.config.scopes_of(place))
        for state in (set(State) - {State.LEAVING} if running else {State.IDLE, State.IN_DOUBT})
        for pilot in census.at(place, state)
    ]
    spared = 0 if running else sum(may_be_running(engine.ledger, pilot) for pilot in pilots)
    return len(pilots) - spared, spared
