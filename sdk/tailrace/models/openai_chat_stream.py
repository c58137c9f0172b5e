"""The chunks of a Chat Completions stream, put together into a completion."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.json import Decoder, encode

from tailrace.models.dialect import Unfinished

_TEXT_OF_DETAIL = {"reasoning.text": "text", "reasoning.summary": "summary"}


class ContentPart(Struct):
    type: str
    text: str = ""


def text_of(content: str | list[ContentPart] | None) -> str:
    if isinstance(content, list):
        return "".join(part.text for part in content if part.type == "text")
    return content or ""


class _Function(Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _Fragment(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Any = None


class _Delta(Struct):
    content: str | list[ContentPart] | None = None
    refusal: str | None = None
    tool_calls: list[_Fragment] | None = None
    reasoning: Any = None
    reasoning_content: Any = None
    reasoning_details: list[dict[str, Any]] | None = None
    extra_content: Any = None


class _Choice(Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None
    error: Any = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: dict[str, Any] | None = None
    service_tier: str | None = None
    error: Any = None
    kind: str | None = msgspec.field(name="object", default=None)


_CHUNK = Decoder(_Chunk)


@dataclass(slots=True)
class _Call:
    id: str | None = None
    name: str | None = None
    arguments: list[str] = field(default_factory=list)
    extra_content: Any = None

    def whole(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": "".join(self.arguments)}
        return {"id": self.id, "function": function, "extra_content": self.extra_content}


class ChatAssembler:
    def __init__(self) -> None:
        self.complete = False
        self._texts: dict[str, list[str]] = defaultdict(list)
        self._details: list[dict[str, Any]] = []
        self._extra_content: Any = None
        self._calls: list[_Call] = []
        self._at_index: dict[int | None, _Call] = {}
        self._finish_reason: str | None = None
        self._usage: dict[str, Any] | None = None
        self._tier: str | None = None

    def feed(self, event: str) -> str:
        if event.startswith("[DONE]"):
            self.complete = True
            return ""
        chunk = _CHUNK.decode(event)
        choice = chunk.choices[0] if chunk.choices else _Choice()
        if chunk.error or choice.error or chunk.kind == "error":
            raise Unfinished("It reports an error.")
        # A later "stop" must not make good an earlier "length".
        if self._finish_reason in (None, "stop", "tool_calls"):
            self._finish_reason = choice.finish_reason or self._finish_reason
        if self._finish_reason:  # Any earlier usage is a running count.
            self._usage = chunk.usage or self._usage
        self._tier = chunk.service_tier or self._tier
        return self._extend(choice.delta) if choice.delta else ""

    def body(self) -> bytes:
        if self._finish_reason is None:
            raise Unfinished("It ended before a finish_reason.")
        if self._calls and not (self._usage or self.complete):
            raise Unfinished("It ended before its usage, which tells whether the calls are whole.")
        message = {name: "".join(pieces) for name, pieces in self._texts.items()} | {
            "tool_calls": [call.whole() for call in self._calls],
            "reasoning_details": _joined(self._details) or None,
            "extra_content": self._extra_content,
        }
        choice = {"message": message, "finish_reason": self._finish_reason}
        return encode({"choices": [choice], "usage": self._usage, "service_tier": self._tier})

    def _extend(self, delta: _Delta) -> str:
        for name in ("reasoning", "reasoning_content", "refusal"):
            if isinstance(piece := getattr(delta, name), str):
                self._texts[name].append(piece)
        self._details += delta.reasoning_details or ()
        self._extra_content = delta.extra_content or self._extra_content
        for fragment in delta.tool_calls or ():
            self._extend_call(fragment)
        self._texts["content"].append(text := text_of(delta.content))
        return text + (delta.refusal or "")

    def _extend_call(self, fragment: _Fragment) -> None:
        function = fragment.function or _Function()
        call = self._at_index.get(fragment.index)
        # Gemini and Ollama send whole calls with no index, or all with the same one.
        another = fragment.id != call.id if call and fragment.id else fragment.index is None
        if call is None or (another and function.name and call.name):
            call = self._at_index[fragment.index] = _Call()
            self._calls.append(call)
        call.id = call.id or fragment.id
        call.name = call.name or function.name
        call.extra_content = fragment.extra_content or call.extra_content
        if isinstance(function.arguments, dict):
            call.arguments.append(encode(function.arguments).decode())
        elif function.arguments:
            call.arguments.append(function.arguments)


def _joined(details: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """OpenRouter streams one block of reasoning as many, and the last has the signature."""
    joined = []
    for (kind, _), group in groupby(details, lambda each: (each.get("type"), each.get("index"))):
        pieces = list(group)
        if name := _TEXT_OF_DETAIL.get(str(kind)):
            fields = {key: value for each in pieces for key, value in each.items() if value}
            text = "".join(str(each.get(name) or "") for each in pieces)
            pieces = [pieces[0] | fields | {name: text}]
        joined += pieces
    return joined
