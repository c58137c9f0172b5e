"""A run's history in a provider's format, with each message encoded once."""

from collections.abc import Sequence

from msgspec.structs import replace

from tailrace.models.dialect import Dialect
from tailrace_schemas.conversation import Message, Reply, ToolResult, UserMessage

NO_RESULT = "This call has no recorded result."


class Transcript:
    """Keeps the pairing that every provider demands, whatever the messages hold.

    Each call has exactly one result, straight after its reply and before any user text.
    """

    def __init__(self, dialect: Dialect, instructions: str) -> None:
        self.call_ids: set[str] = set()
        self._dialect = dialect
        self._seen = 0
        self._closed = [preamble] if (preamble := dialect.preamble(instructions)) else []
        # The turn since the last reply, which may still grow.
        self._unanswered: dict[str, str] = {}
        self._results: list[bytes] = []
        self._texts: list[bytes] = []

    def encode(self, messages: Sequence[Message]) -> bytes:
        """The history's items, separated by commas. `messages` extends those of the last call."""
        for message in messages[self._seen :]:
            self._add(message)
        self._seen = len(messages)
        return b",".join([*self._closed, *self._open_turn()])

    def _add(self, message: Message) -> None:
        match message:
            case UserMessage():
                self._texts.append(self._dialect.user_text(_encodable(message.text)))
            case ToolResult():
                if self._unanswered.pop(message.call_id, None) is not None:
                    result = replace(message, content=_encodable(message.content))
                    self._results.append(self._dialect.tool_result(result))
            case Reply():
                self._closed += self._open_turn()
                if encoded := self._dialect.model_turn(message):
                    self._closed.append(encoded)
                self._unanswered = {call.id: call.name for call in message.calls}
                self._results, self._texts = [], []
                self.call_ids.update(self._unanswered)

    def _open_turn(self) -> list[bytes]:
        missing = [
            self._dialect.tool_result(ToolResult(call_id, tool, NO_RESULT, is_error=True))
            for call_id, tool in self._unanswered.items()
        ]
        parts = self._results + missing + self._texts
        return [self._dialect.user_turn(parts)] if parts else []


def _encodable(text: str) -> str:
    """Python's strings can hold lone surrogates, from file names say; UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="replace").decode()
