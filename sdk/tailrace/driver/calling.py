"""All that comes before a tool runs: validation, permission, its key, its hold and its intent."""

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass, field
from datetime import datetime
from itertools import count
from typing import Any

from tailrace.context import Ask
from tailrace.delegates import Delegate
from tailrace.driver import people
from tailrace.driver.attempt import CLOCK_SKEW, Attempt
from tailrace.driver.delegation import children_for, hand_over
from tailrace.driver.holds import reserve
from tailrace.driver.invoking import invoke
from tailrace.driver.operations import Operation
from tailrace.driver.permission import arguments_for, objection, policy_denial, revocation
from tailrace.driver.restored import doubted
from tailrace.driver.shift import Shift
from tailrace.engine.decide import is_suspect
from tailrace.engine.forks import call_digest
from tailrace.engine.state import CallState
from tailrace.shapes import Misfit
from tailrace.telemetry.place import in_call
from tailrace.text import encodable
from tailrace_schemas import names
from tailrace_schemas.facts import Child, ToolFinished, ToolStarted


@dataclass(slots=True)
class _Wanted:
    """What parks the run, and so waits until the calls beside it have ended."""

    children: list[Child] = field(default_factory=list)
    approvals: list[tuple[Attempt, Ask, str]] = field(default_factory=list)


async def run_calls(shift: Shift, calls: list[CallState]) -> None:
    wanted = _Wanted()
    if len(calls) == 1:
        await _traced(shift, calls[0], wanted)
    else:
        await _together([_traced(shift, call, wanted) for call in calls])
    # People are asked one at a time, and first, so that the children can then all go together.
    if wanted.approvals:
        people.request(*min(wanted.approvals, key=lambda each: each[0].call.index))
    elif wanted.children:
        await hand_over(shift, wanted.children)


async def _together(calls: list[Coroutine[Any, Any, None]]) -> None:
    running = [asyncio.create_task(call) for call in calls]
    try:
        await asyncio.gather(*running)
    except BaseException:
        for task in running:
            task.cancel()
        await asyncio.wait(running)
        raise


async def _traced(shift: Shift, call: CallState, wanted: _Wanted) -> None:
    with in_call(shift.state.steps, call.index, call.undoes.key if call.undoes else None):
        await _make(shift, call, wanted)


async def _make(shift: Shift, call: CallState, wanted: _Wanted) -> None:
    tool = shift.tool_for(call)
    if tool is None:  # An undo: the model's tools were checked at the claim.
        gone = shift.phrases.tool_gone
        shift.finished(ToolFinished(call.index, call.call.name, "failed", gone, trusted=True))
        return
    attempt = Attempt(shift, call, tool)
    if not await _is_permitted(attempt, wanted):
        return
    if call.is_spoilt:
        attempt.report("denied", shift.phrases.arguments_erased)
        return
    if tool.opinions_of or isinstance(tool, Delegate):
        wanted.children += children_for(attempt)
        return
    if attempt.operation is not None and not await _comes_to_rest(attempt, attempt.operation):
        return
    limit = shift.host.gates.limit_of(tool)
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


async def _is_permitted(attempt: Attempt, wanted: _Wanted) -> bool:
    shift, tool, call = attempt.shift, attempt.tool, attempt.call
    if await people.is_settled_by_person(attempt):
        return False
    if call.undoes is not None:  # Code chose it, and it only takes back what was permitted.
        attempt.text, denial = shift.restored(call.call.arguments, True), None
        if not await _is_valid(attempt):
            return False
    else:
        attempt.text, verdict = await arguments_for(shift, call)
        if (denial := policy_denial(shift, tool.name, verdict)) is None:
            if not await _is_valid(attempt) or await _was_made_by_origin(attempt):
                return False
            key = attempt.idempotency_key
            denial = await objection(shift, tool, attempt.arguments, key, verdict)
    denial = doubted(attempt, denial)
    if denial is None or (denial.ask and people.is_approved(attempt, denial.ask)):
        return True
    # A call in doubt is settled first, or a person could change what may already have happened.
    if denial.ask and (shift.can_ask or call.undoes is not None) and not call.in_doubt:
        wanted.approvals.append((attempt, denial.ask, denial.detail))
    else:
        attempt.report("denied", denial.told, detail=denial.detail)
    return False


async def _is_valid(attempt: Attempt) -> bool:
    shift, tool, call = attempt.shift, attempt.tool, attempt.call
    try:
        is_undo = call.undoes is not None
        attempt.arguments = (
            shift.arguments_of(call) if is_undo else tool.parse_arguments(attempt.text)
        )
        _name_keys(attempt)
    except Misfit as misfit:
        problems = shift.masked(str(misfit))
        attempt.report("invalid", shift.phrases.invalid_arguments.format(problems=problems))
        return False
    except Exception as error:  # from a validator, or the key function
        detail = await shift.explain(error, shift.context(tool.timeout), tool.name)
        attempt.report(
            "failed", shift.phrases.tool_raised.format(error=type(error).__name__), detail=detail
        )
        return False
    return True


