"""OpenAI's Responses API, on Azure too. Nothing is stored there: each request has the history."""

import re
from collections.abc import Set
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.json import Decoder, encode

from tailrace.config import ModelConfig
from tailrace.models.dialect import (
    SCHEMA,
    Negotiable,
    Result,
    Tokens,
    Turn,
    Unfinished,
    or_blank,
    read_usage,
    unique_ids,
)
from tailrace.models.http_model import HttpModel
from tailrace.models.media import PDF, Part
from tailrace.models.openai_common import (
    NEGOTIABLE_CACHE_KEY,
    CacheDetails,
    OpenAIDialect,
    metered,
    openai_endpoint,
)
from tailrace.models.pricing import Metered
from tailrace.models.strict_schema import strict_schema
from tailrace.ports import ModelRequest
from tailrace_schemas.conversation import Reply, Stop, ToolCall
from tailrace_schemas.phrases import Phrases


def build(alias: str, config: ModelConfig) -> HttpModel:
    endpoint = openai_endpoint(alias, config, "responses")
    return HttpModel(alias, config, endpoint, Responses(config, endpoint.url.host))


class _Content(Struct):
    type: str
    text: str = ""
    refusal: str = ""


class _Item(Struct):
    type: str
    status: str | None = None
    content: list[_Content] | None = None
    phase: str | None = None
    call_id: str | None = None
    name: str = ""
    arguments: Any = None
    encrypted_content: str | None = None


class _Details(Struct):
    reason: str | None = None


class _Response(Struct):
    status: str
    output: list[Raw] | None = None
    incomplete_details: _Details | None = None
    usage: Raw = Raw(b"null")
    service_tier: str | None = None
    error: Any = None


class _Usage(Struct):
    input_tokens: Tokens
    output_tokens: Tokens
    input_tokens_details: CacheDetails | None = None


class _Event(Struct):
    type: str = "error"
    output_index: int = 0
    delta: Any = None
    item: Raw = Raw()
    response: Raw = Raw()


_ITEM, _RESPONSE, _USAGE = Decoder(_Item), Decoder(_Response), Decoder(_Usage)
_EVENT = Decoder(_Event)


class Responses(OpenAIDialect):
    history_field = "input"
    negotiable = (
        Negotiable(SCHEMA, re.compile(r"(?i)response[_ ]format|text\.format|json[_ ]schema")),
        NEGOTIABLE_CACHE_KEY,
    )

    def __init__(self, config: ModelConfig, host: str | None = None) -> None:
        super().__init__(config, host)
        self.keyed = True  # This API has always had the field.

    def settings(self, request: ModelRequest, cap: int, without: Set[str]) -> dict[str, Any]:
        settings = self.common_settings(request, without) | {
            "max_output_tokens": cap,
            "store": False,
        }
        if request.instructions:
            settings["instructions"] = request.instructions
        if self.config.reasoning:
            settings["reasoning"] = {"effort": self.config.reasoning}
        if request.tools:
            settings["tools"] = [
                {
                    "type": "function",
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": tool.parameters,
                    "strict": False,  # Else every optional argument would become required.
                }
                for tool in request.tools
            ]
        if SCHEMA not in without and (
            schema := strict_schema(request.output_schema, recursion=True)
        ):
            described = {"type": "json_schema", "name": "output", "schema": schema, "strict": True}
            settings["text"] = {"format": described}
        return settings

    def user_turn(self, turn: Turn) -> bytes:
        items = [_output(result) for result in turn.results]
        if turn.content:
            items.append({"role": "user", "content": [_part(part) for part in turn.content]})
        return encode(items)[1:-1]

    def model_turn(self, reply: Reply, phrases: Phrases) -> bytes:
        calls = (
            {"type": "function_call", "call_id": c.id, "name": c.name, "arguments": c.arguments}
            for c in reply.calls
        )
        if reply.native:
            output = reply.native["output"]
            items = [
                each | next(calls) if each["type"] == "function_call" else each for each in output
            ]
        else:
            said = {"role": "assistant", "content": or_blank(reply.text, phrases)}
            items = [said, *calls] if reply.text or not reply.calls else [*calls]
        return encode(items)[1:-1]

    def read(self, body: bytes, cap: int, used_ids: Set[str]) -> tuple[Reply, Metered | None]:
        response = _RESPONSE.decode(body)
        if response.error or response.status not in ("completed", "incomplete"):
            raise Unfinished(f"Its status is {response.status!r}.")
        output = response.output or []
        items = [_ITEM.decode(raw) for raw in output]
        stop = _stop(response, items)
        asked = [each for each in items if each.type == "function_call" and stop == "tool_calls"]
        calls = tuple(map(_call, unique_ids([each.call_id for each in asked], used_ids), asked))
        native = _native(output, items) if stop in ("end", "tool_calls") else None
        reply = Reply(stop, _text(items), calls, native)
        if (usage := read_usage(_USAGE, response.usage)) is None:
            return reply, None
        details, tier = usage.input_tokens_details, response.service_tier
        return reply, metered(usage.input_tokens, usage.output_tokens, details, tier)

    def assembler(self) -> "ResponseAssembler":
        return ResponseAssembler()


