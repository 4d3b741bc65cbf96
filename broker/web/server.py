"""The HTTP server: authenticates a call, validates it, and hands it to its route."""

import asyncio
import logging
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from typing import cast, get_origin
from urllib.parse import urlsplit

import structlog
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from pydantic import BaseModel, ValidationError

from broker.config.tables import ApiSettings
from broker.engine import ANONYMOUS, Body, Broker, Caller, Query, Role, errors
from broker.model.addresses import is_loopback
from broker.model.messages import without_messages
from broker.model.scopes import Scope
from broker.web import openapi
from broker.web.connections import LARGEST_BODY, SECONDS_TO_SEND, Connection, free_frames, listening
from broker.web.problems import HttpError, document, status_of
from broker.web.routes import API, ROUTES, Route, pattern_of
from broker.web.tls import Certificate

log = structlog.get_logger()

_MOST_PARAMETERS = 2000
_SMALL_BODY = 64 * 1024
_LARGE_BODIES_AT_ONCE = 4  # For each token and route.
_TOO_LARGE = f"a body may have at most {LARGEST_BODY} bytes"
_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}


@asynccontextmanager
async def serve(settings: ApiSettings, broker: Callable[[], Broker]) -> AsyncIterator[str]:
    """Yields the URL. `broker` is asked at each call, as a standby replaces it. Raises ServerError."""
    cert_file, key_file = settings.tls_cert_file, settings.tls_key_file
    tls = Certificate(cert_file, key_file).context if cert_file and key_file else None
    app = web.Application(client_max_size=LARGEST_BODY, middlewares=[_problems])
    for route in (*ROUTES, Route("GET", f"{API}/openapi.json", Role.CLIENT, _describe)):
        path = re.sub(r"\{(\w+)\}", lambda match: f"{{{match[1]}:{pattern_of(match[1])}}}", route.path)
        add = _Endpoint(broker, route, settings.loopback).answer
        app.router.add_route(route.method, path, add)
        if route.method == "GET":
            app.router.add_route("HEAD", path, add)
    logging.getLogger("aiohttp.server").addFilter(_is_not_about_bad_http)
    try:
        async with listening(app, settings, tls) as port:
            yield f"{'https' if tls else 'http'}://{settings.listen.rpartition(':')[0]}:{port}"
    finally:
        broker().close()


async def _describe(broker: Broker) -> web.Response:
    return web.Response(text=await asyncio.to_thread(openapi.document), content_type="application/json")


def _is_not_about_bad_http(record: logging.LogRecord) -> bool:
    """aiohttp would log a malformed header whole, with any token in it, as often as anyone sends one."""
    return not (
        record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError)
    )


