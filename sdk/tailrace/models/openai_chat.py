"""OpenAI's Chat Completions API, on Azure too, and the servers that imitate it."""

import re
from collections.abc import Sequence, Set
from typing import Annotated, Any

from msgspec import Meta, Raw, Struct
from msgspec.json import Decoder, encode

from tailrace.config import ModelConfig
from tailrace.models.dialect import (
    SCHEMA,
    UNSIGNED,
    Negotiable,
    Tokens,
    Turn,
    Unfinished,
    or_blank,
    read_usage,
    unique_ids,
)
from tailrace.models.http_model import HttpModel
from tailrace.models.media import PDF, Part
from tailrace.models.openai_chat_stream import ChatAssembler, ContentPart, text_of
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
from tailrace_schemas.conversation import Reply, Stop, ToolCall, ToolSpec
from tailrace_schemas.phrases import Phrases

_ENDED = {"stop", "tool_calls", "eos", "eos_token", "stop_sequence"}
_FAILED = {"", "error", "abort", "insufficient_system_resource"}
_REASONING_FIELDS = ("reasoning", "reasoning_content", "reasoning_details", "extra_content")
_OLD_CAP, _REASONING_WITH_TOOLS = "max_tokens", "reasoning beside tools"


def build(alias: str, config: ModelConfig) -> HttpModel:
    endpoint = openai_endpoint(alias, config, "chat/completions")
    return HttpModel(alias, config, endpoint, Chat(config, endpoint.url.host))


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(Struct):
    function: _Function
    id: str | None = None
    extra_content: Any = None


class _Message(Struct):
    content: str | list[ContentPart] | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None
    reasoning: Any = None
    reasoning_content: Any = None
    reasoning_details: Any = None
    extra_content: Any = None


class _Choice(Struct):
    message: _Message
    finish_reason: str
    error: Any = None


class _Response(Struct):
    choices: Annotated[list[_Choice], Meta(min_length=1)]
    usage: Raw = Raw()
    service_tier: str | None = None
    error: Any = None


class _Usage(Struct):
    prompt_tokens: Tokens
    completion_tokens: Tokens
    total_tokens: Tokens | None = None
    prompt_tokens_details: CacheDetails | None = None


_RESPONSE, _USAGE = Decoder(_Response), Decoder(_Usage)


