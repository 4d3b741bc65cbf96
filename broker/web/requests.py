"""Requests put over REST."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from broker.config.fields import Count, Name
from broker.model import requests as stored
from broker.model import scopes
from broker.state.demand import REST
from broker.web.access import Role
from broker.web.models import Body, Lifetime, Query, Reply, Request
from broker.web.routes import Call, Problem, unknown

MOST_AT_ONCE = 10_000
MOST_STORED = 50_000
_AUDITED_SINGLY = 10


class Wish(Body):
    """Keep `idle` pilots queued, and at most `total` alive, for `ttl` from now."""

    idle: Count
    total: Count | None = None
    ttl: Lifetime = Field("1h", validate_default=True)


class PlacedWish(Wish):
    client: Name
    entry: Name


class Wishes(Body):
    requests: Annotated[list[PlacedWish], Field(max_length=MOST_AT_ONCE)]


class RequestFilter(Query):
    client: Name | None = None
    entry: Name | None = None


class Requests(Reply):
    requests: list[Request]


async def get_requests(call: Call, query: RequestFilter) -> Requests:
    """The requests in force, from every source. A client's token sees its own."""
    client = query.client or call.caller.client
    if client:
        _check_client(call, client)
    by_entry, config = call.ledger.demand.by_entry(), call.engine.config
    wanted = query.entry and config.renames.get(query.entry, query.entry)
    if wanted and wanted not in config.entries and wanted not in by_entry:
        raise unknown("entry", wanted, config.entries)
    return Requests(
        requests=[
            Request.model_validate(request)
            for entry, by_client in by_entry.items()
            for name, requests in by_client.items()
            if wanted in (None, entry) and client in (None, name)
            for request in requests
        ]
    )


async def put_request(call: Call, body: Wish) -> Request:
    """Make, change or renew one client's request at one entry."""
    request = _request(call, call.path["client"], call.path["entry"], body)
    await _put(call, [request])
    return Request.model_validate(request)


async def put_requests(call: Call, body: Wishes) -> Requests:
    """Put many requests: all of them, or none if one is refused. Others stay as they are."""
    requests: dict[str, stored.Request] = {}
    for wish in body.requests:
        request = _request(call, wish.client, wish.entry, wish)
        if requests.setdefault(request.key, request) is not request:
            raise Problem(400, f"the request of {wish.client} at {wish.entry} is given twice")
    await _put(call, list(requests.values()))
    return Requests(requests=[Request.model_validate(each) for each in requests.values()])


async def delete_request(call: Call) -> Requests:
    """Withdraw a request, and answer with it. Withdrawing none is no error."""
    client, entry = call.path["client"], call.path["entry"]
    entry = call.engine.config.renames.get(entry, entry)
    _check_client(call, client)
    request = _standing(call, entry, client)
    if request is None:
        if entry not in call.engine.config.entries:
            raise unknown("entry", entry, call.engine.config.entries)
        return Requests(requests=[])
    call.ledger.demand.delete(entry, client)
    call.audit("delete request", scopes.entry_client(entry, client), {})
    await call.commit()
    return Requests(requests=[Request.model_validate(request)])


def _check_client(call: Call, client: str) -> None:
    if call.caller.role is Role.CLIENT and call.caller.client != client:
        raise Problem(403, f"the token {call.caller.name} speaks only for the client {call.caller.client}")


def _standing(call: Call, entry: str, client: str) -> stored.Request | None:
    return next((each for each in call.ledger.demand.of(entry, client) if each.source == REST), None)


def _request(call: Call, client: str, name: str, wish: Wish) -> stored.Request:
    config = call.engine.config
    _check_client(call, client)
    entry = config.entries.get(config.renames.get(name, name))
    if entry is None:
        raise unknown("entry", name, config.entries)
    if not entry.allows(client):
        raise Problem(403, f"{client} is not in the allowed_clients of {entry.name}")
    key = f"{client}/{entry.name}"
    return stored.Request(REST, key, client, entry.name, wish.idle, wish.total, call.now + wish.ttl)


async def _put(call: Call, requests: Sequence[stored.Request]) -> None:
    pairs = [(_standing(call, new.entry, new.client), new) for new in requests]
    _check_count(call, added=sum(old is None for old, _ in pairs))
    # A client renews all its requests every few minutes, which would bury all else in the audit.
    _audit(call, [new for old, new in pairs if not old or (old.idle, old.total) != (new.idle, new.total)])
    for request in requests:
        call.ledger.demand.put(request)
    await call.commit()


def _check_count(call: Call, added: int) -> None:
    """A client's token can keep only one request at each entry, but an operator's can name any client."""
    if not added or call.caller.role is Role.CLIENT:
        return
    by_entry = call.ledger.demand.by_entry().values()
    count = sum(each.source == REST for by_client in by_entry for own in by_client.values() for each in own)
    if count + added > MOST_STORED:
        raise Problem(409, f"at most {MOST_STORED} requests can be stored, and {count} are: withdraw some")


def _audit(call: Call, changed: Sequence[stored.Request]) -> None:
    details = {
        scopes.entry_client(each.entry, each.client): Request.model_validate(each).model_dump(
            mode="json", include={"idle", "total", "expires"}
        )
        for each in changed[:_AUDITED_SINGLY]
    }
    if len(changed) <= _AUDITED_SINGLY:
        for scope, detail in details.items():
            call.audit("put request", scope, detail)
        return
    [client, *others] = {each.client for each in changed}
    summary = {"changed": len(changed), "idle": sum(each.idle for each in changed), "first": details}
    call.audit("put requests", "" if others else scopes.client(client), summary)
