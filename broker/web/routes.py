"""Every route. This table alone drives the server, its roles, validation and the OpenAPI document."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_type_hints

from aiohttp import web
from pydantic import BaseModel

from broker.engine import Body, Broker, Query, Reply, Role
from broker.status import metrics, samples, views
from broker.web import dashboard

API = "/api/v1"


@dataclass(frozen=True)
class Route:
    """The handler takes the Broker, and then any of: `caller`, the path's {parameters}, the `scope` that
    those name, a Query and a Body. It returns a Reply, which is sent as JSON, or an aiohttp response.
    """

    method: str
    path: str
    role: Role | None  # The least that a caller needs; None lets anyone in.
    handler: Callable[..., Awaitable[Any]]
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
    Route("GET", f"{API}/warnings", Role.READER, views.warnings),
    Route("GET", f"{API}/entries/{{entry}}/samples", Role.READER, samples.samples),
    Route("GET", f"{API}/status", Role.READER, views.status),
    Route("GET", f"{API}/entries/{{entry}}", Role.READER, views.entry_detail),
    Route("GET", f"{API}/entries/{{entry}}/why", Role.READER, views.why),
    Route("POST", f"{API}/entries/{{entry}}/probe", Role.OPERATOR, Broker.probe),
    *(Route("GET", f"{API}/{scope}/limits", Role.READER, Broker.limits) for scope in _SCOPES),
    *(Route("PATCH", f"{API}/{scope}/limits", Role.OPERATOR, Broker.set_limits) for scope in _SCOPES),
    *(Route("DELETE", f"{API}/{scope}/limits", Role.OPERATOR, Broker.reset_limits) for scope in _SCOPES),
    Route("GET", f"{API}/limits", Role.READER, Broker.selected_limits),
    Route("PATCH", f"{API}/limits", Role.OPERATOR, Broker.set_selected_limits),
    Route("DELETE", f"{API}/limits", Role.OPERATOR, Broker.reset_selected_limits),
    Route("POST", f"{API}/pause", Role.OPERATOR, Broker.pause),
    Route("POST", f"{API}/drain", Role.OPERATOR, Broker.drain),
    Route("POST", f"{API}/resume", Role.OPERATOR, Broker.resume),
    Route("POST", f"{API}/downtime", Role.OPERATOR, Broker.downtime),
    Route("DELETE", f"{API}/downtime", Role.OPERATOR, Broker.cancel_downtime),
    Route("GET", f"{API}/requests", Role.CLIENT, Broker.requests),
    Route("PUT", f"{API}/requests", Role.CLIENT, Broker.put_requests),
    Route("PUT", f"{API}/requests/{{client}}/{{entry}}", Role.CLIENT, Broker.put_request),
    Route("DELETE", f"{API}/requests/{{client}}/{{entry}}", Role.CLIENT, Broker.delete_request),
    Route("GET", f"{API}/pilots", Role.READER, Broker.pilots),
    Route("GET", f"{API}/pilots/{{pilot}}", Role.READER, Broker.pilot),
    Route("GET", f"{API}/pilots/{{pilot}}/logs", Role.READER, Broker.logs, private=True),
    Route("POST", f"{API}/remove", Role.OPERATOR, Broker.remove),
    Route("POST", f"{API}/release", Role.OPERATOR, Broker.release),
    Route("POST", f"{API}/reload", Role.OPERATOR, Broker.reload),
    Route("GET", f"{API}/audit", Role.OPERATOR, Broker.audit, private=True),
    Route("GET", f"{API}/whoami", None, Broker.whoami),
    Route("GET", f"{API}/tokens", Role.ADMIN, Broker.list_tokens, private=True),
    Route("POST", f"{API}/tokens", Role.ADMIN, Broker.create_token),
    Route("DELETE", f"{API}/tokens/{{token}}", Role.ADMIN, Broker.revoke_token),
]
