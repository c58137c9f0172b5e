"""Gemini's own API, direct and on Vertex."""

import os
import re
from collections.abc import Mapping, Set
from dataclasses import replace
from itertools import groupby
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.json import Decoder, encode

from tailrace.config import ModelConfig
from tailrace.errors import ConfigError
from tailrace.models import clouds
from tailrace.models.dialect import (
    SCHEMA,
    UNSIGNED,
    Dialect,
    Negotiable,
    Tokens,
    Turn,
    Unfinished,
    or_blank,
    read_usage,
    unique_ids,
)
from tailrace.models.endpoint import JSON_HEADERS, Endpoint, Vendor, find_endpoint
from tailrace.models.http_model import HttpModel
from tailrace.models.media import Part
from tailrace.models.pricing import Metered
from tailrace.models.strict_schema import strict_schema
from tailrace.ports import ModelRequest
from tailrace_schemas.conversation import Reply, Stop, ToolCall, Usage
from tailrace_schemas.phrases import Phrases

_BEFORE_3 = re.compile(r"gemini-[12]\.")
_VERSIONED = re.compile(r"/v1(alpha|beta)?/?$")
_REFUSAL = re.compile(r"SAFETY|RECITATION|BLOCKLIST|PROHIBITED_CONTENT|SPII")


def build(alias: str, config: ModelConfig) -> HttpModel:
    if config.reasoning == "max":
        raise ConfigError(f'models.{alias}.reasoning: Gemini\'s most effort is "xhigh".')
    effort = isinstance(config.reasoning, str) and config.reasoning != "none"
    if effort and _BEFORE_3.search(config.model):
        raise ConfigError(
            f"models.{alias}.reasoning: Gemini before 3 takes a number of tokens, and no effort."
        )
    return HttpModel(alias, config, _endpoint(alias, config), Gemini(config))


def _endpoint(alias: str, config: ModelConfig) -> Endpoint:
    if config.cloud == "vertex":
        methods = ("generateContent", "streamGenerateContent?alt=sse")
        return clouds.vertex(alias, config, config.api_version or "v1beta1", "google", methods)
    name = config.model.removeprefix("models/")
    version = "" if _VERSIONED.search(config.base_url or "") else f"{config.api_version or 'v1'}/"
    endpoint = find_endpoint(alias, config, _VENDOR, f"{version}models/{name}:generateContent")
    streamed = endpoint.url.with_name(f"{name}:streamGenerateContent") % {"alt": "sse"}
    return replace(endpoint, stream_url=streamed)


def _defaults(key: str, base_url: str | None) -> tuple[str, Mapping[str, object]]:
    url = (
        base_url
        or os.environ.get(_VENDOR.url_variable)
        or "https://generativelanguage.googleapis.com"
    )
    return url, JSON_HEADERS


_VENDOR: Vendor = Vendor(
    "google", "GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL", _defaults, "x-goog-api-key"
)


class _FunctionCall(Struct):
    name: str
    args: dict[str, Any] | None = None
    id: str | None = None


class _Part(Struct, rename="camel"):
    text: str | None = None
    thought: bool | None = None
    thought_signature: str | None = None
    function_call: _FunctionCall | None = None


class _Content(Struct):
    parts: list[dict[str, Any]] | None = None


class _Candidate(Struct, rename="camel"):
    content: _Content | None = None
    finish_reason: str | None = None


class _Feedback(Struct, rename="camel"):
    block_reason: str | None = None


class _Response(Struct, rename="camel"):
    candidates: list[_Candidate] | None = None
    prompt_feedback: _Feedback | None = None
    usage_metadata: Raw = Raw()
    error: Any = None

    @property
    def parts(self) -> list[dict[str, Any]]:
        content = self.candidates[0].content if self.candidates else None
        return content.parts or [] if content else []

    @property
    def reason(self) -> str | None:
        if self.prompt_feedback and self.prompt_feedback.block_reason:
            return "SAFETY"
        return self.candidates[0].finish_reason if self.candidates else None


class _Usage(Struct, rename="camel"):
    prompt_token_count: Tokens
    tool_use_prompt_token_count: Tokens = 0
    cached_content_token_count: Tokens = 0
    candidates_token_count: Tokens = 0
    thoughts_token_count: Tokens = 0
    service_tier: str = "standard"


_RESPONSE, _USAGE = Decoder(_Response), Decoder(_Usage)


