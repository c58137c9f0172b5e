"""Asking child runs, and answering a call with what they returned."""

from datetime import timedelta

from msgspec import structs

from tailrace.driver.asking import prepared, request_of
from tailrace.driver.attempt import Attempt
from tailrace.driver.shift import Shift
from tailrace.engine.children import child_id, delegation, opinions
from tailrace.engine.state import CallState
from tailrace_schemas.facts import Child, ToolFinished

OPINION_PATIENCE = timedelta(minutes=5)


async def ask_opinions(shift: Shift) -> None:
    """Give the task itself to each alias in its `models`."""
    state, task = shift.state, shift.state.accepted
    asked = [
        Child(child_id(state, None, place), state.agent, task.input, model=alias)
        for place, alias in enumerate(dict.fromkeys(task.models))
    ]
    await consult(shift, asked)


def children_for(attempt: Attempt) -> list[Child]:
    state, call, tool = attempt.shift.state, attempt.call, attempt.tool
    # As the model wrote it: what one model sees as a placeholder, so must the others.
    question = tool.parse_arguments(call.call.arguments)["question"]
    return [
        Child(child_id(state, call.index, place), state.agent, question, call.index, alias, True)
        for place, alias in enumerate(tool.opinions_of)
    ]


async def consult(shift: Shift, children: list[Child]) -> None:
    """The run keeps half of its time and its money, and at least the hold of its own next call."""
    state = shift.state
    own = await prepared(shift.hosted.model(state.models[0]), request_of(state), state.messages)
    now, patience = shift.now(), OPINION_PATIENCE
    if state.accepted.deadline is not None:
        patience = min(patience, (state.accepted.deadline - now) / 2)
    children = [structs.replace(child, deadline=now + patience) for child in children]
    delegate(shift, children, kept=max(state.left // 2, own.bound))


def delegate(shift: Shift, children: list[Child], kept: int = 0) -> None:
    for fact in delegation(shift.state, children, kept):
        shift.recorder.record(fact)


async def collect(shift: Shift, call: CallState) -> None:
    tool = shift.agent.tools.get(call.call.name)
    if tool is None:  # The run was moved meanwhile.
        shift.finished(
            ToolFinished(call.index, call.call.name, "failed", shift.phrases.tool_gone, True)
        )
        return
    answers = {
        opinion.model: shift.phrases.no_opinion.format(code=opinion.error.code)
        if opinion.error
        else opinion.output
        for opinion in opinions(shift.state, call.children)
    }
    await Attempt(shift, call, tool).succeeded(answers, shift.context(0))
