"""Anthropic's Messages API."""

import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Raw, Struct
from msgspec.json import Decoder, encode

from tailrace.config import ModelConfig
from tailrace.models.dialect import Negotiable, Tokens, read_usage, replayable, unique_ids
from tailrace.models.endpoint import Vendor, find_endpoint
from tailrace.models.http_model import HttpModel
from tailrace.models.pricing import Metered
from tailrace.models.strict_schema import strict_schema
from tailrace.ports import ModelRequest
from tailrace_schemas.conversation import Reply, Stop, ToolCall, ToolResult, Usage

if TYPE_CHECKING:
    from anthropic.types import TextBlockParam, ToolParam, ToolResultBlockParam

API = "anthropic"
BLANK = "(no text)"
"""Stands for text that is empty or all white space, which the API refuses."""

# Any other reason, known or not, is a reply that was cut short.
_STOPS: dict[str, Stop] = {
    "end_turn": "end",
    "stop_sequence": "end",
    "tool_use": "end",
    "schema_enforcement_failed": "end",  # The answer then fails validation, and is repaired.
    "pause_turn": "paused",
    "refusal": "refused",
}


def build(alias: str, config: ModelConfig) -> HttpModel:
    endpoint = find_endpoint(alias, config, _VENDOR, "v1/messages")
    dialect = Messages(config.model, config.max_output_tokens)
    return HttpModel(alias, config, _VENDOR, endpoint, dialect)


def _sdk_defaults(key: str, base_url: str | None) -> tuple[str, Mapping[str, object]]:
    from anthropic import Anthropic
    from httpx2 import Client

    unused = Client(trust_env=False)
    with Anthropic(api_key=key, base_url=base_url, http_client=unused, open_telemetry=False) as sdk:
        return str(sdk.base_url), sdk.default_headers


_VENDOR = Vendor("anthropic", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", _sdk_defaults)


class _Block(Struct):
    type: str
    text: str = ""
    id: str | None = None
    name: str = ""
    input: Raw = Raw(b"{}")


class _Response(Struct):
    content: list[Raw]
    stop_reason: str
    usage: Raw = Raw()


class _CacheCreation(Struct):
    ephemeral_1h_input_tokens: Tokens | None = None


class _Usage(Struct):
    input_tokens: Tokens
    output_tokens: Tokens
    cache_read_input_tokens: Tokens | None = None
    cache_creation_input_tokens: Tokens | None = None
    cache_creation: _CacheCreation | None = None
    speed: str | None = None


_BLOCK, _RESPONSE, _USAGE = Decoder(_Block), Decoder(_Response), Decoder(_Usage)


@dataclass(frozen=True, slots=True)
class Messages:
    model: str
    cap: int

    history_field = "messages"
    # Older models have no structured output, and newer ones limit a schema's complexity.
    negotiable = (
        Negotiable("output_config", re.compile(r"(?i)output[_ ](config|format)|\bschema|grammar")),
    )

    def settings(self, request: ModelRequest) -> dict[str, Any]:
        settings: dict[str, Any] = {"model": self.model, "max_tokens": self.cap}
        if request.instructions.strip():
            settings["system"] = request.instructions
        if request.tools:
            tools: list[ToolParam] = [
                {
                    "name": tool.name,
                    "description": tool.description,
                    "input_schema": tool.parameters,
                }
                for tool in request.tools
            ]
            settings["tools"] = tools
        if schema := strict_schema(request.output_schema, recursion=False):
            settings["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        return settings

    def preamble(self, instructions: str) -> bytes:
        return b""

    def user_text(self, text: str) -> bytes:
        block: TextBlockParam = {"type": "text", "text": text if text.strip() else BLANK}
        return encode(block)

    def tool_result(self, result: ToolResult) -> bytes:
        block: ToolResultBlockParam = {
            "type": "tool_result",
            "tool_use_id": result.call_id,
            "content": result.content if result.content.strip() else BLANK,
            "is_error": result.is_error,
        }
        return encode(block)

    def user_turn(self, parts: Sequence[bytes]) -> bytes:
        return b'{"role":"user","content":[%b]}' % b",".join(parts)

    def model_turn(self, reply: Reply) -> bytes:
        content = (reply.native or {}).get(API) or _plain_content(reply)
        return encode({"role": "assistant", "content": content}) if content else b""

    def read(self, body: bytes, used_ids: Set[str]) -> tuple[Reply, Metered | None]:
        response = _RESPONSE.decode(body)
        blocks = [_BLOCK.decode(raw) for raw in response.content]
        text = "".join(block.text for block in blocks if block.type == "text")
        uses = [block for block in blocks if block.type == "tool_use"]
        stop = _STOPS.get(response.stop_reason, "truncated")
        metered = _metered(response.usage)
        if uses and response.stop_reason != "tool_use":
            return Reply("refused" if stop == "refused" else "truncated", text), metered

        ids = unique_ids([use.id for use in uses], used_ids)
        calls = tuple(
            ToolCall(call_id, use.name, bytes(use.input).decode())
            for call_id, use in zip(ids, uses, strict=True)
        )
        plain = all(block.type in ("text", "tool_use") for block in blocks)
        native = None if plain else {API: _verbatim_content(response.content, calls)}
        return Reply("tool_calls" if calls else stop, text, calls, native), metered


def _plain_content(reply: Reply) -> list[dict[str, Any]]:
    content: list[dict[str, Any]] = []
    if reply.text.strip():
        content.append({"type": "text", "text": reply.text})
    for call in reply.calls:
        name, arguments = replayable(call)
        content.append({"type": "tool_use", "id": call.id, "name": name, "input": Raw(arguments)})
    return content


def _verbatim_content(raw_blocks: Sequence[Raw], calls: Sequence[ToolCall]) -> list[dict[str, Any]]:
    """Every block in its place, as signed reasoning needs, less those the API would refuse."""
    content = []
    remaining = iter(calls)
    for block in map(msgspec.json.decode, raw_blocks):
        if block["type"] == "tool_use":
            block["id"] = next(remaining).id
        if block["type"] != "text" or block.get("text", "").strip():
            content.append(block)
    return content


def _metered(raw: Raw) -> Metered | None:
    reported = read_usage(_USAGE, raw)
    if reported is None:
        return None
    read, written = reported.cache_read_input_tokens or 0, reported.cache_creation_input_tokens or 0
    usage = Usage(reported.input_tokens + read + written, reported.output_tokens, read, written)
    if not usage.input_tokens:  # No request is empty: the server does not count.
        return None
    by_lifetime = reported.cache_creation or _CacheCreation()
    hour_writes = min(by_lifetime.ephemeral_1h_input_tokens or 0, written)
    standard = reported.speed is None or reported.speed == "standard"
    return Metered(usage, hour_writes, None if standard else {"speed": str(reported.speed)})
