"""OpenAI's Chat Completions API, and the servers that imitate it."""

import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta, Raw, Struct
from msgspec.json import Decoder, encode

from tailrace.config import ModelConfig
from tailrace.models.dialect import (
    Negotiable,
    Tokens,
    Unfinished,
    read_usage,
    replayable,
    unique_ids,
)
from tailrace.models.endpoint import Vendor, find_endpoint
from tailrace.models.http_model import HttpModel
from tailrace.models.pricing import Metered
from tailrace.models.strict_schema import strict_schema
from tailrace.ports import ModelRequest
from tailrace_schemas.conversation import Reply, Stop, ToolCall, ToolResult, ToolSpec, Usage

if TYPE_CHECKING:
    from openai.types.chat import ChatCompletionFunctionToolParam, ChatCompletionToolMessageParam

API = "openai-chat"

_OPENAI_HOST = re.compile(r"([a-z]+\.)?api\.openai\.com")
_ENDED = {"stop", "tool_calls", "eos", "eos_token", "stop_sequence"}
_FAILED = {"", "error", "abort", "insufficient_system_resource"}
_REASONING_FIELDS = ("reasoning", "reasoning_content", "reasoning_details", "extra_content")
# Gemini refuses a past call that has no signature; this is its stand-in for one that was lost.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


def build(alias: str, config: ModelConfig) -> HttpModel:
    endpoint = find_endpoint(alias, config, _VENDOR, "chat/completions")
    at_openai = bool(_OPENAI_HOST.fullmatch(endpoint.url.host or ""))
    dialect = Chat(config.model, config.max_output_tokens, at_openai)
    return HttpModel(alias, config, _VENDOR, endpoint, dialect)


def _sdk_defaults(key: str, base_url: str | None) -> tuple[str, Mapping[str, object]]:
    from httpx2 import Client
    from openai import OpenAI

    with OpenAI(api_key=key, base_url=base_url, http_client=Client(trust_env=False)) as sdk:
        return str(sdk.base_url), sdk.default_headers


_VENDOR = Vendor("openai", "OPENAI_API_KEY", "OPENAI_BASE_URL", _sdk_defaults)


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(Struct):
    function: _Function
    id: str | None = None
    extra_content: Any = None


class _Part(Struct):
    type: str
    text: str = ""


class _Message(Struct):
    content: str | list[_Part] | None = None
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


class _PromptDetails(Struct):
    cached_tokens: Tokens | None = None
    cache_write_tokens: Tokens | None = None


class _Usage(Struct):
    prompt_tokens: Tokens
    completion_tokens: Tokens
    total_tokens: Tokens | None = None
    prompt_tokens_details: _PromptDetails | None = None


_RESPONSE, _USAGE = Decoder(_Response), Decoder(_Usage)


