"""What an A2A message says: a task's input, or a person's decision."""

import base64
from collections.abc import Sequence
from typing import Any

from a2a.types import a2a_pb2 as wire
from a2a.utils import errors

from tailrace.a2a.parts import is_exact, is_file, value_of
from tailrace_gateway.attaching import File, input_of, media_types_of
from tailrace_gateway.stories import Story
from tailrace_schemas.approvals import run_of
from tailrace_schemas.catalogue import AgentSpec


def input_in(message: wire.Message, agent: AgentSpec) -> object:
    files = [_file(part, agent) for part in message.parts if is_file(part)]
    said = _said([part for part in message.parts if not is_file(part)])
    return input_of(said, files, agent)


def _file(part: wire.Part, agent: AgentSpec) -> File:
    if part.HasField("url"):
        raise errors.ContentTypeNotSupportedError("Send a file's bytes: no URL is fetched.")
    if part.media_type not in (taken := media_types_of(agent)):
        which = f"only files of type {', '.join(taken)}" if taken else "no files"
        raise errors.ContentTypeNotSupportedError(f"The agent takes {which}.")
    return File(part.media_type, base64.b64encode(part.raw).decode(), part.filename)


def decision_in(message: wire.Message, story: Story) -> tuple[str, dict[str, Any]]:
    """Text can answer a question. It never approves a call, as a model may have written it."""
    said, pending = _said(message.parts), story.asked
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


def _said(parts: Sequence[wire.Part]) -> Any:
    if any(map(is_file, parts)):
        raise errors.ContentTypeNotSupportedError("A reply holds text or data, and no files.")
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
