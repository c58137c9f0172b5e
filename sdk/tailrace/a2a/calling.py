"""One call of a peer, and what each way of ending proves."""

import asyncio
import logging
import uuid
from contextlib import suppress
from typing import Any

from a2a.client import Client
from a2a.types import a2a_pb2 as wire
from a2a.utils import errors
from google.protobuf.json_format import MessageToDict

from tailrace.a2a.discovery import Link
from tailrace.a2a.parts import RESULT, is_file, part_of, value_of
from tailrace.a2a.peer import A2aPeer, PeerLost
from tailrace.context import ToolContext
from tailrace.egress import EgressDenied
from tailrace.errors import ToolError, ToolFailed, ToolRetry
from tailrace.mcp import meta
from tailrace.portable.remote import inheritance, phrases_of, seconds_left, trace_context
from tailrace.portable.schemas import Checker, holding
from tailrace.shapes import Misfit
from tailrace.tasks import backoff
from tailrace_schemas import names
from tailrace_schemas.cloudevent_json import decode
from tailrace_schemas.errors import Invalid
from tailrace_schemas.phrases import Phrases

log = logging.getLogger("tailrace.a2a")

# Shares of the call's time. Running out of it would leave a write in doubt.
_BEFORE_SENDING, _BEFORE_REPORTING = 0.5, 0.9
_CANCEL_SECONDS = 10

_UNDER_WAY = wire.TASK_STATE_UNSPECIFIED, wire.TASK_STATE_SUBMITTED, wire.TASK_STATE_WORKING
_PAUSED = {
    wire.TASK_STATE_INPUT_REQUIRED: "input_required",
    wire.TASK_STATE_AUTH_REQUIRED: "auth_required",
}
_NOT_BEGUN = (
    errors.ContentTypeNotSupportedError,
    errors.ExtensionSupportRequiredError,
    errors.InvalidParamsError,
    errors.InvalidRequestError,
    errors.MethodNotFoundError,
    errors.TaskNotFoundError,
    errors.UnsupportedOperationError,
    errors.VersionNotSupportedError,
)


async def call(
    peer: A2aPeer, ctx: ToolContext[Any], headers: dict[str, str], arguments: dict[str, Any]
) -> object:
    began, seconds = asyncio.get_running_loop().time(), seconds_left(ctx)
    link, phrases = Link(ctx, trace_context() | headers), phrases_of(ctx)
    # It says nothing of who the user is, and no two users or tenants share one.
    whose = ctx.tenant, ctx.user or "", peer.peer
    context = names.digest(*whose, *(("session", ctx.session) if ctx.session else (ctx.run_id,)))
    try:
        async with asyncio.timeout_at(began + seconds * _BEFORE_SENDING):
            client, task = await _ready(peer, link, context, arguments.get("task_id"), phrases)
    except ToolError:
        raise
    except Exception as error:
        log.warning("The A2A peer %s cannot be reached: %s", peer.peer, type(error).__name__)
        raise _refusal(link, error, phrases) or ToolRetry(phrases.server_unreachable) from None

    if task is None or "answer" in arguments:
        message = wire.Message(
            message_id=ctx.idempotency_key or uuid.uuid4().hex,
            context_id=context,
            task_id=task.id if task else None,
            role=wire.ROLE_USER,
            parts=[part_of(arguments["input" if task is None else "answer"])],
        )
        answer = await _sent(client, link, message, _about(peer, ctx), phrases)
        if answer.HasField("message"):
            return _completed(peer, list(answer.message.parts), phrases)
        task = answer.task

    try:
        async with asyncio.timeout_at(began + seconds * _BEFORE_REPORTING):
            looks = 0
            while task.status.state in _UNDER_WAY:
                await asyncio.sleep(backoff(looks := looks + 1, first=0.05, cap=2))
                with suppress(Exception):  # The task exists, so an outage only delays the news.
                    task = await client.get_task(wire.GetTaskRequest(id=task.id, history_length=0))
    except TimeoutError:
        pass
    except asyncio.CancelledError:
        await _abandon(peer, ctx, client, task)
        raise
    return _outcome_of(peer, task, phrases)


async def _abandon(peer: A2aPeer, ctx: ToolContext[Any], client: Client, task: wire.Task) -> None:
    """A run that has only moved to another runner may come back for the task."""
    try:
        async with asyncio.timeout(_CANCEL_SECONDS):
            if ctx.recorder is None or await ctx.recorder.is_ended_elsewhere():
                await client.cancel_task(wire.CancelTaskRequest(id=task.id))
    except Exception as error:
        log.warning("A task of the A2A peer %s may go on: %s", peer.peer, type(error).__name__)