class Gemini(Dialect):
    history_field = "contents"
    stream_flags = b""
    negotiable = (
        Negotiable(SCHEMA, re.compile(r"(?i)response[_ ](json_|mime )|json mode|specified schema")),
    )

    def settings(self, request: ModelRequest, cap: int, without: Set[str]) -> dict[str, Any]:
        generation: dict[str, Any] = {"maxOutputTokens": cap}
        settings: dict[str, Any] = {"generationConfig": generation}
        match self.config.reasoning:
            case "none":
                generation["thinkingConfig"] = {"thinkingBudget": 0}
            case str(effort):
                generation["thinkingConfig"] = {"thinkingLevel": effort.upper()}
            case int(budget):
                budget = budget if budget < cap else cap // 2  # A request may lower the cap.
                generation["thinkingConfig"] = {"thinkingBudget": budget}
        if request.instructions.strip():
            settings["systemInstruction"] = {"parts": [{"text": request.instructions}]}
        if request.tools:
            declarations = [
                {"name": t.name, "description": t.description, "parametersJsonSchema": t.parameters}
                for t in request.tools
            ]
            settings["tools"] = [{"functionDeclarations": declarations}]
        one_or_the_other = request.tools and _BEFORE_3.search(self.config.model)
        enforceable = SCHEMA not in without and not one_or_the_other
        if enforceable and (schema := strict_schema(request.output_schema, recursion=False)):
            generation |= {"responseMimeType": "application/json", "responseJsonSchema": schema}
        return settings

    def user_turn(self, turn: Turn) -> bytes:
        responses = [
            {
                "name": each.call.name,
                "response": {"error" if each.is_error else "output": each.text},
            }
            for each in turn.results
        ]
        # Results are matched by their order. An id goes back only if this model gave one.
        parts = turn.native["parts"] if turn.native else ()
        given = [part["functionCall"] for part in parts if part.get("functionCall")]
        for response, call in zip(responses, given, strict=False):
            if call.get("id"):
                response["id"] = call["id"]
        # A turn that answers calls may hold nothing else.
        contents = (
            [{"functionResponse": response} for response in responses],
            [_part(part) for part in turn.with_results_media()],
        )
        return encode([{"role": "user", "parts": parts} for parts in contents if parts])[1:-1]

    def model_turn(self, reply: Reply, phrases: Phrases) -> bytes:
        calls = ({"name": call.name, "args": Raw(call.arguments)} for call in reply.calls)
        if reply.native:
            parts = [
                each | {"functionCall": each["functionCall"] | next(calls)}
                if each.get("functionCall")
                else each
                for each in reply.native["parts"]
            ]
        else:
            said = _part(or_blank(reply.text, phrases))
            parts = [said] if reply.text.strip() or not reply.calls else []
            parts += ({"functionCall": call} for call in calls)
        if reply.calls:
            first = next(part for part in parts if part.get("functionCall"))
            first.setdefault("thoughtSignature", UNSIGNED)
        return encode({"role": "model", "parts": parts})

    def read(self, body: bytes, cap: int, used_ids: Set[str]) -> tuple[Reply, Metered | None]:
        response = _RESPONSE.decode(body)
        if response.error or not response.reason:
            raise Unfinished("It has no finishReason.")
        parts = msgspec.convert(response.parts, list[_Part])
        text, metered = _text(parts), _metered(response.usage_metadata)
        if response.reason != "STOP":
            stop: Stop = "refused" if _REFUSAL.search(response.reason) else "truncated"
            return Reply(stop, text), metered
        asked = [part.function_call for part in parts if part.function_call]
        ids = unique_ids([each.id for each in asked], used_ids)
        calls = tuple(
            ToolCall(call_id, each.name, encode(each.args or {}).decode())
            for call_id, each in zip(ids, asked, strict=True)
        )
        more = any(part.thought_signature for part in parts) or any(each.id for each in asked)
        native = {"parts": _joined(response.parts)} if more and (calls or text) else None
        return Reply("tool_calls" if calls else "end", text, calls, native), metered

    def assembler(self) -> "GeminiAssembler":
        return GeminiAssembler()


class GeminiAssembler:
    complete = False  # Usage may follow the finishReason.

    def __init__(self) -> None:
        self._parts: list[dict[str, Any]] = []
        self._reason: str | None = None
        self._usage = Raw(b"null")

    def feed(self, event: str) -> str:
        response = _RESPONSE.decode(event)
        if response.error:
            raise Unfinished("It reports an error.")
        self._parts += response.parts
        if self._reason in (None, "STOP"):
            self._reason = response.reason or self._reason
        if self._reason and response.usage_metadata:  # Any earlier usage is a running count.
            self._usage = response.usage_metadata
        return _text(msgspec.convert(response.parts, list[_Part]))

    def body(self) -> bytes:
        if self._reason is None:
            raise Unfinished("It ended before a finishReason.")
        candidate = _Candidate(_Content(self._parts), self._reason)
        return encode(_Response([candidate], usage_metadata=self._usage))


def _part(part: Part) -> dict[str, Any]:
    if isinstance(part, str):
        return {"text": part}
    return {"inlineData": {"mimeType": part.media_type, "data": part.base64}}


def _text(parts: list[_Part]) -> str:
    return "".join(part.text or "" for part in parts if not part.thought)


def _joined(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Runs of bare text become one part. A signed part is never merged with another."""
    joined = []
    for bare, group in groupby(parts, lambda part: part.keys() <= {"text"}):
        if not bare:
            joined += list(group)
        elif text := "".join(part.get("text") or "" for part in group):
            joined.append({"text": text})
    return joined


def _metered(raw: Raw) -> Metered | None:
    usage = read_usage(_USAGE, raw)
    if usage is None or not usage.prompt_token_count:
        return None
    prompt = usage.prompt_token_count + usage.tool_use_prompt_token_count
    output = usage.candidates_token_count + usage.thoughts_token_count
    tier = usage.service_tier.lower()
    mode = None if tier == "standard" else {"service_tier": tier}
    return Metered(Usage(prompt, output, min(usage.cached_content_token_count, prompt)), mode=mode)
