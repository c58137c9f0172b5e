"""One attempt at a model call: its hold, its record, its failure and what follows from that."""

import asyncio
import zlib
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

from msgspec import structs

from tailrace.driver.holds import reserve
from tailrace.driver.shift import Shift, milliseconds
from tailrace.driver.text_stream import TextStream
from tailrace.engine.endings import at_worst
from tailrace.engine.requests import offered_tools
from tailrace.engine.state import RunState
from tailrace.errors import InvalidInput, RunError
from tailrace.ports import CallFailed, Completion, Model, ModelCall, ModelRequest
from tailrace_schemas import facts
from tailrace_schemas.conversation import Message, Reply, UserMessage
from tailrace_schemas.errors import ErrorCode, ErrorInfo
from tailrace_schemas.money import to_usd
from tailrace_schemas.spending import Charge, Held

OUTAGE_PATIENCE = timedelta(hours=1)
"""How long a parked run waits for its provider before it fails."""

_OUTAGES_BEFORE_FALLBACK = 2
_LONGEST_WAIT_BEFORE_FALLBACK = 10.0
_WINDOW_AFTER_OVERFLOW = 0.7


def request_of(
    state: RunState, aside: facts.Aside | None = None, *, memo: dict[str, Any] | None = None
) -> ModelRequest:
    if aside is not None:
        return ModelRequest(
            state.tenant,
            aside.instructions,
            [UserMessage(aside.text, aside.media)],
            output_schema=aside.output_schema,
            max_output_tokens=aside.max_output_tokens,
            phrases=state.started.phrases,
        )
    setup = state.started
    return ModelRequest(
        state.tenant,
        setup.instructions,
        state.messages,
        offered_tools(state),
        setup.output_schema,
        {} if memo is None else memo,
        max_output_tokens=setup.max_output_tokens,
        phrases=setup.phrases,
        task_at=state.prompt_at,
    )


async def prepared(model: Model, request: ModelRequest, new: Iterable[Message]) -> ModelCall:
    if any(not isinstance(message, Reply) and message.media for message in new):
        return await asyncio.to_thread(model.prepare, request)  # It may have to scale an image.
    return model.prepare(request)


async def ask_aside(shift: Shift, model: Model, aside: facts.Aside) -> Reply | None:
    """Ask outside the conversation. The caller records what it makes of the reply, at once.

    The reply meets no guard, since it is made only from text that has.
    """
    request = request_of(shift.state, aside)
    replied = await ask(shift, model, await prepared(model, request, request.messages), aside)
    if replied is None:
        return None
    shift.finished(structs.replace(replied, reply=Reply(replied.reply.stop)))
    return replied.reply


async def ask(
    shift: Shift,
    model: Model,
    call: ModelCall,
    aside: facts.Aside | None = None,
    stream: TextStream | None = None,
) -> facts.ModelReplied | None:
    """The reply, unguarded and not yet recorded. None if the attempt failed or was not made."""
    limit = shift.host.gates.providers.get(model.provider)
    if limit is None:
        return await _attempt(shift, model, call, aside, stream)
    async with limit:  # Before the hold, so that a run in this queue ties up no money.
        return None if shift.interrupted else await _attempt(shift, model, call, aside, stream)


async def _attempt(
    shift: Shift,
    model: Model,
    call: ModelCall,
    aside: facts.Aside | None,
    stream: TextStream | None,
) -> facts.ModelReplied | None:
    held = await reserve(shift, call.bound, shift.agent.charge_as, model.name)
    if held is None:
        return None
    request = facts.ModelRequested(shift.state.steps + 1, held, zlib.crc32(call.body), aside)
    shift.recorder.record(request)
    await shift.recorder.commit()

    began = shift.now()
    try:
        with stream.open() if stream else nullcontext() as on_text:
            completion = await _send(model, call, on_text)
    except CallFailed as failure:
        _record_failure(shift, model, call, held, failure)
        return None
    except Exception as error:
        broke = ErrorInfo(ErrorCode.AGENT_ERROR, f"{model.name} raised {type(error).__name__}.")
        if isinstance(error, RunError | InvalidInput):  # A program's own choice of ending.
            broke = error.info
        shift.recorder.record(facts.ModelFailed(broke, at_worst(held)))
        raise
    charge = at_worst(held)
    if completion.usage is not None:
        charge = Charge(held.id, to_usd(completion.cost), held.kind, held.item, completion.usage)
    latency = milliseconds(began, shift.now())
    return facts.ModelReplied(completion.reply, latency, charge, aside=aside is not None)


async def _send(model: Model, call: ModelCall, on_text: Callable[[str], None] | None) -> Completion:
    try:
        async with asyncio.timeout(model.timeout):
            return await call.send(on_text)
    except TimeoutError:
        message = f"{model.name} did not answer within {model.timeout:g} s."
        raise CallFailed(message, code=ErrorCode.MODEL_UNAVAILABLE, maybe_billed=True) from None


def _record_failure(
    shift: Shift, model: Model, call: ModelCall, held: Held, failure: CallFailed
) -> None:
    state = shift.state
    is_opinion = state.accepted.model is not None
    # With a caller in this process or a parent waiting, an outage counts like any failure.
    outage = failure.outage and shift.host.can_park and not is_opinion
    tries = state.model_failures + state.outages + 1
    has_attempts = state.model_failures + 1 < state.started.limits.max_model_attempts
    if outage:
        has_attempts = shift.now() - (state.outage_began or shift.now()) < OUTAGE_PATIENCE
    retry_at, window = None, None
    if failure.code is ErrorCode.MODEL_UNAVAILABLE and has_attempts:
        retry_at = shift.retry_time(tries, first=0.5, at_least=failure.retry_after)
        if is_opinion and failure.retry_after > _LONGEST_WAIT_BEFORE_FALLBACK:
            retry_at = None
    elif failure.code is ErrorCode.CONTEXT_OVERFLOW and has_attempts:
        retry_at = shift.now()
        window = int(call.input_tokens * _WINDOW_AFTER_OVERFLOW) + output_cap(shift, model)
    charge = (
        at_worst(held) if failure.maybe_billed else Charge(held.id, to_usd(0), held.kind, held.item)
    )
    shift.finished(
        facts.ModelFailed(failure.info, charge, retry_at, outage=outage, context_window=window)
    )
    gives_up = (
        retry_at is None
        or (failure.outage and tries >= _OUTAGES_BEFORE_FALLBACK)
        or failure.retry_after > _LONGEST_WAIT_BEFORE_FALLBACK
    )
    provider_failed = failure.code in (ErrorCode.MODEL_UNAVAILABLE, ErrorCode.MODEL_QUOTA)
    if gives_up and provider_failed and len(state.models) > 1:
        shift.finished(facts.ModelSwitched(state.models[1], failure.info))


def output_cap(shift: Shift, model: Model) -> int:
    """For asides too: however short their answer, reasoning comes out of the same cap."""
    return shift.state.started.max_output_tokens or model.capabilities.max_output_tokens
