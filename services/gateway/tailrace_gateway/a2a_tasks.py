"""How a run looks as an A2A task."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from a2a.types import a2a_pb2 as wire
from google.protobuf.json_format import MessageToDict

from tailrace.a2a.parts import RESULT, part_of
from tailrace.streaming import Text, TextReader
from tailrace_gateway.stories import Story, details_of, wording_of
from tailrace_gateway.watching import view_of
from tailrace_schemas.api import RunPending
from tailrace_schemas.events import Event
from tailrace_schemas.facts import RunResult

type Update = wire.TaskStatusUpdateEvent | wire.TaskArtifactUpdateEvent

_OUTPUT = "output"
_STATES = {
    "queued": wire.TASK_STATE_SUBMITTED,
    "completed": wire.TASK_STATE_COMPLETED,
    "failed": wire.TASK_STATE_FAILED,
    "cancelled": wire.TASK_STATE_CANCELED,
}


def task_of(story: Story) -> wire.Task:
    accepted = story.first.data
    task = wire.Task(id=story.run, context_id=context_of(story), status=_status_of(story))
    task.history.append(
        _message(story, accepted.task_id, wire.ROLE_USER, [part_of(accepted.input)])
    )
    if (result := story.result) is not None:
        task.metadata.update(_summary_of(result))
        if result.error is None:
            task.artifacts.append(_artifact(result.output))
    return task


def notification_of(story: Story) -> bytes:
    task = task_of(story)
    del task.history[:]
    return msgspec.json.encode(MessageToDict(wire.StreamResponse(task=task)))


def context_of(story: Story) -> str:
    return story.first.data.session or story.run


def has_halted(story: Story) -> bool:
    return story.result is not None or bool(story.asked)


class Updates:
    """What a stream says after its first event, which was `told`."""

    def __init__(self, story: Story, told: wire.Task) -> None:
        self._story, self._status = story, _gist(told.status)
        self._ids: dict[str, Any] = {"task_id": told.id, "context_id": told.context_id}
        self._reader = TextReader()
        self._step: int | None = None
        """Whose text the artifact holds."""

    def skip(self, events: Iterable[Event[Any]]) -> None:
        for event in events:
            self._reader.read(event)

    def after(self, events: Iterable[Event[Any]]) -> Iterator[Update]:
        result, status = self._story.result, _status_of(self._story)
        if result is None:
            for piece in (piece for event in events for piece in self._reader.read(event)):
                if isinstance(piece, Text):
                    yield self._output(piece.text, append=piece.step == self._step)
                    self._step = piece.step
                elif self._step is not None:
                    yield self._output("")
                    self._step = None
        elif result.error is None or self._step is not None:
            yield self._output("" if result.error else result.output, last_chunk=True)
        if _gist(status) != self._status:
            self._status = _gist(status)
            update = wire.TaskStatusUpdateEvent(**self._ids, status=status)
            if result is not None:
                update.metadata.update(_summary_of(result))
            yield update

    def _output(self, value: object, **how: Any) -> Update:
        return wire.TaskArtifactUpdateEvent(**self._ids, artifact=_artifact(value), **how)


def _status_of(story: Story) -> wire.TaskStatus:
    view, parts = view_of(story.last), list[wire.Part]()
    state, message_id = _STATES.get(view.status, wire.TASK_STATE_WORKING), story.last.id
    if story.asked:
        state, message_id = wire.TASK_STATE_INPUT_REQUIRED, story.asked[0].id
        for asked in story.asked:
            parts += part_of(wording_of(asked)), part_of({"approval": details_of(asked)})
    elif isinstance(view, RunPending):
        if story.last.claim:  # It has begun, whatever it waits for now.
            state = wire.TASK_STATE_WORKING
        parts += [part_of(view.reason)] if view.reason else []
    elif view.error is not None:
        parts.append(part_of(view.error.message))
    message = _message(story, message_id, wire.ROLE_AGENT, parts) if parts else None
    return wire.TaskStatus(state=state, message=message, timestamp=story.last.time)


def _gist(status: wire.TaskStatus) -> object:
    is_asking = status.state == wire.TASK_STATE_INPUT_REQUIRED
    message = status.message
    return status.state, message.message_id if is_asking else [p.text for p in message.parts]


def _message(story: Story, id: str, role: wire.Role, parts: list[wire.Part]) -> wire.Message:
    return wire.Message(
        message_id=id, task_id=story.run, context_id=context_of(story), role=role, parts=parts
    )


def _artifact(value: object) -> wire.Artifact:
    return wire.Artifact(artifact_id=_OUTPUT, name=_OUTPUT, parts=[part_of(value)])


def _summary_of(result: RunResult) -> dict[str, Any]:
    summary = {"error": result.error, "effects": result.effects, "cost_usd": result.cost_usd}
    return {RESULT: msgspec.json.decode(msgspec.json.encode(summary))}
