"""`/mcp`. Each MCP request is restated as requests to the HTTP API, with the caller's headers.

So it has no checks of its own to get wrong: identity, scopes, intake and audit are those routes'.
"""

import logging
import uuid
from importlib.metadata import version
from typing import Any
from urllib.parse import urlencode

import msgspec
from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.shared.exceptions import MCPError
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive

from tailrace.mcp import meta
from tailrace.mcp.serving import error_result, exchange
from tailrace_gateway import routes_admin, routes_runs
from tailrace_gateway.identity import TENANT_HEADER
from tailrace_gateway.mcp_tools import CANCEL_RUN, GET_RUN, RUN_TOOLS, result_of, tool_of
from tailrace_gateway.routing import Call
from tailrace_schemas.api import AgentList
from tailrace_schemas.cloudevent_json import decode
from tailrace_schemas.errors import ErrorCode, Invalid
from tailrace_schemas.events import CONTENT_TYPE
from tailrace_schemas.task import TASK_REQUESTED

logging.getLogger("mcp.server").setLevel(logging.WARNING)  # Else each request logs three lines.

SOURCE = "/mcp"

_VERSION = version("tailrace")
_PAGE = 100
_CREDENTIALS = b"authorization", TENANT_HEADER.lower().encode()
_ROUTES = {(r.method, r.path): r for r in (*routes_admin.ROUTES, *routes_runs.ROUTES)}


class _Refused(Exception):
    def __init__(self, code: str, message: str, retry_after: str | None = None) -> None:
        self.code, self.message = code, message
        self.retry_after = None if retry_after is None else float(retry_after)


async def answer(call: Call) -> Response:
    body = await call.raw_body()
    door, sent = _Door(call, body), list[Message]()
    server: Server[Any] = Server(
        "tailrace",
        version=_VERSION,
        on_list_tools=door.list_tools,
        on_call_tool=door.call_tool,
        get_tool_input_schema=lambda _: None,  # Else each call would list the tools first.
    )

    async def keep(message: Message) -> None:
        sent.append(message)

    await exchange(server, call.request.scope, _giving(body, call.request.receive), keep)
    start, *chunks = sent
    response = Response(b"".join(chunk.get("body", b"") for chunk in chunks), start["status"])
    response.raw_headers = list(start["headers"])
    return response


def _giving(body: bytes, then: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive() -> Message:
        return unread.pop() if unread else await then()

    return receive


class _Door:
    def __init__(self, call: Call, body: bytes) -> None:
        self._call, self._body = call, body

    async def list_tools(
        self, _: ServerRequestContext[Any], asked: types.PaginatedRequestParams | None
    ) -> types.ListToolsResult:
        try:
            agents = msgspec.convert(await self._ask("GET", "/v1/agents"), AgentList).agents
        except _Refused as refused:
            raise MCPError(types.INTERNAL_ERROR, refused.message) from None
        after = (asked and asked.cursor) or ""
        # Of two pools' agents with one name, a task goes to the first.
        by_name = {agent.name: agent for agent in reversed(agents)}
        rest = sorted(name for name in by_name if name > after)
        tools = [tool_of(by_name[name]) for name in rest[:_PAGE]]
        if len(rest) > _PAGE:
            return types.ListToolsResult(tools=tools, next_cursor=tools[-1].name)
        return types.ListToolsResult(tools=[*tools, *RUN_TOOLS])

    async def call_tool(
        self, request: ServerRequestContext[Any], asked: types.CallToolRequestParams
    ) -> types.CallToolResult:
        arguments = asked.arguments or {}
        try:
            decode(self._body, "the request", envelopes=2)  # It is stricter than the library.
            if asked.name == GET_RUN:
                return result_of(await self._awaited(_run_in(arguments)))
            if asked.name == CANCEL_RUN:
                run = _run_in(arguments)
                return result_of(await self._ask("POST", "/v1/runs/{id}/cancel", run), asked=True)
            run = await self._start(asked.name, arguments, dict(request.meta or {}))
        except Invalid as invalid:
            return error_result(invalid.info.code, invalid.info.message)
        except _Refused as refused:
            return error_result(refused.code, refused.message, refused.retry_after)
        try:
            return result_of(await self._awaited(run))
        except _Refused as refused:  # The run exists, so the caller must not start another.
            return result_of({"run_id": run, "status": "accepted", "reason": refused.message})

    async def _start(self, agent: str, arguments: dict[str, Any], about: dict[str, Any]) -> str:
        """A model writes the arguments. The task's other fields are for the program around it."""
        if not {"input"} <= arguments.keys() <= {"input", "session"}:
            message = "The arguments are `input` and, if it is wanted, `session`."
            raise _Refused(ErrorCode.INVALID_INPUT, message)
        if not isinstance(fields := about.get(meta.TASK, {}), dict):
            raise _Refused(ErrorCode.INVALID_TASK, f"{meta.TASK} is an object of a task's fields.")
        task = arguments | fields | {"agent": agent}
        event = {
            "specversion": "1.0",
            "type": TASK_REQUESTED,
            "source": SOURCE,
            "id": about.get(meta.IDEMPOTENCY_KEY, uuid.uuid4().hex),
            "data": task | {"untrusted": True} if self._call.query.untrusted else task,
        }
        if trace := about.get("traceparent") or self._call.request.headers.get("traceparent"):
            event["traceparent"] = trace
        return str((await self._ask("POST", "/v1/tasks", body=event))["run_id"])

    async def _awaited(self, run: str) -> Any:
        return await self._ask("GET", "/v1/runs/{id}", run, wait=self._call.query.wait)

    async def _ask(
        self, method: str, path: str, run: str = "", body: object = None, **query: object
    ) -> Any:
        outer = self._call.request
        headers = [header for header in outer.scope["headers"] if header[0] in _CREDENTIALS]
        scope = {
            **outer.scope,
            "method": method,
            "path": path.replace("{id}", run),
            "path_params": {"id": run},
            "query_string": urlencode(query).encode(),
            "headers": [*headers, (b"content-type", CONTENT_TYPE.encode())],
        }
        request = Request(scope, _giving(msgspec.json.encode(body), outer.receive))
        response = await _ROUTES[method, path].answer(self._call.gateway, request)
        said = msgspec.json.decode(response.body)
        if response.status_code >= 400:
            raise _Refused(said["code"], said["detail"], response.headers.get("retry-after"))
        return said


def _run_in(arguments: dict[str, Any]) -> str:
    if arguments.keys() != {"run_id"} or not isinstance(run := arguments["run_id"], str):
        raise _Refused(ErrorCode.INVALID_REQUEST, "The one argument is `run_id`, as text.")
    return run[:64]
