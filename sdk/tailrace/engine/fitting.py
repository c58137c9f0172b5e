"""Making a conversation fit a context window: cut the newest results, then summarise the oldest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tailrace.engine.state import RunState
from tailrace_schemas import names
from tailrace_schemas.conversation import Message, Reply, ToolResult, UserMessage
from tailrace_schemas.facts import HistoryCompacted, ResultsStored, StoredResult
from tailrace_schemas.phrases import Phrases

CROWDED = 0.8
"""The share of the room at which a conversation is made shorter."""

# Shares of the room.
_TURN_RESULTS = 0.3
_KEPT_TAIL = 0.25
_WORTH_SUMMARISING = 0.2
_SUMMARY_INPUT = 0.8
_SUMMARY_OUTPUT = 0.1

_LEAST_SHOWN = 200
_NOTICE_CHARS = 200
_LEAST_SUMMARISED = 500
_ATTACHMENT_CHARS = 6000
_MOST_SUMMARY_CHARS = 8000
_CHARS_A_WORD = 8


@dataclass(frozen=True, slots=True)
class Summarise:
    """The first messages are read piece by piece, each with the summary of those before."""

    messages: int
    transcript: str
    start: int
    so_far: str
    piece_chars: int
    wanted_chars: int
    longest: int
    """A longer summary of the whole would gain too little."""

    def question(self, phrases: Phrases) -> str:
        piece = self.transcript[self.start : self.start + self.piece_chars]
        limit = phrases.summary_length.format(words=max(1, self.wanted_chars // _CHARS_A_WORD))
        return "\n\n".join(filter(None, [self.so_far, piece, limit]))

    @property
    def pieces(self) -> float:
        """How many are left to read, this one included."""
        return max(1, (len(self.transcript) - self.start) / self.piece_chars)

    def halved(self) -> "Summarise | None":
        chars = min(self.piece_chars, len(self.transcript) - self.start) // 2
        return replace(self, piece_chars=chars) if chars >= _LEAST_SHOWN else None

    def outcome(self, reply: Reply, phrases: Phrases) -> HistoryCompacted | None:
        """None unless the reply is a whole summary."""
        if reply.stop != "end" or not 0 < len(reply.text.strip()) <= self.longest:
            return None
        end = self.start + self.piece_chars
        summary = phrases.summary.format(summary=reply.text.strip())
        return HistoryCompacted(self.messages, summary, end if end < len(self.transcript) else None)


def length(message: Message) -> int:
    if isinstance(message, Reply):
        return len(message.text) + sum(len(c.name) + len(c.arguments) for c in message.calls)
    text = message.text if isinstance(message, UserMessage) else message.content
    return len(text) + _ATTACHMENT_CHARS * len(message.media)


def cut_results(state: RunState, shown: int) -> ResultsStored | None:
    """Cut each result that the model has yet to read to `shown` characters, if that gains."""
    cuts = []
    for place, (index, result) in enumerate(_unread_results(state)):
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
    unread = [len(result.content) for _, result in _unread_results(state)]
    shown = max(_LEAST_SHOWN, fair_cap(unread, int(room_chars * _TURN_RESULTS)))
    if cuts := cut_results(state, shown):
        return cuts
    begun = state.summarised
    cut = begun.messages if begun else _start_of_tail(state, int(room_chars * _KEPT_TAIL))
    old = sum(length(m) for index, m in enumerate(state.messages[:cut]) if index != state.prompt_at)
    phrases = state.started.phrases
    if old < max(room_chars * _WORTH_SUMMARISING, _LEAST_SUMMARISED + 4 * len(phrases.summary)):
        return None
    transcript = "\n\n".join(_transcribed(message, phrases) for message in state.messages[:cut])
    start, so_far = (begun.read_to or 0, begun.summary) if begun else (0, "")
    piece = max(_LEAST_SHOWN, int(room_chars * _SUMMARY_INPUT))
    wanted = min(_MOST_SUMMARY_CHARS, int(room_chars * _SUMMARY_OUTPUT), old // 4)
    return Summarise(cut, transcript, start, so_far, piece, wanted, old // 2)


def with_summary(state: RunState, messages: int, summary: str) -> list[Message]:
    """The conversation with a summary for its first messages, except the task's own."""
    kept = [state.messages[state.prompt_at]] if state.prompt_at < messages else []
    return [UserMessage(summary, recap=True), *kept, *state.messages[messages:]]


def fair_cap(lengths: Sequence[int], total: int) -> int:
    """The largest cap under which the lengths sum to `total` at most: only the longest lose."""
    for taken, each in enumerate(sorted(lengths)):
        share = total // (len(lengths) - taken)
        if each > share:
            return share
        total -= each
    return max(lengths, default=0)


def _unread_results(state: RunState) -> list[tuple[int, ToolResult]]:
    """A message that steers the run may have come after them."""
    unread = []
    for index in reversed(range(state.prompt_at, len(state.messages))):
        if isinstance(message := state.messages[index], Reply):
            break
        if isinstance(message, ToolResult):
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
