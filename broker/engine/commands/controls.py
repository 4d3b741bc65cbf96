"""What the commands for limits and for closures share: how a change is made, recorded and answered."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, WithJsonSchema

from broker.engine.commands.base import Commands, cooperatively
from broker.engine.commands.errors import Invalid
from broker.engine.commands.models import (
    Closure,
    DryRun,
    Explained,
    Lifetime,
    Limit,
    Moment,
    NextLimit,
    Number,
    Override,
    RecurringLimit,
    Reply,
    Text,
)
from broker.engine.commands.selection import Selection, entries_in
from broker.engine.commands.tokens import Caller
from broker.engine.engine import Engine
from broker.model import controls as stored
from broker.model import scopes
from broker.model.controls import IN_FILE, Control, signature
from broker.model.decisions import Decision, Reason
from broker.model.recurrence import Recurrence
from broker.model.scopes import Scope
from broker.model.text import listed
from broker.model.units import format_time
from broker.state.controls import Controls
from broker.state.quotas import Quotas


class Target(Selection, DryRun):
    pass


class Lifting(DryRun):
    every: Annotated[
        Recurrence | Literal[""] | None,
        PlainValidator(lambda text: "" if str(text).lower() == "none" else Recurrence.parse(str(text))),
        WithJsonSchema({"type": "string"}),
    ] = Field(None, description="Only those that recur so; with `none`, only those that do not recur.")
    reason: Text = ""

    def takes(self, control: Control) -> bool:
        return self.every in (None, control.every or "")


class Temporary(Explained):
    ttl: Lifetime | None = Field(None, description="How long it lasts. Default: until it is lifted.")


class Scheduled(Temporary):
    until: Moment | None = Field(None, description="When it ends, in place of `ttl`.")
    every: Recurrence | None = Field(
        None, description="Only in these weekly windows.", examples=["Mon-Fri 18:00-08:00 Europe/Oslo"]
    )

    def end(self, start: float, now: float) -> float | None:
        """Raises Invalid if it would never act."""
        if self.until and self.ttl:
            raise Invalid("give an end or a length, not both")
        if (end := self.until.timestamp() if self.until else self.ttl and start + self.ttl) is None:
            return None
        if end <= max(start, now):
            fault = "has passed" if end <= now else "is not after its start"
            raise Invalid(f"the end, {format_time(end)}, {fault}")
        if self.every and end <= (first := self.every.window(max(start, now)).start):
            raise Invalid(
                f"the end, {format_time(end)}, leaves no window: the first is at {format_time(first)}"
            )
        return end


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


class Changed(Reply):
    """One limit that a change was about. If it was left as it is, `after` equals `before`."""

    scope: str
    key: str
    before: Number | None
    after: Number | None
    in_force: Number | None = Field(description="What binds now: not `after`, if another lies over that.")


class Change(Limits):
    """`limits` and `closures` are as they stand afterwards. Only a dry run has `effects`."""

    dry_run: bool
    scopes: list[str]
    set: list[Override | Closure]
    lifted: list[Override | Closure]
    replaced: list[Override | Closure] = Field(description="What had to go for those that were set.")
    changed: list[Changed] = Field(default=[], description="Each limit, before and after.")
    closures: list[Closure]
    effects: list[Effect]
    removes: int = Field(0, description="The pilots that a drain removes.")
    retires: int = Field(0, description="The glideins that are told to retire.")
    cannot_retire: int = Field(0, description="The pilots that should retire, but take no orders.")
    warnings: list[str]


@dataclass
class Edit:
    """A change in the making. Nothing awaits until it is recorded, so no plan or caller sees a part of it."""

    caller: Caller
    selected: list[Scope]
    dry_run: bool
    controls: Controls  # For a dry run, a draft.
    now: float
    added: list[Control] = field(default_factory=list)
    lifted: list[Control] = field(default_factory=list)
    replaced: list[Control] = field(default_factory=list)
    audit: dict[Scope, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    warnings: dict[str, list[Scope]] = field(default_factory=dict)

    def warn(self, text: str, *where: Scope) -> None:
        """One text makes one warning, however many scopes it is about."""
        self.warnings.setdefault(text, []).extend(where)

    def put(self, control: Control, *, beneath: bool = False) -> None:
        self.replaced += self.controls.put(control, beneath=beneath)
        self.added.append(control)

    def lift(self, control: Control) -> None:
        self.controls.drop(control)
        self.lifted.append(control)

    def shown(self, control: Control) -> Override | Closure | None:
        """None for a closure that has no occurrence left."""
        if isinstance(control, stored.Override):
            return Override.model_validate(control)
        own = control if isinstance(control, stored.Occurrence) else control.occurrence(self.now)
        return Closure.model_validate(own) if own else None


class ControlCommands(Commands):
    def _edit(self, caller: Caller, selected: list[Scope], how: DryRun) -> Edit:
        controls, now = self._ledger.controls, self.now
        self._ledger.marks.expire_at(controls.expire(now))
        return Edit(caller, selected, how.dry_run, controls.draft() if how.dry_run else controls, now)

    async def _finish(self, edit: Edit, action: str, reason: str, changed: Sequence[Changed] = ()) -> Change:
        for verb, gone in (("replaces", edit.replaced), ("lifts", edit.lifted)):
            for own in (each for each in gone if each.who not in (edit.caller.name, IN_FILE)):
                what = f"override of {own.key}" if isinstance(own, stored.Override) else own.kind
                edit.warn(f"this {verb} the {what} {signature(own)}", own.scope)
        if not edit.dry_run:
            for scope, detail in edit.audit.items():
                self._record(edit.caller, action, scope, detail | {"reason": reason})
            self.engine.list_soon(edit.audit)

        async def shown(changes: Sequence[Control]) -> list[Override | Closure]:
            return [own async for each in cooperatively(changes) if (own := edit.shown(each))]

        controls, related = edit.controls, cooperatively(await self._related(edit.selected))
        reply = Change(
            dry_run=edit.dry_run,
            scopes=edit.selected,
            set=await shown(edit.added),
            lifted=await shown(edit.lifted),
            replaced=await shown(edit.replaced),
            changed=changed,
            limits=await self._limits(edit.selected, controls),
            closures=[Closure.model_validate(each) async for at in related for each in controls.closures(at)],
            effects=await self._effects(controls, edit.selected) if edit.dry_run else [],
            warnings=[
                *self._unknown_clients([] if edit.lifted else edit.selected),
                *(f"{listed(at)}: {text}" if at else text for text, at in edit.warnings.items()),
            ],
        )
        if not edit.dry_run:
            await self._store()
        return reply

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
        if odd := [scope for scope in selected if scope.client in unknown]:
            yield f"{listed(odd)} names a client that has no request and no pilot"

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
            recurring=[RecurringLimit.model_validate(each) for each in limit.recurring.values()],
            next=NextLimit(at=then.now, limit=then.value, origin=then.origin)
            if limit.layers and (then := limit.following())
            else None,
        )
        for key, limit in limits.items()
    ]
