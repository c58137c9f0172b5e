"""A recorder that writes nothing: it holds each fact against the record, and folds the record's.

What came from outside is given. The rest the code must decide again, in the recorded order.
"""

import random
from collections.abc import Callable
from datetime import datetime

from msgspec import structs

from tailrace.engine.fold import fold, replay
from tailrace.inprocess import MemoryJournal
from tailrace.recorder import Recorder
from tailrace.replay.comparing import decided
from tailrace.replay.recording import Events
from tailrace.replay.sealing import Outside
from tailrace_schemas import facts, proxied
from tailrace_schemas.checks import Stage
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.events import Event
from tailrace_schemas.facts import Fact
from tailrace_schemas.routes import RouteDecided

_AMBIENT = (
    facts.GuardRuled
    | facts.MemoryRecalled
    | facts.MemoryForgotten
    | facts.EmbeddingCounted
    | RouteDecided
    | proxied.ProxyRequested
    | proxied.ProxyAnswered
    | facts.RunIsolated
)
"""These tell of guards, memory and the runner, and can come between any two facts."""

# How a conversation is shortened, and when a model is given up, hang on the model's window,
# prices and health.
_FROM_THE_MODEL = facts.ResultsStored | facts.HistoryCompacted | facts.ModelSwitched

_RELEASES_FROM_OUTSIDE = "handover", "timer", "stopped", "stalled", "incompatible"
_DECIDED_ERRORS = {
    ErrorCode.INVALID_INPUT,
    ErrorCode.INVALID_OUTPUT,
    ErrorCode.STEP_LIMIT,
    ErrorCode.DEPTH_LIMIT,
    ErrorCode.CHILD_FAILED,
    ErrorCode.OUTPUT_TRUNCATED,
    ErrorCode.MODEL_REFUSED,
    ErrorCode.OUTCOME_UNKNOWN,
    ErrorCode.RUNNER_CRASHED,
    ErrorCode.AGENT_ERROR,
}


class Diverged(BaseException):
    """Not an Exception, which the driver would take for a failure of the run."""

    def __init__(self, instead: Fact | str) -> None:
        self.instead = instead


class _NoPauses(random.Random):
    def uniform(self, a: float, b: float) -> float:
        return 0.0


class Tape(Recorder):
    """It is the run's clock too."""

    def __init__(
        self, events: Events, on_start: Callable[[facts.RunStarted, facts.RunStarted], None]
    ) -> None:
        state = replay(events[:1])
        # If the deadline passed, the record says so.
        state.accepted = structs.replace(state.accepted, deadline=None)
        super().__init__(MemoryJournal(), state, clock=self, rng=_NoPauses(0))
        self.matched = 0
        self.ruled: set[Stage] = set()
        """The stages at which a guard has stepped in during this turn."""
        self.events = events
        self._on_start = on_start
        self._claimant = ""

    @property
    def head(self) -> Event[Fact] | None:
        place = self.state.ordinal
        return self.events[place] if place < len(self.events) else None

    @property
    def upcoming(self) -> Fact | None:
        return None if self.head is None else self.head.data

    def now(self) -> datetime:
        return (self.head or self.events[-1]).time

    @property
    def is_due(self) -> bool:
        """The next fact is one for the code to decide."""
        head, state = self.head, self.state
        if head is None or state.claim is None or head.writer != self._claimant:
            return (
                False  # The gateway wrote it, for a person, a child or a timer; or it is a claim.
            )
        return not self._is_in_flight() and not self._is_given(head.data)

    def take(self) -> None:
        if (event := self.head) is None:
            return
        match event.data:
            case facts.RunClaimed():
                self._claimant = event.writer
            case facts.ModelRequested(aside=None):
                self.ruled.clear()
            case facts.GuardRuled(stage=stage, action=action) if action != "allow":
                self.ruled.add(stage)
        fold(self.state, event)
        self.state.context_window = None  # What was done to fit it is on the record.

    def record(self, fact: Fact) -> None:
        if isinstance(fact, _AMBIENT):
            return
        while isinstance(self.upcoming, _AMBIENT):
            self.take()
        if not self.is_due:
            raise Outside
        recorded = self.upcoming
        if isinstance(recorded, facts.RunStarted) and isinstance(fact, facts.RunStarted):
            self._on_start(recorded, fact)  # The run can go on under the recorded one.
        elif decided(fact) != decided(recorded):
            raise Diverged(fact)
        self.matched += 1
        self.take()

    async def commit(self) -> None:
        if self._is_in_flight():  # Every effect waits for its intent to be stored.
            raise Outside

    def commit_within(self, seconds: float) -> None:
        """Nothing is stored."""

    def _is_in_flight(self) -> bool:
        state = self.state
        return state.request is not None or any(call.phase == "running" for call in state.calls)

    def _is_given(self, fact: Fact) -> bool:
        match fact:
            case facts.RunReleased(reason=reason):
                return reason in _RELEASES_FROM_OUTSIDE
            case facts.RunResult() if self.state.accepted.learns_from and not self.state.setup:
                return True  # The routing policy skipped an extraction.
            case facts.RunResult(error=error) | facts.RunUndoing(error=error):
                return error is not None and error.code not in _DECIDED_ERRORS
            case facts.ModelRequested(aside=aside):
                return aside is not None and aside.purpose == "summary"
            case facts.MessageAdded(seq=seq):
                return seq > 0  # From its room.
            case facts.ToolFinished(outcome="denied"):
                return "tool_arguments" in self.ruled
        return isinstance(fact, _AMBIENT | _FROM_THE_MODEL | facts.RunClaimed | facts.MessageAdded)
