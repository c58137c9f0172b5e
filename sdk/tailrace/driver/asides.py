"""Calls that something other than the tool's own code answers: an extraction, or child runs."""

import msgspec

from tailrace.driver.asking import ask_aside, output_cap
from tailrace.driver.attempt import Attempt
from tailrace.driver.bookends import unfenced
from tailrace.driver.session import Session
from tailrace.engine import children
from tailrace.engine.state import CallState
from tailrace.shapes import Misfit
from tailrace_schemas import facts

_EXTRACTED_TOKENS = 2048


async def extract(session: Session, call: CallState) -> None:
    """The model that reads the text has no tools, and can say only what the type allows."""
    tool = session.agent.tools.get(call.call.name)
    failure = facts.ValuesExtracted(call.index, session.phrases.not_extracted, ok=False)
    if tool is None or tool.extract is None:
        session.finished(failure)
        return
    model, schema = session.hosted.model(session.state.models[0]), tool.extract.schema
    tokens = min(_EXTRACTED_TOKENS, output_cap(session, model))
    window = session.state.context_window or model.capabilities.context_window
    if window is not None and len(call.quarantined) > 2 * (window - tokens):
        session.finished(failure)  # Values read from a part of the text could be wrong ones.
        return
    instructions = session.phrases.extract.format(schema=msgspec.json.encode(schema).decode())
    aside = facts.Aside("extraction", instructions, call.quarantined, tokens, schema)
    if (reply := await ask_aside(session, model, aside)) is None:
        return
    try:
        values = tool.extract.dump(tool.extract.parse_json(unfenced(reply.text)))
    except Misfit:
        session.finished(failure)  # Not why: the reason could quote the text.
    else:
        session.finished(
            facts.ValuesExtracted(call.index, msgspec.json.encode(values).decode(), True)
        )


def ask_opinions(session: Session) -> None:
    state, task = session.state, session.state.accepted
    asked = [
        facts.Child(children.child_id(state, None, place), state.agent, task.input, model=alias)
        for place, alias in enumerate(dict.fromkeys(task.models))
    ]
    delegate(session, asked)


def delegate(session: Session, asked: list[facts.Child]) -> None:
    for fact in children.delegation(session.state, asked):
        session.recorder.record(fact)


async def collect(session: Session, call: CallState) -> None:
    tool = session.agent.tools.get(call.call.name)
    if tool is None:
        gone = session.phrases.no_such_result
        session.finished(facts.ToolFinished(call.index, call.call.name, "failed", gone, True))
        return
    answers = {
        opinion.model: {"error": opinion.error.message} if opinion.error else opinion.output
        for opinion in children.opinions(session.state, call.children)
    }
    await Attempt(session, call, tool).succeeded(answers, session.context(0))
