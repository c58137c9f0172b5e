"""A run's events, as AG-UI's. No I/O."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from ag_ui import core as ui

from tailrace.streaming import Text, TextReader
from tailrace_gateway.stories import Story, details_of, wording_of
from tailrace_schemas import facts
from tailrace_schemas.approvals import Approval
from tailrace_schemas.conversation import ToolCall
from tailrace_schemas.events import Event

WAITING = "tailrace.waiting"

_TEXT = {"type": "string"}
_APPROVING = {
    "type": "object",
    "properties": {
        "approved": {"type": "boolean"},
        "editedArgs": {"type": "object"},
        "reason": _TEXT,
    },
    "required": ["approved"],
    "additionalProperties": False,
}

type Said = Iterator[ui.BaseEvent]


class Narration:
    """One response. The front end already has the run's events up to the ordinal `after`."""

    def __init__(self, given: ui.RunAgentInput, after: int) -> None:
        self._given, self._after = given, after
        self._reader = TextReader()
        self._messages = list(given.messages)
        """What the front end now holds, less the open message."""
        self._message_id = ""
        self._open: list[str] = []
        self._calls: dict[int, str] = {}
        self._announced: set[str] = set()
        self.is_over = False

    def opening(self, story: Story) -> ui.BaseEvent:
        return ui.RunStartedEvent(
            thread_id=self._given.thread_id,
            run_id=self._given.run_id,
            metadata={"tailrace/run": story.run},
        )

    def of(self, story: Story, events: Iterable[Event[Any]], theirs: list[Approval]) -> Said:
        """`theirs` is what this user may decide now. For anything else the stream stays open."""
        for event in events:
            said = list(self._told(event))
            if event.ordinal > self._after:
                yield from said
            else:
                del self._messages[len(self._given.messages) :]
        if story.result is not None:
            self.is_over = True
            yield from self._close()
            yield self._ending(story.result)
        elif theirs:
            self.is_over = True
            interrupts = [self._interrupt(story, asked) for asked in theirs]
            yield self._finished(ui.RunFinishedInterruptOutcome(interrupts=interrupts))
        else:
            for asked in story.asked:
                if asked.id not in self._announced:
                    self._announced.add(asked.id)
                    yield ui.CustomEvent(name=WAITING, value=details_of(asked))

    def _told(self, event: Event[Any]) -> Said:
        for piece in self._reader.read(event):
            yield from self._more(piece.text) if isinstance(piece, Text) else self._retract()
        match event.data:
            case facts.ModelRequested(aside=None):
                yield from self._close()
                self._message_id = event.id
            case facts.ModelReplied(reply=reply, aside=False):
                calls = reply.calls if reply.stop == "tool_calls" else ()
                # A provider's own ids may repeat from turn to turn.
                self._calls = {place: f"{event.id}.{place}" for place in range(len(calls))}
                yield from self._close(calls)
            case facts.ToolFinished(
                call, content=content, retry_at=None, quarantined=False
            ) | facts.ValuesExtracted(call, content) if call in self._calls:
                own, call_id = event.id, self._calls[call]
                self._messages.append(ui.ToolMessage(id=own, tool_call_id=call_id, content=content))
                yield ui.ToolCallResultEvent(message_id=own, tool_call_id=call_id, content=content)

    def _more(self, text: str) -> Said:
        if not self._open:
            yield ui.TextMessageStartEvent(message_id=self._message_id, role="assistant")
        self._open.append(text)
        yield ui.TextMessageContentEvent(message_id=self._message_id, delta=text)

    def _close(self, calls: tuple[ToolCall, ...] = ()) -> Said:
        own, text, made = self._message_id, "".join(self._open), []
        self._open = []
        if text:
            yield ui.TextMessageEndEvent(message_id=own)
        for place, call in enumerate(calls):
            call_id, arguments = self._calls[place], call.arguments or "{}"
            function = ui.FunctionCall(name=call.name, arguments=arguments)
            made.append(ui.ToolCall(id=call_id, function=function))
            yield ui.ToolCallStartEvent(
                tool_call_id=call_id, tool_call_name=call.name, parent_message_id=own
            )
            yield ui.ToolCallArgsEvent(tool_call_id=call_id, delta=arguments)
            yield ui.ToolCallEndEvent(tool_call_id=call_id)
        if text or made:
            message = ui.AssistantMessage(id=own, content=text or None, tool_calls=made or None)
            self._messages.append(message)

    def _retract(self) -> Said:
        """AG-UI has no event that takes a message back, so all the others are restated."""
        yield from self._close()
        self._messages = [each for each in self._messages if each.id != self._message_id]
        self._message_id += "r"
        yield ui.MessagesSnapshotEvent(messages=list(self._messages))

    def _interrupt(self, story: Story, asked: Approval) -> ui.Interrupt:
        is_question, options = asked.kind == "question", asked.arguments.get("options")
        answer = _TEXT | {"enum": options} if options else _TEXT
        answering = {"type": "object", "properties": {"answer": answer}, "required": ["answer"]}
        return ui.Interrupt(
            id=f"{asked.id}.{story.last.ordinal}",  # Any gateway can go on from there.
            reason="input_required" if is_question else "tool_call",
            message=wording_of(asked),
            tool_call_id=self._calls.get(asked.call) if asked.run_id == story.run else None,
            response_schema=answering if is_question else _APPROVING,
            expires_at=asked.expires_at.isoformat(),
            metadata={"tailrace/approval": details_of(asked)},
        )

    def _ending(self, result: facts.RunResult) -> ui.BaseEvent:
        about = {"cost_usd": result.cost_usd, "effects": msgspec.to_builtins(result.effects)}
        metadata = {"tailrace/result": about}
        if result.status == "cancelled":
            return self._finished(ui.RunFinishedCancelledOutcome(), metadata=metadata)
        if (error := result.error) is not None:
            return ui.RunErrorEvent(message=error.message, code=error.code.value, metadata=metadata)
        success = ui.RunFinishedSuccessOutcome()
        return self._finished(success, result=result.output, metadata=metadata)

    def _finished(self, outcome: ui.RunFinishedOutcome, **more: Any) -> ui.BaseEvent:
        return ui.RunFinishedEvent(
            thread_id=self._given.thread_id, run_id=self._given.run_id, outcome=outcome, **more
        )
