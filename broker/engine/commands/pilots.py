"""Commands that find pilots, show their history and output, and remove, release or send them."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from broker.backends.protocol import BackendError
from broker.config.fields import Name
from broker.engine import actions
from broker.engine.commands import errors
from broker.engine.commands.base import Commands, cooperatively
from broker.engine.commands.models import Body, DryRun, Explained, Lifetime, Page, Reply, RowId, Text, Time
from broker.engine.commands.selection import Selection, select
from broker.engine.commands.tokens import Caller, Role
from broker.engine.upkeep import check_releases
from broker.model import records, scopes
from broker.model.messages import WITHHELD
from broker.model.pilots import Outcome, PilotRef, State
from broker.model.scopes import Scope
from broker.policy.usage import cpu_time_of, usage_of
from broker.store import history, queries

# An unset shell variable must not match each pilot that has no id at the site, or no batch.
Searched = Annotated[Text, Field(min_length=1)]
Ended = Literal["ended"]


class Filter(Selection):
    id: list[RowId] = Field(default=[], max_length=1000)
    client: Name | None = None
    job: Searched | None = Field(None, description="The pilot's job id, in the queue or at the site.")
    batch: Searched | None = None
    state: list[State | Ended] = Field(default=[], description="`idle` includes `in_doubt`.")
    matching: Searched | None = Field(None, description="Part of why the pilot waits, is held or has ended.")
    older_than: Lifetime | None = Field(None, description="In its present state for at least this long.")


class Search(Filter, Page):
    show: Literal["live", "ended", "all"] | None = Field(
        None, description="Default: live, unless `id`, `job`, `batch`, `outcome` or `state` asks for more."
    )
    outcome: list[Outcome] = Field(default=[])


class Choice(Filter, DryRun):
    pass


class Previewed(Explained):
    only: list[RowId] | None = Field(None, description="Leave all other pilots alone: a dry run's `ids`.")


class Removal(Previewed):
    running: bool = Field(False, description="Also remove pilots that have started.")
    force: bool = Field(False, description="Drop pilots from the queue without waiting for the site.")


class Probe(Body):
    client: Name
    credentials_from: Name | None = Field(
        None, description="Send the tokens that the client's Frontend has made for this other entry."
    )


class Slot(Reply):
    cpus: int
    memory: int | None = Field(description="MB")
    disk: int | None = Field(description="KB")
    gpus: int | None
    system: str


class Work(Reply):
    """What the pilot has reported. Unless that is `final`, nothing is known of the time since."""

    final: bool
    payload_jobs: int
    payload_failed: int
    efficiency: float | None = Field(description="Busy core time over all that the report covers.")
    cpu_seconds: float | None = Field(description="Used by the payloads that have ended.")
    slot: Slot


class Pilot(Reply):
    """`ended`, `outcome`, `exit_code` and `message` are null while the pilot lives."""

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
    reason: str = Field(description="Why the pilot waits or is held, in the site's words.")
    removal: str = Field(description="Why the broker has asked for the pilot's removal.")
    submitted: Time
    started: Time | None
    ended: Time | None
    outcome: Outcome | None
    exit_code: int | None
    message: str | None
    work: Work | None = Field(description="Null if no report has arrived.")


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


class PilotCount(Reply):
    entry: str
    state: State
    count: int


class Action(Reply):
    """Of the `matched` pilots, the `chosen` are acted on. `errors` has the back ends that failed."""

    dry_run: bool
    matched: int
    chosen: list[PilotCount]
    ids: list[int] = Field(description="Of the chosen.")
    errors: dict[str, str]


class Release(Action):
    withheld: dict[str, int] = Field(description="How many pilots stay held, by the reason.")


class Probed(Reply):
    """By sub-entry: the id of the pilot sent, or why none was sent."""

    pilots: dict[str, int]
    not_sent: dict[str, str]


class PilotCommands(Commands):
    async def pilots(self, caller: Caller, query: Search) -> Pilots:
        """Pilots, the newest first."""
        named = query.id or query.job or query.batch or "ended" in query.state
        show = query.show or ("ended" if query.outcome else "all" if named else "live")
        live = None if show == "all" else show == "live"
        if query.matching and not live and not caller.has(Role.READER):
            # Repeated searches could reveal an ending's message, letter by letter.
            refusal = errors.Forbidden if caller.role else errors.NeedsToken
            raise refusal("a search of ended pilots needs a reader's token")
        wanted = replace(await self._filter(query), live=live, outcomes=query.outcome)
        rows = await self._rows(wanted, query.limit + 1, query.before)
        return Pilots(pilots=[_shown(caller, row) for row in rows[: query.limit]], next=query.following(rows))

    async def pilot(self, caller: Caller, pilot: int) -> PilotDetail:
        """One pilot, with its history."""
        found = await self._find(caller, pilot)
        steps = [Step(**row) for row in await self.read(lambda db: queries.events(db, pilot))]
        if found.started is not None:
            steps.append(Step(at=found.started, what="started", detail=found.node))
        # A queue's times are whole seconds, so sorting could misplace the submission or the end.
        steps.sort(key=lambda step: step.at)
        steps.insert(0, Step(at=found.submitted, what="submitted", detail=found.job_id))
        if found.ended is not None and found.outcome:
            steps.append(Step(at=found.ended, what=found.outcome.value, detail=found.message or ""))
        return PilotDetail(**dict(found), history=steps)

    async def logs(self, caller: Caller, pilot: int) -> Logs:
        """The end of a pilot's output, as far as it has come back. Packed logs are unpacked."""
        engine, found = self.engine, await self._find(caller, pilot)
        if (runner := engine.runners.get(found.backend)) is None:
            raise errors.Conflict(f"the pilot's back end {found.backend} is no longer in the file")
        if not found.job_id:
            return Logs(stdout="", stderr="")
        try:
            logs = await runner.backend.logs(PilotRef(found.job_id, found.batch, found.submitted))
        except BackendError as error:
            raise errors.BackendFailed(f"the back end {found.backend} failed: {error}") from None
        return Logs.model_validate(await asyncio.to_thread(engine.read_output, logs))

    async def remove(self, caller: Caller, which: Choice, how: Removal) -> Action:
        """Remove the pilots that pass a filter. They count until their queue no longer lists them."""
        engine, matched = self.engine, await self._live(which, how.only)
        removable = partial(actions.removable, engine, running=how.running, force=how.force)
        chosen = [pilot async for pilot in cooperatively(matched) if removable([pilot])]
        reply = _action(which, matched, chosen)
        if chosen and not which.dry_run:
            await self._record_first(caller, "remove", _audit_details(which, how, chosen))
            why = _signed(caller, "removed", how)
            reply.errors = await actions.remove(engine, chosen, why, running=how.running, force=how.force)
            await self._after_acting(chosen)
        return reply

    async def release(self, caller: Caller, which: Choice, how: Previewed) -> Release:
        """Release the held pilots that pass a filter, as far as closures and limits allow."""
        matched = await self._live(which, how.only)
        verdict = check_releases(self._ledger, matched)
        chosen = verdict.admitted
        reply = Release(**dict(_action(which, matched, chosen)), withheld=Counter(verdict.withheld.values()))
        if chosen and not which.dry_run:
            await self._record_first(caller, "release", _audit_details(which, how, chosen))
            reply.errors = await actions.release(self.engine, chosen, _signed(caller, "released", how))
            await self._after_acting(chosen)
        return reply

    async def probe(self, caller: Caller, entry: str, how: Probe) -> Probed:
        """Send one pilot to each sub-entry, within the limits, even if paused, disabled or backed off."""
        entries = self.engine.config.entries
        for name in (entry, how.credentials_from or entry):
            if name not in entries:
                raise errors.unknown("entry", name, entries)
        launches = (sub.launch(how.client) for sub in entries[entry].sub_entries.values())
        if how.credentials_from and any(each and each.pilot.payload != "glideinwms" for each in launches):
            raise errors.Invalid(
                f"only glidein_startup.sh can use a Frontend's tokens; {entry} runs another pilot"
            )
        detail = how.model_dump(exclude={"client"}, exclude_none=True)
        await self._record_first(caller, "probe", {scopes.entry_client(entry, how.client): detail})
        results = await actions.probe(self.engine, entries[entry], how.client, how.credentials_from)
        sent = {sub: each for sub, each in results.items() if not isinstance(each, str)}
        await self._after_acting(sent.values())
        return Probed(
            pilots={sub: pilot.id for sub, pilot in sent.items()},
            not_sent={sub: each for sub, each in results.items() if isinstance(each, str)},
        )

    async def _after_acting(self, pilots: Iterable[records.Pilot]) -> None:
        self.engine.list_soon({scopes.backend(pilot.place.backend) for pilot in pilots})
        await self._store()

    async def _filter(self, given: Filter) -> queries.PilotFilter:
        return queries.PilotFilter(
            scopes=list(self._without_groups(await select(self.engine, given))) if given.selects else None,
            ids=given.id,
            client=given.client,
            job=given.job,
            batch=given.batch,
            states=[*given.state, State.IN_DOUBT] if State.IDLE in given.state else given.state,
            reason=given.matching,
            since_before=given.older_than and self.now - given.older_than,
        )

    def _without_groups(self, selected: list[Scope]) -> Iterator[Scope]:
        """The database knows no groups, so each group is replaced by its sub-entries."""
        yield from (scope for scope in selected if not scope.group)
        groups = {scope.group for scope in selected if scope.group}
        for entry in self.engine.config.entries.values() if groups else ():
            members = (sub for sub in entry.sub_entries.values() if groups.intersection(sub.groups))
            yield from (scopes.sub_entry(entry.name, sub.name) for sub in members)

    async def _rows(
        self, wanted: queries.PilotFilter, limit: int, before: int | None = None
    ) -> list[dict[str, Any]]:
        rows = await self.read(lambda db: queries.pilots(db, wanted, limit, before))
        reported = await self.read(lambda db: history.with_work(db, [row["id"] for row in rows]))
        live = (self._ledger.pilots.by_id.get(row["id"]) for row in rows)  # Their reports are newer.
        work = {pilot.id: _work(pilot, self.now) for pilot in (*reported, *live) if pilot and pilot.work}
        return [row | {"work": work.get(row["id"])} for row in rows]

    async def _find(self, caller: Caller, pilot: int) -> Pilot:
        rows = await self._rows(queries.PilotFilter(ids=[pilot], live=None), 1)
        if not rows:
            raise errors.NotFound(f"there is no pilot {pilot}")
        return _shown(caller, rows[0])

    async def _live(self, which: Choice, only: list[int] | None) -> list[records.Pilot]:
        if not (which.selects or which.id or which.job or which.batch or which.client):
            raise errors.Invalid(
                "say which pilots: give a scope (* is every entry), host, client, batch, job or id"
            )
        wanted = await self._filter(which)
        ids = await self.read(lambda db: queries.pilot_ids(db, wanted))
        if only is not None:
            ids = sorted(set(ids).intersection(only))
        return [pilot for number in ids if (pilot := self._ledger.pilots.by_id.get(number))]


