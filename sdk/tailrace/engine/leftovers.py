"""What in a run's conversation would mislead or break the later turns of its session."""

import re
from string import Formatter

from msgspec import structs

from tailrace.engine.fitting import length
from tailrace.engine.state import RunState
from tailrace_schemas.conversation import Message, Reply, ToolResult
from tailrace_schemas.errors import ErrorCode

_FOR_CONTENT = ErrorCode.MODEL_REJECTED, ErrorCode.MODEL_REFUSED
_FOR_SIZE = ErrorCode.CONTEXT_OVERFLOW, ErrorCode.BUDGET_EXCEEDED
_HARMLESS_CHARS = 2000


def without_rejected(state: RunState, messages: list[Message]) -> list[Message]:
    """If the run's last request was turned down, the cause may be anything since the last reply."""
    error = state.result.error if state.result else None
    if error is None or error.code not in (*_FOR_CONTENT, *_FOR_SIZE):
        return messages
    read = max((n for n, each in enumerate(messages, 1) if isinstance(each, Reply)), default=0)
    kept = messages[:read]
    for message in messages[read:]:
        if error.code in _FOR_SIZE and length(message) <= _HARMLESS_CHARS:
            kept.append(message)
        elif isinstance(message, ToolResult):
            kept.append(structs.replace(message, content=state.started.phrases.left_out, media=()))
        elif isinstance(message, Reply) or message.recap:
            kept.append(message)
    return kept


def without_handles(state: RunState, messages: list[Message]) -> list[Message]:
    """Stored results end with their run, so a cut one must no longer offer the rest."""
    if not state.stored:
        return messages
    phrases = state.started.phrases
    parts = Formatter().parse(phrases.stored_result)
    pattern = "".join(re.escape(text) + (r"\w{1,20}" if name else "") for text, name, _, _ in parts)
    notice = re.compile(rf"(?s:(?=.)){pattern}\Z")
    return [
        structs.replace(each, content=notice.sub(lambda _: phrases.left_cut, each.content))
        if isinstance(each, ToolResult)
        else each
        for each in messages
    ]
