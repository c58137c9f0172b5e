"""Finding out whether a write happened: from its record, a person, or its `reconcile`."""

from datetime import datetime
from typing import Any, Literal

from tailrace.context import ToolContext
from tailrace.driver.attempt import CLOCK_SKEW, Attempt
from tailrace.driver.containment import contained
from tailrace.driver.operations import Operation
from tailrace.driver.shift import Shift
from tailrace.engine.state import CallState
from tailrace.errors import OutcomeUnknown
from tailrace_schemas.facts import ToolFinished


async def recover(shift: Shift, call: CallState) -> datetime | None:
    """Record the answer, or return when to look again, or raise OutcomeUnknown."""
    intent = call.intent
    assert intent is not None, "only a call that was started can be in doubt"
    tool = shift.tool_for(call)
    if tool is None:
        _recover_removed(shift, call)
        return None
    attempt = Attempt(shift, call, tool, idempotency_key=intent.idempotency_key)
    # Taken before the key is read: a read says nothing of the time that its answer took to come.
    looked_at, last_deadline = shift.now(), intent.deadline
    if intent.business_key is not None:
        attempt.operation = Operation(shift, intent.idempotency_key)
        record = await attempt.operation.read()
        if await attempt.done_already():
            return None
        if record.state == "undone":  # Whichever run did it, nothing is left of it.
            await _did_not_happen(attempt, "reconcile", up_to=last_deadline)
            return None
        last_deadline = max(last_deadline, record.deadline or last_deadline)

    if call.resolution is not None:
        if call.resolution.happened:
            await attempt.succeeded(call.resolution.content, shift.context(0), by="person")
        else:
            await _did_not_happen(attempt, "person", up_to=intent.deadline)
        return None
    # A call takes its key before it starts, so a free key means that none started.
    never_started = attempt.operation is not None and attempt.operation.record.state == "free"
    if tool.reconciler is None and not never_started:
        raise OutcomeUnknown(f"{tool.name} may or may not have happened, and it has no reconcile.")
    if call.is_spoilt and not never_started:  # Its reconcile would look for another call.
        raise OutcomeUnknown(f"{tool.name} may or may not have happened; its arguments are erased.")
    if looked_at < last_deadline + CLOCK_SKEW:
        return last_deadline + CLOCK_SKEW
    context = shift.context(tool.timeout, attempt.idempotency_key)
    if never_started or (found := await _reconcile(attempt, context)) is None:
        await _did_not_happen(attempt, "reconcile", up_to=last_deadline)
    else:
        await attempt.succeeded(found, context, by="reconcile")
    return None


async def _reconcile(attempt: Attempt, context: ToolContext[Any]) -> object:
    tool, lookup = attempt.tool, attempt.tool.reconciler
    assert lookup is not None

    async def ask() -> object:
        return await lookup.call(context, attempt.shift.arguments_of(attempt.call))

    ended = await contained(ask(), tool.timeout)
    if ended.error is not None:
        detail = await attempt.shift.explain(ended.error, context, lookup.name)
        raise OutcomeUnknown(
            f"{tool.name} may or may not have happened, and its reconcile cannot tell. {detail}"
        ) from ended.error
    if ended.value is False:  # It may mean "no such refund", or be the call's own result.
        raise OutcomeUnknown(
            f"{tool.name} may or may not have happened: {lookup.name} returned False. "
            "It must return the call's result, or None if the call did not happen."
        )
    return ended.value


async def _did_not_happen(
    attempt: Attempt, by: Literal["reconcile", "person"], up_to: datetime
) -> None:
    """The answer covers tries with a deadline up to `up_to`, not those another run made since."""
    operation = attempt.operation
    if operation and operation.record.deadline and operation.record.deadline <= up_to:
        await operation.free()
    again = by == "person" or attempt.call.tries <= attempt.tool.retries
    retry_at = attempt.shift.now() if again else None
    attempt.report("retryable", attempt.shift.phrases.did_not_happen, retry_at=retry_at, by=by)


def _recover_removed(shift: Shift, call: CallState) -> None:
    answer, name = call.resolution, call.call.name
    if answer is None:
        raise OutcomeUnknown(f"{name} may or may not have happened, and the tool is gone.")
    content = answer.content if answer.happened else shift.phrases.did_not_happen
    outcome: Literal["ok", "failed"] = "ok" if answer.happened else "failed"
    shift.finished(ToolFinished(call.index, name, outcome, content, False, by="person"))
