"""Single pilots: finding them, their history and output, and acting on them."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from broker.backends.protocol import BackendError
from broker.config.fields import Name
from broker.engine import actions
from broker.engine.engine import Engine
from broker.engine.releases import releasable
from broker.model import records, scopes
from broker.model.messages import WITHHELD
from broker.model.pilots import Outcome, PilotRef, Place, State
from broker.model.scopes import Scope
from broker.store import queries
from broker.web.models import Body, DryRun, Explained, Lifetime, Page, Reply, RowId, Text, Time
from broker.web.routes import Call, Problem, unknown
from broker.web.selection import Selection, select

# An unset shell variable must not match each pilot that has no id at the site, or no batch.
Sought = Annotated[Text, Field(min_length=1)]
Ended = Literal["ended"]


class Filter(Selection):
    id: list[RowId] = Field(default=[], max_length=1000)
    client: Name | None = None
    job: Sought | None = Field(None, description="Its job id, in the queue or at the site.")
    batch: Sought | None = None
    state: list[State | Ended] = Field(default=[], description="`idle` includes `in_doubt`.")
    matching: Sought | None = Field(None, description="Part of why it waits, is held or has ended.")
    older_than: Lifetime | None = Field(None, description="It has been in its state at least this long.")


class Search(Filter, Page):
    show: Literal["live", "ended", "all"] | None = Field(
        None, description="Without it: live, unless `id`, `job`, `batch`, `outcome` or `state` asks for more."
    )
    outcome: list[Outcome] = Field(default=[])


class Choice(Filter, DryRun):
    pass


class Removal(Explained):
    running: bool = Field(False, description="Also those that have started.")
    force: bool = Field(False, description="Have the queue forget them, without waiting for their site.")


class Probe(Body):
    client: Name


class Pilot(Reply):
    """`ended`, `outcome`, `exit_code` and `message` are null while it lives."""

    id: int
    backend: str
    entry: str
    sub_entry: str
    client: str
    batch: str
    job_id: str
    site_job_id: str
    node: str
    state: State | Ended
    native_state: str
    since: Time
    reason: str = Field(description="Why it waits or is held, in the site's words.")
    removal: str = Field(description="Why the broker has asked for its removal.")
    submitted: Time
    started: Time | None
    ended: Time | None
    outcome: Outcome | None
    exit_code: int | None
    message: str | None


class Step(Reply):
    at: Time
    what: str
    detail: str = ""


class PilotDetail(Pilot):
    history: list[Step]


class Pilots(Reply):
    pilots: list[Pilot]
    next: int | None = Field(description="The `before` of the next page.")


class Logs(Reply):
    stdout: str
    stderr: str


class Tally(Reply):
    entry: str
    state: State
    count: int


class Action(Reply):
    """Of those `matched`, the `chosen` are acted on. `errors` has the back ends at which that failed."""

    dry_run: bool
    matched: int
    chosen: list[Tally]
    errors: dict[str, str]


class Release(Action):
    withheld: dict[str, int] = Field(description="How many stay held, by the closure or limit in their way.")


class Probed(Reply):
    """By sub-entry: the id of its pilot, or why it got none."""

    pilots: dict[str, int]
    not_sent: dict[str, str]


async def get_pilots(call: Call, query: Search) -> Pilots:
    """Pilots, the newest first."""
    named = query.id or query.job or query.batch or "ended" in query.state
    show = query.show or ("ended" if query.outcome else "all" if named else "live")
    live = None if show == "all" else show == "live"
    if query.matching and not live and not call.may_read_logs:
        # Guess by guess, a search would spell out a message.
        raise Problem(403 if call.caller.role else 401, "a search of ended pilots needs a reader's token")
    wanted = replace(_filter(call, query), live=live, outcomes=query.outcome)
    rows = await call.read(lambda db: queries.pilots(db, wanted, query.limit + 1, query.before))
    return Pilots(pilots=[_shown(call, row) for row in rows[: query.limit]], next=query.following(rows))


async def get_pilot(call: Call) -> PilotDetail:
    """One pilot, with its history."""
    pilot = await _pilot(call)
    events = await call.read(lambda db: queries.events(db, pilot.id))
    history = [Step(at=pilot.submitted, what="submitted", detail=pilot.job_id)]
    history += map(Step.model_validate, events)
    if pilot.started is not None:
        history.append(Step(at=pilot.started, what="started", detail=pilot.node))
    # A queue's times are whole seconds, so the ends are put in place and not sorted.
    history[1:] = sorted(history[1:], key=lambda step: step.at)
    if pilot.ended is not None and pilot.outcome:
        history.append(Step(at=pilot.ended, what=pilot.outcome.value, detail=pilot.message or ""))
    return PilotDetail(**dict(pilot), history=history)


async def get_logs(call: Call) -> Logs:
    """The end of a pilot's output, as far as it has come back. GlideinWMS's packed logs are unpacked."""
    pilot = await _pilot(call)
    runner = call.engine.runners.get(pilot.backend)
    if runner is None:
        raise Problem(409, f"the pilot's back end {pilot.backend} is no longer in the file")
    if not pilot.job_id:
        return Logs(stdout="", stderr="")
    try:
        logs = await runner.backend.logs(PilotRef(pilot.job_id, pilot.batch, pilot.submitted))
    except BackendError as error:
        raise Problem(502, f"the back end {pilot.backend} failed: {error}") from None
    place = Place(pilot.backend, pilot.entry, pilot.sub_entry, pilot.client)
    readable = await asyncio.to_thread(call.engine.read_output, call.engine.config, place, logs)
    return Logs.model_validate(readable)


async def remove(call: Call, query: Choice, body: Removal) -> Action:
    """Remove the pilots that pass a filter. They count until their queue no longer lists them."""
    engine, matched = call.engine, await _live(call, query)
    chosen = actions.removable(engine, matched, running=body.running, force=body.force)
    reply = _action(query, matched, chosen)
    if chosen and not query.dry_run:
        await _announce(call, "remove", query, body, chosen)
        why = _signed(call, "removed", body)
        reply.errors = await actions.remove(engine, chosen, why, running=body.running, force=body.force)
        await call.commit()
    return reply


async def release(call: Call, query: Choice, body: Explained) -> Release:
    """Release the held pilots that pass a filter, as far as closures and limits allow."""
    matched = await _live(call, query)
    verdict = releasable(call.ledger, matched)
    chosen = verdict.admitted
    reply = Release(**dict(_action(query, matched, chosen)), withheld=Counter(verdict.withheld.values()))
    if chosen and not query.dry_run:
        await _announce(call, "release", query, body, chosen)
        reply.errors = await actions.release(call.engine, chosen, _signed(call, "released", body))
        await call.commit()
    return reply


async def probe(call: Call, body: Probe) -> Probed:
    """Send one pilot to each sub-entry, within the limits, even if it is paused, disabled or backed off."""
    name, entries = call.path["entry"], call.engine.config.entries
    if name not in entries:
        raise unknown("entry", name, entries)
    call.audit("probe", scopes.entry_client(name, body.client), {})
    await call.store_first("probe")
    sent = await actions.probe(call.engine, entries[name], body.client)
    await call.commit()
    return Probed(
        pilots={sub: each.id for sub, each in sent.items() if not isinstance(each, str)},
        not_sent={sub: each for sub, each in sent.items() if isinstance(each, str)},
    )


def _filter(call: Call, query: Filter) -> queries.PilotFilter:
    return queries.PilotFilter(
        scopes=list(_without_groups(call.engine, select(call.engine, query))) if query.selects else None,
        ids=query.id,
        client=query.client,
        job=query.job,
        batch=query.batch,
        states=[*query.state, State.IN_DOUBT] if State.IDLE in query.state else query.state,
        reason=query.matching,
        since_before=query.older_than and call.now - query.older_than,
    )


def _without_groups(engine: Engine, selected: Iterable[Scope]) -> Iterator[Scope]:
    for scope in selected:
        if scope.group is None:
            yield scope
            continue
        for entry in engine.config.entries.values():
            members = (sub for sub in entry.sub_entries.values() if scope.group in sub.groups)
            yield from (scopes.sub_entry(entry.name, sub.name) for sub in members)


async def _pilot(call: Call) -> Pilot:
    number = int(call.path["pilot"])
    rows = await call.read(lambda db: queries.pilots(db, queries.PilotFilter(ids=[number], live=None), 1))
    if not rows:
        raise Problem(404, f"there is no pilot {number}")
    return _shown(call, rows[0])


def _shown(call: Call, row: dict[str, Any]) -> Pilot:
    if row["ended"] is not None:  # The row keeps the last state that was seen.
        row |= {"state": "ended", "native_state": "", "since": row["ended"]}
    if row["message"] and not call.may_read_logs:
        row["message"] = WITHHELD
    return Pilot.model_validate(row)


async def _live(call: Call, query: Choice) -> list[records.Pilot]:
    if not (query.selects or query.id or query.job or query.batch or query.client):
        raise Problem(
            400, "say which pilots: give a scope (* is every entry), host, client, batch, job or id"
        )
    wanted = _filter(call, query)
    ids = await call.read(lambda db: queries.pilot_ids(db, wanted))
    return [pilot for number in ids if (pilot := call.ledger.pilots.by_id.get(number))]


def _action(query: Choice, matched: list[records.Pilot], chosen: list[records.Pilot]) -> Action:
    counts = Counter((pilot.place.entry, pilot.state) for pilot in chosen)
    tallies = [Tally(entry=entry, state=state, count=n) for (entry, state), n in sorted(counts.items())]
    return Action(dry_run=query.dry_run, matched=len(matched), chosen=tallies, errors={})


async def _announce(call: Call, action: str, query: Choice, body: Body, chosen: list[records.Pilot]) -> None:
    """Stored first: the daemon may die while a queue is at work."""
    given: Mapping[str, object] = query.model_dump(mode="json", exclude_defaults=True)
    for entry, count in Counter(pilot.place.entry for pilot in chosen).items():
        call.audit(action, scopes.entry(entry), {"pilots": count, **given, **dict(body)})
    await call.store_first(action)


def _signed(call: Call, what: str, body: Explained) -> str:
    return f"{what} by {call.caller.name}" + (f": {body.reason}" if body.reason else "")
