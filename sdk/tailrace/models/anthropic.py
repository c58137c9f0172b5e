"""Anthropic's Messages API: direct, and on Bedrock, Vertex and Foundry."""

import re
from collections.abc import Sequence, Set
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.json import Decoder, encode

from tailrace.config import ModelConfig
from tailrace.errors import ConfigError
from tailrace.models.anthropic_endpoint import VERSION, anthropic_endpoint
from tailrace.models.anthropic_stream import MessageAssembler
from tailrace.models.dialect import (
    SCHEMA,
    Dialect,
    Negotiable,
    Result,
    Tokens,
    Turn,
    compact,
    or_blank,
    read_usage,
    unique_ids,
)
from tailrace.models.http_model import HttpModel
from tailrace.models.media import PDF, Part
from tailrace.models.pricing import Metered
from tailrace.models.strict_schema import strict_schema
from tailrace.ports import ModelRequest
from tailrace_schemas.conversation import Reply, Stop, ToolCall, Usage
from tailrace_schemas.phrases import Phrases

_OLD_BEDROCK_VERSION = "bedrock-2023-05-31"
_GENERATION = re.compile(r"claude-(?:[a-z]+-)?(\d+)(?:[-.](\d\d?)(?!\d))?")
# A five-minute mark, put after the instructions and after the last message.
_CACHED = {"cache_control": {"type": "ephemeral"}}
_CACHED_BLOCK_END = b",%b]}" % encode(_CACHED)[1:]
_LEAST_BUDGET = 1024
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
    if problem := _reasoning_problem(config):
        raise ConfigError(f"models.{alias}.reasoning: {problem}.")
    return HttpModel(alias, config, anthropic_endpoint(alias, config), Messages(config))


def _generation(model: str) -> tuple[int, int] | None:
    found = _GENERATION.search(model)
    return (int(found[1]), int(found[2] or 0)) if found else None


def _reasoning_problem(config: ModelConfig) -> str | None:
    generation = _generation(config.model)
    match config.reasoning:
        case "minimal":
            return 'Claude\'s least effort is "low"'
        case int() if generation and generation >= (4, 7):
            return 'Claude 4.7 and later take an effort, such as "high", and no number of tokens'
        case int(budget) if not _LEAST_BUDGET <= budget < config.max_output_tokens:
            return f"give at least {_LEAST_BUDGET} tokens, and fewer than max_output_tokens"
        case str(effort) if effort != "none" and generation and generation < (4, 6):
            return "Claude before 4.6 takes a number of tokens, such as 4096, and no effort"
    return None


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


