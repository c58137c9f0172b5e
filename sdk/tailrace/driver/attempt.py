"""What making a tool call and recovering one have in common: its keys, and its outcome's record."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, Literal

import pydantic_core

from tailrace.context import ToolContext
from tailrace.driver.operations import Operation
from tailrace.driver.shift import Shift
from tailrace.engine.endings import at_worst
from tailrace.engine.state import CallState
from tailrace.media import ATTACH, Attachment
from tailrace.ports import CallFailed, ModelRequest
from tailrace.text import encodable
from tailrace.tools import Tool
from tailrace_schemas.conversation import Media, UserMessage
from tailrace_schemas.facts import Outcome, ToolFinished
from tailrace_schemas.money import to_nanos, to_usd
from tailrace_schemas.spending import Charge, Held

log = logging.getLogger("tailrace")

CLOCK_SKEW = timedelta(seconds=1)
"""How far a receiver's clock may lag: a deadline counts as past only this much later."""


@dataclass(slots=True)
class Attempt:
    shift: Shift
    call: CallState
    tool: Tool[..., Any]
    text: str = ""
    """The arguments as JSON, with their real values."""
    arguments: dict[str, Any] = field(default_factory=dict)
    idempotency_key: str = ""
    business_key: str | None = None
    operation: Operation | None = None
    held: Held | None = None
    media: tuple[Media, ...] = ()
    latency_ms: int = 0
    charge: Charge | None = None
    redacted: tuple[str, ...] = ()
    withheld: bool = False
    preface: str = ""
    abandoned_thread: asyncio.Future[Any] | None = None
    overrun: str | None = None
    """A reported cost that is above the hold."""

    @property
    def most_cost(self) -> int:
        dearest = self.shift.host.gates.dearest
        return dearest.get((self.shift.state.tenant, self.tool), self.tool.cost)

    def check_cost(self, reported: str | None) -> None:
        """A tool that has once passed its `cost` is no longer taken at its word."""
        if reported is None or self.held is None or to_nanos(reported) <= to_nanos(self.held.usd):
            return
        self.overrun, most = reported, max(to_nanos(reported), self.most_cost)
        self.shift.host.gates.dearest[self.shift.state.tenant, self.tool] = most
        log.error(
            "%s reported $%s, above its cost= of $%s, and may have passed a budget. Raise cost=.",
            *(self.tool.name, reported, to_usd(self.tool.cost)),
        )

    def cost(self, usd: str | None) -> None:
        """What a paid call is charged. None if that was never learnt."""
        if (held := self.held) is not None:
            usd = usd or self.overrun
            self.charge = Charge(held.id, usd, held.kind, held.item) if usd else at_worst(held)

    def report(
        self,
        outcome: Outcome,
        content: str,
        *,
        trusted: bool = True,
        retry_at: datetime | None = None,
        by: Literal["call", "reconcile", "person", "earlier_call"] = "call",
        detail: str = "",
    ) -> None:
        """`trusted` is for the kit's own words; a tool's get the tool's standing."""
        quarantined = self.tool.extract is not None and outcome == "ok" and not self.withheld
        self.shift.finished(
            ToolFinished(
                self.call.index,
                self.tool.name,
                outcome,
                content,
                trusted or self.withheld,
                self.latency_ms,
                retry_at,
                by,
                charge=self.charge,
                redacted=self.redacted,
                detail=detail,
                media=self.media,
                quarantined=quarantined,
                preface=self.preface,
            )
        )

    async def guarded(self, value: object, context: ToolContext[Any]) -> str:
        """What the model may see of something that the tool produced."""
        text = context.without_secrets(text_of(value, self._attach))
        verdict = await self.shift.check("tool_result", text, not isinstance(value, str), self.tool)
        self.redacted = verdict.findings
        if verdict.action in ("block", "ask"):
            return self._withhold(verdict.reason)
        return verdict.text if verdict.action == "redact" else text

    async def mention_edit(self) -> None:
        """Or the model would take the outcome for that of the arguments that it wrote."""
        if self.call.is_edited and not self.preface:
            verdict = await self.shift.check("input", self.call.call.arguments, True)
            shown = {"allow": self.call.call.arguments, "redact": verdict.text}
            self.preface = self.shift.phrases.edited.format(arguments=shown.get(verdict.action))

    async def succeeded(
        self,
        value: object,
        context: ToolContext[Any],
        by: Literal["call", "reconcile", "person"] = "call",
    ) -> None:
        undone = self.call.undoes
        if undone is not None and self.shift.state.effects[undone.key].key is not None:
            await Operation(self.shift, undone.key).mark_undone()
        await self.mention_edit()
        content = await self.guarded(value, context)
        if self.media and (problem := await self._problem_with_media()):
            self.media = ()
            if self.tool.effect == "read":
                self.report("failed", self.shift.phrases.unusable, by=by, detail=problem)
                return
            content += f"\n{self.shift.phrases.unusable}"  # It took effect, so it has not failed.
        if self.operation is not None:  # Placeholders mean nothing in another run.
            is_anothers = self.operation.is_anothers  # This run only found out what became of it.
            await self.operation.finish(self.shift.restored(content, False), self.tool.trusted)
            if is_anothers:
                self.report("ok", self._withhold(), by="earlier_call")
                return
        self.report("ok", content, trusted=self.tool.trusted, by=by)

    async def done_already(self) -> bool:
        """Report the stored result, if the operation's record says that it is done."""
        if self.operation is None or (record := self.operation.record).state != "done":
            return False
        if self.operation.is_anothers:
            content = self._withhold()
        else:
            content = await self.guarded(record.content, self.shift.context(0))
        state = self.shift.state
        if self.call.in_doubt and record.run in (state.run, state.accepted.origin):
            self.report("ok", content, trusted=record.trusted, by="reconcile")
        else:
            content = self.shift.phrases.done_earlier.format(result=content)
            self.report("ok", content, trusted=record.trusted, by="earlier_call")
        return True

    async def _problem_with_media(self) -> str | None:
        state = self.shift.state
        request = ModelRequest(state.tenant, "", [UserMessage("", self.media)])
        try:
            await asyncio.to_thread(self.shift.hosted.model(state.models[0]).prepare, request)
        except CallFailed as refusal:
            return refusal.message
        return None

    def _withhold(self, reason: str = "") -> str:
        self.media, self.withheld = (), True
        return self.shift.phrases.withheld.format(reason=reason).rstrip()

    def _attach(self, attachment: Attachment) -> str:
        """What stands for it in the text. One that a model of the run would refuse is left out."""
        shift = self.shift
        models = (shift.hosted.model(alias) for alias in shift.state.models)
        if not all(attachment.suits(model.capabilities) for model in models):
            return shift.phrases.unreadable.format(media_type=attachment.media_type)
        self.media += (Media(attachment.media_type, attachment.data, attachment.name),)
        return shift.phrases.attachment.format(number=len(self.media))


def text_of(value: object, attach: Callable[[Attachment], str]) -> str:
    if isinstance(value, str):
        return encodable(value)
    if isinstance(value, Attachment):
        return attach(value)
    try:
        return pydantic_core.to_json(
            value, fallback=str, inf_nan_mode="strings", context={ATTACH: attach}
        ).decode()
    except ValueError:
        # The call has happened, so a result that is not JSON must not make it look failed.
        return encodable(repr(value))
