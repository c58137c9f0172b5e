"""Asking child runs, and answering a call with what they returned."""

from datetime import timedelta
from typing import Any

from msgspec import json, structs

from tailrace.delegates import Delegate
from tailrace.driver.asking import prepared, request_of
from tailrace.driver.attempt import Attempt
from tailrace.driver.shift import Shift
from tailrace.engine.children import child_id, delegation, is_own, levels_below, opinions
from tailrace.engine.state import CallState
from tailrace.errors import LimitReached
from tailrace.shapes import Misfit
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.facts import Child, RunResult, ToolFinished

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
    if levels_below(state) < 1:
        message = (
            f"{state.agent} called {tool.name} at depth {len(state.accepted.shares)}, which is as "
            "deep as max_depth lets this tree of runs grow."
        )
        raise LimitReached(message, code=ErrorCode.DEPTH_LIMIT)
    if isinstance(tool, Delegate):
        agent = tool.agent.name
        return [
            Child(
                child_id(state, call.index, place),
                agent,
                given,
                call.index,
                vital=tool.is_vital,
                budget=tool.budget_of(attempt.arguments, place),
            )
            for place, given in enumerate(tool.inputs_in(attempt.text))
        ]
    # As the model wrote it: what one model sees as a placeholder, so must the others.
    question = tool.parse_arguments(call.call.arguments)["question"]
    return [
        Child(child_id(state, call.index, place), state.agent, question, call.index, alias, True)
        for place, alias in enumerate(tool.opinions_of)
    ]


async def hand_over(shift: Shift, children: list[Child]) -> None:
    """Opinions go apart from other children, as they have a share and a deadline of their own."""
    if delegated := [child for child in children if child.model is None]:
        delegate(shift, sorted(delegated, key=lambda child: child.call or 0))
    else:
        await consult(shift, children)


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
    if isinstance(tool, Delegate):
        await _gather(Attempt(shift, call, tool), tool)
        return
    answers = {
        opinion.model: shift.phrases.no_opinion.format(code=opinion.error.code)
        if opinion.error
        else opinion.output
        for opinion in opinions(shift.state, call.children)
    }
    await Attempt(shift, call, tool).succeeded(answers, shift.context(0))


async def _gather(attempt: Attempt, tool: Delegate) -> None:
    shift, state, call = attempt.shift, attempt.shift.state, attempt.call
    results = [state.child_results[child.run] for child in call.children]
    # A continuation carries on its children too, since to ask them anew would repeat effects.
    if resumed := [
        structs.replace(child, run=child_id(state, call.index, place), origin=child.run)
        for place, (child, result) in enumerate(zip(call.children, results, strict=True))
        if result.error is not None and not is_own(state, child)
    ]:
        delegate(shift, resumed)
        return
    answers = [_answer(shift, tool, result) for result in results]
    value = answers if tool.is_scatter else answers[0].get("output", answers[0].get("error"))
    await attempt.mention_edit()
    content = await attempt.guarded(value, shift.context(0))
    trusted = tool.trusted and not any(result.tainted for result in results)
    failed = all("error" in answer for answer in answers)
    attempt.report("failed" if failed else "ok", content, trusted=trusted)


def _answer(shift: Shift, tool: Delegate, result: RunResult) -> dict[str, Any]:
    """Not a failure's own message, which may quote what the child's code raised."""
    effects = json.encode([f"{each.tool}: {each.status}" for each in result.effects]).decode()
    if result.error is not None:
        return {"error": shift.phrases.child_failed.format(code=result.error.code, effects=effects)}
    try:
        tool.agent.output.received(result.output, by_this_type=False)
    except Misfit:
        return {"error": shift.phrases.child_misfit.format(effects=effects)}
    return {"output": result.output}