def _is_loopback(address: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{address}").hostname or "")
    except ValueError:
        return False


@web.middleware
async def _problems(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        response = await handler(request)
    except errors.CommandError as error:
        response = document(status_of(error), str(error))
    except web.HTTPMethodNotAllowed as error:
        response = document(405, f"this path takes {error.headers['Allow']}")
        response.headers["Allow"] = error.headers["Allow"]
    except web.HTTPNotFound:
        response = document(404, "there is no such path; /api/v1/openapi.json lists them")
    except Exception:
        log.exception("a call to the API failed", method=request.method, path=request.path)
        response = document(500, "the daemon failed at this; its log has the details")
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)
    response.force_close()
    cast(Connection, request.protocol).read_body()  # Some callers read only after sending all.
    return response


class _Endpoint:
    """Answers the calls of one route. `local` says that the server listens on a loopback address."""

    def __init__(self, broker: Callable[[], Broker], route: Route, local: bool) -> None:
        self._broker = broker
        self._route = route
        self._local = local
        self._writes = route.method != "GET"
        self._uploads = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_LARGE_BODIES_AT_ONCE))

    async def answer(self, request: web.Request) -> web.StreamResponse:
        broker = self._broker()
        scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
        caller = broker.authenticate(secret.strip()) if scheme.lower() == "bearer" else ANONYMOUS
        connection = cast(Connection, request.protocol)
        try:
            self._check_origin(request)
            self._check_role(caller, sent_token=bool(scheme))
            if self._writes:
                broker.check_may_change()
            connection.set_deadline(SECONDS_TO_SEND + 1)  # The body's own timeout comes first, and says why.
            arguments = await self._arguments(request, caller)
            with connection.working():
                reply = await self._route.handler(broker, **arguments)
        except errors.CommandError as error:
            if status_of(error) in (401, 403) or (self._writes and status_of(error) < 500):
                # A caller may have put a secret in the query, so only the path is kept.
                await broker.record_refusal(caller, request.method, request.path, str(error), request.remote)
            raise
        if isinstance(reply, web.StreamResponse):
            return reply
        text = reply.model_dump_json() + "\n"
        return web.json_response(text=text if caller.has(Role.READER) else without_messages(text))

    def _check_origin(self, request: web.Request) -> None:
        """Refuses other sites' pages, also if their host name resolves to this machine."""
        host = request.headers.get("Host", "")
        if self._local and not _is_loopback(host):
            raise HttpError(
                403, "the Host header must name a loopback address, such as 127.0.0.1 or localhost"
            )
        origin = request.headers.get("Origin")
        if origin is not None and origin.lower() != f"{request.scheme}://{host}".lower():
            raise HttpError(403, "pages from another origin may not call this API")

    def _check_role(self, caller: Caller, sent_token: bool) -> None:
        role = self._route.role
        if role is None or (self._local and not self._route.needs_token_locally):
            return
        if caller is ANONYMOUS:
            missing = "this needs a token: send `Authorization: Bearer TOKEN`"
            raise HttpError(401, "the token is unknown, revoked or expired" if sent_token else missing)
        # Whoever may read everything may read a client's requests.
        if not caller.has(role) and not (role is Role.CLIENT and not self._writes):
            raise HttpError(403, f"this needs the role {role}, and the token {caller.name} has {caller.role}")

    async def _arguments(self, request: web.Request, caller: Caller) -> dict[str, object]:
        if (request.content_length or 0) > LARGEST_BODY:
            raise HttpError(413, _TOO_LARGE)
        if request.raw_path.count("&") >= _MOST_PARAMETERS:
            raise HttpError(414, f"a query may have at most {_MOST_PARAMETERS} parameters")
        types, models, path = self._route.types, self._route.models, request.match_info
        given: dict[str, object] = {name: types[name](value) for name, value in path.items() if name in types}
        if "scope" in types:
            given["scope"] = Scope.of(**path)
        if "caller" in types:
            given["caller"] = caller
        try:
            if Query in models:
                name, model = models[Query]
                given[name] = _parse_query(model, request)
            elif request.query and self._writes:
                raise HttpError(400, "this route takes no query")
            if Body in models:
                name, model = models[Body]
                body = await _body(request, self._uploads[caller.name])
                given[name] = model.model_validate_json(body or b"{}")
        except ValidationError as error:
            raise HttpError(400, _explain(error)) from None
        return given


def _parse_query(model: type[BaseModel], request: web.Request) -> BaseModel:
    lists = {name for name, field in model.model_fields.items() if get_origin(field.annotation) is list}
    values = {name: request.query.getall(name) for name in dict.fromkeys(request.query)}
    return model.model_validate(
        {name: each if name in lists or len(each) > 1 else each[0] for name, each in values.items()}
    )


async def _body(request: web.Request, uploads: asyncio.Semaphore) -> bytes:
    size = request.content_length or (LARGEST_BODY if request.body_exists else 0)
    try:
        async with asyncio.timeout(SECONDS_TO_SEND), uploads if size > _SMALL_BODY else nullcontext():
            cast(Connection, request.protocol).read_body()
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise HttpError(413, _TOO_LARGE) from None
    except TimeoutError:
        raise HttpError(408, f"the body did not arrive within {SECONDS_TO_SEND} s") from None
    except (ConnectionError, HttpProcessingError, web.RequestPayloadError) as error:
        free_frames(error)
        raise HttpError(400, "the body was cut short") from None


def _explain(error: ValidationError) -> str:
    sentences = []
    for each in error.errors(include_input=False, include_url=False)[:10]:
        text = "there is no such key" if each["type"] == "extra_forbidden" else each["msg"]
        text, where = text.removeprefix("Value error, "), ".".join(map(str, each["loc"]))
        sentences.append(f"{where}: {text}" if where else text)
    return "; ".join(sentences)
