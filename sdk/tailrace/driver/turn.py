"""The model's turn: make the conversation fit, ask, and guard the reply before it is journaled."""

import asyncio
from dataclasses import replace

from msgspec import structs

from tailrace.door import blocked
from tailrace.driver.asking import ask_aside, attempt, output_cap, request_of
from tailrace.driver.bookends import unfenced
from tailrace.driver.permission import check_arguments, policy_denial
from tailrace.driver.session import Session
from tailrace.engine import fitting
from tailrace.errors import ModelError
from tailrace.ports import Model, ModelCall
from tailrace_schemas import facts
from tailrace_schemas.checks import Verdict
from tailrace_schemas.conversation import Reply, UserMessage
from tailrace_schemas.errors import ErrorCode

_SUMMARY_TOKENS = 2048
_SURELY_TOO_LONG = 1.3  # The estimate of a prompt's tokens errs high, but not by this much.


async def ask_model(session: Session) -> None:
    state = session.state
    cap = state.started.limits.max_result_chars
    if state.longest_result > cap and (cuts := fitting.cut_results(state, cap)):
        session.finished(cuts)
    model = session.hosted.model(state.models[0])
    call = await _prepare(session, model)
    if await _was_shortened(session, model, call):
        return
    after_crash = state.crashes > 0
    if replied := await attempt(session, model, call):
        await _record_guarded(session, replied)
        if after_crash:
            # What the reply asks for may be what kills runners. Were the reply lost each time,
            # every crash would look like bad luck during a model call, and none would count.
            await session.recorder.commit()


async def _prepare(session: Session, model: Model) -> ModelCall:
    state = session.state
    if session.memo_rewrites != state.rewrites:
        session.memo, session.memo_rewrites, session.memo_messages = {}, state.rewrites, 0
    new, session.memo_messages = state.messages[session.memo_messages :], len(state.messages)
    request = replace(request_of(state), memo=session.memo)
    if any(not isinstance(message, Reply) and message.media for message in new):
        return await asyncio.to_thread(model.prepare, request)  # It may have to scale an image.
    return model.prepare(request)


async def _was_shortened(session: Session, model: Model, call: ModelCall) -> bool:
    state = session.state
    window = state.context_window or model.capabilities.context_window
    if window is None:
        return False
    room = window - output_cap(session, model)
    if call.input_tokens <= room * fitting.CROWDED:
        return False
    fixed = model.prepare(replace(request_of(state), messages=[UserMessage(".")])).input_tokens
    chars_a_token = sum(map(fitting.length, state.messages)) / max(1, call.input_tokens - fixed)
    match fitting.shorten(state, int(max(0, room - fixed) * chars_a_token)):
        case facts.ResultsStored() as cuts:
            session.finished(cuts)
        case fitting.Summarise(messages, text):
            tokens = min(
                _SUMMARY_TOKENS, output_cap(session, model), (room - fixed) * fitting.SUMMARY_OUTPUT
            )
            aside = facts.Aside("summary", session.phrases.summarise, text, max(1, int(tokens)))
            if reply := await ask_aside(session, model, aside):
                if not reply.text.strip():
                    raise _too_long(model, "and the model gave no summary of it")
                summary = session.phrases.summary.format(summary=reply.text)
                session.finished(facts.HistoryCompacted(messages, summary))
        case None if call.input_tokens > room * _SURELY_TOO_LONG:
            raise _too_long(model, f"at about {call.input_tokens} tokens, where {room} fit")
        case None:
            return False
    return True


def _too_long(model: Model, detail: str) -> ModelError:
    message = f"The conversation is too long for {model.name}, {detail}."
    return ModelError(message, code=ErrorCode.CONTEXT_OVERFLOW)


async def _record_guarded(session: Session, replied: facts.ModelReplied) -> None:
    """Guarded first, since the journal is streamed to clients."""
    reply = replied.reply
    found: tuple[str, ...] = ()
    if reply.text:
        is_json = reply.stop == "end" and session.state.started.output_schema is not None
        verdict = await session.check(
            "output", unfenced(reply.text) if is_json else reply.text, is_json
        )
        if verdict.action in ("block", "ask"):
            session.recorder.record(structs.replace(replied, reply=Reply("refused")))
            raise blocked("output", verdict)
        if verdict.action == "redact":
            reply, found = structs.replace(reply, text=verdict.text, native=None), verdict.findings
    verdicts = await _verdicts_on_calls(session, reply)
    if any(verdict.text for verdict in verdicts):
        calls = (
            structs.replace(call, arguments=verdict.text or call.arguments)
            for call, verdict in zip(reply.calls, verdicts, strict=True)
        )
        reply = structs.replace(reply, calls=tuple(calls), native=None)
    if session.stream is not None:
        session.stream.finish(reply)
    session.finished(structs.replace(replied, reply=reply, redacted=found))

    session.cleared = {i for i, verdict in enumerate(verdicts) if verdict.action == "allow"}
    for call, verdict in zip(list(session.state.calls), verdicts, strict=False):
        if denial := policy_denial(session, call.call.name, verdict):
            told, detail = denial
            denied = facts.ToolFinished(
                call.index, call.call.name, "denied", told, True, detail=detail
            )
            session.finished(denied)


async def _verdicts_on_calls(session: Session, reply: Reply) -> list[Verdict]:
    checks = [check_arguments(session, call.name, call.arguments) for call in reply.calls]
    if len(checks) == 1:
        return [await checks[0]]
    return await asyncio.gather(*checks) if checks else []
