"""Commands that close and open scopes."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from math import inf
from typing import Annotated

from pydantic import Discriminator, Field, Tag

from broker.engine.commands.base import cooperatively
from broker.engine.commands.controls import (
    Change,
    ControlCommands,
    Edit,
    Lifting,
    Scheduled,
    Target,
    Temporary,
)
from broker.engine.commands.errors import Conflict, Invalid, NotFound
from broker.engine.commands.models import Explained, Lifetime, Moment, rfc3339
from broker.engine.commands.selection import Selection, entries_in, select
from broker.engine.commands.tokens import Caller
from broker.engine.orders import TAKE_NO_ORDERS
from broker.engine.upkeep import count_closed
from broker.model import scopes
from broker.model.controls import IN_FILE, Closure, ClosureKind, Occurrence, end_of
from broker.model.recurrence import Recurrence
from broker.model.scopes import Scope
from broker.model.text import listed
from broker.model.units import format_duration, format_time

DurationOrTime = Annotated[
    Annotated[Lifetime, Tag("duration")] | Annotated[Moment, Tag("time")],
    Discriminator(lambda value: "time" if "-" in str(value) else "duration"),
]
_PUBLISH_TIMEOUT = 5  # Seconds that a command waits for collectors.


class Cancellation(Selection, Lifting):
    start: Moment | None = Field(None, description="Only the downtime with this `start`.")


class Drain(Temporary):
    running: bool = Field(False, description="Also remove pilots that have started.")
    retire: bool = Field(False, description="Running glideins finish their payloads, start none, and leave.")
    deadline: DurationOrTime | None = Field(
        None, description="With `retire`: after how long, or when, what still runs is evicted and removed."
    )


class Downtime(Scheduled):
    """A downtime ends at `until`, or `ttl` after its start, or never. These bound one that recurs."""

    start: Moment | None = Field(None, description="Default: now.")
    drain_ahead: bool = Field(False, description="Hold back pilots, and retire glideins, ahead of it.")


class ClosureCommands(ControlCommands):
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
        """Stop submission between two times, or in weekly windows."""
        now = self.now
        start = how.start.timestamp() if how.start else now
        until = how.end(start, now)
        if how.every and not how.start:
            start = 0  # As in the file. A series that is set again then replaces itself.
        closure = _closure(caller, ClosureKind.DOWNTIME, start, how)
        closure = replace(closure, until=until, drain_ahead=how.drain_ahead, every=how.every)
        return await self._close(caller, where, closure)

    async def cancel_downtime(self, caller: Caller, where: Cancellation) -> Change:
        """Lift the selected scopes' downtimes, also those that have not begun and those that recur."""
        edit = self._edit(caller, await select(self.engine, where), where)
        downtimes = [each for each in _closures(edit) if each.kind is ClosureKind.DOWNTIME]
        if where.start or where.every is not None:
            downtimes = _chosen(downtimes, where)
        for downtime in downtimes:
            if downtime.who != IN_FILE and not downtime.announcement:
                edit.lift(downtime)
                if downtime.every and not where.every:
                    edit.warn(f"this ends the whole series, every {downtime.every}", downtime.scope)
        _overrule(edit, downtimes, named=where.start is not None)
        self._point_to_sub_entries(edit, begun_only=False)
        return await self._conclude(edit, "cancel downtime", where.reason)

    async def resume(self, caller: Caller, where: Target, how: Explained) -> Change:
        """Lift pauses, drains, and downtimes that have begun. Of one that recurs, only this window."""
        edit = self._edit(caller, await select(self.engine, where), where)
        active = [each for each in _closures(edit) if each.active]
        for begun in active:
            # Any other downtime of the file would come back with the next reload.
            if not begun.announcement and (begun.every or begun.who != IN_FILE):
                edit.lift(begun)
                if begun.every:
                    edit.controls.put(rest := replace(begun.closure, skipped=begun.until))
                    if then := rest.occurrence(edit.now):
                        text = f"the downtime every {begun.every} is back at {format_time(then.start)}"
                        edit.warn(f"only the present window is lifted, and {text}", begun.scope)
        _overrule(edit, active, named=False)
        self._point_to_sub_entries(edit, begun_only=True)
        return await self._conclude(edit, "resume", how.reason)

    def _point_to_sub_entries(self, edit: Edit, *, begun_only: bool) -> None:
        """A feed chooses a downtime's scope, so an operator may not expect it at a sub-entry."""
        selected = set(edit.selected)
        for each in edit.controls:
            if (
                isinstance(each, Occurrence)
                and each.announcement
                and (each.active or not begun_only)
                and each.scope not in selected
                and scopes.entry(each.scope.entry or "") in selected
            ):
                text = "a downtime that a feed announced stays; name this scope to overrule it"
                edit.warn(text, each.scope)

    async def _close(self, caller: Caller, where: Target, closure: Closure) -> Change:
        selected = await select(self.engine, where)
        closures = [replace(closure, scope=scope) async for scope in cooperatively(selected)]
        counts = await self._count_closed(closures)
        shut = (
            await self._never_open(selected, closure.every) if closure.every and closure.drain_ahead else None
        )
        edit = self._edit(caller, selected, where)
        for each in closures:
            edit.put(each)
        if spared := counts["spared"]:
            edit.warn(
                f"{spared} idle pilots stay, as they have reached their site and may be running: "
                "`remove --state idle --running` takes them"
            )
        if untold := counts["untold"]:
            edit.warn(f"{untold} pilots cannot be told to retire, as they {TAKE_NO_ORDERS}")
        if shut:
            edit.warn(shut)
        reply = await self._conclude(edit, closure.kind.value, closure.reason)
        reply.removes, reply.retires, reply.cannot_retire = counts["removed"], counts["told"], untold
        return reply

    async def _conclude(self, edit: Edit, action: str, reason: str) -> Change:
        _fill_audit(edit)
        reply = await self._finish(edit, action, reason)
        if not edit.dry_run:
            changes = (each for each in (*edit.added, *edit.lifted) if isinstance(each, Closure))
            reply.warnings += await self._unpublished(changes)
        return reply

    async def _count_closed(self, closures: Sequence[Closure]) -> Counter[str]:
        now, counts = self.now, Counter[str]()
        acting = {
            each.scope: each.occurrence(now) or each
            for each in closures
            if each.kind is ClosureKind.DRAIN or each.drain_ahead
        }
        async for entry in cooperatively(await entries_in(self.engine, acting) if acting else ()):
            counts += count_closed(self._ledger, acting, entry, self.engine.orders.takes_orders)
        return counts

    async def _never_open(self, selected: list[Scope], every: Recurrence) -> str | None:
        """A warning if draining ahead of each window leaves some pilots no time at all."""
        names, entries = await entries_in(self.engine, selected), self.engine.config.entries
        shut = [
            name
            for name in names
            if name in entries
            and any(
                (launch.pilot.walltime or inf) >= every.longest_gap
                for sub in entries[name].sub_entries.values()
                for launch in sub.launches.values()
            )
        ]
        gap = format_duration(every.longest_gap)
        text = f"walltime is not set, or does not fit in the {gap} between windows"
        return f"pilots of {listed(shut)} will never be sent: their {text}" if shut else None

    async def _unpublished(self, changes: Iterable[Closure]) -> list[str]:
        """Waits until collectors have the orders that follow from a change, and names those that lag."""
        changed = [each.scope for each in changes if each.kind is not ClosureKind.PAUSE]
        if not changed:
            return []
        late = await self.engine.orders.unpublished(await entries_in(self.engine, changed), _PUBLISH_TIMEOUT)
        return [
            f"the glideins of {each.destination.collector} have not been told yet, and the broker keeps "
            f"trying: {each.error or f'no answer within {_PUBLISH_TIMEOUT}s'}"
            for each in late
        ]


