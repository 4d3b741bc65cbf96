"""Commands that put, list and withdraw requests."""

from collections.abc import Iterable, Sequence
from typing import Annotated

from pydantic import Field

from broker.config.fields import Count, Name
from broker.config.needs import refusal
from broker.engine.commands.base import Commands, cooperatively
from broker.engine.commands.errors import Conflict, Forbidden, Invalid, unknown
from broker.engine.commands.models import Body, Lifetime, Query, Reply, Request
from broker.engine.commands.tokens import Caller, Role
from broker.model import requests as stored
from broker.model import scopes
from broker.model.requests import REST

MOST_AT_ONCE = 10_000
MOST_STORED = 50_000
_AUDITED_SINGLY = 10


class NewRequest(Body):
    """Keep `idle` pilots queued, and at most `total` alive, for `ttl` from now."""

    idle: Count
    total: Count | None = None
    ttl: Lifetime = Field("1h", validate_default=True)


class AddressedRequest(NewRequest):
    client: Name
    entry: Name


class NewRequests(Body):
    requests: Annotated[list[AddressedRequest], Field(max_length=MOST_AT_ONCE)]


class RequestFilter(Query):
    client: Name | None = None
    entry: Name | None = None


class Requests(Reply):
    requests: list[Request]


class RequestAsPut(Request):
    not_served: str | None = Field(
        description="What its pilots would lack. It gets none until that is there."
    )


class RequestsAsPut(Reply):
    requests: list[RequestAsPut]


class RequestCommands(Commands):
    async def requests(self, caller: Caller, wanted: RequestFilter) -> Requests:
        """The requests in force, from every source. A client's token sees only that client's."""
        if client := wanted.client or caller.client:
            _check_client(caller, client)
        by_entry, config = self._ledger.demand.by_entry(), self.engine.config
        entry = wanted.entry and config.renames.get(wanted.entry, wanted.entry)
        if entry and entry not in config.entries and entry not in by_entry:
            raise unknown("entry", entry, config.entries)
        by_clients = [by_entry.get(entry, {})] if entry else by_entry.values()
        found = [each for by_client in by_clients for own in by_client.values() for each in own]
        return await _reply(each for each in found if client in (None, each.client))

    async def put_request(self, caller: Caller, client: str, entry: str, new: NewRequest) -> RequestAsPut:
        """Make, change or renew one client's request at one entry."""
        request = self._checked(caller, client, entry, new, self.now)
        await self._put(caller, [request])
        return self._as_put(request)

    async def put_requests(self, caller: Caller, given: NewRequests) -> RequestsAsPut:
        """Put all these requests, or none if one is refused. Other requests stay as they are."""
        requests, now = dict[str, stored.Request](), self.now
        async for new in cooperatively(given.requests):
            request = self._checked(caller, new.client, new.entry, new, now)
            if requests.setdefault(request.key, request) is not request:
                raise Invalid(f"the request of {new.client} at {new.entry} is given twice")
        await self._put(caller, list(requests.values()))
        return RequestsAsPut(requests=[self._as_put(each) async for each in cooperatively(requests.values())])

    async def delete_request(self, caller: Caller, client: str, entry: str) -> Requests:
        """Withdraw a request, and answer with it. It is no error if there is none."""
        config = self.engine.config
        entry = config.renames.get(entry, entry)
        _check_client(caller, client)
        if request := self._stored(entry, client):
            self._ledger.demand.delete(entry, client)
            self._record(caller, "delete request", scope := scopes.entry_client(entry, client), {})
            self.engine.list_soon([scope])
            await self._store()
        elif entry not in config.entries:
            raise unknown("entry", entry, config.entries)
        return await _reply([request] if request else [])

    def _stored(self, entry: str, client: str) -> stored.Request | None:
        return next((each for each in self._ledger.demand.of(entry, client) if each.source == REST), None)

    def _as_put(self, request: stored.Request) -> RequestAsPut:
        """It is kept even if it cannot be served, since the Frontend's request may be on its way."""
        entry = self.engine.config.entries.get(request.entry)
        in_force, refusals = self._stored(request.entry, request.client), []
        if entry and in_force and in_force.idle:
            subs = (sub for sub in entry.sub_entries.values() if sub.enabled)
            refusals = [refusal(entry, sub, request.client, in_force.supplies) for sub in subs]
        fields = {name: getattr(request, name) for name in Request.model_fields}
        return RequestAsPut(**fields, not_served=refusals[0] if refusals and all(refusals) else None)

    def _checked(self, caller: Caller, client: str, name: str, new: NewRequest, now: float) -> stored.Request:
        config = self.engine.config
        _check_client(caller, client)
        entry = config.entries.get(config.renames.get(name, name))
        if entry is None:
            raise unknown("entry", name, config.entries)
        if not entry.allows(client):
            raise Forbidden(f"{client} is not in the allowed_clients of {entry.name}")
        key = f"{client}/{entry.name}"
        return stored.Request(REST, key, client, entry.name, new.idle, new.total, now + new.ttl)

    async def _put(self, caller: Caller, requests: Sequence[stored.Request]) -> None:
        demand = self._ledger.demand
        pairs = [(self._stored(new.entry, new.client), new) for new in requests]
        added = sum(old is None for old, _ in pairs)
        # A client's token can keep only one request at each entry, but an operator's can name any client.
        if caller.role is not Role.CLIENT and added and (count := demand.stored_count) + added > MOST_STORED:
            raise Conflict(f"at most {MOST_STORED} requests can be stored, and {count} are: withdraw some")
        for request in requests:
            demand.put(request)
        # Clients renew all their requests every few minutes. That is not audited, and causes no listing.
        if changed := [
            new for old, new in pairs if not old or (old.idle, old.total) != (new.idle, new.total)
        ]:
            self._record_requests(caller, changed)
            self.engine.list_soon([scopes.entry_client(each.entry, each.client) for each in changed])
        await self._store()

    def _record_requests(self, caller: Caller, changed: Sequence[stored.Request]) -> None:
        details = {
            scopes.entry_client(each.entry, each.client): Request.model_validate(each).model_dump(
                mode="json", include={"idle", "total", "expires"}
            )
            for each in changed[:_AUDITED_SINGLY]
        }
        if len(changed) <= _AUDITED_SINGLY:
            for scope, detail in details.items():
                self._record(caller, "put request", scope, detail)
            return
        [client, *others] = {each.client for each in changed}
        summary = {"changed": len(changed), "idle": sum(each.idle for each in changed), "first": details}
        self._record(caller, "put requests", "" if others else scopes.client(client), summary)


def _check_client(caller: Caller, client: str) -> None:
    if caller.role is Role.CLIENT and caller.client != client:
        raise Forbidden(f"the token {caller.name} speaks only for the client {caller.client}")


async def _reply(requests: Iterable[stored.Request]) -> Requests:
    return Requests(requests=[Request.model_validate(each) async for each in cooperatively(requests)])
