"""What a run does next."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from tailrace.engine.requests import PAGER, page
from tailrace.engine.state import CallState, RunState, Write
from tailrace.engine.undoing import next_undo, unsettled
from tailrace_schemas.errors import ErrorCode, ErrorInfo
from tailrace_schemas.facts import ToolFinished

SUSPECT_AFTER_CRASHES = 2
"""From then on the run takes turns with other suspects to run its code, to find who is at fault."""
ACCUSED_AFTER_CRASHES = 10
"""Or after one in its turn. From then on no other run's code runs beside its steps."""
MAX_CRASHES_ISOLATED = 2

DEADLINE_PASSED = ErrorInfo(ErrorCode.DEADLINE_EXCEEDED, "The run passed its deadline.")


@dataclass(slots=True)
class SetUp:
    """Validate the input, and freeze the prompt and the tools."""


@dataclass(slots=True)
class AskModel:
    pass


@dataclass(slots=True)
class CheckAnswer:
    text: str


@dataclass(slots=True)
class RunCalls:
    """Several reads, or one call of any kind."""

    calls: list[CallState]


@dataclass(slots=True)
class Recover:
    """Find out whether a write happened."""

    call: CallState


@dataclass(slots=True)
class Extract:
    """Turn a quarantined result into constrained values."""

    call: CallState


@dataclass(slots=True)
class AskOpinions:
    """The task asked other models too."""


@dataclass(slots=True)
class AwaitChildren:
    """They share all that the run has left, so it spends nothing until they have ended."""


@dataclass(slots=True)
class Collect:
    """Answer a call with what its children returned."""

    call: CallState


@dataclass(slots=True)
class Tell:
    """An answer that needs no tool: a denial, or a page of a stored result."""

    finished: ToolFinished


@dataclass(slots=True)
class Undo:
    write: Write


@dataclass(slots=True)
class Pause:
    """A stepped run waits to be advanced. It never does while it undoes its effects."""

    before: Literal["model_step", "tool_step"]


@dataclass(slots=True)
class Wait:
    until: datetime


@dataclass(slots=True)
class Fail:
    error: ErrorInfo


type Command = (
    SetUp
    | AskModel
    | CheckAnswer
    | RunCalls
    | Recover
    | Extract
    | AskOpinions
    | AwaitChildren
    | Collect
    | Tell
    | Undo
    | Pause
    | Wait
    | Fail
)

RUNS_AGENT_CODE = SetUp, CheckAnswer, RunCalls, Recover, Extract


def decide(state: RunState, now: datetime) -> Command:
    """The next command for a claimed run that has no call in flight."""
    if state.deadline is not None and now >= state.deadline:
        return Fail(DEADLINE_PASSED)
    if state.crashes_isolated >= MAX_CRASHES_ISOLATED:
        return Fail(_kept_crashing(state))
    if state.children and state.live_children():
        return AwaitChildren()
    if state.undoing is not None:
        return _next_undo(state, now) or Fail(state.undoing)
    if state.needs_setup:
        return SetUp()
    if state.fatal is not None:
        return Fail(state.fatal)
    if state.retry_at is not None and now < state.retry_at:
        return Wait(state.retry_at)
    if state.accepted.models and not state.children:
        return AskOpinions()
    if state.calls:
        command = _next_calls(state, now)
        return _held_back(command) if state.must_pause else command
    if state.answer is not None:
        return CheckAnswer(state.answer)
    cap = state.started.limits.max_steps
    if state.steps - state.steps_before_setup >= cap:
        message = f"The model had not answered after {cap} calls, the agent's max_steps."
        return Fail(ErrorInfo(ErrorCode.STEP_LIMIT, message))
    return Pause("model_step") if state.must_pause else AskModel()


def _held_back(command: Command) -> Command:
    if isinstance(command, RunCalls):
        return Pause("tool_step")
    return Pause("model_step") if isinstance(command, Extract) else command


def is_suspect(state: RunState) -> bool:
    return state.crashes >= SUSPECT_AFTER_CRASHES


def is_accused(state: RunState) -> bool:
    return state.crashes_alone > 0 or state.crashes_outside_model >= ACCUSED_AFTER_CRASHES


def _kept_crashing(state: RunState) -> ErrorInfo:
    tools = [call.call.name for call in state.calls if call.intent and call.phase != "done"]
    place = f" in {', '.join(tools)}" if tools else ""
    return ErrorInfo(
        ErrorCode.RUNNER_CRASHED, f"The runner died {state.crashes} times in a row{place}."
    )


def _next_undo(state: RunState, now: datetime) -> Command | None:
    if (call := unsettled(state)) is None:
        write = next_undo(state)
        return None if write is None else Undo(write)
    if call.phase == "unknown":
        return Recover(call)
    return Wait(call.retry_at) if call.retry_at and now < call.retry_at else RunCalls([call])


def _next_calls(state: RunState, now: datetime) -> Command:
    """Calls keep the model's order: neighbouring reads go together, and a write goes alone."""
    setup = state.started
    effects = {tool.name: tool.effect for tool in setup.tools}
    group: list[CallState] = []
    for call in state.calls:
        if call.phase == "done":
            continue
        if call.phase == "unknown":
            return Recover(call)
        if call.phase == "quarantined":
            return Extract(call)
        if call.phase == "delegated":
            return Collect(call)
        if call.index >= (cap := setup.limits.max_calls_per_turn):
            return _deny(call, setup.phrases.too_many_calls.format(cap=cap))
        if call.call.name == PAGER and state.stored:
            return Tell(page(state, call))
        effect = effects.get(call.call.name)
        if effect is None:
            phrase = setup.phrases.no_such_tool if effects else setup.phrases.no_tools
            return _deny(call, phrase.format(tools=", ".join(effects)))
        if effect == "read" or not group:
            group.append(call)
        if effect != "read":
            break
    due = [call for call in group if call.retry_at is None or call.retry_at <= now]
    return RunCalls(due) if due else Wait(min(call.retry_at or now for call in group))


def _deny(call: CallState, why: str) -> Tell:
    return Tell(ToolFinished(call.index, call.call.name, "denied", why, trusted=True))