class Chat(OpenAIDialect):
    stream_flags = b',"stream":true,"stream_options":{"include_usage":true}'
    call_id = re.compile(r".{1,40}")
    negotiable = (
        # OpenAI's reasoning models, behind a gateway.
        Negotiable(
            _OLD_CAP, re.compile(r"(?i)(unsupported|not supported).{0,200}max_completion_tokens")
        ),
        Negotiable(_REASONING_WITH_TOOLS, re.compile(r"(?i)tools with reasoning_effort")),
        Negotiable(SCHEMA, re.compile(r"(?i)response[_ ]format|json[_ ]schema|grammar")),
        NEGOTIABLE_CACHE_KEY,
    )

    def settings(self, request: ModelRequest, cap: int, without: Set[str]) -> dict[str, Any]:
        settings = self.common_settings(request, without)
        # A server that lacks the newer name ignores it, and then nothing would bind.
        newer = self.official or _OLD_CAP in without
        settings["max_completion_tokens" if newer else "max_tokens"] = cap
        if self.config.reasoning:
            settings["reasoning_effort"] = self.config.reasoning
        if request.tools:
            settings["tools"] = [_tool(tool) for tool in request.tools]
            if self.config.model.startswith("gpt-5.6") or _REASONING_WITH_TOOLS in without:
                settings["reasoning_effort"] = "none"  # On this API it has one or the other.
        # Other servers hold every token to the schema, which leaves no way to call a tool.
        enforceable = SCHEMA not in without and (self.official or not request.tools)
        if enforceable and (schema := strict_schema(request.output_schema, recursion=True)):
            described = {"name": "output", "schema": schema, "strict": True}
            settings["response_format"] = {"type": "json_schema", "json_schema": described}
        return settings

    def preamble(self, instructions: str) -> bytes:
        return encode({"role": "system", "content": instructions}) if instructions else b""

    def user_turn(self, turn: Turn) -> bytes:
        messages: list[dict[str, Any]] = [
            {"role": "tool", "tool_call_id": result.call.id, "content": result.text}
            for result in turn.results
        ]
        # In one message, since many chat templates demand that roles alternate.
        if content := turn.with_results_media():
            texts = [part for part in content if isinstance(part, str)]
            said = "\n\n".join(texts) if len(texts) == len(content) else [*map(_part, content)]
            messages.append({"role": "user", "content": said})
        return encode(messages)[1:-1]

    def model_turn(self, reply: Reply, phrases: Phrases) -> bytes:
        message: dict[str, Any] = {"role": "assistant", "content": or_blank(reply.text, phrases)}
        if reply.native:
            message |= reply.native["message"]
        if reply.calls:
            calls = [_past_call(call) for call in reply.calls]
            if reply.native:
                for call, extra in zip(calls, reply.native["calls"], strict=False):
                    call |= {"extra_content": extra} if extra else {}
            if "gemini" in self.config.model:
                calls[0].setdefault("extra_content", {"google": {"thought_signature": UNSIGNED}})
            if self.host == "api.deepseek.com":  # It wants the field even on another model's calls.
                message.setdefault("reasoning_content", "")
            message["content"] = reply.text or None
            message["tool_calls"] = calls
        return encode(message)

    def read(self, body: bytes, cap: int, used_ids: Set[str]) -> tuple[Reply, Metered | None]:
        response = _RESPONSE.decode(body)
        choice = response.choices[0]
        if response.error or choice.error or choice.finish_reason in _FAILED:
            raise Unfinished(f"Its finish_reason is {choice.finish_reason!r}.")
        usage = read_usage(_USAGE, response.usage)
        stop = _stop(choice, usage, cap)
        message = choice.message
        asked = (message.tool_calls or []) if stop == "tool_calls" else []
        ids = unique_ids([each.id for each in asked], used_ids)
        calls = tuple(map(_call, ids, asked))
        text = text_of(message.content) + (message.refusal or "")
        reply = Reply(stop, text, calls, _native(message, asked))
        if usage is None:
            return reply, None
        prompt = usage.prompt_tokens
        # Gemini counts its reasoning in the total alone.
        output = max(usage.completion_tokens, (usage.total_tokens or 0) - prompt)
        return reply, metered(prompt, output, usage.prompt_tokens_details, response.service_tier)

    def assembler(self) -> ChatAssembler:
        return ChatAssembler()


def _stop(choice: _Choice, usage: _Usage | None, cap: int) -> Stop:
    reason = choice.finish_reason
    if choice.message.refusal or reason == "content_filter":
        return "refused"
    if not choice.message.tool_calls:
        return "end" if reason in _ENDED else "truncated"
    # vLLM labels a call that the cap cut short as complete.
    at_cap = usage is not None and usage.completion_tokens >= cap
    return "tool_calls" if reason in ("tool_calls", "stop") and not at_cap else "truncated"


def _tool(tool: ToolSpec) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _part(part: Part) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if part.media_type == PDF:
        return {"type": "file", "file": {"filename": part.name, "file_data": part.url}}
    return {"type": "image_url", "image_url": {"url": part.url}}


def _past_call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _call(call_id: str, asked: _Call) -> ToolCall:
    """Some servers send an object in place of its text, or nothing for a call with no arguments."""
    arguments = asked.function.arguments or {}
    text = arguments if isinstance(arguments, str) else encode(arguments).decode()
    return ToolCall(call_id, asked.function.name, text)


def _native(message: _Message, calls: Sequence[_Call]) -> dict[str, Any] | None:
    reasoning = {
        name: value for name in _REASONING_FIELDS if (value := getattr(message, name)) is not None
    }
    extras = [each.extra_content for each in calls]
    return {"message": reasoning, "calls": extras} if reasoning or any(extras) else None
