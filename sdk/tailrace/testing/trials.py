"""One run in memory whose runner dies at a chosen moment, and the runners that take it over."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any

from tailrace.agent import Agent
from tailrace.context import ToolContext
from tailrace.driver import Host, Hosted, claim, drive
from tailrace.driver.attempt import CLOCK_SKEW
from tailrace.engine.children import beginning
from tailrace.engine.state import RunState
from tailrace.inprocess import MemoryJournal, MemoryKeyValue
from tailrace.ports import Fenced
from tailrace.recorder import Recorder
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
        self.is_dead = False
        self._blows_at = blows_at

    def reach(self, moment: str) -> None:
        if not self.is_dead:
            self.is_dead = len(self.moments) == self._blows_at
            self.moments.append(moment)
        if self.is_dead:
            raise Fenced(f"The runner was crashed {moment}.")


class _Journal(MemoryJournal):
    def __init__(self, fuse: Fuse) -> None:
        super().__init__()
        self.fuse = fuse

    async def append(self, events: Sequence[Event[Fact]], after: int) -> int:
        if after == 0 or isinstance(events[0].data, facts.ChildFinished):  # The gateway's own
            return await super().append(events, after)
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

    def __init__(self, host: Host, hosted: Hosted, crash_at: int | None) -> None:
        self.fuse = Fuse(crash_at)
        self.executions: list[Execution] = []
        self._journal = _Journal(self.fuse)
        self._host = replace(host, keys=_Keys(self.fuse), can_park=True)
        self._hosted = replace(hosted, agent=self._watched(hosted.agent))
        self._skipped = timedelta()

    def now(self) -> datetime:
        return datetime.now(UTC) + self._skipped

    async def run(self, state: RunState, first: Sequence[Fact]) -> RunState:
        """To its result, or until it waits for a person."""
        recorder = Recorder(self._journal, state, clock=self)
        for fact in first:
            recorder.record(fact)
        await recorder.commit()
        while (state := recorder.state).result is None:
            if children := state.live_children():
                ended = await self.run(*beginning(state, children[0], pool=""))
                if ended.result is None:
                    return ended
                recorder.record(facts.ChildFinished(ended.result))
                await recorder.commit()
            elif state.released is None or state.released.until is not None:
                recorder = await self._shift(recorder)
            else:
                break
        return state

    async def _shift(self, recorder: Recorder) -> Recorder:
        state = recorder.state
        deadlines = [call.intent.deadline + CLOCK_SKEW for call in state.calls if call.intent]
        for moment in filter(None, [*deadlines, state.released and state.released.until]):
            self._skipped += max(timedelta(), moment - self.now())
        claim(recorder, self._hosted, "crash test", wake=0, delivery=state.claims + 1)
        try:
            await drive(self._host, self._hosted, recorder)
        except Fenced:
            self.fuse.is_dead = False
        entries = await self._journal.read(state.tenant, state.run)
        return Recorder.over(self._journal, entries, clock=self)

    def _watched(self, agent: Agent[Any, Any]) -> Agent[Any, Any]:
        def watched(tool: Tool[..., Any]) -> Tool[..., Any]:
            async def body(context: ToolContext[Any], arguments: Mapping[str, Any]) -> object:
                value = await tool.body.call(context, arguments)
                self.executions.append(Execution(tool, _shown(arguments)))
                return value

            changed = copy(tool)
            changed.body = StandIn(tool.body, body, is_async=True)
            return changed

        return with_each_tool(agent, watched)


def _shown(arguments: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items())
