"""Running a tool's body within its deadline, and recording what its ending proves."""

import asyncio
from datetime import datetime
from typing import Any

from tailrace.context import ToolContext
from tailrace.driver.attempt import Attempt
from tailrace.driver.containment import contained
from tailrace.driver.proxying import Proxying
from tailrace.driver.shift import milliseconds
from tailrace.engine.endings import lost_call
from tailrace.errors import ToolFailed, ToolRetry


async def invoke(attempt: Attempt, context: ToolContext[Any]) -> None:
    shift, tool = attempt.shift, attempt.tool
    began, context.is_paid = shift.now(), attempt.held is not None
    proxying = Proxying(shift, attempt.call.index, tool)
    context.open_proxy = proxying.open
    try:
        ended = await contained(_body(attempt, context), (context.deadline - began).total_seconds())
    finally:
        proxying.close()
    attempt.latency_ms = milliseconds(began, shift.now())
    attempt.check_cost(context.reported_cost)
    await attempt.mention_edit()
    if ended.error is None:
        attempt.cost(context.reported_cost or (attempt.held.usd if attempt.held else None))
        await attempt.succeeded(ended.value, context)
    elif proxying.is_stopped:
        index = attempt.call.index
        shift.finished(lost_call(index, tool.name, tool.effect, attempt.held, shift.now()))
    elif ended.error is proxying.ending:
        _broke(attempt, str(ended.error))
    elif ended.timed_out:  # Whatever it raised on being cut short, it cannot know.
        _broke(
            attempt,
            shift.phrases.timed_out.format(seconds=f"{tool.timeout:g}"),
            worth_retrying=True,
        )
    elif isinstance(ended.error, ToolFailed | ToolRetry):
        await _did_nothing(attempt, ended.error, context)
    else:
        detail = await shift.explain(ended.error, context, tool.name)
        _broke(
            attempt,
            shift.phrases.tool_raised.format(error=type(ended.error).__name__),
            detail=detail,
        )
    if proxying.ending is not None:  # Even if the tool made light of it.
        raise proxying.ending


async def _body(attempt: Attempt, context: ToolContext[Any]) -> object:
    shift, tool = attempt.shift, attempt.tool
    instant = shift.host.gates.instant

    def require_time_left() -> None:
        # A successor may reconcile once the deadline has passed, so never start after it.
        if shift.now() >= context.deadline:
            raise ToolRetry(shift.phrases.too_late)

    def it_waits() -> None:
        instant.discard(tool)
        shift.recorder.commit_meanwhile()

    def abandoned(thread: asyncio.Future[Any]) -> None:
        attempt.abandoned_thread = thread

    on_first_wait = asyncio.get_running_loop().call_soon(it_waits)
    if tool.body.is_async:
        instant.add(tool)
    try:
        return await tool.body.call(context, attempt.arguments, require_time_left, abandoned)
    finally:
        on_first_wait.cancel()


async def _did_nothing(
    attempt: Attempt, error: ToolFailed | ToolRetry, context: ToolContext[Any]
) -> None:
    attempt.cost(context.reported_cost or "0")
    if attempt.operation is not None:
        await attempt.operation.take_back()
    said = str(error) or attempt.shift.phrases.did_not_happen
    content, trusted = await attempt.guarded(said, context), attempt.tool.trusted
    if isinstance(error, ToolRetry):
        retry_at = _next_try(attempt, at_least=error.after)
        attempt.report("retryable", content, trusted=trusted, retry_at=retry_at)
    else:
        attempt.report("failed", content, trusted=trusted)


def _broke(attempt: Attempt, content: str, detail: str = "", worth_retrying: bool = False) -> None:
    attempt.cost(None)
    match attempt.tool.effect:
        case "read" if worth_retrying:
            attempt.report("retryable", content, retry_at=_next_try(attempt))
        case "read":
            attempt.report("failed", content, detail=detail)
        case "idempotent":
            attempt.report("unknown", content, retry_at=_next_try(attempt), detail=detail)
        case _:
            attempt.report("unknown", content, detail=detail)


def _next_try(attempt: Attempt, at_least: float = 0.0) -> datetime | None:
    tries = attempt.call.tries
    if tries >= attempt.tool.retries:
        return None
    return attempt.shift.retry_time(tries + 1, first=0.2, at_least=at_least)
