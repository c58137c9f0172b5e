"""All that comes before a tool runs: validation, permission, its key, its hold and its intent."""

import asyncio
from collections.abc import Coroutine
from datetime import datetime
from itertools import count
from typing import Any

from tailrace.driver.asides import delegate
from tailrace.driver.attempt import CLOCK_SKEW, Attempt
from tailrace.driver.invoking import invoke
from tailrace.driver.operations import Operation
from tailrace.driver.permission import arguments_for, objection, policy_denial, revocation
from tailrace.driver.session import Session, encodable
from tailrace.engine.children import child_id
from tailrace.engine.decide import is_suspect
from tailrace.engine.state import CallState
from tailrace.shapes import Misfit
from tailrace_schemas import names
from tailrace_schemas.facts import Child, ToolStarted


async def run_calls(session: Session, calls: list[CallState]) -> None:
    children: list[Child] = []
    if len(calls) == 1:
        await _make(session, calls[0], children)
    else:
        await _together([_make(session, call, children) for call in calls])
    if children:
        delegate(session, children)


async def _together(calls: list[Coroutine[Any, Any, None]]) -> None:
    running = [asyncio.create_task(call) for call in calls]
    try:
        await asyncio.gather(*running)
    except BaseException:
        for task in running:
            task.cancel()
        await asyncio.wait(running)
        raise


async def _make(session: Session, call: CallState, children: list[Child]) -> None:
    tool = session.agent.tools.get(call.call.name)
    assert tool is not None, "compatibility was checked at the claim"
    attempt = Attempt(session, call, tool)
    if not await _is_permitted(attempt):
        return
    if tool.opinions_of:
        state, question = session.state, attempt.arguments["question"]
        for place, alias in enumerate(tool.opinions_of):
            run = child_id(state, call.index, place)
            children.append(Child(run, state.agent, question, call.index, alias, as_text=True))
        return
    if attempt.operation is not None and not await _comes_to_rest(attempt, attempt.operation):
        return
    limit = session.host.gates.limit_of(tool)
    if limit is None:
        await _start(attempt)
        return
    await limit.acquire()
    try:
        await _start(attempt)
    finally:
        if attempt.abandoned_thread is None:
            limit.release()
        else:  # It is still running, and still counts.
            attempt.abandoned_thread.add_done_callback(lambda _: limit.release())


async def _is_permitted(attempt: Attempt) -> bool:
    session, tool = attempt.session, attempt.tool
    text, verdict = await arguments_for(session, attempt.call)
    if denial := policy_denial(session, tool.name, verdict):
        attempt.report("denied", denial[0], detail=denial[1])
        return False
    try:
        attempt.arguments = tool.parse_arguments(text)
        _name_keys(attempt)
    except Misfit as misfit:
        attempt.report("invalid", session.phrases.invalid_arguments.format(problems=misfit))
        return False
    except Exception as error:  # from a validator, or the key function
        detail = await session.explain(error, session.context(tool.timeout), tool.name)
        attempt.report(
            "failed", session.phrases.tool_raised.format(error=type(error).__name__), detail=detail
        )
        return False
    denial = await objection(session, tool, attempt.arguments, attempt.idempotency_key, verdict)
    if denial is not None:
        attempt.report("denied", denial[0], detail=denial[1])
    return denial is None


def _name_keys(attempt: Attempt) -> None:
    session, tool, call = attempt.session, attempt.tool, attempt.call
    state = session.state
    if call.intent is not None:  # Even in a run that copied the call, or under changed code.
        attempt.idempotency_key = call.intent.idempotency_key
        attempt.business_key = call.intent.business_key
    elif tool.key is not None:
        key = tool.key.call_now(session.context(tool.timeout), attempt.arguments)
        if key is None or key == "":
            raise ValueError("the key function returned nothing")
        attempt.business_key = encodable(str(key))[:256]
        attempt.idempotency_key = names.digest(state.tenant, tool.name, str(key))
    else:
        attempt.idempotency_key = names.digest(state.run, str(state.steps), str(call.index))
    if attempt.business_key is not None:
        attempt.operation = Operation(session, attempt.idempotency_key)


async def _comes_to_rest(attempt: Attempt, operation: Operation) -> bool:
    """Wait while another run may still be doing the same operation. False if interrupted."""
    session = attempt.session
    for rounds in count(1):
        record = await operation.read()
        if record.deadline is None or session.now() >= record.deadline + CLOCK_SKEW:
            break
        if attempt.tool.effect == "idempotent" and record.run == session.state.run:
            break
        await session.pause(rounds)
        if session.interrupted:
            return False
    return True


async def _start(attempt: Attempt) -> None:
    session, tool = attempt.session, attempt.tool
    if denial := await revocation(session, tool):
        attempt.report("denied", denial[0], detail=denial[1])
        return
    if session.interrupted or await _settled_by_record(attempt):
        return
    if tool.cost:
        # No await comes between this and the intent, so the next hold counts this one.
        async with session.reserving:
            attempt.held = await session.reserve(tool.cost, tool.charge_as, tool.name)
        if attempt.held is None:
            return
    context = session.context(tool.timeout, attempt.idempotency_key)
    if tool.effect != "read" or tool.cost or is_suspect(session.state):
        _record_intent(attempt, context.deadline)
        await session.recorder.commit()
    elif tool not in session.host.gates.instant:
        # The reply that asked for this read is worth an append of its own if the read is slow.
        await session.recorder.commit()
        context = session.context(tool.timeout, attempt.idempotency_key)
    if attempt.operation is None or await attempt.operation.begin(context.deadline):
        await invoke(attempt, context)
    else:
        attempt.cost("0")
        attempt.report("retryable", "Another run began the same operation.", retry_at=session.now())


async def _settled_by_record(attempt: Attempt) -> bool:
    """If another call did the operation, or may have, this one shares its outcome."""
    if attempt.operation is None:
        return False
    record = attempt.operation.record
    if record.state == "free" or (record.state, attempt.tool.effect) == ("pending", "idempotent"):
        return False
    _record_intent(attempt, record.deadline or attempt.session.now())
    if not await attempt.done_already():
        message = f"The same operation was begun by {record.run}, with no outcome."
        attempt.report("unknown", message, by="earlier_call")
    return True


def _record_intent(attempt: Attempt, deadline: datetime) -> None:
    attempt.session.recorder.record(
        ToolStarted(
            attempt.call.index,
            attempt.tool.name,
            attempt.tool.effect,
            attempt.idempotency_key,
            deadline,
            attempt.business_key,
            attempt.held,
            alone=is_suspect(attempt.session.state),
        )
    )
