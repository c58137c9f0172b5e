"""A copy of an agent whose tools, and whose children's tools, change nothing."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import msgspec

from tailrace.agent import Agent
from tailrace.context import ToolContext
from tailrace.delegates import Delegate
from tailrace.errors import ConfigError, ToolFailed
from tailrace.evals.cases import Call, Case, as_json, brief
from tailrace.signatures import UserFunction
from tailrace.substitution import StandIn, with_each_tool
from tailrace.tools import Tool

MEMORY = "memory"
"""In `live`, it lets runs write to memory."""

_KEPT = "key", "authorizer"
"""They only decide. Any other function of a tool, such as its reconcile, could act."""


@dataclass(slots=True)
class Scene:
    """One trial's case, and which of its recorded results have been given."""

    case: Case
    used: set[int] = field(default_factory=set)


SCENE: ContextVar[Scene] = ContextVar("scene")


class Stage:
    def __init__(
        self,
        agent: Agent[Any, Any],
        others: Iterable[Agent[Any, Any]],
        returns: Mapping[str, Any],
        live: Collection[str],
    ) -> None:
        self.live = live
        self.returns = {
            name: UserFunction(value) if callable(value) else value
            for name, value in returns.items()
        }
        self.unanswered: Counter[str] = Counter()
        """Calls that returned null, because nothing said what they return."""
        self.tools: dict[str, None] = {}
        self.agents: dict[Agent[Any, Any], Agent[Any, Any]] = {}
        self._of_memory: set[Tool[..., Any]] = set()
        self.agent = self._staged(agent)
        self.others = [self._staged(each) for each in others]
        """Those that an AgentRef names."""
        for name in [*returns, *(name for name in live if name != MEMORY)]:
            if name not in self.tools:
                known = ", ".join(self.tools) or "none"
                raise ConfigError(f"{agent.name} has no tool {name!r}. Its tools are: {known}.")

    def _staged(self, agent: Agent[Any, Any]) -> Agent[Any, Any]:
        if agent not in self.agents:
            self._of_memory.update(agent.memory.tools if agent.memory else ())
            staged = self.agents[agent] = with_each_tool(agent, self._staged_tool)
            for spec in agent.tools.specs():
                staged.tools.get(spec.name)
        return self.agents[agent]

    def _staged_tool(self, tool: Tool[..., Any]) -> Tool[..., Any]:
        self.tools[tool.name] = None
        if isinstance(said := self.returns.get(tool.name), UserFunction):
            said.require_subset_of(tool.body, "stand-in")
        staged = copy(tool)
        # Memory's own tools reach only the port, which is shielded instead.
        may_act = tool.name in self.live or tool in self._of_memory
        if isinstance(staged, Delegate) and isinstance(staged.agent, Agent):
            staged.agent = self._staged(staged.agent)
        if not may_act:
            _disarm(staged)
        if tool.name not in self.live:
            is_harmless = may_act or (tool.effect == "read" and not tool.sends)
            staged.body = _Body(tool, self, is_harmless=is_harmless)
        return staged


def _disarm(copied: Tool[..., Any]) -> None:
    for attribute, value in list(vars(copied).items()):
        if isinstance(value, UserFunction) and attribute not in _KEPT:
            setattr(copied, attribute, StandIn(value, _do_nothing, is_async=True))
    if copied.undoer is not None:
        copied.undoer = copy(copied.undoer)
        _disarm(copied.undoer)


async def _do_nothing(*_: object) -> None:
    return None


class _Body(StandIn):
    def __init__(self, tool: Tool[..., Any], stage: Stage, *, is_harmless: bool) -> None:
        super().__init__(tool.body, _do_nothing, is_async=True)
        self._tool = tool
        self._stage = stage
        self._is_harmless = is_harmless

    async def call(
        self, context: ToolContext[Any], arguments: Mapping[str, Any], *hooks: Any, **named: Any
    ) -> Any:
        scene, name = SCENE.get(), self._tool.name
        if recorded := self._recorded(scene, arguments):
            if recorded.failed:
                is_text = isinstance(recorded.result, str)
                raise ToolFailed(recorded.result if is_text else brief(recorded.result, 10_000))
            return recorded.result
        for returns in (scene.case.returns, self._stage.returns):
            if name in returns:
                said = returns[name]
                return (
                    await said.call(context, arguments) if isinstance(said, UserFunction) else said
                )
        if self._is_harmless:
            return await self._tool.body.call(context, arguments, *hooks, **named)
        self._stage.unanswered[name] += 1
        return None

    def _recorded(self, scene: Scene, arguments: Mapping[str, Any]) -> Call | None:
        """Calls with the same arguments get their results in order, and then the last again."""
        calls = scene.case.recorded
        same = [at for at, call in enumerate(calls) if self._is_same(call, arguments)]
        if not same:
            return None
        chosen = next((at for at in same if at not in scene.used), same[-1])
        scene.used.add(chosen)
        return calls[chosen]

    def _is_same(self, call: Call, arguments: Mapping[str, Any]) -> bool:
        if call.tool != self._tool.name:
            return False
        try:
            text = msgspec.json.encode(as_json(call.arguments)).decode()
            return self._tool.parse_arguments(text) == arguments
        except ValueError:
            return False
