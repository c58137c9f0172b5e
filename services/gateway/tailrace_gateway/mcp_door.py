"""`/mcp`. Each MCP request is restated as requests to the HTTP API."""

import logging
import uuid
from importlib.metadata import version
from typing import Any

import msgspec
from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.shared.exceptions import MCPError
from starlette.responses import Response
from starlette.types import Message

from tailrace.errors import InvalidInput, RequestError, TailraceError, Unavailable
from tailrace.mcp import meta
from tailrace.mcp.serving import error_result, exchange
from tailrace_gateway.mcp_tools import CANCEL_RUN, GET_RUN, RUN_TOOLS, result_of, tool_of
from tailrace_gateway.restating import ask, giving, respond, submit
from tailrace_gateway.routing import Call
from tailrace_schemas.api import AgentList
from tailrace_schemas.cloudevent_json import decode
from tailrace_schemas.errors import Invalid

logging.getLogger("mcp.server").setLevel(logging.WARNING)  # Else each request logs three lines.

SOURCE = "/mcp"

_VERSION = version("tailrace")
_PAGE = 100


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

    await exchange(server, call.request.scope, giving(body, call.request.receive), keep)
    start, *chunks = sent
    response = Response(b"".join(chunk.get("body", b"") for chunk in chunks), start["status"])
    response.raw_headers = list(start["headers"])
    return response


class _Door:
    def __init__(self, call: Call, body: bytes) -> None:
        self._call, self._body = call, body

    async def list_tools(
        self, _: ServerRequestContext[Any], asked: types.PaginatedRequestParams | None
    ) -> types.ListToolsResult:
        try:
            agents = (await ask(self._call, AgentList, "/v1/agents")).agents
        except TailraceError as refused:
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
                ended = await respond(self._call, "POST", "/v1/runs/{id}/cancel", run)
                return result_of(msgspec.json.decode(ended.body), asked=True)
            run = await self._start(asked.name, arguments, dict(request.meta or {}))
        except Invalid as invalid:
            return error_result(invalid.info.code, invalid.info.message)
        except TailraceError as refused:
            after = refused.retry_after if isinstance(refused, Unavailable) else None
            return error_result(refused.code, refused.message, after)
        try:
            return result_of(await self._awaited(run))
        except TailraceError as refused:  # The run exists, so the caller must not start another.
            return result_of({"run_id": run, "status": "accepted", "reason": refused.message})

    async def _start(self, agent: str, arguments: dict[str, Any], about: dict[str, Any]) -> str:
        """A model writes the arguments. The task's other fields are for the program around it."""
        if not {"input"} <= arguments.keys() <= {"input", "session"}:
            message = "The arguments are `input` and, if it is wanted, `session`."
            raise InvalidInput(message)
        key = about.get(meta.IDEMPOTENCY_KEY, uuid.uuid4().hex)
        return await submit(self._call, SOURCE, key, arguments | {"agent": agent}, about)

    async def _awaited(self, run: str) -> dict[str, Any]:
        return await ask(self._call, dict, "/v1/runs/{id}", run, wait=self._call.query.wait)


def _run_in(arguments: dict[str, Any]) -> str:
    if arguments.keys() != {"run_id"} or not isinstance(run := arguments["run_id"], str):
        raise RequestError("The one argument is `run_id`, as text.")
    return run[:64]