async def _was_made_by_origin(attempt: Attempt) -> bool:
    """A fork that makes a call which its origin made after they parted gets that one's result."""
    shift, fork = attempt.shift, attempt.shift.state.fork
    if fork is None or not fork.later_writes or attempt.call.intent is not None:
        return False
    digest = call_digest(attempt.tool.name, attempt.text)
    earlier = next((each for each in fork.later_writes if each.call == digest), None)
    if earlier is None:
        return False
    if earlier.content is None:
        attempt.report("denied", shift.phrases.maybe_done_earlier)
        return True
    content = await attempt.guarded(earlier.content, shift.context(0))
    attempt.idempotency_key = earlier.idempotency_key or attempt.idempotency_key
    _record_intent(attempt, shift.now())
    told = shift.phrases.done_earlier.format(result=content)
    trusted = attempt.tool.trusted and not isinstance(attempt.tool, Delegate)
    attempt.report("ok", told, trusted=trusted, by="earlier_call")
    return True


def _name_keys(attempt: Attempt) -> None:
    shift, tool, call = attempt.shift, attempt.tool, attempt.call
    state = shift.state
    if call.intent is not None:  # Even in a run that copied the call, or under changed code.
        attempt.idempotency_key = call.intent.idempotency_key
        attempt.business_key = call.intent.business_key
    elif call.undoes is not None:
        attempt.idempotency_key = names.digest(call.undoes.key, "undo")
        # Two runs can each take a keyed operation for their own, so its undo is an operation too.
        attempt.business_key = state.effects[call.undoes.key].key
    elif tool.key is not None:
        key = tool.key.call_now(shift.context(tool.timeout), attempt.arguments)
        if key is None or key == "":
            raise ValueError("the key function returned nothing")
        attempt.business_key = encodable(str(key))[:256]
        attempt.idempotency_key = names.digest(state.tenant, tool.name, str(key))
    else:
        attempt.idempotency_key = names.digest(state.run, str(state.steps), str(call.index))
    if attempt.business_key is not None:
        attempt.operation = Operation(shift, attempt.idempotency_key)


async def _comes_to_rest(attempt: Attempt, operation: Operation) -> bool:
    """Wait while another run may still be doing the same operation. False to decide anew."""
    shift = attempt.shift
    for rounds in count(1):
        while (record := await operation.read()).state == "undone":
            if attempt.call.in_doubt:  # Whatever its earlier try did, nothing is left of it.
                told = shift.phrases.did_not_happen
                attempt.report("retryable", told, retry_at=shift.now(), by="reconcile")
                return False
            operation = attempt.operation = operation.successor()
            attempt.idempotency_key = operation.key
        if record.deadline is None or shift.now() >= record.deadline + CLOCK_SKEW:
            break
        if attempt.tool.effect == "idempotent" and record.run == shift.state.run:
            break
        await shift.pause(rounds)
        if shift.interrupted:
            return False
    return True


async def _start(attempt: Attempt) -> None:
    shift, tool = attempt.shift, attempt.tool
    if attempt.call.undoes is None and (denial := await revocation(shift, tool)):
        attempt.report("denied", denial.told, detail=denial.detail)
        return
    if shift.interrupted or await _settled_by_record(attempt):
        return
    if tool.cost:
        # No await comes between this and the intent, so the next hold counts this one.
        async with shift.reserving:
            attempt.held = await reserve(shift, attempt.most_cost, tool.charge_as, tool.name)
        if attempt.held is None:
            return
    context = shift.context(tool.timeout, attempt.idempotency_key)
    if tool.effect != "read" or tool.cost or is_suspect(shift.state):
        _record_intent(attempt, context.deadline)
        await shift.recorder.commit()
    elif tool not in shift.host.gates.instant:
        # The reply that asked for this read is worth an append of its own if the read is slow.
        await shift.recorder.commit()
        context = shift.context(tool.timeout, attempt.idempotency_key)
    if attempt.operation is None or await attempt.operation.begin(context.deadline):
        await invoke(attempt, context)
    else:
        attempt.cost("0")
        attempt.report("retryable", "Another run began the same operation.", retry_at=shift.now())


async def _settled_by_record(attempt: Attempt) -> bool:
    """If another call did the operation, or may have, this one shares its outcome."""
    if attempt.operation is None:
        return False
    record = attempt.operation.record
    if record.state == "free" or (record.state, attempt.tool.effect) == ("pending", "idempotent"):
        return False
    _record_intent(attempt, record.deadline or attempt.shift.now())
    if not await attempt.done_already():
        message = f"The same operation was begun by {record.run}, with no outcome."
        attempt.report("unknown", message, by="earlier_call")
    return True


def _record_intent(attempt: Attempt, deadline: datetime) -> None:
    attempt.shift.recorder.record(
        ToolStarted(
            attempt.call.index,
            attempt.tool.name,
            attempt.tool.effect,
            attempt.idempotency_key,
            deadline,
            attempt.business_key,
            attempt.held,
            alone=is_suspect(attempt.shift.state),
            undoable=attempt.tool.undoer is not None,
        )
    )
