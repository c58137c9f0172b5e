"""The model's turn: make the conversation fit its window, and ask."""

from dataclasses import replace

from tailrace.driver.asking import ask, ask_aside, output_cap, prepared, request_of
from tailrace.driver.replies import record_guarded
from tailrace.driver.shift import Shift
from tailrace.driver.text_stream import TextStream
from tailrace.engine import fitting
from tailrace.errors import ModelError
from tailrace.ports import Model, ModelCall
from tailrace_schemas import facts
from tailrace_schemas.conversation import UserMessage
from tailrace_schemas.errors import ErrorCode

_SUMMARY_TOKENS = 2048
_SURELY_TOO_LONG = 1.3  # The estimate of a prompt's tokens errs high, but not by this much.


async def ask_model(shift: Shift) -> None:
    state = shift.state
    cap = state.started.limits.max_result_chars
    if state.longest_result > cap and (cuts := fitting.cut_results(state, cap)):
        shift.finished(cuts)
    model = shift.hosted.model(state.models[0])
    call = await _prepare(shift, model)
    if await _was_shortened(shift, model, call):
        return
    after_crash = state.crashes > 0
    stream = TextStream(shift) if state.accepted.stream else None
    if replied := await ask(shift, model, call, stream=stream):
        await record_guarded(shift, replied, stream)
        if after_crash:
            # What the reply asks for may be what kills runners. Were the reply lost each time,
            # every crash would look like bad luck during a model call, and none would count.
            await shift.recorder.commit()


async def _prepare(shift: Shift, model: Model) -> ModelCall:
    state = shift.state
    if shift.memo_rewrites != state.rewrites:
        shift.memo, shift.memo_rewrites, shift.memo_messages = {}, state.rewrites, 0
    new, shift.memo_messages = state.messages[shift.memo_messages :], len(state.messages)
    return await prepared(model, replace(request_of(state), memo=shift.memo), new)


async def _was_shortened(shift: Shift, model: Model, call: ModelCall) -> bool:
    state = shift.state
    window = state.context_window or model.capabilities.context_window
    if window is None:
        return False
    room = window - output_cap(shift, model)
    if call.input_tokens <= room * fitting.CROWDED:
        return False
    fixed = model.prepare(replace(request_of(state), messages=[UserMessage(".")])).input_tokens
    chars_a_token = sum(map(fitting.length, state.messages)) / max(1, call.input_tokens - fixed)
    match fitting.shorten(state, int(max(0, room - fixed) * chars_a_token)):
        case facts.ResultsStored() as cuts:
            shift.finished(cuts)
        case fitting.Summarise(messages, text, longest):
            tokens = min(
                _SUMMARY_TOKENS, output_cap(shift, model), (room - fixed) * fitting.SUMMARY_OUTPUT
            )
            aside = facts.Aside("summary", shift.phrases.summarise, text, max(1, int(tokens)))
            if reply := await ask_aside(shift, model, aside):
                if not reply.text.strip():
                    raise _too_long(model, "and the model gave no summary of it")
                summary = shift.phrases.summary.format(summary=reply.text[:longest])
                shift.finished(facts.HistoryCompacted(messages, summary))
        case None if call.input_tokens > room * _SURELY_TOO_LONG:
            raise _too_long(model, f"at about {call.input_tokens} tokens, where {room} fit")
        case None:
            return False
    return True


def _too_long(model: Model, detail: str) -> ModelError:
    message = f"The conversation is too long for {model.name}, {detail}."
    return ModelError(message, code=ErrorCode.CONTEXT_OVERFLOW)
