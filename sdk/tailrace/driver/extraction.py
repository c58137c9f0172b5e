"""Quarantine: a result is turned into narrow, typed values, and only those are passed on."""

import msgspec

from tailrace.driver.answer import unfenced
from tailrace.driver.asking import ask_aside, output_cap
from tailrace.driver.shift import Shift
from tailrace.engine.state import CallState
from tailrace.shapes import Misfit
from tailrace_schemas import facts


async def extract(shift: Shift, call: CallState) -> None:
    """The model that reads the text has no tools, and can say only what the type allows."""
    tool, source = shift.agent.tools.get(call.call.name), call.quarantined
    assert source is not None
    failure = facts.ValuesExtracted(call.index, shift.phrases.not_extracted, ok=False)
    if tool is None or tool.extract is None:
        shift.finished(failure)
        return
    model, schema = shift.hosted.model(shift.state.models[0]), tool.extract.schema
    tokens = output_cap(shift, model)
    window = shift.state.context_window or model.capabilities.context_window
    if window is not None and len(source.content) > 2 * (window - tokens):
        shift.finished(failure)  # Values read from a part of the text could be wrong ones.
        return
    instructions = shift.phrases.extract.format(schema=msgspec.json.encode(schema).decode())
    aside = facts.Aside("extraction", instructions, source.content, tokens, schema, source.media)
    if (reply := await ask_aside(shift, model, aside)) is None:
        return
    try:
        values = tool.extract.dump(tool.extract.parse_json(unfenced(reply.text)))
    except Misfit:
        shift.finished(failure)  # Not why: the reason could quote the text.
    else:
        shift.finished(
            facts.ValuesExtracted(call.index, msgspec.json.encode(values).decode(), True)
        )
