"""Copies of an agent and its tools in which some functions are replaced, for replays and tests."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any

from tailrace.agent import Agent
from tailrace.context import ToolContext
from tailrace.delegates import Delegate
from tailrace.ports import ToolRegistry
from tailrace.signatures import UserFunction
from tailrace.tools import Tool
from tailrace_schemas.conversation import ToolSpec

type Behaviour = Callable[[ToolContext[Any], Mapping[str, Any]], Any]


class StandIn(UserFunction):
    """Has a function's name and signature, and does something else."""

    def __init__(self, original: UserFunction, behaviour: Behaviour, *, is_async: bool) -> None:
        vars(self).update(vars(original))
        self.is_async = is_async
        self._behaviour = behaviour

    def call_now(self, context: ToolContext[Any], arguments: Mapping[str, Any]) -> Any:
        return self._behaviour(context, arguments)


class _Substituted:
    def __init__(
        self, original: ToolRegistry, change: Callable[[Tool[..., Any]], Tool[..., Any]]
    ) -> None:
        self._original = original
        self._change = change
        self._changed: dict[str, Tool[..., Any]] = {}

    def specs(self) -> Sequence[ToolSpec]:
        return self._original.specs()

    def get(self, name: str) -> Tool[..., Any] | None:
        if name not in self._changed and (tool := self._original.get(name)) is not None:
            self._changed[name] = self._change(tool)
        return self._changed.get(name)


def with_each_tool[Input, Output](
    agent: Agent[Input, Output], change: Callable[[Tool[..., Any]], Tool[..., Any]]
) -> Agent[Input, Output]:
    """And so for the agents that it delegates to. Each one's model sees the same agent."""
    copies: dict[Agent[Any, Any], Agent[Any, Any]] = {}

    def copy_of(original: Agent[Any, Any]) -> Agent[Any, Any]:
        if original not in copies:
            copies[original] = copy(original)
            copies[original].tools = _Substituted(original.tools, changed)
        return copies[original]

    def changed(tool: Tool[..., Any]) -> Tool[..., Any]:
        tool = change(tool)
        if isinstance(tool, Delegate) and isinstance(child := tool.agent, Agent):
            tool = copy(tool)
            tool.agent = copy_of(child)
        return tool

    return copy_of(agent)