class ResponseAssembler:
    def __init__(self) -> None:
        self._done: dict[int, Raw] = {}
        self._commentary: set[int] = set()
        self._response: _Response | None = None

    @property
    def complete(self) -> bool:
        return self._response is not None

    def feed(self, event: str) -> str:
        read = _EVENT.decode(event)
        match read.type:
            case "response.output_text.delta" | "response.refusal.delta":
                if isinstance(read.delta, str) and read.output_index not in self._commentary:
                    return read.delta
            case "response.output_item.added":
                if _ITEM.decode(read.item).phase == "commentary":
                    self._commentary.add(read.output_index)
            case "response.output_item.done":
                self._done[read.output_index] = read.item
            case "response.completed" | "response.incomplete":
                self._response = _RESPONSE.decode(read.response)
            case "error" | "response.failed":
                raise Unfinished("It reports an error.")
        return ""

    def body(self) -> bytes:
        if self._response is None:
            raise Unfinished("It ended before response.completed.")
        # Only the items of the `done` events are sure to have all their encrypted content.
        items = dict(enumerate(self._response.output or ())) | self._done
        self._response.output = [items[index] for index in sorted(items)]
        return encode(self._response)


def _part(part: Part) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if part.media_type == PDF:
        # Rendered in more detail, a page could pass its bound.
        return {"type": "input_file", "filename": part.name, "file_data": part.url, "detail": "low"}
    return {"type": "input_image", "image_url": part.url, "detail": "auto"}


def _output(result: Result) -> dict[str, Any]:
    output = [*map(_part, (result.text, *result.media))] if result.media else result.text
    return {"type": "function_call_output", "call_id": result.call.id, "output": output}


def _stop(response: _Response, items: list[_Item]) -> Stop:
    reason = response.incomplete_details and response.incomplete_details.reason
    refusal = any(part.type == "refusal" for each in items for part in each.content or ())
    if refusal or reason == "content_filter":
        return "refused"
    statuses = {each.status for each in items if each.type == "function_call"}
    if response.status != "completed" or statuses - {None, "completed"}:
        return "truncated"
    return "tool_calls" if statuses else "end"


def _call(call_id: str, item: _Item) -> ToolCall:
    arguments = item.arguments or {}
    text = arguments if isinstance(arguments, str) else encode(arguments).decode()
    return ToolCall(call_id, item.name, text)


def _text(items: list[_Item]) -> str:
    """Commentary before an answer is no part of it, and would spoil one in JSON."""
    messages = [each for each in items if each.type == "message"]
    answers = [each for each in messages if each.phase != "commentary"] or messages
    return "".join(part.text + part.refusal for each in answers for part in each.content or ())


def _native(output: list[Raw], items: list[_Item]) -> dict[str, Any] | None:
    """The output as it came, if it holds more than the reply's text and calls."""
    if all(each.type in ("message", "function_call") and not each.phase for each in items):
        return None
    # With nothing stored, reasoning that has only an id is refused, as is any that nothing follows.
    lost = [
        each.type == "reasoning" and not (each.encrypted_content or each.content) for each in items
    ]
    kept = [msgspec.json.decode(raw) for raw, gone in zip(output, lost, strict=True) if not gone]
    while kept and kept[-1]["type"] == "reasoning":
        kept.pop()
    for item in kept:
        if item["type"] == "function_call":  # The reply's calls hold these.
            for key in ("call_id", "name", "arguments"):
                item.pop(key, None)
        if any(lost) and item["type"] != "reasoning":  # An id would demand the lost reasoning.
            item.pop("id", None)
    return {"output": kept} if kept else None
