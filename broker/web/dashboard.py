"""Serves the dashboard's files. They hold no data, so they need no token: the page calls the REST API."""

import json
from importlib import resources
from pathlib import PurePath

from aiohttp import web

from broker.engine import Broker, Role, errors
from broker.model.limits import LIMITS
from broker.model.pilots import Outcome, State
from broker.status.views import StatusQuery

# Trusted types make the browser refuse any text that a script would have it parse as markup.
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {"Content-Security-Policy": POLICY, "Referrer-Policy": "same-origin"}
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# Read once, so that an upgrade on disk cannot pair a new page with the running API.
_FILES = {
    file.name: (file.read_bytes(), _TYPES[suffix])
    for file in (resources.files("broker.web") / "static").iterdir()
    if (suffix := PurePath(file.name).suffix) in _TYPES
}
# What the forms offer, so that the page has no copy to keep in step.
_CHOICES = {
    "LIMITS": {key: kind.summary for key, kind in LIMITS.items()},
    "STATES": list(State),
    "OUTCOMES": list(Outcome),
    "ROLES": list(Role),
    "MOST_SCOPES": StatusQuery.model_json_schema()["properties"]["scope"]["maxItems"],
}
_EXPORTS = "".join(f"export const {name} = {json.dumps(each)};\n" for name, each in _CHOICES.items())
_FILES["choices.js"] = _EXPORTS.encode(), _TYPES[".js"]


async def get_file(broker: Broker, file: str = "index.html") -> web.Response:
    if file not in _FILES:
        raise errors.NotFound("the dashboard has no such file")
    body, content_type = _FILES[file]
    return web.Response(body=body, content_type=content_type, charset="utf-8", headers=_HEADERS)
