"""Finding out whether a write happened: from its record, a person, or its `reconcile`."""

import asyncio
from datetime import datetime
from typing import Literal

from tailrace.driver.attempt import CLOCK_SKEW, Attempt
from tailrace.driver.operations import Operation
from tailrace.driver.session import Session
from tailrace.engine import phrases
from tailrace.engine.state import CallState
from tailrace.errors import OutcomeUnknown
from tailrace_schemas.facts import ToolFinished


async def recover(session: Session, call: CallState) -> datetime | None:
    """Record the answer, or return when to look again, or raise OutcomeUnknown."""
    intent = call.intent
    assert intent is not None, "only a call that was started can be in doubt"
    tool = session.agent.tools.get(intent.tool)
    if tool is None:
        _recover_removed(session, call)
        return None
    attempt = Attempt(session, call, tool, idempotency_key=intent.idempotency_key)
    settled_at = intent.deadline + CLOCK_SKEW
    if intent.business_key is not None:
        attempt.operation = Operation(session, intent.idempotency_key)
        record = await attempt.operation.read()
        if attempt.done_already():
            return None
        settled_at = max(settled_at, (record.deadline or intent.deadline) + CLOCK_SKEW)

    if call.resolution is not None and call.resolved_at is not None:
        if call.resolution.happened:
            await attempt.succeeded(call.resolution.content, session.context(0), by="person")
        else:
            await _did_not_happen(attempt, "person", as_of=call.resolved_at)
        return None
    # A call takes its key before it starts, so a free key means that none started.
    never_started = attempt.operation is not None and attempt.operation.record.state == "free"
    if tool.reconciler is None and not never_started:
        raise OutcomeUnknown(f"{tool.name} may or may not have happened, and it has no reconcile.")
    if session.now() < settled_at:
        return settled_at
    if never_started:
        await _did_not_happen(attempt, "reconcile", as_of=session.now())
    else:
        await _reconcile(attempt)
    return None


async def _reconcile(attempt: Attempt) -> None:
    session, tool = attempt.session, attempt.tool
    assert tool.reconciler is not None
    asked_at = session.now()
    context = session.context(tool.timeout, attempt.idempotency_key)
    try:
        async with asyncio.timeout(tool.timeout):
            arguments = tool.parse_arguments(attempt.call.call.arguments)
            value = await tool.reconciler.call(context, arguments)
    except Exception as error:
        detail = await session.explain(error, context, tool.reconciler.name)
        raise OutcomeUnknown(
            f"{tool.name} may or may not have happened, and its reconcile cannot tell. {detail}"
        ) from error
    if value is None:
        await _did_not_happen(attempt, "reconcile", as_of=asked_at)
    else:
        await attempt.succeeded(value, context, by="reconcile")


async def _did_not_happen(
    attempt: Attempt, by: Literal["reconcile", "person"], as_of: datetime
) -> None:
    operation = attempt.operation
    # The answer says nothing of a try, by another run, that was still possible when it was given.
    if operation and operation.record.deadline and operation.record.deadline <= as_of:
        await operation.free()
    again = by == "person" or attempt.call.tries <= attempt.tool.retries
    retry_at = attempt.session.now() if again else None
    attempt.report("retryable", phrases.did_not_happen(), retry_at=retry_at, by=by)


def _recover_removed(session: Session, call: CallState) -> None:
    answer, name = call.resolution, call.call.name
    if answer is None:
        raise OutcomeUnknown(f"{name} may or may not have happened, and the tool is gone.")
    content = answer.content if answer.happened else phrases.did_not_happen()
    outcome: Literal["ok", "failed"] = "ok" if answer.happened else "failed"
    session.finished(ToolFinished(call.index, name, outcome, content, False, by="person"))
