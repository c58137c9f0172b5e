"""What a run's next request holds. Any past request is found the same way, from a prefix."""

from collections.abc import Sequence
from typing import Annotated

import msgspec

from tailrace.engine.state import CallState, RunState
from tailrace_schemas import names
from tailrace_schemas.conversation import ToolSpec
from tailrace_schemas.facts import ToolFinished

PAGER = "read_result"
"""The kit's own tool, offered once a result has been cut short."""

_PAGER_PARAMETERS = {
    "type": "object",
    "properties": {"handle": {"type": "string"}, "offset": {"type": "integer"}},
    "required": ["handle", "offset"],
    "additionalProperties": False,
}


class _Page(msgspec.Struct):
    handle: str
    offset: Annotated[int, msgspec.Meta(ge=0)] = 0


def offered_tools(state: RunState) -> Sequence[ToolSpec]:
    setup = state.started
    if not state.stored:
        return setup.tools
    return (*setup.tools, ToolSpec(PAGER, setup.phrases.read_result, _PAGER_PARAMETERS, "read"))


def prompt_digest(state: RunState) -> str:
    tools = msgspec.json.encode(offered_tools(state)).decode()
    return names.digest(state.models[0], state.started.instructions, tools)


def page(state: RunState, call: CallState) -> ToolFinished:
    """It counts as trusted only because the whole result has already marked the run, or not."""
    phrases = state.started.phrases
    try:
        wanted = msgspec.json.decode(call.call.arguments, type=_Page, strict=False)
    except (msgspec.DecodeError, RecursionError):
        wanted = _Page("")
    whole, end = state.stored.get(wanted.handle, ""), wanted.offset + state.page_chars
    if wanted.offset >= len(whole):
        return ToolFinished(call.index, PAGER, "invalid", phrases.no_such_result, trusted=True)
    text = whole[wanted.offset : end]
    if end < len(whole):
        text += phrases.stored_result.format(shown=end, length=len(whole), handle=wanted.handle)
    return ToolFinished(call.index, PAGER, "ok", text, trusted=True)
