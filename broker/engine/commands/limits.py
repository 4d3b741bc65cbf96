"""Commands that show, override and export limits."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from decimal import Decimal
from itertools import product
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Discriminator, Field, Tag, model_validator

from broker.config.fields import Count
from broker.config.tables import with_limit_fields
from broker.engine.commands.controls import (
    Change,
    Changed,
    ControlCommands,
    Edit,
    Lifting,
    Limits,
    Scheduled,
    Target,
    limits_of,
)
from broker.engine.commands.errors import Conflict, Invalid
from broker.engine.commands.export import as_overlay, is_in_file
from broker.engine.commands.models import DryRun, Flag, LimitKey, Reply, rfc3339
from broker.engine.commands.selection import Pattern, Selection, existing, in_full, select
from broker.engine.commands.tokens import Caller
from broker.model.controls import Override, signature
from broker.model.limits import BUDGET, NO_LIMIT, OVERRIDE_KEYS
from broker.model.scopes import Scope
from broker.model.text import listed
from broker.model.units import format_time
from broker.policy.limits import Limit, Step, Value, size

Expected = Mapping[str, Mapping[str, float | None]]

_EXPECTATION = re.compile(rf"(.+):({'|'.join(OVERRIDE_KEYS)})=(\d+(?:\.\d+)?|{'|'.join(NO_LIMIT)})", re.ASCII)


def _checked_step(text: str) -> str:
    Step.parse(text)
    return text


def _or_relative(number: Any) -> Any:
    relative = Annotated[str, Field(max_length=40, examples=["+20%", "-5"]), AfterValidator(_checked_step)]
    kind = Discriminator(lambda value: "relative" if isinstance(value, str) else "number")
    return Annotated[Annotated[number, Tag("number")] | Annotated[relative, Tag("relative")], kind] | None


_Budget = _or_relative(Annotated[float, Field(ge=0, le=1e15)])


class NewLimits(with_limit_fields(Scheduled, _or_relative(Count))):  # type: ignore[misc]
    """A key that is absent stays as it is; null lifts the limit; text such as "+20%" or "-5" moves it."""

    budget: _Budget = Field(  # type: ignore[valid-type]
        None, description="In the unit and for the period of the scope's budget in the file."
    )
    at_least: bool = Field(False, description="Only raise: a limit that is higher stays.")
    at_most: bool = Field(False, description="Only lower: a limit that is lower stays.")
    expected: dict[Pattern, dict[LimitKey, float | None]] = Field(
        default={}, description="By scope and key, the limits in force that you saw. If one differs: 409."
    )

    @property
    def values(self) -> dict[str, Step | Decimal | None]:
        given = {key: getattr(self, key) for key in OVERRIDE_KEYS if key in self.model_fields_set}
        return {
            key: Step.parse(each) if isinstance(each, str) else _exact(each) for key, each in given.items()
        }

    def bounded(self, before: Value, wanted: Value) -> Value:
        if self.at_least or self.at_most:
            return (max if self.at_least else min)(before, wanted, key=size)
        return wanted

    @model_validator(mode="after")
    def _is_a_change(self) -> Self:
        if not self.values:
            raise ValueError('give a limit, such as {"max_idle": 5}')
        if self.at_least and self.at_most:
            raise ValueError("give at_least or at_most, not both")
        if self.every and BUDGET in self.values:
            raise ValueError("a budget is for its whole period, so it cannot recur")
        for key, value in self.values.items():
            if isinstance(value, Step) and key != BUDGET and not value.percent and value.amount % 1:
                raise ValueError(f"{key} moves by a whole number or a percentage, not by {value.amount}")
        return self


class Reset(Lifting):
    key: list[LimitKey] = Field(default=[], description="The limits to reset. Default: all.")
    redundant: Flag = Field(False, description="Only overrides that the file repeats. It needs no selection.")
    expected: list[Pattern] = Field(
        default=[], description="`SCOPE:KEY=VALUE`: a limit in force that you saw. If one differs: 409."
    )


class SelectedReset(Selection, Reset):
    pass


class Export(Reply):
    toml: str


class LimitCommands(ControlCommands):
    async def limits(self, scope: Scope) -> Limits:
        """One scope's limits, and where each comes from."""
        return Limits(limits=limits_of(self.engine, existing(self.engine, scope)))

    async def selected_limits(self, where: Selection) -> Limits:
        """Every limit that applies at the selected scopes' entries; without a selection, all limits."""
        selected = await select(self.engine, where) if where.selects else None
        return Limits(limits=await self._limits(await self._related(selected), self._ledger.controls))

    async def export_limits(self, where: Selection) -> Export:
        """The standing overrides of the selected scopes and their parts, or all, as TOML for an overlay."""
        selected = set(await select(self.engine, where)) if where.selects else None
        overrides = [each for each in self._overrides() if each.until is None]
        if selected is not None:
            overrides = [each for each in overrides if {each.scope, "/".join(each.scope.table)} & selected]
        return Export(toml=as_overlay(self.engine.config, overrides))

    async def set_limits(self, caller: Caller, scope: Scope, how: DryRun, new: NewLimits) -> Change:
        """Override limits of one scope. Lowering a limit removes no pilot."""
        return await self.set_selected_limits(caller, Target.model_construct(scope=[scope], **dict(how)), new)

    async def set_selected_limits(self, caller: Caller, where: Target, new: NewLimits) -> Change:
        """Override limits in each selected scope."""
        edit = self._edit(caller, await select(self.engine, where), where)
        self._check(new.expected)
        until, values = new.end(edit.now, edit.now), new.values
        for scope in edit.selected if BUDGET in values else ():
            if scope not in self.engine.config.budgets:
                raise Conflict(f"{scope} has no budget in the file, so its unit and period are unknown")
        blank = Override(Scope.of(), "", None, caller.name, edit.now, until, new.reason, new.every)
        changed = [
            self._set(edit, replace(blank, scope=scope, key=key), asked, new)
            for scope, (key, asked) in product(edit.selected, values.items())
        ]
        return await self._finish(edit, "set limits", new.reason, changed)

    async def reset_limits(self, caller: Caller, scope: Scope, how: Reset) -> Change:
        """Go back to the file's limits in one scope."""
        return await self.reset_selected_limits(
            caller, SelectedReset.model_construct(scope=[scope], **dict(how))
        )

    async def reset_selected_limits(self, caller: Caller, where: SelectedReset) -> Change:
        """Go back to the file's limits in each selected scope."""
        if where.redundant and not where.selects:
            selected = list(dict.fromkeys(each.scope for each in self._overrides()))
        else:
            selected = await select(self.engine, where)
        edit = self._edit(caller, selected, where)
        self._check(_expectations(where.expected))
        lifted = [
            each
            for scope in selected
            for each in edit.controls.overrides(scope)
            if where.takes(each)
            and each.key in (where.key or OVERRIDE_KEYS)
            and (not where.redundant or is_in_file(self.engine.config, each))
        ]
        before = {(each.scope, each.key): self._limit(edit, each.scope, each.key).value for each in lifted}
        for each in lifted:
            edit.lift(each)
            edit.audit[each.scope][f"{each.key} every {each.every}" if each.every else each.key] = "lifted"
        changed = []
        for (scope, key), old in before.items():
            value = self._limit(edit, scope, key).value
            changed.append(Changed(scope=scope, key=key, before=old, after=value, in_force=value))
            shown = changed[-1].model_dump(mode="json")
            for side in ("before", "after"):
                edit.audit[scope].setdefault(side, {})[key] = shown[side]
        return await self._finish(edit, "reset limits", where.reason, changed)

    def _set(self, edit: Edit, override: Override, asked: Step | Value, new: NewLimits) -> Changed:
        """`override` lacks only its value."""
        scope, key = override.scope, override.key
        adjusts = isinstance(asked, Step) or new.at_least or new.at_most
        # A standing adjustment must not undo what somebody has set for the next hours.
        beneath = adjusts and override.until is None
        old = self._limit(edit, scope, key)
        before = old.replaced_by(override, beneath=beneath)
        wanted = asked.applied(key, before) if isinstance(asked, Step) else asked
        after = new.bounded(before, wanted)
        override = replace(override, value=_exact(after))
        if sets := after != before or not adjusts:
            edit.put(override, beneath=beneath)
        if (new.at_least or new.at_most) and override.until and not override.every:
            # One number cannot bound a limit that changes by itself meanwhile.
            for then in old.ahead(override.until):
                if (binds := after if sets else then.value) != (due := new.bounded(then.value, wanted)):
                    side = "high" if size(binds) > size(due) else "low"
                    text = f"only the present {key} was compared, and from {format_time(then.now)}"
                    edit.warn(f"{text} it will be too {side}", scope)
                    break
        limit = self._limit(edit, scope, key)
        changed = Changed(scope=scope, key=key, before=before, after=after, in_force=limit.value)
        if sets:
            shown, detail = changed.model_dump(mode="json"), edit.audit[scope]
            detail |= {key: shown["after"], "until": override.until and rfc3339(override.until)}
            detail |= {"every": override.every} if override.every else {}
            detail.setdefault("before", {})[key] = shown["before"]
        if isinstance(asked, Step) and before is None:
            edit.warn(f"there is no {key} to move, so it stays without a limit", scope)
        elif isinstance(asked, Step) and before == after == 0:
            edit.warn(f"{key} is 0, which blocks, and stays so", scope)
        elif adjusts and before == 0 and after != 0:
            edit.warn(f"{key} was 0, and no longer blocks", scope)
        if cover := _cover(override, limit):
            edit.warn(f"{key} is overlaid by {cover}", scope)
        return changed

    def _overrides(self) -> list[Override]:
        return [each for each in self._ledger.controls if isinstance(each, Override)]

    def _limit(self, edit: Edit, scope: Scope, key: str) -> Limit:
        return edit.controls.limit(self.engine.config, scope, key)

    def _check(self, expected: Expected) -> None:
        differences = []
        for text, values in expected.items():
            scope = existing(self.engine, in_full(text))
            for key, seen in values.items():
                limit = self._ledger.controls.limit(self.engine.config, scope, key)
                if float(size(limit.value)) != float(size(_exact(seen))):
                    now, then = _in_words(limit.value), _in_words(_exact(seen))
                    differences.append(f"{key} of {scope} is {now} ({limit.origin}), not {then}")
        if differences:
            raise Conflict(f"nothing was changed, because {listed(differences)}")


def _expectations(texts: Iterable[str]) -> Expected:
    expected: dict[str, dict[str, float | None]] = {}
    for text in texts:
        if not (match := _EXPECTATION.fullmatch(text)):
            raise Invalid(
                f"expected: write entries/north:max_idle=40 or entries/north:max_idle=none, not {text}"
            )
        scope, key, value = match.groups()
        expected.setdefault(scope, {})[key] = None if value in NO_LIMIT else float(value)
    return expected


def _cover(override: Override, limit: Limit) -> str | None:
    """What keeps an override from binding, now or in some windows."""
    top = limit.top
    if top and top.until is not None and not top.every and (override.every or override.until is None):
        return f"{_in_words(top.value)}, set {signature(top)}"
    if limit.recurring and not override.every and override.until is None:
        return listed(f"{_in_words(each.value)} every {every}" for every, each in limit.recurring.items())
    return None


def _exact(number: float | Decimal | None) -> Decimal | None:
    return None if number is None else Decimal(str(number).removesuffix(".0"))


def _in_words(value: Value) -> str:
    return "no limit" if value is None else str(value)
