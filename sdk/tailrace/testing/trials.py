"""One run in memory whose runner dies at a chosen moment, and the runners that take it over."""

import uuid
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any

from tailrace.approvals import Approver
from tailrace.context import ToolContext
from tailrace.driver import Host, Hosted, claim, drive
from tailrace.driver.attempt import CLOCK_SKEW
from tailrace.driver.tree import Tree
from tailrace.engine.children import beginning
from tailrace.engine.endings import taking_up
from tailrace.engine.state import RunState
from tailrace.errors import ConfigError
from tailrace.recorder import Recorder
from tailrace.signatures import UserFunction
from tailrace.substitution import StandIn, with_each_tool
from tailrace.testing.fuse import Fuse, FusedJournal, FusedKeys
from tailrace.tools import Tool
from tailrace_schemas import facts
from tailrace_schemas.facts import Fact


@dataclass(frozen=True, slots=True)
class Execution:
    """A tool's own code ran to its end."""

    tool: Tool[..., Any]
    arguments: str


class _Unhurried(Recorder):
    def commit_within(self, seconds: float) -> None:
        """No append by the clock, or the machine's speed would decide what a crash leaves."""


class Trial:
    """It stands in for the gateway, and is a clock that skips every wait."""

    def __init__(
        self, host: Host, agents: Sequence[Hosted], approver: Approver | None, fuse: Fuse
    ) -> None:
        self._fuse = fuse
        self.executions: list[Execution] = []
        self._id = uuid.uuid4().hex
        self._journal = FusedJournal(fuse)
        self._host = replace(host, keys=FusedKeys(fuse), can_park=True, can_ask=bool(approver))
        self._agents = {
            each.agent.name: replace(each, agent=with_each_tool(each.agent, self._watched))
            for each in agents
        }
        self._people = Tree(self._host, self._journal, self._find, approver)
        self._skipped = timedelta()

    def now(self) -> datetime:
        return datetime.now(UTC) + self._skipped

    async def run(self, state: RunState, first: Sequence[Fact]) -> RunState:
        """To its result, or until an unknown outcome parks it or a child."""
        recorder: Recorder = _Unhurried(self._journal, state, clock=self)
        for fact in first:
            recorder.record(fact)
        while (state := recorder.state).result is None:
            await recorder.commit()
            if state.asking is not None:
                await self._people.ask(recorder, state.asking)
            elif children := state.live_children():
                if (ended := await self._run_child(state, children[0])).result is None:
                    return ended
                recorder.record(facts.ChildFinished(ended.result))
            elif state.released is None or state.released.until is not None:
                recorder = await self._shift(recorder)
            else:
                break
        return state

    async def _run_child(self, parent: RunState, child: facts.Child) -> RunState:
        state, first = beginning(parent, child, pool="")
        if child.origin is not None:
            entries = await self._journal.read(state.tenant, child.origin)
            first += taking_up([e.data for entry in entries for e in entry.events], child, parent)
        return await self.run(state, first)

    async def _find(self, name: str) -> Hosted:
        if name not in self._agents:
            raise ConfigError(f"There is no agent named {name!r} here. Pass it in agents=[...].")
        return self._agents[name]

    async def _shift(self, recorder: Recorder) -> Recorder:
        state = recorder.state
        hosted = await self._find(state.agent)
        deadlines = [call.intent.deadline + CLOCK_SKEW for call in state.calls if call.intent]
        until = state.released.until if state.released else None
        for moment in filter(None, [*deadlines, until]):
            self._skipped += max(timedelta(), moment - self.now())
        claim(recorder, hosted, "crash test", wake=0, delivery=state.claims + 1)
        with self._fuse.runner():
            await drive(self._host, hosted, recorder)
        entries = await self._journal.read(state.tenant, state.run)
        return _Unhurried.over(self._journal, entries, clock=self)

    def _watched(self, tool: Tool[..., Any]) -> Tool[..., Any]:
        async def body(context: ToolContext[Any], arguments: Mapping[str, Any]) -> object:
            value = await tool.body.call(context, arguments)
            self.executions.append(Execution(tool, _shown(arguments)))
            return value

        watched = copy(tool)
        watched.body = StandIn(tool.body, body, is_async=True)
        watched.key = tool.key and self._own_key(tool.key)
        watched.undoer = tool.undoer and self._watched(tool.undoer)
        return watched

    def _own_key(self, key: UserFunction) -> UserFunction:
        """So that no receiver takes this trial's operation for an earlier trial's."""

        def own(context: ToolContext[Any], arguments: Mapping[str, Any]) -> object:
            named = key.call_now(context, arguments)
            return named if named in (None, "") else f"{self._id}:{named}"

        return StandIn(key, own, is_async=False)


def _shown(arguments: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items())
