"""The events of Anthropic's Messages API, put together into a message."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.json import Decoder, encode

from tailrace.models.dialect import Unfinished, is_object


class _Delta(Struct):
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None
    citation: Any = None
    stop_reason: str | None = None


class _Message(Struct):
    usage: dict[str, Any] | None = None


class _Event(Struct):
    type: str = "error"
    index: int = 0
    delta: _Delta = msgspec.field(default_factory=_Delta)
    content_block: dict[str, Any] = {}
    message: _Message = msgspec.field(default_factory=_Message)
    usage: dict[str, Any] | None = None


_EVENT = Decoder(_Event)


@dataclass(slots=True)
class _Block:
    start: dict[str, Any]
    pieces: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    citations: list[Any] = field(default_factory=list)
    stopped: bool = False


class MessageAssembler:
    def __init__(self) -> None:
        self.complete = False
        self._blocks: dict[int, _Block] = {}
        self._usage: dict[str, Any] = {}
        self._stop_reason: str | None = None

    def feed(self, event: str) -> str:
        read = _EVENT.decode(event)
        match read.type:
            case "content_block_delta":
                return self._extend(self._block(read.index), read.delta)
            case "content_block_start":
                self._blocks[read.index] = _Block(read.content_block)
                text = read.content_block.get("text")
                return text if isinstance(text, str) else ""
            case "content_block_stop":
                self._block(read.index).stopped = True
            case "message_start":  # Its count of the output is only the first token's.
                self._usage = (read.message.usage or {}) | {"output_tokens": None}
            case "message_delta":
                self._stop_reason = read.delta.stop_reason or self._stop_reason
                self._usage |= {k: v for k, v in (read.usage or {}).items() if v is not None}
            case "message_stop":
                self.complete = True
            case "error":
                raise Unfinished("It reports an error.")
        return ""

    def body(self) -> bytes:
        if not self.complete:
            raise Unfinished("It ended before message_stop.")
        content, stop_reason = [], self._stop_reason
        for block in self._blocks.values():
            whole = dict(block.start)
            arguments = "".join(block.pieces.pop("partial_json", ()))
            for name, pieces in block.pieces.items():
                whole[name] = str(whole.get(name) or "") + "".join(pieces)
            if block.citations:
                whole["citations"] = block.citations
            if arguments and is_object(arguments):
                whole["input"] = Raw(arguments)
            elif (
                stop_reason == "tool_use" and "input" in whole and (arguments or not block.stopped)
            ):
                stop_reason = "max_tokens"
            content.append(whole)
        return encode({"content": content, "stop_reason": stop_reason, "usage": self._usage})

    def _block(self, index: int) -> _Block:
        if index not in self._blocks:
            raise Unfinished(f"Block {index} never started.")
        return self._blocks[index]

    def _extend(self, block: _Block, delta: _Delta) -> str:
        for name in ("text", "thinking", "signature", "partial_json"):
            if piece := getattr(delta, name):
                block.pieces[name].append(piece)
        if delta.citation is not None:
            block.citations.append(delta.citation)
        return delta.text or "" if block.start.get("type") == "text" else ""
