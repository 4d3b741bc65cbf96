"""Calls to the API server, within one namespace. Objects stay plain JSON: the library's classes are slow."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from broker.backends import BackendError
from broker.backends.kubernetes.login import log_in
from broker.backends.kubernetes.settings import KubernetesSettings
from broker.process.http import HttpError, bounded

if TYPE_CHECKING:
    from aiohttp import ClientResponse
    from kubernetes_asyncio.client import ApiClient

T = TypeVar("T")
R = TypeVar("R")
Json = dict[str, Any]

CALLS_AT_ONCE = 8
_PAGE = 500
_BUSY_PAUSE = 1  # Seconds before a call that got 429 is made again. The server has not acted on it.
_BUSY_TRIES = 8


class ApiError(BackendError):
    """The server answered with an error."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


class Api:
    """Make each call within `deadline`. A path without a leading slash is below the namespace."""

    def __init__(self, settings: KubernetesSettings) -> None:
        self._settings = settings
        self._client: ApiClient | None = None
        self._former: ApiClient | None = None  # Calls may still be using it.
        self._logging_in = asyncio.Lock()
        self.namespace_path = f"/api/v1/namespaces/{settings.namespace}"
        self.server = ""

    @asynccontextmanager
    async def deadline(self, most: float | None = None) -> AsyncIterator[None]:
        """Ends the calls within it at the back end's `timeout`, and makes their faults BackendErrors."""
        try:
            async with bounded(min(self._settings.timeout, most or self._settings.timeout)):
                yield
        except HttpError as error:
            raise BackendError(f"{self.server or self._settings.kubeconfig}: {error}") from None

    async def log_in(self) -> "ApiClient":
        """Read the credentials anew."""
        async with self._logging_in:
            client = await log_in(self._settings)
            unused, self._former, self._client = self._former, self._client, client
            self.server = str(client.configuration.host)
            if unused:
                await unused.close()
            return client

    async def close(self) -> None:
        clients, self._client, self._former = (self._client, self._former), None, None
        for client in filter(None, clients):
            await client.close()

    @asynccontextmanager
    async def open(
        self, method: str, path: str, body: object = None, **query: object
    ) -> AsyncIterator["ClientResponse"]:
        client = self._client or await self.log_in()
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        for tries_left in reversed(range(_BUSY_TRIES)):
            response = await client.call_api(
                path if path.startswith("/") else f"{self.namespace_path}/{path}",
                method,
                query_params=list(query.items()),
                header_params={"Content-Type": kind},
                body=body,
                auth_settings=["BearerToken"],
                _preload_content=False,
            )
            async with response:
                if response.ok:
                    yield response
                    return
                if response.status != 429 or not tries_left:
                    raise ApiError(response.status, await _message(response))
            await asyncio.sleep(_BUSY_PAUSE)

    async def call(self, method: str, path: str, body: object = None, **query: object) -> Json:
        async with self.open(method, path, body, **query) as response:
            answer: Json = await response.json()
            return answer

    async def call_if_there(self, method: str, path: str, body: object = None) -> Json | None:
        try:
            return await self.call(method, path, body)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    async def pages(self, path: str, **query: object) -> AsyncIterator[Json]:
        """The server makes all pages from one snapshot, and gives an error once that has expired."""
        while True:
            yield (page := await self.call("GET", path, limit=_PAGE, **query))
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token


async def for_each(items: Iterable[T], act: Callable[[T], Awaitable[R]]) -> list[R]:
    """A few at a time. One's failure does not keep the others from their turn, and is raised at the end."""
    turns = asyncio.Semaphore(CALLS_AT_ONCE)

    async def in_turn(item: T) -> R:
        async with turns:
            return await act(item)

    tasks = [asyncio.create_task(in_turn(item)) for item in items]
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]


async def _message(response: "ClientResponse") -> str:
    if response.status == 401:
        return "the API server does not accept the broker's credentials"
    with suppress(ValueError, TypeError, KeyError):  # A proxy before the server answers in its own way.
        return str(json.loads(await response.read())["message"])
    return f"HTTP status {response.status}"
