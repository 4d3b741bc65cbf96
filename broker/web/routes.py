"""Every route. This table alone drives the server, its roles, validation and the OpenAPI document."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_type_hints

from aiohttp import web
from pydantic import BaseModel

from broker.advice.replies import advice
from broker.engine import Body, Broker, Query, Reply, Role
from broker.status import metrics, samples, usage, views
from broker.web import dashboard

API = "/api/v1"
Handler = Callable[..., Awaitable[Any]]


@dataclass(frozen=True)
class Route:
    """The handler takes the Broker, and then any of: `caller`, the path's {parameters}, the `scope` that
    those name, a Query and a Body. It returns a Reply, which is sent as JSON, or an aiohttp response.
    """

    method: str
    path: str
    role: Role | None  # The least that a caller needs; None lets anyone in.
    handler: Handler
    private: bool = False  # A read that may show a secret.

    @property
    def needs_token_locally(self) -> bool:
        """On a loopback address, reads that are not private need no token."""
        return self.role is not None and (self.method != "GET" or self.private)

    @cached_property
    def types(self) -> dict[str, Any]:
        """Of the handler's parameters and its "return"."""
        return get_type_hints(self.handler)

    @cached_property
    def models(self) -> dict[type[BaseModel], tuple[str, type[BaseModel]]]:
        """The name and type of the handler's Query, Body and Reply, as far as it has them."""
        found = ((base, each) for base in (Query, Body, Reply) for each in self.types.items())
        return {base: each for base, each in found if issubclass(each[1], base)}


def pattern_of(parameter: str) -> str:
    """What may stand for a {parameter} in a path."""
    return "[0-9]{1,18}" if parameter == "pilot" else "[A-Za-z0-9][A-Za-z0-9._@:+-]{0,127}"


async def _alive(broker: Broker) -> web.Response:
    return web.Response(text="ok\n")


async def _ready(broker: Broker) -> web.Response:
    broker.check_ready()
    return web.Response(text="ready\n")


async def _metrics(broker: Broker) -> web.Response:
    headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
    return web.Response(body=await metrics.exposition(broker), headers=headers)


def _api(line: str, role: Role | None, handler: Handler, private: bool = False) -> Route:
    method, path = line.split()
    return Route(method, API + path, role, handler, private)


_SCOPES = (
    "entries/{entry}",
    "entries/{entry}/sub_entries/{sub_entry}",
    "entries/{entry}/clients/{client}",
    "clients/{client}",
    "groups/{group}",
    "backends/{backend}",
)

ROUTES = [
    Route("GET", "/healthz", None, _alive),
    Route("GET", "/readyz", None, _ready),
    Route("GET", "/", None, dashboard.get_file),
    Route("GET", "/static/{file}", None, dashboard.get_file),
    Route("GET", "/metrics", Role.READER, _metrics),
    _api("GET /warnings", Role.READER, views.warnings),
    _api("GET /entries/{entry}/samples", Role.READER, samples.samples),
    _api("GET /usage", Role.READER, usage.usage),
    _api("GET /advice", Role.READER, advice),
    _api("GET /status", Role.READER, views.status),
    _api("GET /entries/{entry}", Role.READER, views.entry_detail),
    _api("GET /entries/{entry}/why", Role.READER, views.why),
    _api("POST /entries/{entry}/probe", Role.OPERATOR, Broker.probe),
    *(_api(f"GET /{scope}/limits", Role.READER, Broker.limits) for scope in _SCOPES),
    *(_api(f"PATCH /{scope}/limits", Role.OPERATOR, Broker.set_limits) for scope in _SCOPES),
    *(_api(f"DELETE /{scope}/limits", Role.OPERATOR, Broker.reset_limits) for scope in _SCOPES),
    _api("GET /limits", Role.READER, Broker.selected_limits),
    _api("GET /limits/export", Role.READER, Broker.export_limits),
    _api("PATCH /limits", Role.OPERATOR, Broker.set_selected_limits),
    _api("DELETE /limits", Role.OPERATOR, Broker.reset_selected_limits),
    _api("POST /pause", Role.OPERATOR, Broker.pause),
    _api("POST /drain", Role.OPERATOR, Broker.drain),
    _api("POST /resume", Role.OPERATOR, Broker.resume),
    _api("POST /downtime", Role.OPERATOR, Broker.downtime),
    _api("DELETE /downtime", Role.OPERATOR, Broker.cancel_downtime),
    _api("GET /requests", Role.CLIENT, Broker.requests),
    _api("PUT /requests", Role.CLIENT, Broker.put_requests),
    _api("PUT /requests/{client}/{entry}", Role.CLIENT, Broker.put_request),
    _api("DELETE /requests/{client}/{entry}", Role.CLIENT, Broker.delete_request),
    _api("GET /pilots", Role.READER, Broker.pilots),
    _api("GET /pilots/{pilot}", Role.READER, Broker.pilot),
    _api("GET /pilots/{pilot}/logs", Role.READER, Broker.logs, private=True),
    _api("POST /remove", Role.OPERATOR, Broker.remove),
    _api("POST /release", Role.OPERATOR, Broker.release),
    _api("POST /reload", Role.OPERATOR, Broker.reload),
    _api("GET /audit", Role.OPERATOR, Broker.audit, private=True),
    _api("GET /whoami", None, Broker.whoami),
    _api("GET /tokens", Role.ADMIN, Broker.list_tokens, private=True),
    _api("POST /tokens", Role.ADMIN, Broker.create_token),
    _api("DELETE /tokens/{token}", Role.ADMIN, Broker.revoke_token),
]
