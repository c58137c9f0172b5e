"""One runner's stretch of work on one run, from its claim on: what every kind of step needs."""

import asyncio
import logging
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import count
from typing import Any

from tailrace.claim import Claim
from tailrace.context import ToolContext
from tailrace.delegates import Delegate
from tailrace.door import ruling, verdict_on
from tailrace.driver.host import Host, Hosted
from tailrace.driver.paid_memory import PaidMemory
from tailrace.engine.rooms import may_hand_to
from tailrace.engine.state import CallState
from tailrace.guards.placeholders import combined, restore
from tailrace.memory.of_run import RunMemory
from tailrace.recorder import Recorder
from tailrace.rooms import InRoom
from tailrace.tasks import backoff, until_available
from tailrace.text import encodable
from tailrace.tools import Tool
from tailrace_schemas.checks import PLACEHOLDER_STAGES, Check, Stage, Verdict
from tailrace_schemas.events import Event
from tailrace_schemas.facts import Fact, charge_in
from tailrace_schemas.phrases import Phrases

log = logging.getLogger("tailrace")

LINGER_SECONDS = 0.1
"""The longest that a finished step waits to share an append with the next one's intent."""


@dataclass(slots=True)
class Ending:
    """What a caller in the same process gets that the journal cannot hold."""

    output: Any = None
    """The answer as its type, which has been through its validators once."""
    cause: BaseException | None = None
    """The exception, from the agent's own code, that failed the run."""


class Shift:
    def __init__(self, host: Host, hosted: Hosted, recorder: Recorder, ending: Ending) -> None:
        self.ending = ending
        self.host = host
        self.hosted = hosted
        self.agent = hosted.agent
        self.recorder = recorder
        self.state = recorder.state
        self.now = recorder.clock.now
        self.memo: dict[str, Any] = {}
        self.memo_rewrites = self.memo_messages = 0
        self.summary_failed = False
        """The model gave no usable summary, so no more are paid for."""
        self.judged: dict[int, Verdict] = {}
        """Verdicts on the latest reply's calls, each good for its call's first try."""
        self.reserving = asyncio.Lock()
        """Reads that run together reserve one at a time."""
        self.memory: RunMemory | None = None
        if (declared := self.agent.memory) is not None:
            assert host.memory is not None
            self.memory = RunMemory(declared, host.memory, recorder, self.agent.phrases)
            if hosted.settings and (price := hosted.settings.memory.embeddings.price):
                self.memory = PaidMemory(self, price)
        self.claim = Claim(self.state.claims)
        self.hold_numbers = count(1)
        recorder.on_commit = self._committed

    def _committed(self, events: Sequence[Event[Fact]]) -> None:
        for event in events:
            if charge := charge_in(event.data):
                self.host.budget.settle(charge)
            if self.host.tracer is not None:
                try:
                    self.host.tracer.record(event)
                except Exception:
                    log.exception("The tracer failed on %s", event.id)

    def finished(self, fact: Fact) -> None:
        self.recorder.record(fact)
        self.recorder.commit_within(LINGER_SECONDS)

    @property
    def phrases(self) -> Phrases:
        return self.state.started.phrases

    @property
    def can_ask(self) -> bool:
        """Nobody is troubled for a second opinion, or for a run that is already ending."""
        return self.host.can_ask and self.state.accepted.model is None and not self.state.undoing

    @property
    def interrupted(self) -> bool:
        return self.host.interruption(self.state) is not None

    def tool_for(self, call: CallState) -> Tool[..., Any] | None:
        tool = self.agent.tools.get(call.call.name)
        return tool.undoer if tool and call.undoes else tool

    def arguments_of(self, call: CallState) -> dict[str, Any]:
        """The real, typed values of a call that has been made before. May raise Misfit."""
        tool, text = self.agent.tools.get(call.call.name), self.restored(call.call.arguments, True)
        assert tool is not None
        if call.undoes is None:
            return tool.parse_arguments(text)
        return tool.undo_arguments(text, self.restored(call.undoes.content, False))

    def context(self, seconds: float, idempotency_key: str = "") -> ToolContext[Any]:
        state, task = self.state, self.state.accepted
        deadline = self.now() + timedelta(seconds=seconds)
        undone = state.calls[-1].undoes if state.calls else None
        return ToolContext(
            self.hosted.deps,
            state.tenant,
            state.user or None,
            state.run,
            min(deadline, state.deadline or deadline),
            task.context,
            task.session,
            task.project,
            idempotency_key,
            undone_key=undone.key if undone else "",
            room=InRoom(task.room.id, may_hand_to(state), self.agent.phrases)
            if task.room
            else None,
            settings=self.hosted.settings,
            recorder=self.recorder,
            claim=self.claim,
            ask_standing=self.host.standing,
            run_memory=self.memory and self.memory.for_step("tool", idempotency_key),
        )

    def retry_time(self, failures: int, *, first: float, at_least: float = 0.0) -> datetime:
        pause = backoff(failures, first=first, cap=300, rng=self.recorder.rng)
        return self.now() + timedelta(seconds=max(pause, min(at_least, 86_400)))

    async def pause(self, rounds: int) -> None:
        await asyncio.sleep(backoff(rounds, first=0.02, cap=1.0, rng=self.recorder.rng))

    async def verdict(self, check: Check) -> Verdict:
        guardrail = self.host.guardrail
        return await until_available(lambda: verdict_on(guardrail, check), self.recorder.rng)

    async def check(
        self, stage: Stage, text: str, is_json: bool = False, tool: Tool[..., Any] | None = None
    ) -> Verdict:
        """The guardrail's verdict, which is put on the record unless it is a plain `allow`."""
        state = self.state
        about = (tool.name, tool.effect, tool.sends) if tool else ("", "write", False)
        if isinstance(tool, Delegate):  # Or an agent that may not write could have another do it.
            about = (tool.name, "write", False)
        while True:
            known = dict(state.placeholders) if stage in PLACEHOLDER_STAGES else {}
            verdict = await self.verdict(
                Check(state.tenant, state.agent, stage, text, is_json, *about, known)
            )
            # A read beside this one may have just given the same placeholder to another value.
            if not verdict.placeholders or combined(state.placeholders, verdict.placeholders):
                break
        if verdict.action != "allow" or verdict.dry_run:
            self.finished(ruling(stage, verdict))
        return verdict

    def restored(self, text: str, is_json: bool) -> str:
        placeholders = self.state.placeholders
        return restore(text, placeholders, is_json) if placeholders else text

    def masked(self, text: str) -> str:
        """For a complaint about real values, on its way back to the model."""
        known = sorted(self.state.placeholders.items(), key=lambda each: -len(each[1]))
        for placeholder, value in known:
            text = text.replace(value, placeholder)
        return text

    async def explain(self, error: BaseException, context: ToolContext[Any], where: str) -> str:
        """Log an exception from the agent's code, and describe it. Neither holds a secret."""
        text = context.without_secrets(encodable(f"{type(error).__name__}: {error}"))[:100_000]
        verdict = await self.verdict(Check(self.state.tenant, self.state.agent, "telemetry", text))
        text = {"allow": text, "redact": verdict.text}.get(verdict.action, type(error).__name__)
        frames = "".join(traceback.format_tb(error.__traceback__))
        log.warning("%s raised in %s\n%s%s", where, self.state.run, frames, text[:2000])
        return text[:2000]


def milliseconds(since: datetime, until: datetime) -> int:
    return int((until - since).total_seconds() * 1000)
