"""A run's history in a provider's format, with each message encoded once."""

from collections.abc import Callable, Sequence
from hashlib import sha256
from typing import Any

from msgspec.json import encode

from tailrace.errors import ConfigError
from tailrace.models.dialect import Dialect, Result, Turn, or_blank, replayable, unique_ids
from tailrace.models.media import NO_LOAD, Load, Part
from tailrace.ports import CallFailed, ModelRequest
from tailrace.text import encodable
from tailrace_schemas.conversation import Media, Message, Reply, ToolCall, ToolResult, UserMessage


class Transcript:
    """Keeps the rules that providers set for a history, whatever the messages hold.

    Turns alternate. Each call has a unique id and exactly one result, straight after its reply and
    before any user text. A reply's `native` goes back only to the model that made it.
    """

    def __init__(
        self,
        dialect: Dialect,
        request: ModelRequest,
        origin: str,
        attach: Callable[[Media], tuple[Part, Load]],
    ) -> None:
        self.call_ids: set[str] = set()
        self.load = NO_LOAD
        self._dialect = dialect
        # Not the request, whose memo holds this: the cycle would keep every prompt past its run.
        self._instructions, self._tools = request.instructions, request.tools
        self._phrases = request.phrases
        self._origin = origin
        self._attach = attach
        self._seen = 0
        self._closed = [preamble] if (preamble := dialect.preamble(request.instructions)) else []
        self._digest = sha256()
        self._digested = 0
        # The turn since the last reply, which may still grow.
        self._calls: Sequence[ToolCall] = ()
        self._unanswered: dict[str, ToolCall] = {}
        self._results: dict[str, Result] = {}
        self._content: list[Part] = []
        self._native: dict[str, Any] | None = None
        self._paused = False
        self._open: bytes | None = None

    def encode(self, messages: Sequence[Message]) -> bytes:
        """The history's items, separated by commas. `messages` extends those of the last call."""
        for message in messages[self._seen :]:
            self._add(message, is_last=self._seen + 1 == len(messages))
            self._seen += 1
        if turn := self._open_turn():
            return b",".join([*self._closed, self._dialect.last_turn(turn)])
        return b",".join(self._closed)

    def seal(self) -> str:
        """The key of `native` in the reply that comes next.

        It names the model and, where reasoning is bound to its prompt, that prompt. So after a
        fallback, new instructions or a compaction, reasoning that would be refused is left out.
        """
        if not self._dialect.binds_reasoning:
            return self._origin
        if not self._digested:
            tools = [(tool.name, tool.description, tool.parameters) for tool in self._tools]
            self._digest = sha256(encode([self._instructions, tools]))
        for item in self._closed[self._digested :]:
            self._digest.update(item)
        self._digested = len(self._closed)
        digest = self._digest.copy()
        digest.update(self._open_turn())
        return f"{self._origin}:{digest.hexdigest()[:16]}"

    def _add(self, message: Message, is_last: bool) -> None:
        match message:
            case ToolResult():
                if call := self._unanswered.get(message.call_id):
                    media = self._attached(message.media) if message.media else ()
                    text = encodable(message.content)
                    text = or_blank(text, self._phrases) if media else text
                    self._results[call.id] = Result(call, text, message.is_error, media)
                    del self._unanswered[message.call_id]
            case Reply():
                self._add_reply(message)
            case UserMessage():
                self._content += self._attached(message.media, needed=is_last)
                if message.text.strip() or not message.media:
                    self._content.append(or_blank(encodable(message.text), self._phrases))
        self._open = None

    def _add_reply(self, reply: Reply) -> None:
        native = reply.native.get(self.seal()) if reply.native else None
        if turn := self._open_turn():
            self._closed.append(turn)
        given = [call.id for call in reply.calls]
        fits = self._dialect.call_id.fullmatch
        ids = unique_ids([each if fits(each) else None for each in given], self.call_ids)
        self.call_ids.update(given, ids)
        calls = tuple(map(replayable, reply.calls, ids))
        replayed = Reply(reply.stop, reply.text, calls, native)
        self._closed.append(self._dialect.model_turn(replayed, self._phrases))
        self._calls = calls
        self._unanswered = dict(zip(given, calls, strict=True))
        self._results, self._content, self._native = {}, [], native
        self._paused = reply.stop == "paused" and native is not None

    def _attached(self, media: Sequence[Media], needed: bool = False) -> list[Part]:
        """Only what the model is being asked about is worth failing for."""
        parts: list[Part] = []
        load = self.load
        for each in media:
            try:
                part, added = self._attach(each)
            except (CallFailed, ConfigError):
                if needed:
                    raise
                part, added = self._phrases.unreadable.format(media_type=each.media_type), NO_LOAD
            parts.append(part)
            load += added
        self.load = load
        return parts

    def _open_turn(self) -> bytes:
        if self._open is None:
            phrases = self._phrases
            results = [
                self._results.get(call.id) or Result(call, phrases.no_result, is_error=True)
                for call in self._calls
            ]
            if results or self._content:
                turn = Turn(results, self._content, self._native, phrases)
                self._open = self._dialect.user_turn(turn)
            elif self._paused:
                self._open = b""
            else:  # The model would otherwise speak first, or twice in a row.
                self._open = self._dialect.user_turn(Turn([], [phrases.go_on], None, phrases))
        return self._open
