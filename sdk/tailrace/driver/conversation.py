"""The steps that concern the model: freezing the prompt, asking, and checking the answer."""

import asyncio
import re

import msgspec
from msgspec import structs

from tailrace.budget import DEFAULT_RUN_CEILING
from tailrace.door import blocked
from tailrace.driver.containment import contained
from tailrace.driver.session import Session, encodable, milliseconds
from tailrace.engine import phrases
from tailrace.engine.endings import at_worst
from tailrace.errors import InvalidInput, InvalidOutput, RunError
from tailrace.ports import CallFailed, Completion, Model, ModelCall, ModelRequest
from tailrace.shapes import Misfit
from tailrace_schemas import facts
from tailrace_schemas.conversation import Reply
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.money import to_nanos, to_usd
from tailrace_schemas.spending import Charge, Held

_INSTRUCTIONS_SECONDS = 30
_CODE_FENCE = re.compile(r"```(?:json)?[ \t]*\n(.*)```", re.DOTALL | re.IGNORECASE)


async def set_up(session: Session) -> None:
    agent, task = session.agent, session.state.accepted
    given = task.input
    try:
        if not session.hosted.input_is_valid:
            given = agent.input.dump(agent.input.parse(given))
    except Misfit as misfit:
        raise InvalidInput(f"The input does not fit agent {agent.name}: {misfit}") from None
    parts = [await _instructions(session)]
    if agent.output.schema is not None:
        parts.append(phrases.answer_format(msgspec.json.encode(agent.output.schema).decode()))
    ceilings = filter(None, [task.budget_usd, agent.budget.usd if agent.budget else None])
    session.memo = {}
    session.recorder.record(
        facts.RunStarted(
            session.hosted.alias,
            "\n\n".join(filter(None, parts)),
            given if agent.input.is_text else msgspec.json.encode(given).decode(),
            agent.spec.tools,
            agent.output.schema,
            agent.limits,
            min(ceilings, key=to_nanos, default=DEFAULT_RUN_CEILING),
        )
    )


async def _instructions(session: Session) -> str:
    source = session.agent.instructions
    if isinstance(source, str):
        return source
    context = session.context(_INSTRUCTIONS_SECONDS)
    ended = await contained(source.call(context, {}), _INSTRUCTIONS_SECONDS)
    if isinstance(ended.value, str):
        return context.without_secrets(encodable(ended.value))
    error = ended.error or TypeError(f"it returned {type(ended.value).__name__}, not text")
    detail = await session.explain(error, context, source.name)
    raise RunError(f"The instructions function failed. {detail}") from error


async def ask_model(session: Session) -> None:
    state, setup = session.state, session.state.started
    model = session.hosted.model(setup.model)
    call = model.prepare(
        ModelRequest(
            state.tenant,
            setup.instructions,
            state.messages,
            setup.tools,
            setup.output_schema,
            session.memo,
        )
    )
    held = await session.reserve(call.bound, session.agent.charge_as, model.name)
    if held is None:
        return
    session.recorder.record(facts.ModelRequested(state.steps + 1, held))
    await session.recorder.commit()

    began = session.now()
    try:
        completion = await _send(model, call)
    except CallFailed as failure:
        session.finished(_failed(session, held, failure))
    else:
        after_crash = state.crashes > 0
        await _record_reply(session, held, completion, milliseconds(began, session.now()))
        if after_crash:
            # What the reply asks for may be what kills runners. Were the reply lost each time,
            # every crash would look like bad luck during a model call, and none would count.
            await session.recorder.commit()


async def _send(model: Model, call: ModelCall) -> Completion:
    try:
        async with asyncio.timeout(model.timeout):
            return await call.send()
    except TimeoutError:
        message = f"{model.name} did not answer within {model.timeout:g} s."
        raise CallFailed(message, code=ErrorCode.MODEL_UNAVAILABLE, maybe_billed=True) from None


def _failed(session: Session, held: Held, failure: CallFailed) -> facts.ModelFailed:
    failures = session.state.model_failures + 1
    retry_at = None
    if (
        failure.code is ErrorCode.MODEL_UNAVAILABLE
        and failures < session.state.started.limits.max_model_attempts
    ):
        retry_at = session.retry_time(failures, first=0.5, at_least=failure.retry_after)
    free = Charge(held.id, to_usd(0), held.kind, held.item)
    return facts.ModelFailed(
        failure.info, at_worst(held) if failure.maybe_billed else free, retry_at
    )


async def _record_reply(session: Session, held: Held, completion: Completion, latency: int) -> None:
    """The text is guarded before it is journaled, since the journal is streamed to clients."""
    reply = completion.reply
    found: tuple[str, ...] = ()
    charge = at_worst(held)
    if completion.usage is not None:
        charge = Charge(held.id, to_usd(completion.cost), held.kind, held.item, completion.usage)
    if reply.text:
        is_json = reply.stop == "end" and session.state.started.output_schema is not None
        verdict = await session.check(
            "output", unfenced(reply.text) if is_json else reply.text, is_json
        )
        if verdict.action == "block":
            session.recorder.record(facts.ModelReplied(Reply("refused"), latency, charge))
            raise blocked("output", verdict)
        if verdict.action == "redact":
            reply, found = structs.replace(reply, text=verdict.text, native=None), verdict.findings
    session.finished(facts.ModelReplied(reply, latency, charge, found))


def unfenced(text: str) -> str:
    fenced = _CODE_FENCE.fullmatch(text.strip())
    return fenced[1] if fenced else text


def check_answer(session: Session, text: str) -> None:
    shape, state = session.agent.output, session.state
    if shape.is_text:
        session.recorder.end(output=text)
        return
    try:
        output = shape.dump(shape.parse_json(unfenced(text)))
    except Misfit as misfit:
        if state.repairs >= state.started.limits.max_repairs:
            raise InvalidOutput(
                f"The answer did not fit the output type after {state.repairs} repairs: {misfit}"
            ) from None
        session.recorder.record(facts.OutputRejected(phrases.repair(str(misfit))))
    else:
        session.recorder.end(output=output)
