"""What an A2A message says: a task's input, or a person's decision."""

from typing import Any

from a2a.types import a2a_pb2 as wire
from a2a.utils import errors

from tailrace.a2a.parts import is_exact, is_file, value_of
from tailrace_gateway.restating import input_from
from tailrace_gateway.stories import Story
from tailrace_schemas.approvals import run_of
from tailrace_schemas.catalogue import AgentSpec


def input_in(message: wire.Message, agent: AgentSpec) -> object:
    said = _said(message)
    return input_from(said, agent) if isinstance(said, str) else said


def decision_in(message: wire.Message, story: Story) -> tuple[str, dict[str, Any]]:
    """Text can answer a question. It never approves a call, as a model may have written it."""
    said, pending = _said(message), story.asked
    if not pending:
        raise errors.UnsupportedOperationError(
            "The task is not waiting for input. To add to the conversation, "
            "send a message with its contextId and no taskId."
        )
    if isinstance(said, str) and pending[0].kind == "question":
        return pending[0].id, {"decision": "answer", "answer": said}
    match said:
        case {"approval": str(id), **decision} if run_of(id) in [each.run_id for each in pending]:
            return id, {str(field): value for field, value in decision.items()}
    raise errors.InvalidParamsError(
        f'Reply with one data part: {{"approval": "{pending[0].id}", "decision": "approve"}}, '
        'or "deny".'
    )


def _said(message: wire.Message) -> Any:
    parts = message.parts
    if any(map(is_file, parts)):
        raise errors.ContentTypeNotSupportedError("A message holds text or data, and no files.")
    if all(part.HasField("text") for part in parts):
        return "\n".join(part.text for part in parts)
    if len(parts) > 1 or not parts[0].HasField("data"):
        raise errors.InvalidParamsError("A message is text parts, or else one data part.")
    if not is_exact(value := value_of(parts[0])):
        raise errors.InvalidParamsError(
            "A data part cannot hold a number of 2^53 or more exactly, nor over 24 levels. "
            "Send the JSON as a text part."
        )
    return value
