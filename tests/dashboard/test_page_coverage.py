"""The dashboard keeps up with the API."""

import re
from importlib import resources

from broker.engine import Body, Query
from broker.model.limits import LIMITS
from broker.web.routes import API, ROUTES

SCRIPTS = "".join(
    file.read_text()
    for file in (resources.files("broker.web") / "static").iterdir()
    if file.name.endswith(".js")
)
# Routes that do nothing but what another does, which the page calls in their place.
TWINS = {
    r"(\w+) /.*\{\}/limits": r"\1 /limits",
    r"PUT /requests/\{\}/\{\}": "PUT /requests",
    "GET /warnings": "GET /status",
}


def test_every_route_and_every_option_has_a_use_in_the_page():
    called = {re.sub(r"\$\{\w+\}", "{}", each) for each in re.findall(r"[\"`]([A-Z]+ /[^\"`]*)", SCRIPTS)}
    code = re.sub(r"(?m)^\s*//.*", "", SCRIPTS)
    words = {*re.findall(r"\w+", code), *LIMITS}
    routes, unused = set(), []
    for route in (each for each in ROUTES if each.path.startswith(API)):
        line = re.sub(r"\{\w+\}", "{}", f"{route.method} {route.path.removeprefix(API)}")
        routes.add(line)
        twins = {re.sub(pattern, twin, line) for pattern, twin in TWINS.items()}
        if called.isdisjoint({line, *twins}):
            unused.append(line)
        models = [route.models[kind][1] for kind in (Query, Body) if kind in route.models]
        unused += [f"{line}: {name}" for model in models for name in model.model_fields if name not in words]
    assert unused == []
    assert called <= routes