def _shown(caller: Caller, row: dict[str, Any]) -> Pilot:
    if row["ended"] is not None:  # The row keeps the last state that was seen.
        row |= {"state": "ended", "native_state": "", "since": row["ended"]}
    if row["message"] and not caller.has(Role.READER):
        row["message"] = WITHHELD
    return Pilot.model_validate(row)


def _work(pilot: records.Pilot, now: float) -> Work:
    assert pilot.work
    usage = usage_of(pilot, now)
    own = {"final": pilot.work.final, "cpu_seconds": cpu_time_of(pilot, usage), "slot": pilot.work._asdict()}
    return Work.model_validate(usage.figures() | own)


def _action(which: Choice, matched: list[records.Pilot], chosen: list[records.Pilot]) -> Action:
    counts = Counter((pilot.place.entry, pilot.state) for pilot in chosen)
    rows = [PilotCount(entry=entry, state=state, count=n) for (entry, state), n in sorted(counts.items())]
    ids = [pilot.id for pilot in chosen]
    return Action(dry_run=which.dry_run, matched=len(matched), chosen=rows, ids=ids, errors={})


def _audit_details(which: Choice, how: Body, chosen: list[records.Pilot]) -> dict[str, dict[str, object]]:
    given = which.model_dump(mode="json", exclude_defaults=True) | how.model_dump(exclude={"only"})
    counts = Counter(pilot.place.entry for pilot in chosen)
    return {scopes.entry(entry): {"pilots": count, **given} for entry, count in counts.items()}


def _signed(caller: Caller, what: str, how: Explained) -> str:
    return f"{what} by {caller.name}" + (f": {how.reason}" if how.reason else "")