async def _ready(
    peer: A2aPeer, link: Link, context: str, task_id: str | None, phrases: Phrases
) -> tuple[Client, wire.Task | None]:
    client, current = await link.discover(peer.url)
    if current != peer.pinned:
        log.warning("The A2A peer %s is not as it was pinned. Run `tailrace a2a pin`.", peer.peer)
        raise ToolFailed(phrases.not_as_pinned)
    if task_id is None:
        return client, None
    try:
        task = await client.get_task(wire.GetTaskRequest(id=task_id, history_length=0))
    except errors.TaskNotFoundError:
        raise ToolFailed(phrases.no_such_peer_task) from None
    # A model names the task, and the credential may reach those of other users.
    if task.context_id != context:
        raise ToolFailed(phrases.no_such_peer_task)
    return client, task


async def _sent(
    client: Client, link: Link, message: wire.Message, about: dict[str, Any], phrases: Phrases
) -> wire.StreamResponse:
    request = wire.SendMessageRequest(message=message)
    request.metadata.update(about)
    try:
        [answer] = [each async for each in client.send_message(request)]
    except Exception as error:
        lost = PeerLost(f"The peer gave no usable answer: {type(error).__name__}.")
        raise _refusal(link, error, phrases) or lost from None
    if not (answer.HasField("message") or answer.task.id):
        raise PeerLost("The peer answered with neither a message nor a task.")
    return answer


def _refusal(link: Link, error: Exception, phrases: Phrases) -> ToolError | None:
    """Only what shows that the peer has not acted."""
    if isinstance(error, EgressDenied):
        return ToolFailed(error.message)
    if isinstance(error, Misfit):
        return ToolFailed(phrases.peer_unusable.format(reason=error))
    if link.status in (401, 403):
        return ToolFailed(phrases.credential_refused)
    if link.status == 429:
        return ToolRetry(phrases.server_busy, after=1)
    if isinstance(error, _NOT_BEGUN):
        return ToolFailed(phrases.request_refused.format(reason=error.message[:2000]))
    if link.status in (404, 405, 413):
        return ToolFailed(phrases.request_refused.format(reason=f"HTTP {link.status}"))
    return None


def _outcome_of(peer: A2aPeer, task: wire.Task, phrases: Phrases) -> object:
    state, said = task.status.state, task.status.message.parts
    if state == wire.TASK_STATE_COMPLETED:
        parts = [part for each in task.artifacts for part in each.parts]
        return _completed(peer, parts or [*said], phrases)
    text = "\n".join(part.text for part in said if part.text)
    if state in _UNDER_WAY:
        again = phrases.peer_working
        return {"status": "working", "task_id": task.id, "message": f"{text} {again}".strip()}
    if state in _PAUSED:
        return {"status": _PAUSED[state], "task_id": task.id, "message": text}
    ending = "cancelled" if state == wire.TASK_STATE_CANCELED else "failed"
    match MessageToDict(task.metadata).get(RESULT):
        case {"effects": []}:
            did_nothing = True
        case _:
            did_nothing = state == wire.TASK_STATE_REJECTED or peer.effect == "read"
    if did_nothing:
        raise ToolFailed(f"{phrases.peer_did_nothing.format(status=ending)} {text}".strip())
    return {"status": ending, "message": f"{text} {phrases.peer_did_part}".strip()}


def _completed(peer: A2aPeer, parts: list[wire.Part], phrases: Phrases) -> object:
    values = [
        phrases.content_left_out.format(media_type=part.media_type)
        if is_file(part)
        else value_of(part)
        for part in parts
    ]
    output = values[0] if len(values) == 1 else values
    if all(isinstance(value, str) for value in values):
        output = "".join(values)  # Streamed text is kept as many parts.
    if peer.output_schema is None:
        return {"status": "completed", "output": output}
    checker, forms = Checker(holding("input", peer.output_schema)), [output]
    if isinstance(output, str):
        with suppress(Invalid):
            forms.append(decode(output.encode(), "the output"))
    for form in forms:
        if not checker.problems({"input": form}):
            return {"status": "completed", "output": form}
    return {"status": "invalid_output", "message": phrases.peer_misfit}


def _about(peer: A2aPeer, ctx: ToolContext[Any]) -> dict[str, Any]:
    inherited = inheritance(ctx, send_user=peer.send_user)
    return {meta.TENANT: ctx.tenant, meta.RUN: ctx.run_id, meta.TASK: inherited}
