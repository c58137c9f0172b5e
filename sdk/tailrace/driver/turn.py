"""The model's turn: make the conversation fit its window and the budget, and ask."""

from tailrace.driver.asking import ask, prepared, request_of
from tailrace.driver.replies import record_guarded
from tailrace.driver.shift import Shift
from tailrace.driver.shortening import was_shortened
from tailrace.driver.text_stream import TextStream
from tailrace.engine import fitting
from tailrace.ports import Model, ModelCall


async def ask_model(shift: Shift) -> None:
    state = shift.state
    cap = state.started.limits.max_result_chars
    if state.longest_result > cap and (cuts := fitting.cut_results(state, cap)):
        shift.finished(cuts)
    model = shift.hosted.model(state.models[0])
    call = await _prepare(shift, model)
    if await was_shortened(shift, model, call):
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
    return await prepared(model, request_of(state, memo=shift.memo), new)
