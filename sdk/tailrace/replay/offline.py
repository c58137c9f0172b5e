"""The ports of a replay. Each lets the code go on as far as the record shows, or stops it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import TYPE_CHECKING, Any, cast

from tailrace.budget import GRANTED
from tailrace.driver import Host
from tailrace.driver.permission import REVOKED
from tailrace.engine import decide as engine
from tailrace.engine.state import CallState, RunState
from tailrace.ports import Capabilities, Completion, ModelRequest, Versioned
from tailrace.replay.sealing import Outside, outside
from tailrace.replay.tape import Diverged, Tape
from tailrace.tools import Tool
from tailrace_schemas import facts
from tailrace_schemas.approvals import Approval
from tailrace_schemas.checks import Check, Verdict
from tailrace_schemas.remembering_calls import Remember
from tailrace_schemas.scopes import ANY
from tailrace_schemas.spending import Charge, Grant, Hold

if TYPE_CHECKING:
    from tailrace.memory.memory_ports import Memories

_NO_LIMIT = 1 << 30


def ran_in_process(state: RunState) -> bool:
    return (state.accepted.task_source, state.accepted.pool) == ("library", "")


@dataclass(frozen=True, slots=True)
class OfflineModel:
    """A model that can do anything, at no cost, and is never asked. It is its own call."""

    max_output_tokens: int = _NO_LIMIT
    name = provider = "record"
    timeout = 1.0
    bound = likely_cost = input_tokens = 0
    body = b""

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(vision=True, documents=True, max_output_tokens=self.max_output_tokens)

    def prepare(self, request: ModelRequest) -> "OfflineModel":
        return self

    async def send(self, on_text: Callable[[str], None] | None = None) -> Completion:
        raise Outside

    async def aclose(self) -> None:
        """It holds nothing."""


class _NoMemory:
    async def remember(self, asked: Remember) -> None:
        if asked.write.provenance.source != "run":  # Nothing reads the answer about an episode.
            raise Outside

    def __getattr__(self, name: str) -> object:
        return outside


class Offline:
    """The guardrail, the ledger, the business keys and the caller's rights, for one run."""

    def __init__(self, tape: Tape, tool_named: Callable[[str], Tool[..., Any] | None]) -> None:
        self._tape = tape
        self._tool_named = tool_named
        self._decided_at = 0

    def host(self) -> Host:
        is_deployed = not ran_in_process(self._tape.state)
        return Host(
            guardrail=self,
            budget=self,
            keys=self,
            authority=self,
            memory=cast("Memories", _NoMemory()),
            can_park=is_deployed,
            can_ask=is_deployed or any(isinstance(e.data, Approval) for e in self._tape.events),
            decide=self.decide,
        )

    def decide(self, state: RunState, now: datetime) -> engine.Command:
        if not self._tape.is_due:
            raise Outside
        if self._decided_at == state.ordinal:
            raise Diverged("does nothing")  # It would otherwise be asked for ever.
        self._decided_at = state.ordinal
        match command := engine.decide(state, now):
            case engine.Wait():
                raise Diverged("waits")
            case engine.Recover(call) if self._must_be_looked_up(call):
                raise Outside
            case engine.RunCalls(calls):
                # Reads that ran together are replayed one by one, in the order that they ended.
                first = getattr(self._tape.upcoming, "call", None)
                return replace(command, calls=[c for c in calls if c.index == first] or calls)
        return command

    def _must_be_looked_up(self, call: CallState) -> bool:
        tool = self._tool_named(call.call.name)
        tool = tool.undoer if tool and call.undoes else tool
        can_reconcile = tool is not None and tool.reconciler is not None and not call.resolution
        return can_reconcile or (call.intent is not None and call.intent.business_key is not None)

    def model(self, alias: str) -> OfflineModel:
        """The kit's own requests are capped by the model, so this one has the recorded cap."""
        match self._tape.upcoming:
            case facts.ModelRequested(aside=facts.Aside(max_output_tokens=cap)):
                return OfflineModel(cap)
            case facts.RunStarted(max_output_tokens=int(cap)) if self._is_extraction:
                return OfflineModel(cap)
        return OfflineModel()

    @property
    def _is_extraction(self) -> bool:
        return self._tape.state.accepted.learns_from is not None

    async def check(self, check: Check) -> Verdict:
        # A ruling never quotes its text, so what was made of that is known only from the record.
        if check.stage in self._tape.ruled and check.stage != "input":
            raise Outside
        return Verdict("allow")

    async def reserve(self, hold: Hold) -> Grant:
        if isinstance(
            self._tape.upcoming, facts.RunResult | facts.RunUndoing | facts.ValuesExtracted
        ):
            raise Outside  # The model could not take the request.
        return GRANTED

    def settle(self, charge: Charge) -> None:
        """Nothing is charged."""

    async def get(self, key: str) -> Versioned | None:
        return None  # Whether another run had done it comes after the intent, from the record.

    async def swap(self, key: str, value: bytes, revision: int) -> int | None:
        raise Outside

    async def rights(self, tenant: str, principal: str) -> tuple[str, ...] | None:
        upcoming = self._tape.upcoming
        was_revoked = isinstance(upcoming, facts.ToolFinished) and upcoming.detail == REVOKED
        return None if was_revoked else (ANY,)