class Messages(Dialect):
    # Older models have no structured output, and newer ones limit a schema's complexity.
    negotiable = (
        Negotiable(
            SCHEMA, re.compile(r"(?i)output[_ ](config\.)?format|output_config:|\bschema|grammar")
        ),
    )
    binds_reasoning = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.write_premium = config.prompt_cache
        # These two name the model in the address, and want the cache's mark on a block.
        self._hosted = config.cloud in ("bedrock", "vertex")
        self._address = {"anthropic_version": VERSION} if self._hosted else {"model": config.model}
        if config.cloud == "bedrock":
            self.stream_flags = b""
            if (_generation(config.model) or (0, 0)) < (4, 7):
                self._address = {"anthropic_version": _OLD_BEDROCK_VERSION}

    def settings(self, request: ModelRequest, cap: int, without: Set[str]) -> dict[str, Any]:
        settings: dict[str, Any] = {**self._address, "max_tokens": cap, **self._thinking(cap)}
        cached = _CACHED if self.config.prompt_cache else {}
        if not self._hosted:
            settings |= cached
        if request.instructions.strip():  # Its own mark lets an agent's runs share it.
            settings["system"] = [{"type": "text", "text": request.instructions, **cached}]
        if request.tools:
            settings["tools"] = [
                {
                    "name": tool.name,
                    "description": tool.description,
                    "input_schema": tool.parameters,
                }
                for tool in request.tools
            ]
        if SCHEMA not in without and (
            schema := strict_schema(request.output_schema, recursion=False)
        ):
            output = settings.setdefault("output_config", {})
            output["format"] = {"type": "json_schema", "schema": schema}
        return settings

    def _thinking(self, cap: int) -> dict[str, Any]:
        match self.config.reasoning:
            case "none":
                return {"thinking": {"type": "disabled"}}
            case str(effort):
                return {"thinking": {"type": "adaptive"}, "output_config": {"effort": effort}}
            case int(budget):
                budget = budget if budget < cap else cap // 2  # A request may lower the cap.
                if budget >= _LEAST_BUDGET:
                    return {"thinking": {"type": "enabled", "budget_tokens": budget}}
        return {}

    def user_turn(self, turn: Turn) -> bytes:
        results = (_result_block(result, turn.phrases) for result in turn.results)
        content = [*results, *map(_block, turn.content)]
        return encode({"role": "user", "content": content})

    def last_turn(self, encoded: bytes) -> bytes:
        if self._hosted and self.config.prompt_cache:
            return encoded.removesuffix(b"}]}") + _CACHED_BLOCK_END
        return encoded

    def model_turn(self, reply: Reply, phrases: Phrases) -> bytes:
        uses = (
            {"type": "tool_use", "id": call.id, "name": call.name, "input": Raw(call.arguments)}
            for call in reply.calls
        )
        if reply.native:
            blocks = reply.native["content"]
            content = [each | next(uses) if each["type"] == "tool_use" else each for each in blocks]
        else:
            content = [_block(reply.text)] if reply.text.strip() else []
            content += uses
        if not content or (content[-1]["type"].endswith("thinking") and reply.stop != "paused"):
            content.append(_block(phrases.blank))
        return encode({"role": "assistant", "content": content})

    def read(self, body: bytes, cap: int, used_ids: Set[str]) -> tuple[Reply, Metered | None]:
        response = _RESPONSE.decode(body)
        blocks = [_BLOCK.decode(raw) for raw in response.content]
        text = "".join(block.text for block in blocks if block.type == "text")
        uses = [block for block in blocks if block.type == "tool_use"]
        stop = _STOPS.get(response.stop_reason, "truncated")
        metered = _metered(response.usage)
        if stop in ("refused", "truncated") or (uses and response.stop_reason != "tool_use"):
            # Its reasoning may have been cut before the signature.
            return Reply("refused" if stop == "refused" else "truncated", text), metered

        ids = unique_ids([use.id for use in uses], used_ids)
        calls = tuple(
            ToolCall(call_id, use.name, compact(use.input))
            for call_id, use in zip(ids, uses, strict=True)
        )
        plain = all(block.type in ("text", "tool_use") for block in blocks)
        # Only the model that paused may be asked to go on from there.
        content = _verbatim_content(response.content) if stop == "paused" or not plain else None
        native = {"content": content} if content else None
        return Reply("tool_calls" if calls else stop, text, calls, native), metered

    def assembler(self) -> MessageAssembler:
        return MessageAssembler()


def _block(part: Part) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    source = {"type": "base64", "media_type": part.media_type, "data": part.base64}
    if part.media_type == PDF:
        return {"type": "document", "source": source, "title": part.name}
    return {"type": "image", "source": source}


def _result_block(result: Result, phrases: Phrases) -> dict[str, Any]:
    text = or_blank(result.text, phrases)
    blocks = [_block(part) for part in (text, *result.media)]
    return {
        "type": "tool_result",
        "tool_use_id": result.call.id,
        "content": blocks if result.media else text,
        "is_error": result.is_error,
    }


def _verbatim_content(raw_blocks: Sequence[Raw]) -> list[dict[str, Any]]:
    """Every block in its place, as signed reasoning needs, less those the API would refuse."""
    content = []
    for block in map(msgspec.json.decode, raw_blocks):
        if block["type"] == "tool_use":  # The reply's calls hold the rest.
            block = {key: block[key] for key in block if key not in ("id", "name", "input")}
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
