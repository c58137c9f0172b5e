"""One call of a server's tool, and what each way of ending proves."""

import asyncio
import logging
from contextlib import AsyncExitStack, suppress
from typing import Any, cast

import msgspec
from mcp import types
from mcp.shared.exceptions import MCPError, SessionNotFoundError

from tailrace.context import ToolContext
from tailrace.errors import ToolError, ToolFailed, ToolRetry
from tailrace.mcp import meta
from tailrace.mcp.endpoint import Address
from tailrace.mcp.faults import McpError, ServerFailed
from tailrace.mcp.links import Link, Links
from tailrace.mcp.pins import Definition
from tailrace.media import Document, Image
from tailrace.portable.remote import inheritance, phrases_of, seconds_left, trace_context
from tailrace_schemas.phrases import Phrases

log = logging.getLogger("tailrace.mcp")

_SHARE_BEFORE_SENDING = 0.8
"""Of the call's time. The rest keeps a slow start from passing for a call in doubt."""


async def call(
    links: Links,
    address: Address,
    pinned: Definition,
    ctx: ToolContext[Any],
    arguments: dict[str, Any],
    send_user: bool,
) -> object:
    phrases, about = phrases_of(ctx), _about(ctx, send_user)
    async with AsyncExitStack() as holding:
        try:
            async with asyncio.timeout(seconds_left(ctx) * _SHARE_BEFORE_SENDING):
                link, current = await _live_link(holding, links, ctx, address, pinned.name)
        except TimeoutError:
            raise ToolRetry(phrases.server_not_ready) from None
        answer = await _sent(link, pinned, arguments, about, phrases) if current == pinned else None
    if answer is None:
        log.warning("%r is not as it was pinned. Run `tailrace mcp pin`.", pinned.name)
        raise ToolFailed(phrases.not_as_pinned)
    if isinstance(answer, ToolError):
        raise answer
    if answer.is_error:
        raise _error_in(answer)
    return _value_of(answer, phrases)


def _about(ctx: ToolContext[Any], send_user: bool) -> dict[str, Any]:
    about = {
        meta.TENANT: ctx.tenant,
        meta.USER: ctx.user if send_user else None,
        meta.RUN: ctx.run_id,
        meta.IDEMPOTENCY_KEY: ctx.idempotency_key,
        meta.DEADLINE: ctx.deadline.isoformat(),
        meta.TASK: inheritance(ctx, send_user=send_user),
    }
    return {name: value for name, value in about.items() if value} | trace_context()


async def _live_link(
    holding: AsyncExitStack, links: Links, ctx: ToolContext[Any], address: Address, tool: str
) -> tuple[Link, Definition | None]:
    """Asking for the tool's definition also finds a dead connection, while nothing is sent."""
    while True:
        try:
            async with AsyncExitStack() as trying:
                link = await trying.enter_async_context(links.borrowed(ctx.tenant, address))
                current = await link.definition_of(tool)
                holding.push_async_exit(trying.pop_all())
                return link, current
        except McpError as fault:
            if not link.was_idle:  # Else the server may only have restarted meanwhile.
                log.warning("%s", fault.message)
                phrases = phrases_of(ctx)
                raise _refusal(link, phrases) or ToolRetry(phrases.server_unreachable) from None


async def _sent(
    link: Link, tool: Definition, arguments: dict[str, Any], about: dict[str, Any], phrases: Phrases
) -> types.CallToolResult | ToolError:
    """Raises only what leaves the link unfit for another call."""
    client = await link.client()
    try:
        return await client.call_tool(
            tool.name, arguments, meta=cast("types.RequestParamsMeta", about)
        )
    except SessionNotFoundError:
        raise ToolRetry(phrases.server_ended_session) from None
    except Exception as error:
        if isinstance(error, MCPError) and error.code == types.INVALID_PARAMS:
            return ToolFailed(error.message)
        raise _refusal(link, phrases) or link.fault(error) from error


def _refusal(link: Link, phrases: Phrases) -> ToolError | None:
    if link.wire.status in (401, 403):
        return ToolFailed(phrases.credential_refused)
    if link.wire.status == 429:
        return ToolRetry(phrases.server_busy, after=1)
    return None


def _error_in(answer: types.CallToolResult) -> Exception:
    said = "\n".join(each.text for each in answer.content if isinstance(each, types.TextContent))
    match (answer.meta or {}).get(meta.ERROR):
        case {"code": "retryable", "retry_after": int() | float() as seconds}:
            return ToolRetry(said, after=seconds if seconds > 0 else 0)
        case {"code": "unknown"}:
            return ServerFailed(f"The server cannot tell whether the call happened: {said[:300]}")
    return ToolFailed(said)


def _value_of(answer: types.CallToolResult, phrases: Phrases) -> object:
    """Text if that is all there is, else JSON, which guards can then read string by string."""
    parts = [_part(block, phrases) for block in answer.content]
    structured = answer.structured_content
    if not parts:
        return "" if structured is None else structured
    if not all(isinstance(part, str) for part in parts):
        return parts[0] if len(parts) == 1 else parts
    text = "\n".join(map(str, parts))
    with suppress(msgspec.DecodeError, RecursionError):
        if structured is not None and msgspec.json.decode(text) == structured:
            return structured
    return text


def _part(block: types.ContentBlock, phrases: Phrases) -> object:
    kind: str | None = getattr(block, "mime_type", None)
    with suppress(ValueError):  # A type of image that no model takes, or one that is too large.
        match block:
            case types.TextContent(text=text):
                return text
            case types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
                return text
            case types.ResourceLink(name=name, uri=uri):
                return f"{name}: {uri}"
            case types.ImageContent(data=data):
                return Image.model_validate({"media_type": kind, "data": data})
            case types.EmbeddedResource(resource=types.BlobResourceContents() as file):
                kind = file.mime_type
                attachment = Document if kind == "application/pdf" else Image
                return attachment.model_validate({"media_type": kind, "data": file.blob})
    return phrases.content_left_out.format(media_type=kind)
