"""The end of a run: the model's answer becomes its output, or goes back to be repaired."""

import re

from tailrace.door import blocked
from tailrace.driver.shift import Shift
from tailrace.errors import InvalidOutput
from tailrace.shapes import Misfit
from tailrace_schemas import facts

_CODE_FENCE = re.compile(r"```(?:json)?[ \t]*\n(.*)```", re.DOTALL | re.IGNORECASE)


def unfenced(text: str) -> str:
    fenced = _CODE_FENCE.fullmatch(text.strip())
    return fenced[1] if fenced else text


async def check_answer(shift: Shift, answer: str) -> None:
    state = shift.state
    is_json = state.started.output_schema is not None
    answer = unfenced(answer) if is_json else answer
    text = shift.restored(answer, is_json)
    if text != answer:  # The guard has seen only the placeholders.
        verdict = await shift.check("output", text, is_json)
        if verdict.action in ("block", "ask"):
            raise blocked("output", verdict)
        text = verdict.text if verdict.action == "redact" else text
    shape = shift.agent.output
    try:
        value = shape.parse_json(text) if is_json else text
    except Misfit as misfit:
        if state.repairs >= state.started.limits.max_repairs:
            raise InvalidOutput(
                f"The answer did not fit the output type after {state.repairs} repairs: {misfit}"
            ) from None
        feedback = shift.phrases.repair.format(problems=shift.masked(str(misfit)))
        shift.recorder.record(facts.OutputRejected(feedback))
    else:
        shift.recorder.end(output=shape.dump(value) if is_json else text)
        shift.ending.output = value
