"""One attempt at a model call: its hold, its record, its failure and what follows from that."""

import asyncio
import zlib
from collections.abc import Callable
from datetime import timedelta

from msgspec import structs

from tailrace.driver.session import Session, milliseconds
from tailrace.driver.text_stream import TextStream
from tailrace.engine.endings import at_worst
from tailrace.engine.requests import offered_tools
from tailrace.engine.state import RunState
from tailrace.ports import CallFailed, Completion, Model, ModelCall, ModelRequest
from tailrace_schemas import facts
from tailrace_schemas.conversation import Reply, UserMessage
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.money import to_usd
from tailrace_schemas.spending import Charge, Held

OUTAGE_PATIENCE = timedelta(hours=1)
"""How long a parked run waits for its provider before it fails."""

_OUTAGES_BEFORE_FALLBACK = 2
_WINDOW_AFTER_OVERFLOW = 0.7


def request_of(state: RunState, aside: facts.Aside | None = None) -> ModelRequest:
    if aside is not None:
        return ModelRequest(
            state.tenant,
            aside.instructions,
            [UserMessage(aside.text)],
            output_schema=aside.output_schema,
            max_output_tokens=aside.max_output_tokens,
        )
    setup = state.started
    return ModelRequest(
        state.tenant,
        setup.instructions,
        state.messages,
        offered_tools(state),
        setup.output_schema,
        max_output_tokens=setup.max_output_tokens,
    )


async def attempt(
    session: Session, model: Model, call: ModelCall, aside: facts.Aside | None = None
) -> facts.ModelReplied | None:
    """The reply, unguarded and not yet recorded. None if the attempt failed or was not made."""
    limit = session.host.gates.providers.get(model.provider)
    if limit is None:
        return await _attempt(session, model, call, aside)
    async with limit:  # Before the hold, so that a run in this queue ties up no money.
        return None if session.interrupted else await _attempt(session, model, call, aside)


async def _attempt(
    session: Session, model: Model, call: ModelCall, aside: facts.Aside | None
) -> facts.ModelReplied | None:
    held = await session.reserve(call.bound, session.agent.charge_as, model.name)
    if held is None:
        return None
    request = facts.ModelRequested(session.state.steps + 1, held, zlib.crc32(call.body), aside)
    session.recorder.record(request)
    await session.recorder.commit()

    streams = session.state.accepted.stream and aside is None
    stream = session.stream = TextStream(session) if streams else None
    began = session.now()
    try:
        completion = await _send(model, call, stream.feed if stream else None)
    except CallFailed as failure:
        _record_failure(session, model, call, held, failure)
        return None
    finally:
        if stream is not None:
            stream.stop()
    charge = at_worst(held)
    if completion.usage is not None:
        charge = Charge(held.id, to_usd(completion.cost), held.kind, held.item, completion.usage)
    latency = milliseconds(began, session.now())
    return facts.ModelReplied(completion.reply, latency, charge, aside=aside is not None)


async def _send(model: Model, call: ModelCall, on_text: Callable[[str], None] | None) -> Completion:
    try:
        async with asyncio.timeout(model.timeout):
            return await (call.send(on_text) if on_text else call.send())
    except TimeoutError:
        message = f"{model.name} did not answer within {model.timeout:g} s."
        raise CallFailed(message, code=ErrorCode.MODEL_UNAVAILABLE, maybe_billed=True) from None


def _record_failure(
    session: Session, model: Model, call: ModelCall, held: Held, failure: CallFailed
) -> None:
    state = session.state
    # Where nothing can wake a parked run a caller is waiting, so an outage counts like any failure.
    outage = failure.outage and session.host.can_park
    tries = state.model_failures + state.outages + 1
    has_attempts = state.model_failures + 1 < state.started.limits.max_model_attempts
    if outage:
        has_attempts = session.now() - (state.outage_began or session.now()) < OUTAGE_PATIENCE
    retry_at, window = None, None
    if failure.code is ErrorCode.MODEL_UNAVAILABLE and has_attempts:
        retry_at = session.retry_time(tries, first=0.5, at_least=failure.retry_after)
    elif failure.code is ErrorCode.CONTEXT_OVERFLOW and has_attempts:
        retry_at = session.now()
        window = int(call.input_tokens * _WINDOW_AFTER_OVERFLOW) + output_cap(session, model)
    charge = (
        at_worst(held) if failure.maybe_billed else Charge(held.id, to_usd(0), held.kind, held.item)
    )
    session.finished(
        facts.ModelFailed(failure.info, charge, retry_at, outage=outage, context_window=window)
    )
    gives_up = retry_at is None or (failure.outage and tries >= _OUTAGES_BEFORE_FALLBACK)
    provider_failed = failure.code in (ErrorCode.MODEL_UNAVAILABLE, ErrorCode.MODEL_QUOTA)
    if gives_up and provider_failed and len(state.models) > 1:
        session.finished(facts.ModelSwitched(state.models[1], failure.info))


def output_cap(session: Session, model: Model) -> int:
    return session.state.started.max_output_tokens or model.capabilities.max_output_tokens


async def ask_aside(session: Session, model: Model, aside: facts.Aside) -> Reply | None:
    """Ask outside the conversation. The caller records what it makes of the reply, at once."""
    replied = await attempt(session, model, model.prepare(request_of(session.state, aside)), aside)
    if replied is None:
        return None
    reply = replied.reply
    verdict = await session.check("tool_result", reply.text, aside.output_schema is not None)
    text = {"allow": reply.text, "redact": verdict.text}.get(verdict.action, "")
    session.finished(structs.replace(replied, reply=Reply(reply.stop)))
    return Reply(reply.stop, text)
