"""The end of a run: the model's answer becomes its output, or goes back to be repaired."""

import re

from tailrace.door import blocked
from tailrace.driver.learning import extracting, extraction_after, keep_learnt, leave_episode
from tailrace.driver.shift import Shift
from tailrace.errors import InvalidOutput
from tailrace.memory.citations import check_citations, cite
from tailrace.memory.wording import words_in
from tailrace.shapes import Misfit
from tailrace_schemas import facts
from tailrace_schemas.retrieval import Hit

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
    is_extraction = state.accepted.learns_from is not None
    shape = extracting(shift).declared.learnt if is_extraction else shift.agent.output
    try:
        value = shape.parse_json(text) if is_json else text
    except Misfit as misfit:
        feedback = shift.phrases.repair.format(problems=shift.masked(str(misfit)))
        _reject(shift, feedback, "did not fit the output type", str(misfit))
        return
    output = shape.dump(value) if is_json else text
    if shift.memory is None:
        shift.recorder.end(output=output)
    elif is_extraction:
        shift.recorder.end(output=await keep_learnt(shift, value))
    elif shift.memory.declared.collections and (cited := _never_retrieved(shift, output)):
        feedback = shift.phrases.bad_citations.format(citations=shift.masked(cited))
        _reject(shift, feedback, "cited what was not retrieved", cited)
        return
    else:
        await leave_episode(shift, output)
        shift.recorder.end(output=output, extraction=extraction_after(shift))
    shift.ending.output = value


def _reject(shift: Shift, feedback: str, fault: str, detail: str) -> None:
    state = shift.state
    if state.repairs >= state.started.limits.max_repairs:
        raise InvalidOutput(f"The answer {fault} after {state.repairs} repairs: {detail}") from None
    shift.recorder.record(facts.OutputRejected(feedback))


def _never_retrieved(shift: Shift, output: object) -> str:
    shown = [
        Hit(each.document, "", 0, each.start, each.end, "", None, "", {})
        for each in shift.state.passages
    ]
    citations = check_citations("\n".join(words_in(output)), shown)
    unsupported = [cite(c.document_id, c.start, c.end) for c in citations if not c.is_supported]
    return " ".join(unsupported)[:2000]
