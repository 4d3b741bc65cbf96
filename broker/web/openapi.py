"""The OpenAPI document, made from the routes and the models that validate their calls."""

import inspect
import json
import re
from functools import cache
from importlib.metadata import version
from typing import Any

from pydantic.json_schema import JsonSchemaMode, models_json_schema

from broker.engine import Body, Query, Reply
from broker.web.problems import ProblemDocument
from broker.web.routes import API, ROUTES, Route, pattern_of

_MODES: dict[Any, JsonSchemaMode] = {Query: "validation", Body: "validation", Reply: "serialization"}

Schemas = dict[tuple[Any, JsonSchemaMode], dict[str, Any]]


@cache
def document() -> str:
    routes = [route for route in ROUTES if Reply in route.models]
    wanted = [(model, _MODES[part]) for route in routes for part, (_, model) in route.models.items()]
    references, found = models_json_schema(
        [*dict.fromkeys(wanted), (ProblemDocument, "serialization")],
        ref_template="#/components/schemas/{model}",
    )
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        operation = _operation(route, references, found["$defs"])
        paths.setdefault(route.path.removeprefix(API), {})[route.method.lower()] = operation
    whole = {
        "openapi": "3.1.0",
        "info": {"title": "pilot-broker", "version": version("pilot-broker")},
        "servers": [{"url": API}],
        "paths": paths,
        "components": {
            "schemas": found["$defs"],
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
    return json.dumps(whole)


def _operation(route: Route, references: Schemas, definitions: dict[str, Any]) -> dict[str, Any]:
    schemas = {part: references[model, _MODES[part]] for part, (_, model) in route.models.items()}
    parameters: list[dict[str, Any]] = [
        {
            "name": name,
            "in": "path",
            "required": True,
            "schema": {"type": "string", "pattern": f"^{pattern_of(name)}$"},
        }
        for name in re.findall(r"\{(\w+)\}", route.path)
    ]
    if Query in schemas:
        fields = definitions[schemas[Query]["$ref"].rpartition("/")[2]]["properties"]
        parameters += [
            {"name": name, "in": "query", "schema": _not_null(each)} for name, each in fields.items()
        ]
    problem = {"application/problem+json": {"schema": references[ProblemDocument, "serialization"]}}
    operation = {
        "operationId": re.sub(r"\W+", "_", route.method.lower() + route.path.removeprefix(API)).strip("_"),
        "summary": inspect.getdoc(route.handler) or "",
        "description": f"Needs the role {route.role}." if route.role else "Needs no token.",
        "parameters": parameters,
        "security": [{"token": []}, *([] if route.needs_token_locally else [{}])],
        "responses": {
            "200": {"description": "Done.", "content": {"application/json": {"schema": schemas[Reply]}}},
            "4XX": {"description": "Refused; nothing has changed.", "content": problem},
            "5XX": {"description": "The database or a back end has failed.", "content": problem},
        },
    }
    if Body in schemas:
        operation["requestBody"] = {"content": {"application/json": {"schema": schemas[Body]}}}
    return operation


def _not_null(schema: dict[str, Any]) -> dict[str, Any]:
    """A query has no null: the parameter is left out instead."""
    if "anyOf" not in schema:
        return schema
    [only] = [each for each in schema["anyOf"] if each != {"type": "null"}]
    return {key: value for key, value in schema.items() if key not in ("anyOf", "default")} | dict(only)
