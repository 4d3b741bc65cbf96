"""Errors as HTTP statuses and RFC 9457 documents."""

from http import HTTPStatus

from aiohttp import web

from broker.engine import Reply, errors, without_secrets

_STATUSES: dict[type[errors.CommandError], int] = {
    errors.Invalid: 400,
    errors.NeedsToken: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.BadConfiguration: 422,
    errors.BackendFailed: 502,
    errors.Unavailable: 503,
}


class ServerError(Exception):
    """The API cannot be served as configured."""


class HttpError(errors.CommandError):
    """A call that is refused before it becomes a command."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status


class ProblemDocument(Reply):
    type: str = "about:blank"
    title: str
    status: int
    detail: str


def status_of(error: errors.CommandError) -> int:
    return error.status if isinstance(error, HttpError) else _STATUSES[type(error)]


def document(status: int, detail: str) -> web.Response:
    detail = without_secrets(detail)[:20_000].encode(errors="replace").decode()
    body = ProblemDocument(title=HTTPStatus(status).phrase, status=status, detail=detail).model_dump_json()
    response = web.Response(status=status, body=body.encode(), content_type="application/problem+json")
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
