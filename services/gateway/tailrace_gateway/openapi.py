"""The OpenAPI document, made from the route table."""

import inspect
import re
from collections import defaultdict
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import msgspec

from tailrace_gateway.identity import TENANT_HEADER
from tailrace_gateway.routing import PROBLEM_TYPE, Route
from tailrace_schemas.errors import Problem
from tailrace_schemas.events import CONTENT_TYPE
from tailrace_schemas.task import TASK_REQUESTED, Task

type Json = dict[str, Any]

_TEXT = {"type": "string"}


def describe(routes: Sequence[Route]) -> Json:
    kinds: list[Any] = [Problem, Task]
    for route in routes:
        kinds += filter(None, [*_answers(route), route.body, route.query])
    kinds = list(dict.fromkeys(kinds))
    schemas, components = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    refs = dict(zip(kinds, schemas, strict=True))
    paths: defaultdict[str, Json] = defaultdict(dict)
    for route in routes:
        paths[route.path][route.method.lower()] = _operation(route, refs, components)
    paths["/v1/tasks"]["post"]["requestBody"] = _task_body(refs[Task])
    of_run, of_room = (paths[f"/v1/{kind}/{{id}}/events"]["get"] for kind in ("runs", "rooms"))
    for stream in (of_run, of_room):
        stream["parameters"].append({"name": "Last-Event-ID", "in": "header", "schema": _TEXT})
        stream["responses"]["200"]["content"] = {"text/event-stream": {"schema": _TEXT}}
    of_run["responses"]["204"] = {"description": "The reader has every event."}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Tailrace", "version": version("tailrace")},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _answers(route: Route) -> tuple[Any, ...]:
    if route.returns is None:
        return ()
    return route.returns if isinstance(route.returns, tuple) else (route.returns,)


def _operation(route: Route, refs: dict[Any, Json], components: Json) -> Json:
    summary, _, description = (inspect.getdoc(route.handler) or "").partition("\n\n")
    success: Json = {"description": "Success."}
    if answers := [refs[kind] for kind in _answers(route)]:
        schema = answers[0] if len(answers) == 1 else {"anyOf": answers}
        success["content"] = {"application/json": {"schema": schema}}
    operation: Json = {
        "operationId": route.handler.__name__,
        "summary": summary + (" Operator only." if route.operator_only else ""),
        "description": description,
        "security": [{"token": [route.scope] if route.scope and not route.operator_only else []}],
        "parameters": _parameters(route, components),
        "responses": {
            str(route.status): success,
            "default": {
                "description": "A problem.",
                "content": {PROBLEM_TYPE: {"schema": refs[Problem]}},
            },
        },
    }
    if route.anonymous is not None:
        operation["security"].append({})
    if route.body is not None:
        operation["requestBody"] = {"content": {"application/json": {"schema": refs[route.body]}}}
    return operation


def _parameters(route: Route, components: Json) -> list[Json]:
    query = components[route.query.__name__]["properties"] if route.query else {}
    acts_for = "The tenant that the operator acts for."
    return [
        *(
            {"name": name, "in": "path", "required": True, "schema": _TEXT}
            for name in re.findall(r"{(\w+)}", route.path)
        ),
        *({"name": name, "in": "query", "schema": schema} for name, schema in query.items()),
        {"name": TENANT_HEADER, "in": "header", "description": acts_for, "schema": _TEXT},
    ]


def _task_body(task: Json) -> Json:
    attributes = {
        "specversion": {"const": "1.0"},
        "type": {"const": TASK_REQUESTED},
        "source": {"type": "string", "format": "uri-reference", "minLength": 1},
        "id": {"type": "string", "minLength": 1},
        "data": task,
    }
    event = {"type": "object", "required": list(attributes), "properties": attributes}
    return {
        "required": True,
        "description": "In binary mode the body is the data, and attributes are `ce-` headers.",
        "content": {
            CONTENT_TYPE: {"schema": event},
            "application/cloudevents-batch+json": {"schema": {"type": "array", "items": event}},
            "application/json": {"schema": task},
        },
    }