def _closure(caller: Caller, kind: ClosureKind, start: float, how: Temporary) -> Closure:
    """Its scope is still to be filled in."""
    return Closure(Scope.of(), kind, caller.name, start, how.ttl and start + how.ttl, how.reason)


def _deadline(drain: Closure, how: Drain) -> float | None:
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


def _closures(edit: Edit) -> list[Occurrence]:
    return [each for scope in edit.selected for each in edit.controls.closures(scope)]


def _overrule(edit: Edit, closures: list[Occurrence], *, named: bool) -> None:
    """Opens those that a feed announced, unless the command may only have meant to undo an operator's."""
    meant = named or not edit.lifted
    for each in (each for each in closures if each.announcement):
        if meant:
            edit.lift(each)
            edit.controls.put(replace(each.closure, skipped=each.until, overruled_by=edit.caller.name))
        else:
            edit.warn("a downtime that a feed announced stays; repeat this to overrule it", each.scope)


def _chosen(downtimes: list[Occurrence], how: Cancellation) -> list[Occurrence]:
    """The one downtime of each scope that a cancellation names."""
    found = [each for each in downtimes if how.takes(each)]
    if how.start:
        # The API gives a time to the millisecond, and commands print it to the second.
        start = how.start.timestamp()
        exact = [each for each in found if rfc3339(each.start) == rfc3339(start)]
        met = {each.scope for each in exact}
        found = exact + [each for each in found if each.start // 1 == start and each.scope not in met]
    if not found:
        others = f"there are those {listed(_described(downtimes), 10)}" if downtimes else "there is none"
        raise NotFound(f"no such downtime is set there; {others}")
    if not (own := [each for each in found if each.who != IN_FILE]):
        raise Conflict("that downtime is in the configuration, and ends only by an edit")
    if how.start and len({(each.scope, each.every) for each in own}) > len({each.scope for each in own}):
        raise Conflict(
            f"several downtimes start then: {listed(_described(own))}. "
            "Say which with `every`; `none` is the one that does not recur"
        )
    return own


def _described(downtimes: list[Occurrence]) -> Iterator[str]:
    for each in sorted(downtimes, key=lambda each: (each.start, end_of(each))):
        yield f"from {format_time(each.start)}" + (f" (every {each.every})" if each.every else "")


def _fill_audit(edit: Edit) -> None:
    for control in edit.added:
        omitted = {"scope", "who", "kind", "reason", "active"}
        omitted |= set() if control.every else {"every", "series_until"}
        shown = edit.shown(control)
        edit.audit[control.scope] = shown.model_dump(mode="json", exclude=omitted) if shown else {}
    for lifted in (each for each in edit.lifted if isinstance(each, Occurrence)):
        detail = edit.audit[lifted.scope]
        detail[lifted.kind.value] = "lifted"
        if lifted.kind is ClosureKind.DOWNTIME:
            detail[next(_described([lifted]))] = "lifted"
        if lifted.announcement:
            detail[f"announcement {lifted.announcement}"] = "overruled"
