"""One writer's view of a run: facts are folded at once, and appended when something needs them."""

import asyncio
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from tailrace.engine import undoing
from tailrace.engine.endings import loose_ends, result_of
from tailrace.engine.fold import fold, replay, stamp
from tailrace.engine.state import RunState
from tailrace.ports import Clock, Entry, Fenced, Journal
from tailrace.tasks import until_available
from tailrace_schemas.errors import ErrorInfo
from tailrace_schemas.events import Event
from tailrace_schemas.facts import Fact, RunReleased, RunResult, RunUndoing

# Not the module's own generator: users seed that one, and a fork copies it.
_ENTROPY = random.SystemRandom()


class SystemClock:
    def now(self) -> datetime:
        return datetime.now(UTC)


SYSTEM_CLOCK = SystemClock()


class Recorder:
    def __init__(
        self,
        journal: Journal,
        state: RunState,
        position: int = 0,
        *,
        clock: Clock = SYSTEM_CLOCK,
        rng: random.Random = _ENTROPY,
    ) -> None:
        self.state = state
        self.position = position
        self.clock = clock
        self.rng = rng
        self.writer = f"{rng.getrandbits(48):012x}"
        self.on_commit: Callable[[Sequence[Event[Fact]]], None] | None = None
        self._journal = journal
        self._pending: list[Event[Fact]] = []
        self._sending: list[Event[Fact]] = []
        self._one_at_a_time = asyncio.Lock()
        self._timer: asyncio.Handle | None = None
        self._flushing: asyncio.Task[None] | None = None

    @classmethod
    def over(cls, journal: Journal, entries: Sequence[Entry], **options: Any) -> "Recorder":
        state = replay(event for entry in entries for event in entry.events)
        return cls(journal, state, entries[-1].position, **options)

    def record(self, fact: Fact) -> None:
        event = stamp(self.state, fact, self.writer, self.clock.now())
        fold(self.state, event)
        self._pending.append(event)

    def close_loose_ends(self) -> None:
        for fact in loose_ends(self.state, self.clock.now()):
            self.record(fact)

    def end(
        self, *, output: Any = None, error: ErrorInfo | None = None, extraction: str | None = None
    ) -> None:
        self.close_loose_ends()
        self.record(result_of(self.state, output, error, extraction))

    def fail(self, error: ErrorInfo, given_up: int | None = None) -> None:
        """End the run, or first have it undo its effects. `given_up` is a call to leave unknown.

        A run that fails while it is undoing gives up the call in hand, and keeps its first error.
        """
        self.close_loose_ends()
        state = self.state
        if state.undoing is not None and given_up is None and (call := undoing.unsettled(state)):
            given_up = call.index
        may_undo = state.undoing is None or given_up is not None
        if may_undo and undoing.has_work(state):
            self.record(RunUndoing(state.undoing or error, given_up))
            if undoing.has_work(state):
                return
        self.end(error=state.undoing or error)

    async def is_ended_elsewhere(self) -> bool:
        """Whether another writer, such as a cancel, has since ended the run or begun to."""
        entries = await self._journal.read(self.state.tenant, self.state.run, self.position)
        return any(
            isinstance(fact, RunResult | RunUndoing)
            or (isinstance(fact, RunReleased) and fact.ending is not None)
            for fact in (event.data for entry in entries for event in entry.events)
        )

    async def commit(self) -> None:
        """Return once all that is recorded is durable, however long that takes; or raise Fenced."""
        self.stop_flushing()
        async with self._one_at_a_time:
            if self._sending:
                await self._send()  # An append that was cut short is repeated exactly.
            if self._pending:
                self._sending, self._pending = self._pending, []
                await self._send()

    async def _send(self) -> None:
        events = self._sending
        self.position = await until_available(
            lambda: self._journal.append(events, self.position), self.rng
        )
        self._sending = []
        if self.on_commit is not None:
            self.on_commit(events)

    def commit_within(self, seconds: float) -> None:
        """Let what is recorded ride with the next append, unless that is slow to come."""
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(seconds, self.commit_meanwhile)

    def commit_meanwhile(self) -> None:
        self.stop_flushing()
        if self._pending:
            self._flushing = asyncio.create_task(self._flush(after=self._flushing))

    async def _flush(self, after: asyncio.Task[None] | None) -> None:
        if after is not None:
            await after
        with suppress(Fenced):  # The next commit meets the same fence, and its caller can act.
            await self.commit()

    def stop_flushing(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def abandon(self) -> None:
        self.stop_flushing()
        if self._flushing is not None:
            self._flushing.cancel()