@dataclass(frozen=True, slots=True)
class Chat:
    model: str
    cap: int
    at_openai: bool

    history_field = "messages"
    negotiable = (
        # OpenAI's reasoning models, behind Azure or a gateway.
        Negotiable(
            "max_tokens",
            re.compile(r"(?i)(unsupported|not supported).{0,200}max_completion_tokens"),
            instead="max_completion_tokens",
        ),
        Negotiable("response_format", re.compile(r"(?i)response[_ ]format|json[_ ]schema|grammar")),
    )

    def settings(self, request: ModelRequest) -> dict[str, Any]:
        settings: dict[str, Any] = {"model": self.model}
        if self.at_openai:
            # A project's own default tier can be dearer than the bound allows for.
            settings |= {"max_completion_tokens": self.cap, "service_tier": "default"}
        else:
            # A server that lacks the newer name ignores it, and then nothing would bind.
            settings["max_tokens"] = self.cap
        if request.tools:
            settings["tools"] = [_tool(tool) for tool in request.tools]
            if self.model.startswith("gpt-5.6"):  # On this API it has tools or reasoning, not both.
                settings["reasoning_effort"] = "none"
        # Other servers hold every token to the schema, which leaves no way to call a tool.
        if (self.at_openai or not request.tools) and (
            schema := strict_schema(request.output_schema, recursion=True)
        ):
            described = {"name": "output", "schema": schema, "strict": True}
            settings["response_format"] = {"type": "json_schema", "json_schema": described}
        return settings

    def preamble(self, instructions: str) -> bytes:
        return encode({"role": "system", "content": instructions}) if instructions else b""

    def user_text(self, text: str) -> bytes:
        return encode({"role": "user", "content": text})

    def tool_result(self, result: ToolResult) -> bytes:
        message: ChatCompletionToolMessageParam = {
            "role": "tool",
            "tool_call_id": result.call_id,
            "content": result.content,
        }
        return encode(message)

    def user_turn(self, parts: Sequence[bytes]) -> bytes:
        return b",".join(parts)

    def model_turn(self, reply: Reply) -> bytes:
        native = (reply.native or {}).get(API, {})
        message = {"role": "assistant", "content": reply.text, **native.get("message", {})}
        if reply.calls:
            signatures = native.get("calls", {})
            if not signatures and "gemini" in self.model:
                signatures = {reply.calls[0].id: _UNSIGNED}
            message["content"] = reply.text or None
            message["tool_calls"] = [_past_call(call, signatures) for call in reply.calls]
        return encode(message)

    def read(self, body: bytes, used_ids: Set[str]) -> tuple[Reply, Metered | None]:
        response = _RESPONSE.decode(body)
        choice = response.choices[0]
        if response.error or choice.error or choice.finish_reason in _FAILED:
            raise Unfinished(f"Its finish_reason is {choice.finish_reason!r}.")
        usage = read_usage(_USAGE, response.usage)
        stop = self._stop(choice, usage)
        message = choice.message
        asked = (message.tool_calls or []) if stop == "tool_calls" else []
        named = dict(zip(unique_ids([each.id for each in asked], used_ids), asked, strict=True))
        calls = tuple(
            ToolCall(call_id, each.function.name, _arguments(each.function))
            for call_id, each in named.items()
        )
        reply = Reply(stop, message.refusal or _text(message), calls, _native(message, named))
        return reply, _metered(usage, response.service_tier)

    def _stop(self, choice: _Choice, usage: _Usage | None) -> Stop:
        reason = choice.finish_reason
        if choice.message.refusal or reason == "content_filter":
            return "refused"
        if not choice.message.tool_calls:
            return "end" if reason in _ENDED else "truncated"
        # vLLM labels a call that the cap cut short as complete.
        at_cap = usage is not None and usage.completion_tokens >= self.cap
        return "tool_calls" if reason in ("tool_calls", "stop") and not at_cap else "truncated"


def _tool(tool: ToolSpec) -> "ChatCompletionFunctionToolParam":
    return {
        "type": "function",
        "function": {
            "name": tool.name,
            "description": tool.description,
            "parameters": tool.parameters,
        },
    }


def _past_call(call: ToolCall, signatures: Mapping[str, Any]) -> dict[str, Any]:
    name, arguments = replayable(call)
    past = {"id": call.id, "type": "function", "function": {"name": name, "arguments": arguments}}
    if call.id in signatures:
        past["extra_content"] = signatures[call.id]
    return past


def _text(message: _Message) -> str:
    if isinstance(message.content, list):
        return "".join(part.text for part in message.content if part.type == "text")
    return message.content or ""


def _arguments(function: _Function) -> str:
    """Some servers send an object in place of its text, or nothing for a call with no arguments."""
    arguments = function.arguments or {}
    return arguments if isinstance(arguments, str) else encode(arguments).decode()


def _native(message: _Message, calls: Mapping[str, _Call]) -> dict[str, Any] | None:
    reasoning = {
        name: value for name in _REASONING_FIELDS if (value := getattr(message, name)) is not None
    }
    signatures = {id_: call.extra_content for id_, call in calls.items() if call.extra_content}
    return {API: {"message": reasoning, "calls": signatures}} if reasoning or signatures else None


def _metered(reported: _Usage | None, tier: str | None) -> Metered | None:
    if reported is None or not reported.prompt_tokens:  # Zero: the server does not count.
        return None
    prompt = reported.prompt_tokens
    details = reported.prompt_tokens_details or _PromptDetails()
    read = min(details.cached_tokens or 0, prompt)
    written = min(details.cache_write_tokens or 0, prompt - read)
    # Gemini counts its reasoning in the total alone.
    output = max(reported.completion_tokens, (reported.total_tokens or 0) - prompt)
    mode = {"service_tier": tier} if tier and tier != "default" else None
    return Metered(Usage(prompt, output, read, written), mode=mode)
