"""Today's agent with all that could act taken out. What only decides is kept, and sealed."""

from collections.abc import Callable, Mapping
from copy import copy
from typing import Any

from tailrace.agent import Agent
from tailrace.context import ToolContext
from tailrace.replay.comparing import UNKNOWN_TEXT
from tailrace.replay.sealing import Outside, outside, sealed_context
from tailrace.replay.tape import Diverged, Tape
from tailrace.signatures import UserFunction
from tailrace.substitution import StandIn, with_each_tool
from tailrace.tools import Tool
from tailrace_schemas import facts

_REFUSED = "denied", "invalid"


def understudy(agent: Agent[Any, Any], tape: Tape, *, hooks: bool) -> Agent[Any, Any]:
    """Without `hooks`, the record also answers for authorize rules and instructions functions."""

    def hook(function: UserFunction, recorded: Callable[[], object]) -> StandIn:
        async def answer(context: ToolContext[Any], arguments: Mapping[str, Any]) -> object:
            try:
                return (
                    await function.call(sealed_context(context), arguments) if hooks else outside()
                )
            except Outside:
                return recorded()

        return StandIn(function, answer, is_async=True)

    def some_text() -> str:
        return UNKNOWN_TEXT if isinstance(tape.upcoming, facts.RunStarted) else outside()

    def permission() -> bool:
        return _was_let_run(tape.upcoming) or outside()

    def disarmed(tool: Tool[..., Any]) -> Tool[..., Any]:
        def body(*_: object) -> None:
            if tape.is_due and not _was_let_run(tape.upcoming):
                raise Diverged(f"runs {tool.name}")
            raise Outside

        harmless = copy(tool)
        # Every function, so that one which tools gain later is safe without a word here.
        for name, part in vars(tool).items():
            if isinstance(part, UserFunction):
                setattr(harmless, name, StandIn(part, outside, is_async=True))
            elif isinstance(part, Tool):
                setattr(harmless, name, disarmed(part))
        harmless.body = StandIn(tool.body, body, is_async=True)
        harmless.key = tool.key and _sealed_key(tool.key)
        harmless.authorizer = tool.authorizer and hook(tool.authorizer, permission)
        return harmless

    stand_in = with_each_tool(agent, disarmed)
    stand_in.instructions = tuple(
        hook(part, some_text) if isinstance(part, UserFunction) else part
        for part in agent.instructions
    )
    if agent.memory is not None:  # What it was told as it started is on the record.
        stand_in.memory = copy(agent.memory)
        stand_in.memory.tokens = 0
    return stand_in


def _sealed_key(key: UserFunction) -> StandIn:
    def name_it(context: ToolContext[Any], arguments: Mapping[str, Any]) -> object:
        return key.call_now(sealed_context(context), arguments)

    return StandIn(key, name_it, is_async=False)


def _was_let_run(upcoming: facts.Fact | None) -> bool:
    if isinstance(upcoming, facts.ToolFinished):
        return upcoming.outcome not in _REFUSED
    return isinstance(upcoming, facts.ToolStarted | facts.ChildrenRequested)
