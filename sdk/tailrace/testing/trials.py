"""One run in memory whose runner dies at a chosen moment, and the runners that take it over."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from tailrace.approvals import Approver
from tailrace.context import ToolContext
from tailrace.driver import Host, Hosted, claim, drive
from tailrace.driver.attempt import CLOCK_SKEW
from tailrace.driver.tree import Tree
from tailrace.engine.children import beginning
from tailrace.engine.endings import taking_up
from tailrace.engine.state import RunState
from tailrace.errors import ConfigError
from tailrace.inprocess import MemoryJournal, MemoryKeyValue
from tailrace.ports import Fenced
from tailrace.recorder import Recorder
from tailrace.signatures import UserFunction
from tailrace.substitution import StandIn, with_each_tool
from tailrace.tools import Tool
from tailrace_schemas import facts
from tailrace_schemas.events import Event
from tailrace_schemas.facts import Fact


@dataclass(frozen=True, slots=True)
class Execution:
    """A tool's own code ran to its end."""

    tool: Tool[..., Any]
    arguments: str


class Fuse:
    """Counts the moments at which a crash leaves different things behind, and blows at one.

    A crash is a fence: the driver then does nothing more, as a dead process would.
    """

    def __init__(self, blows_at: int | None) -> None:
        self.moments: list[str] = []
        self._blows_at = blows_at
        self._runner: Literal["none", "alive", "dead"] = "none"

    @contextmanager
    def runner(self) -> Iterator[None]:
        """Outside this it is the gateway that writes, which is not the agent's to survive."""
        self._runner = "alive"
        with suppress(Fenced):
            yield
        self._runner = "none"

    def reach(self, moment: str) -> None:
        if self._runner == "alive":
            self._runner = "dead" if len(self.moments) == self._blows_at else "alive"
            self.moments.append(moment)
        if self._runner == "dead":
            raise Fenced(f"The runner was crashed {moment}.")


class _Journal(MemoryJournal):
    def __init__(self, fuse: Fuse) -> None:
        super().__init__()
        self.fuse = fuse

    async def append(self, events: Sequence[Event[Fact]], after: int) -> int:
        what = _named(events[-1])
        self.fuse.reach(f"before storing {what}")
        position = await super().append(events, after)
        self.fuse.reach(f"after storing {what}")
        return position


class _Keys(MemoryKeyValue):
    def __init__(self, fuse: Fuse) -> None:
        super().__init__()
        self.fuse = fuse

    async def swap(self, key: str, value: bytes, revision: int) -> int | None:
        self.fuse.reach("before changing a business key")
        changed = await super().swap(key, value, revision)
        self.fuse.reach("after changing a business key")
        return changed


def _named(event: Event[Fact]) -> str:
    name = event.type.removeprefix("tailrace.").removesuffix(".v1")
    tool = getattr(event.data, "tool", None)
    return f"{name} of {tool}" if tool else name


class Trial:
    """It stands in for the gateway, and is a clock that skips every wait."""

    def __init__(
        self, host: Host, agents: Sequence[Hosted], approver: Approver | None, crash_at: int | None
    ) -> None:
        self.fuse = Fuse(crash_at)
        self.executions: list[Execution] = []
        self._id = uuid.uuid4().hex
        self._journal = _Journal(self.fuse)
        self._host = replace(host, keys=_Keys(self.fuse), can_park=True, can_ask=bool(approver))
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
        recorder = Recorder(self._journal, state, clock=self)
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
        with self.fuse.runner():
            await drive(self._host, hosted, recorder)
        entries = await self._journal.read(state.tenant, state.run)
        return Recorder.over(self._journal, entries, clock=self)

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
