"""Gemini's own API, as strict as Google's."""

import json
import re

from tests.support.fake_provider import (
    Call,
    Conversation,
    FakeProvider,
    Said,
    pieces,
    read_media,
    require,
    require_keys,
    subschemas,
)

_ALPHABET = str.maketrans("-_", "+/")
_UNSIGNED = "skip_thought_signature_validator"
_GENERATION = ("maxOutputTokens", "responseMimeType", "responseJsonSchema", "thinkingConfig")
_SCHEMA_KEYWORDS = {
    *("$id", "$defs", "$ref", "$anchor", "type", "format", "title", "description", "enum"),
    *("items", "prefixItems", "minItems", "maxItems", "minimum", "maximum", "anyOf", "oneOf"),
    *("properties", "additionalProperties", "required", "propertyOrdering"),
}
_STATUSES = {400: "INVALID_ARGUMENT", 429: "RESOURCE_EXHAUSTED", 503: "UNAVAILABLE"}
_USERS_OWN = {"args", "response", "responseJsonSchema", "parametersJsonSchema"}


class FakeGemini(FakeProvider):
    """Like Gemini 3, it signs the first call of each reply, and wants that signature back."""

    api = "gemini"
    prefix = ""
    path = "/{version:v1|v1beta}/models/{model}:{method:generateContent|streamGenerateContent}"
    too_long = (
        "The input token count ({tokens}) exceeds the maximum number of tokens allowed ({window})."
    )

    def __init__(self, script, **options):
        super().__init__(script, **options)
        self._given_ids = set()

    def authenticate(self, received):
        if self.api_key:
            given = received.headers.get("x-goog-api-key")
            require(given == self.api_key, f"Incorrect API key: {given}")

    def wants_stream(self, received):
        streamed = ":streamGenerateContent" in received.path
        require(streamed == received.path.endswith("?alt=sse"), "Only alt=sse is served here.")
        return streamed

    def image_tokens(self, width, height):
        return 258 * -(-width // 768) * -(-height // 768)

    def read(self, received):
        body = camel(received.body)
        require_keys(body, ("contents",), ("systemInstruction", "tools", "generationConfig"))
        require_keys(config := body.get("generationConfig", {}), (), _GENERATION)
        require(len(config.get("thinkingConfig", ())) <= 1, "Set a thinking budget or a level.")
        declared = [each for tool in body.get("tools", ()) for each in tool["functionDeclarations"]]
        for each in declared:
            require_keys(each, ("name",), ("description", "parametersJsonSchema"))
        if schema := config.get("responseJsonSchema"):
            require(self.structured_output, "JSON mode is not enabled for this model")
            require(config.get("responseMimeType") == "application/json", "Wrong mime type.")
            require(
                not (declared and "gemini-2" in received.path),
                "Function calling with a response mime type: 'application/json' is unsupported",
            )
            for node in subschemas(schema):
                require({*node} <= _SCHEMA_KEYWORDS, "response_json_schema: unsupported keyword")
        system = body.get("systemInstruction", {"parts": []})
        return Conversation(
            instructions="".join(part["text"] for part in system["parts"]),
            messages=self._read_contents(body["contents"]),
            tools=[each["name"] for each in declared],
            output_schema=schema,
            cap=config.get("maxOutputTokens"),
            definitions=declared,
        )

    def _read_contents(self, contents):
        conversation, unanswered = [], []
        for content in contents:
            require_keys(content, ("role", "parts"))
            require(parts := content["parts"], "contents.parts must not be empty.")
            for part in parts:
                data = {*part} - {"thought", "thoughtSignature"}
                require(len(data) == 1, "required oneof field 'data' must have one field")
                require(part.get("text") != "" or "thoughtSignature" in part, "Empty text.")
            if unanswered or any("functionResponse" in part for part in parts):
                conversation += _read_responses(parts, unanswered)
                unanswered = []
            elif content["role"] == "model":
                require(
                    conversation and conversation[-1].role != "assistant",
                    "A model turn must come immediately after a user or function response turn.",
                )
                conversation.append(self._read_reply(parts))
                unanswered = conversation[-1].calls
            else:
                require(content["role"] == "user", "Please use a valid role: user, model.")
                blobs = [part["inlineData"] for part in parts if "inlineData" in part]
                media = [
                    read_media(blob["mimeType"], blob["data"].translate(_ALPHABET))
                    for blob in blobs
                ]
                text = "\n".join(part["text"] for part in parts if "text" in part)
                conversation.append(Said("user", text, media=media))
        ended = conversation and conversation[-1].role != "assistant"
        require(ended, "Requests ending with a model turn are not supported.")
        return conversation

    def _read_reply(self, parts):
        calls = []
        for part in parts:
            call, signature = part.get("functionCall"), part.get("thoughtSignature")
            valid = (None, _UNSIGNED, self.sign(call["name"] if call else ""))
            require(signature in valid, "Corrupted thought signature.")
            if call:
                require(calls or signature, "Function call is missing a thought_signature.")
                require_keys(call, ("name", "args"), ("id",))
                require("id" not in call or call["id"] in self._given_ids, 'Unknown name "id".')
                require(isinstance(call["args"], dict), "args must be an object.")
                calls.append(Call(call["name"], call["args"], call.get("id")))
        text = "".join(part.get("text", "") for part in parts if not part.get("thought"))
        return Said("assistant", text, calls)

    def write(self, answer, request, input_tokens, output_tokens, truncated):
        parts = [{"text": answer.thinking, "thought": True}] if answer.thinking else []
        parts += [{"text": answer.text}] if answer.text else []
        for index, each in enumerate(answer.calls):
            call = {"name": each.tool, "args": each.arguments} | (
                {"id": each.id} if each.id else {}
            )
            self._given_ids.add(each.id)
            signed = {} if index else {"thoughtSignature": self.sign(each.tool)}
            parts += [{"functionCall": call} | signed]
        if answer.thinking is not None and not answer.calls:
            parts += [{"text": "", "thoughtSignature": self.sign("")}]
        natural = "SAFETY" if answer.refused else "MAX_TOKENS" if truncated else "STOP"
        thoughts = output_tokens // 2 if answer.thinking else 0
        usage = {
            "promptTokenCount": input_tokens,
            "cachedContentTokenCount": answer.cache_read_tokens,
            "candidatesTokenCount": output_tokens - thoughts,
            "thoughtsTokenCount": thoughts,
            "totalTokenCount": input_tokens + output_tokens,
        }
        content = {"role": "model", "parts": parts}
        return {
            "candidates": [{"content": content, "finishReason": answer.stop or natural}],
            "usageMetadata": {name: count for name, count in usage.items() if count},
        }

    def events(self, body, request):
        def chunk(part, **fields):
            return {"candidates": [{"content": {"role": "model", "parts": [part]}, **fields}]}

        [candidate] = body["candidates"]
        events = []
        for part in candidate["content"]["parts"]:
            bare = {*part} == {"text"}
            for each in [{"text": piece} for piece in pieces(part["text"])] if bare else [part]:
                events.append((chunk(each) | {"usageMetadata": {"promptTokenCount": 1}}, bare))
        return [
            *events,
            (body | chunk({"text": ""}, finishReason=candidate["finishReason"]), False),
        ]

    def frame(self, event):
        return super().frame(event).replace(b"\n", b"\r\n")

    def frame_error(self, error):
        return json.dumps(self.write_error(error), indent=2).encode() + b"\n"

    def write_error(self, error):
        status = _STATUSES.get(error.status, "UNKNOWN")
        described = {"code": error.status, "message": error.message, "status": status}
        if error.status == 429:
            quota = f"GenerateRequestsPer{'Day' if error.quota else 'Minute'}PerProjectPerModel"
            kind = "type.googleapis.com/google.rpc.QuotaFailure"
            described["details"] = [{"@type": kind, "violations": [{"quotaId": quota}]}]
        return {"error": described}


def camel(value):
    """The API reads a field's name in either style, and its SDK writes both."""
    if isinstance(value, list):
        return [camel(each) for each in value]
    if not isinstance(value, dict):
        return value
    renamed = {re.sub("_(.)", lambda m: m[1].upper(), key): each for key, each in value.items()}
    return {key: each if key in _USERS_OWN else camel(each) for key, each in renamed.items()}


def _read_responses(parts, calls):
    responses = [part.get("functionResponse") for part in parts]
    require(
        all(responses) and len(responses) == len(calls),
        "The number of function response parts must equal the number of function call parts.",
    )
    results = []
    for response, call in zip(responses, calls, strict=True):
        require_keys(response, ("name", "response"), ("id",))
        require((response["name"], response.get("id")) == (call.tool, call.id), "Wrong response.")
        [text] = response["response"].values()
        results.append(Said("tool", text, call_id=call.id))
    return results
