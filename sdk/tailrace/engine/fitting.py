"""Making a conversation fit a context window: cut the newest results, then summarise the oldest."""

from collections.abc import Sequence
from dataclasses import dataclass

from tailrace.engine.state import RunState
from tailrace_schemas import names
from tailrace_schemas.conversation import Message, Reply, ToolResult, UserMessage
from tailrace_schemas.facts import ResultsStored, StoredResult
from tailrace_schemas.phrases import Phrases

CROWDED = 0.8
"""The share of the room at which a conversation is made shorter."""

# Shares of the room.
_TURN_RESULTS = 0.3
_KEPT_TAIL = 0.25
_WORTH_SUMMARISING = 0.2
_SUMMARY_INPUT = 0.8
SUMMARY_OUTPUT = 0.1

_LEAST_SHOWN = 200
_NOTICE_CHARS = 200
_LEAST_SUMMARISED = 500
_ATTACHMENT_CHARS = 6000


@dataclass(slots=True)
class Summarise:
    messages: int
    text: str
    longest: int
    """The most of the summary that is kept, so that each round surely gains."""


def length(message: Message) -> int:
    if isinstance(message, Reply):
        return len(message.text) + sum(len(c.name) + len(c.arguments) for c in message.calls)
    text = message.text if isinstance(message, UserMessage) else message.content
    return len(text) + _ATTACHMENT_CHARS * len(message.media)


def cut_results(state: RunState, shown: int) -> ResultsStored | None:
    """Cut each result that the model has yet to read to `shown` characters, if that gains."""
    cuts = []
    for place, (index, result) in enumerate(_unread_results(state.messages)):
        if len(result.content) > shown + _NOTICE_CHARS:
            # Not from the index, which a summary changes.
            handle = names.digest(str(state.steps), str(place), result.call_id)[:8]
            whole = len(state.stored.get(handle, result.content))
            notice = state.started.phrases.stored_result.format(
                shown=shown, length=whole, handle=handle
            )
            if shown + len(notice) < len(result.content):
                cuts.append(StoredResult(index, handle, shown, notice))
    return ResultsStored(tuple(reversed(cuts)), shown) if cuts else None


def shorten(state: RunState, room_chars: int) -> ResultsStored | Summarise | None:
    """The next step towards `room_chars` of messages; None when nothing is left to shorten."""
    unread = [len(result.content) for _, result in _unread_results(state.messages)]
    shown = max(_LEAST_SHOWN, fair_cap(unread, int(room_chars * _TURN_RESULTS)))
    if cuts := cut_results(state, shown):
        return cuts
    cut = _start_of_tail(state, int(room_chars * _KEPT_TAIL))
    old = sum(length(m) for index, m in enumerate(state.messages[:cut]) if index != state.prompt_at)
    phrases = state.started.phrases
    if old < max(room_chars * _WORTH_SUMMARISING, _LEAST_SUMMARISED + 4 * len(phrases.summary)):
        return None
    lines = [_transcribed(message, phrases) for message in state.messages[:cut]]
    cap = fair_cap([len(line) for line in lines], int(room_chars * _SUMMARY_INPUT))
    return Summarise(cut, "\n\n".join(line[:cap] for line in lines), old // 2)


def fair_cap(lengths: Sequence[int], total: int) -> int:
    """The largest cap under which the lengths sum to `total` at most: only the longest lose."""
    for taken, each in enumerate(sorted(lengths)):
        share = total // (len(lengths) - taken)
        if each > share:
            return share
        total -= each
    return max(lengths, default=0)


def _unread_results(messages: Sequence[Message]) -> list[tuple[int, ToolResult]]:
    unread = []
    for index in reversed(range(len(messages))):
        if not isinstance(message := messages[index], ToolResult):
            break
        unread.append((index, message))
    return unread


def _start_of_tail(state: RunState, chars: int) -> int:
    """The latest turn stays whatever its size, and no result is parted from its call."""
    start, total = None, 0
    for index in reversed(range(len(state.messages))):
        total += length(state.messages[index])
        if not isinstance(state.messages[index], ToolResult):
            if start is not None and total > chars:
                break
            start = index
    return start or 0


def _transcribed(message: Message, phrases: Phrases) -> str:
    match message:
        case UserMessage():
            return phrases.user_said.format(text=message.text)
        case ToolResult():
            return phrases.tool_said.format(tool=message.tool, text=message.content)
        case Reply():
            calls = (f"{call.name}({call.arguments})" for call in message.calls)
            return phrases.model_said.format(text=" ".join(filter(None, [message.text, *calls])))
