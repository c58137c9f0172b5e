"""Plain tools, served over MCP from any process. No agent, broker or database is involved."""

import asyncio
import base64
import hmac
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Annotated, Any, TypedDict, Unpack

import msgspec
from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.shared.exceptions import MCPError
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tailrace.agent import Lifespan
from tailrace.config import Settings
from tailrace.errors import ConfigError
from tailrace.library import DEFAULT_TENANT
from tailrace.mcp import meta
from tailrace.media import Attachment, Image
from tailrace.option_checks import scope_list
from tailrace.portable.contracts import contract
from tailrace.portable.lending import Borrower, Failure, Returned, call_for, lendable
from tailrace.residents import residents_here
from tailrace.toolbox import Toolbox
from tailrace.tools import Tool
from tailrace_schemas import names
from tailrace_schemas.scopes import ANY, intersection
from tailrace_schemas.task import Label

_HOLDER = "tailrace.holder"
"""In an HTTP request's scope: the tenant whose token it brought."""
_MIN_TOKEN_LENGTH = 16

type Tools = Iterable[Callable[..., Any]]


class ServeOptions(TypedDict, total=False):
    name: str
    lifespan: Lifespan
    """Its value is each call's `ctx.deps`."""
    scopes: Sequence[str]
    """What callers hold; all of them unless given."""
    settings: Settings


class _Inherited(msgspec.Struct, frozen=True):
    scopes: tuple[str, ...] = (ANY,)


class _About(msgspec.Struct):
    task: _Inherited = msgspec.field(default=_Inherited(), name=meta.TASK)
    tenant: str | None = msgspec.field(default=None, name=meta.TENANT)
    user: Label | None = msgspec.field(default=None, name=meta.USER)
    run: Label = msgspec.field(default="", name=meta.RUN)
    key: Label = msgspec.field(default="", name=meta.IDEMPOTENCY_KEY)
    deadline: Annotated[datetime, msgspec.Meta(tz=True)] | None = msgspec.field(
        default=None, name=meta.DEADLINE
    )


def serve(tools: Tools, **options: Unpack[ServeOptions]) -> None:
    """Over standard input and output, until the client closes them."""
    server = mcp_server(tools, **options)

    async def run() -> None:
        async with stdio_server() as (heard, say):
            await server.run(heard, say, server.create_initialization_options())

    asyncio.run(run())


def http_app(
    tools: Tools, *, token: str | Mapping[str, str], **options: Unpack[ServeOptions]
) -> ASGIApp:
    """Streamable HTTP at any path, with no session.

    The holder of a single token may name any tenant. With one for each tenant, the token decides.
    """
    tokens: Mapping[Any, str] = token if isinstance(token, Mapping) else {None: token}
    if not all(
        isinstance(each, str) and len(each) >= _MIN_TOKEN_LENGTH for each in tokens.values()
    ):
        raise ConfigError(f"A token is text, of {_MIN_TOKEN_LENGTH} characters or more.")
    if len(set(tokens.values())) < len(tokens):
        raise ConfigError("Two tenants have the same token.")
    server = mcp_server(tools, **options)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        for tenant, expected in tokens.items():
            if scheme.lower() == b"bearer" and hmac.compare_digest(given, expected.encode()):
                await exchange(server, {**scope, _HOLDER: tenant}, receive, send)
                return
        refusal = Response(status_code=401, headers={"WWW-Authenticate": "Bearer"})
        await refusal(scope, receive, send)

    return app


async def exchange(server: Server[Any], scope: Scope, receive: Receive, send: Send) -> None:
    """Answer one HTTP request, and keep nothing of it, so any replica can take the next."""
    manager = StreamableHTTPSessionManager(server, stateless=True, json_response=True)
    async with manager.run():
        await manager.handle_request(scope, receive, send)


def mcp_server(tools: Tools, **options: Unpack[ServeOptions]) -> Server[Any]:
    """As a server of the MCP library, for a transport or an authentication of your own."""
    if unknown := options.keys() - ServeOptions.__optional_keys__:
        raise ConfigError(f"There is no option {', '.join(sorted(unknown))}.")
    lent = [lendable(each) for each in tools]
    toolbox, listed = Toolbox(lent), [_described(tool) for tool in lent]
    held, lifespan = scope_list(options.get("scopes", (ANY,)), "serve"), options.get("lifespan")

    async def list_tools(*_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=listed)

    async def call_tool(
        request: ServerRequestContext[Any], asked: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if (tool := toolbox.get(asked.name)) is None:
            raise MCPError(types.INVALID_PARAMS, f"There is no tool named {asked.name[:64]!r}.")
        about = _about(request)
        borrower = Borrower(
            await residents_here().entered(lifespan) if lifespan else None,
            about.tenant or DEFAULT_TENANT,
            about.user,
            intersection(held, about.task.scopes),
            about.run,
            about.key,
            about.deadline,
            options.get("settings"),
        )
        try:
            return _result(await call_for(borrower, tool, asked.arguments or {}))
        except Failure as failure:
            return error_result(failure.code, failure.message, failure.retry_after)

    return Server(options.get("name", "tools"), on_list_tools=list_tools, on_call_tool=call_tool)


def error_result(code: str, message: str, retry_after: float | None = None) -> types.CallToolResult:
    error = {"code": code, "message": message}
    when = {} if retry_after is None else {"retry_after": retry_after}
    return types.CallToolResult(
        content=[types.TextContent(text=message)], is_error=True, _meta={meta.ERROR: error | when}
    )


def _about(request: ServerRequestContext[Any]) -> _About:
    try:
        about = msgspec.convert(request.meta or {}, _About)
    except msgspec.ValidationError as error:
        raise MCPError(types.INVALID_PARAMS, f"_meta is not valid: {error}") from None
    if request.request is not None and (holder := request.request.scope.get(_HOLDER)):
        if about.tenant not in (None, holder):
            raise MCPError(types.INVALID_PARAMS, f"This token is {holder}'s, and no other's.")
        about.tenant = holder
    if about.tenant is not None and not names.TENANT.fullmatch(about.tenant):
        raise MCPError(types.INVALID_PARAMS, f"No tenant can be named {about.tenant[:64]!r}.")
    return about


def _described(tool: Tool[..., Any]) -> types.Tool:
    """With no output schema: a tool's return is not validated, and a client would insist on it."""
    rest = contract(tool)
    return types.Tool(
        name=rest.pop("name"),
        description=rest.pop("description"),
        input_schema=rest.pop("input_schema"),
        annotations=types.ToolAnnotations(
            read_only_hint=tool.effect == "read",
            idempotent_hint=tool.effect in ("read", "idempotent"),
            destructive_hint=tool.effect != "read",
            open_world_hint=tool.sends or not tool.trusted,
        ),
        _meta={meta.CONTRACT: rest},
    )


def _result(returned: Returned) -> types.CallToolResult:
    result = types.CallToolResult(
        content=[types.TextContent(text=returned.text), *map(_block, returned.attachments)]
    )
    if isinstance(value := returned.value, dict):
        result.structured_content = value
    return result


def _block(attachment: Attachment) -> types.ContentBlock:
    data, kind = base64.b64encode(attachment.data).decode(), attachment.media_type
    if isinstance(attachment, Image):
        return types.ImageContent(data=data, mime_type=kind)
    file = types.BlobResourceContents(uri="attachment:document", blob=data, mime_type=kind)
    return types.EmbeddedResource(resource=file)
