"""Commands that show and override limits, and that close and open scopes."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Self

from pydantic import AwareDatetime, Discriminator, Field, Tag, model_validator

from broker.config.tables import with_limit_fields
from broker.engine.commands.base import Commands, cooperatively
from broker.engine.commands.errors import Conflict, Invalid
from broker.engine.commands.models import (
    Closure,
    DryRun,
    Explained,
    Lifetime,
    Limit,
    LimitKey,
    Override,
    Reply,
    Text,
)
from broker.engine.commands.selection import Selection, entries_in, existing, select
from broker.engine.commands.tokens import Caller
from broker.engine.engine import Engine
from broker.engine.orders import TAKE_NO_ORDERS
from broker.engine.upkeep import count_closed
from broker.model import controls as stored
from broker.model import scopes
from broker.model.controls import IN_FILE, ClosureKind, Control
from broker.model.decisions import Decision, Reason
from broker.model.scopes import Scope
from broker.model.units import format_time
from broker.state.controls import Controls
from broker.state.quotas import Quotas

Moment = Annotated[
    AwareDatetime, Field(gt=datetime(2000, 1, 1, tzinfo=UTC), lt=datetime(2200, 1, 1, tzinfo=UTC))
]
DurationOrTime = Annotated[
    Annotated[Lifetime, Tag("duration")] | Annotated[Moment, Tag("time")],
    Discriminator(lambda value: "time" if "-" in str(value) else "duration"),
]
_PUBLISH_TIMEOUT = 5  # Seconds that a command waits for collectors.


class Target(Selection, DryRun):
    pass


class Reset(DryRun):
    key: list[LimitKey] = Field(default=[], description="The limits to reset. Default: all.")
    reason: Text = ""


class SelectedReset(Selection, Reset):
    pass


class Cancellation(Target):
    reason: Text = ""


class Temporary(Explained):
    ttl: Lifetime | None = Field(None, description="How long it lasts. Default: until it is lifted.")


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
    retire: bool = Field(False, description="Running glideins finish their payloads, start none, and leave.")
    deadline: DurationOrTime | None = Field(
        None, description="With `retire`: after how long, or when, what still runs is evicted and removed."
    )


class Downtime(Temporary):
    """A downtime ends at `until`, or `ttl` after its start, or never."""

    start: Moment | None = Field(None, description="Default: now.")
    until: Moment | None = None
    drain_ahead: bool = Field(False, description="Hold back pilots, and retire glideins, ahead of it.")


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
    retires: int = Field(description="The glideins that are told to retire.")
    cannot_retire: int = Field(description="The pilots that should retire, but take no orders.")
    warnings: list[str]


class ControlCommands(Commands):
    async def limits(self, scope: Scope) -> Limits:
        """One scope's limits, and where each comes from."""
        return Limits(limits=limits_of(self.engine, existing(self.engine, scope)))

    async def selected_limits(self, where: Selection) -> Limits:
        """Every limit that applies at the selected scopes' entries; without a selection, all limits."""
        selected = await select(self.engine, where) if where.selects else None
        return Limits(limits=await self._limits(await self._related(selected), self._ledger.controls))

    async def set_limits(self, caller: Caller, scope: Scope, how: DryRun, new: NewLimits) -> Change:
        """Override limits of one scope. Lowering a limit removes no pilot."""
        return await self.set_selected_limits(caller, Target.model_construct(scope=[scope], **dict(how)), new)

    async def set_selected_limits(self, caller: Caller, where: Target, new: NewLimits) -> Change:
        """Override limits in each selected scope."""
        selected, values, now = await select(self.engine, where), new.values, self.now
        for scope in selected if "budget" in values else ():
            if scope not in self.engine.config.budgets:
                raise Conflict(f"{scope} has no budget in the file, so its unit and period are unknown")
        overrides = [
            stored.Override(scope, key, value, caller.name, now, new.ttl and now + new.ttl, new.reason)
            for scope in selected
            for key, value in values.items()
        ]
        return await self._change(caller, "set limits", selected, where, new.reason, put=overrides)

    async def reset_limits(self, caller: Caller, scope: Scope, how: Reset) -> Change:
        """Go back to the file's limits in one scope."""
        return await self.reset_selected_limits(
            caller, SelectedReset.model_construct(scope=[scope], **dict(how))
        )

    async def reset_selected_limits(self, caller: Caller, where: SelectedReset) -> Change:
        """Go back to the file's limits in each selected scope."""
        selected = await select(self.engine, where)
        overrides = (each for scope in selected for each in self._ledger.controls.overrides(scope))
        lifted = [each for each in overrides if not where.key or each.key in where.key]
        return await self._change(caller, "reset limits", selected, where, where.reason, drop=lifted)

    async def pause(self, caller: Caller, where: Target, how: Temporary) -> Change:
        """Stop submission."""
        return await self._close(caller, where, _closure(caller, ClosureKind.PAUSE, self.now, how))

    async def drain(self, caller: Caller, where: Target, how: Drain) -> Change:
        """Stop submission, and remove idle pilots. Running ones stay, retire, or are removed too."""
        if how.retire and how.running:
            raise Invalid("give retire, which lets payloads finish, or running, which ends them; not both")
        closure = _closure(caller, ClosureKind.DRAIN, self.now, how)
        closure = replace(closure, remove_running=how.running, retire=how.retire)
        return await self._close(caller, where, replace(closure, deadline=_deadline(closure, how)))

    async def downtime(self, caller: Caller, where: Target, how: Downtime) -> Change:
        """Stop submission between two times."""
        if how.until and how.ttl:
            raise Invalid("give the downtime an end or a length, not both")
        now = self.now
        closure = _closure(caller, ClosureKind.DOWNTIME, how.start.timestamp() if how.start else now, how)
        until = how.until.timestamp() if how.until else closure.until
        if until is not None and until <= max(closure.start, now):
            fault = "has passed" if until <= now else "is not after its start"
            raise Invalid(f"the downtime's end, {format_time(until)}, {fault}")
        return await self._close(caller, where, replace(closure, until=until, drain_ahead=how.drain_ahead))

    async def cancel_downtime(self, caller: Caller, where: Cancellation) -> Change:
        """Lift the selected scopes' downtimes, also those that have not begun."""
        selected = await select(self.engine, where)
        lifted = [each for each in self._liftable(selected) if each.kind is ClosureKind.DOWNTIME]
        return await self._change(caller, "cancel downtime", selected, where, where.reason, drop=lifted)

    async def resume(self, caller: Caller, where: Target, how: Explained) -> Change:
        """Lift the selected scopes' pauses and drains, and their downtimes that have begun."""
        selected, now = await select(self.engine, where), self.now
        lifted = [each for each in self._liftable(selected) if each.start <= now]
        return await self._change(caller, "resume", selected, where, how.reason, drop=lifted)

    def _liftable(self, selected: Iterable[Scope]) -> list[stored.Closure]:
        """Not the file's downtimes, which would come back with the next reload."""
        closures = (each for scope in selected for each in self._ledger.controls.closures(scope))
        return [each for each in closures if each.who != IN_FILE]

    async def _close(self, caller: Caller, where: Target, closure: stored.Closure) -> Change:
        selected = await select(self.engine, where)
        closures = [replace(closure, scope=scope) async for scope in cooperatively(selected)]
        return await self._change(caller, closure.kind.value, selected, where, closure.reason, put=closures)

    async def _change(
        self,
        caller: Caller,
        action: str,
        selected: list[Scope],
        how: DryRun,
        reason: str,
        *,
        put: Sequence[Control] = (),
        drop: Sequence[Control] = (),
    ) -> Change:
        counts = await self._count_closed(put)
        # Nothing awaits until the whole change is made and recorded, so no plan sees a part of it.
        controls = self._ledger.controls.draft() if how.dry_run else self._ledger.controls
        for control in drop:
            controls.drop(control)
        for control in put:
            controls.put(control)
        if not how.dry_run:
            details = _audit_details(put, drop)
            for scope, detail in details.items():
                self._record(caller, action, scope, detail | {"reason": reason})
            self.engine.list_soon(details)

        warnings = list(self._unknown_clients(selected))
        if spared := counts["spared"]:
            warnings.append(
                f"{spared} idle pilots stay, as they have reached their site and may be running: "
                "`remove --state idle --running` takes them"
            )
        if untold := counts["untold"]:
            warnings.append(f"{untold} pilots cannot be told to retire, as they {TAKE_NO_ORDERS}")
        related = cooperatively(await self._related(selected))
        reply = Change(
            dry_run=how.dry_run,
            scopes=selected,
            set=[_shown(each) async for each in cooperatively(put)],
            lifted=[_shown(each) async for each in cooperatively(drop)],
            limits=await self._limits(selected, controls),
            closures=[Closure.model_validate(each) async for at in related for each in controls.closures(at)],
            effects=await self._effects(controls, selected) if how.dry_run else [],
            removes=counts["removed"],
            retires=counts["told"],
            cannot_retire=counts["untold"],
            warnings=warnings,
        )
        if not how.dry_run:
            await self._store()
            reply.warnings += await self._unpublished([*put, *drop])
        return reply

    async def _count_closed(self, put: Sequence[Control]) -> Counter[str]:
        closures = (each for each in put if isinstance(each, stored.Closure))
        acting = {each.scope: each for each in closures if each.kind is ClosureKind.DRAIN or each.drain_ahead}
        counts = Counter[str]()
        async for entry in cooperatively(await entries_in(self.engine, acting) if acting else ()):
            counts += count_closed(self._ledger, acting, entry, self.engine.orders.takes_orders)
        return counts

    async def _unpublished(self, changes: Sequence[Control]) -> list[str]:
        """Waits until collectors have the orders that follow from a change, and names those that lag."""
        closures = (each for each in changes if isinstance(each, stored.Closure))
        changed = [each.scope for each in closures if each.kind is not ClosureKind.PAUSE]
        if not changed:
            return []
        late = await self.engine.orders.unpublished(await entries_in(self.engine, changed), _PUBLISH_TIMEOUT)
        return [
            f"the glideins of {each.destination.collector} have not been told yet, and the broker keeps "
            f"trying: {each.error or f'no answer within {_PUBLISH_TIMEOUT}s'}"
            for each in late
        ]

    async def _related(self, selected: list[Scope] | None) -> Collection[Scope]:
        """The selected scopes, and all scopes of their entries. None selects every scope in use."""
        at_entries = [scope for own in (await entries_in(self.engine, selected)).values() for scope in own]
        return dict.fromkeys([*at_entries, *(selected or (each.scope for each in self._ledger.controls))])

    async def _limits(self, within: Iterable[Scope], controls: Controls) -> list[Limit]:
        return [each async for at in cooperatively(within) for each in limits_of(self.engine, at, controls)]

    def _unknown_clients(self, selected: list[Scope]) -> Iterable[str]:
        """A client need not be declared, so a misspelt client cannot be refused, only pointed out."""
        unknown = {
            client
            for client in {scope.client for scope in selected if scope.client}
            if client not in self.engine.config.clients
            and not self._ledger.pilots.counts(scopes.client(client)).total
            and not any(client in by_client for by_client in self._ledger.demand.by_entry().values())
        }
        text = "names a client that has no request and no pilot"
        return (f"{scope} {text}" for scope in selected if scope.client in unknown)

    async def _effects(self, draft: Controls, selected: list[Scope]) -> list[Effect]:
        def gist(decision: Decision) -> tuple[int, str, str]:
            return decision.submit, decision.reason.code, decision.reason.scope

        pairs = await self.engine.planner.preview(draft, selected)
        return [
            Effect(
                entry=new.entry,
                client=new.client,
                wanted=new.wanted,
                before=old.submit,
                after=new.submit,
                reason=new.reason,
            )
            async for old, new in cooperatively(pairs)
            if gist(old) != gist(new)
        ]


