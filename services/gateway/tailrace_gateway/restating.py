"""Another protocol's request, restated as requests to the HTTP API with the caller's credential.

So a door has no checks of its own to get wrong: identity, scopes, intake and audit are the routes'.
"""

import asyncio
from collections.abc import Mapping
from importlib import import_module
from typing import Any
from urllib.parse import urlencode

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive

from tailrace.errors import RequestError, Unavailable, error_from
from tailrace.mcp import meta
from tailrace_gateway import routes_admin, routes_approvals, routes_runs
from tailrace_gateway.gateway import Gateway
from tailrace_gateway.identity import TENANT_HEADER
from tailrace_gateway.routing import Call, Route
from tailrace_schemas.api import Submitted
from tailrace_schemas.catalogue import AgentSpec
from tailrace_schemas.cloudevent_json import decode
from tailrace_schemas.errors import ErrorCode, ErrorInfo, Invalid, Problem
from tailrace_schemas.events import CONTENT_TYPE
from tailrace_schemas.task import TASK_REQUESTED

_CREDENTIALS = b"authorization", TENANT_HEADER.lower().encode()
_ROUTES = {
    (route.method, route.path): route
    for route in (*routes_admin.ROUTES, *routes_approvals.ROUTES, *routes_runs.ROUTES)
}
_loaded: set[str] = set()


async def load(module: str) -> None:
    """A protocol's library is slow to import, so neither the start nor the loop waits for it."""
    if module not in _loaded:
        await asyncio.to_thread(import_module, module)
        _loaded.add(module)


def giving(body: bytes, then: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive() -> Message:
        return unread.pop() if unread else await then()

    return receive


async def respond(
    call: Call,
    method: str,
    path: str,
    id: str = "",
    *,
    body: object = None,
    headers: Mapping[str, str] = {},
    query: Mapping[str, object] = {},
) -> Response:
    """The route's response. Its refusal is raised."""
    sent = call.request.scope["headers"]
    credentials = {k.decode(): v.decode("latin-1") for k, v in sent[::-1] if k in _CREDENTIALS}
    route, own = _ROUTES[method, path], {**credentials, **headers}
    return await restate(call.gateway, call.request, route, {"id": id}, body, own, query)


async def restate(
    gateway: Gateway,
    outer: Request,
    route: Route,
    in_path: Mapping[str, str],
    body: object,
    headers: Mapping[str, str],
    query: Mapping[str, object],
) -> Response:
    """As `respond`, for any route. Of `outer` only the connection is used, and no header."""
    own = {"content-type": CONTENT_TYPE, **headers}
    scope = {
        **outer.scope,
        "method": route.method,
        "path": route.path.format_map(in_path),
        "path_params": dict(in_path),
        "query_string": urlencode({k: v for k, v in query.items() if v is not None}).encode(),
        "headers": [(k.lower().encode(), v.encode("latin-1", "replace")) for k, v in own.items()],
    }
    sent = b"" if body is None else msgspec.json.encode(body)
    request = Request(scope, giving(sent, outer.receive))
    response = await route.answer(gateway, request)
    if response.status_code < 400:
        return response
    said = msgspec.json.decode(response.body, type=Problem)
    refusal = error_from(ErrorInfo(said.code, said.detail))
    if isinstance(refusal, Unavailable):
        refusal.retry_after = float(response.headers.get("retry-after", refusal.retry_after))
    raise refusal


async def ask[T](call: Call, shape: type[T], path: str, id: str = "", **query: object) -> T:
    return msgspec.json.decode((await respond(call, "GET", path, id, query=query)).body, type=shape)


async def submit(
    call: Call, source: str, id: object, task: dict[str, Any], about: Mapping[str, Any]
) -> str:
    """`about` is the protocol's place for extras, which may hold a trace and the task's fields."""
    if not isinstance(fields := about.get(meta.TASK, {}), dict):
        message = f"{meta.TASK} is an object of a task's fields."
        raise RequestError(message, code=ErrorCode.INVALID_TASK)
    marked = {"untrusted": True} if call.query.untrusted else {}
    data = task | fields | {"agent": task["agent"]} | marked
    event = {"specversion": "1.0", "type": TASK_REQUESTED, "source": source, "id": id, "data": data}
    if trace := about.get("traceparent") or call.request.headers.get("traceparent"):
        event["traceparent"] = trace
    response = await respond(call, "POST", "/v1/tasks", body=event)
    return msgspec.json.decode(response.body, type=Submitted).run_id


async def agent_named(call: Call, name: str) -> AgentSpec:
    call.caller.require_agent(name[:80])
    return (await call.gateway.catalogue.find(call.tenant, name[:80])).spec


def input_from(text: str, agent: AgentSpec) -> object:
    """A chat has only text, so an agent with an input type is given that as JSON."""
    if agent.input_schema is None or agent.input_schema.get("type") == "string":
        return text
    try:
        return decode(text.encode(errors="replace"), "the text")
    except Invalid:
        return text  # Intake says what the agent takes.