def limits_of(engine: Engine, scope: Scope, controls: Controls | None = None) -> list[Limit]:
    """Under the ledger's controls, unless others are given."""
    controls = controls or engine.ledger.controls
    if not (limits := controls.limits(engine.config, scope)):
        return []
    quotas = Quotas(engine.ledger, controls).of(scope)
    used = {quota.key: round(quota.used, 3) for quota in quotas}
    return [
        Limit(
            scope=scope,
            key=key,
            limit=limit.value,
            used=used.get(key),
            origin=limit.origin,
            in_file=limit.in_file,
            override=Override.model_validate(limit.override) if limit.override else None,
        )
        for key, limit in limits.items()
    ]


def _closure(caller: Caller, kind: ClosureKind, start: float, how: Temporary) -> stored.Closure:
    """Its scope is still to be filled in."""
    return stored.Closure(Scope.of(), kind, caller.name, start, how.ttl and start + how.ttl, how.reason)


def _deadline(drain: stored.Closure, how: Drain) -> float | None:
    if how.deadline is None:
        return None
    if not how.retire:
        raise Invalid("a deadline needs retire")
    deadline = how.deadline.timestamp() if isinstance(how.deadline, datetime) else drain.start + how.deadline
    if deadline <= drain.start:
        raise Invalid(f"the deadline, {format_time(deadline)}, has passed")
    if drain.until is not None and deadline >= drain.until:
        raise Invalid(f"the deadline, {format_time(deadline)}, is not before the drain's end")
    return deadline


def _shown(control: Control) -> Override | Closure:
    return (Override if isinstance(control, stored.Override) else Closure).model_validate(control)


def _audit_details(put: Sequence[Control], drop: Sequence[Control]) -> dict[Scope, dict[str, object]]:
    details: dict[Scope, dict[str, object]] = {}
    for control in put:
        shown = _shown(control).model_dump(mode="json", exclude={"scope", "who", "at", "kind", "reason"})
        if isinstance(control, stored.Override):
            shown = {shown["key"]: shown["value"], "until": shown["until"]}
        details.setdefault(control.scope, {}).update(shown)
    for control in drop:
        what = control.key if isinstance(control, stored.Override) else control.kind.value
        details.setdefault(control.scope, {})[what] = "lifted"
    return details
