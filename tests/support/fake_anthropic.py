"""The Messages API, as strict as Anthropic's."""

import json
import re
from hashlib import sha256

from tests.support.fake_provider import (
    TOOL_NAME,
    Call,
    Conversation,
    FakeProvider,
    Said,
    rejecting_as,
    require,
    require_keys,
    subschemas,
)

_CALL_ID = re.compile(r"[A-Za-z0-9_-]+")
_UNSUPPORTED = {
    *("oneOf", "not", "prefixItems", "minLength", "maxLength", "maxItems", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


class FakeAnthropic(FakeProvider):
    api = "anthropic"
    prefix = ""
    path = "/v1/messages"

    def __init__(self, script, **options):
        super().__init__(script, **options)
        self._paused = []

    def read(self, received):
        body = received.body
        require("anthropic-version" in received.headers, "anthropic-version: header is required")
        options = ("system", "tools", "output_config", "cache_control")
        require_keys(body, ("model", "max_tokens", "messages"), options)
        for tool in body.get("tools", ()):
            require_keys(tool, ("name", "input_schema"), ("description", "strict"))
            require(TOOL_NAME.fullmatch(tool["name"]), "tools.name: does not match the pattern")
            require(tool["input_schema"].get("type") == "object", "input_schema: must be an object")
            if tool.get("strict"):
                _check_schema(tool["input_schema"])
        schema = None
        if "output_config" in body:
            require_keys(body["output_config"]["format"], ("type", "schema"))
            require(self.structured_output, f"{body['model']!r} does not support output format.")
            with rejecting_as("output_config.format.schema"):
                _check_schema(schema := body["output_config"]["format"]["schema"])
        return Conversation(
            instructions=body.get("system", ""),
            messages=self._read_messages(body),
            tools=[tool["name"] for tool in body.get("tools", ())],
            output_schema=schema,
            cap=body["max_tokens"],
        )

    def _read_messages(self, body):
        messages = body["messages"]
        require(messages, "messages: at least one message is required")
        conversation, unanswered, used = [], set(), set()
        for index, message in enumerate(messages):
            require_keys(message, ("role", "content"))
            require(message["content"], f"messages.{index}: content must not be empty")
            blocks = _blocks(message)
            texts = [block["text"] for block in blocks if block["type"] == "text"]
            require(all(text.strip() for text in texts), "text blocks must contain non-whitespace")
            if message["role"] == "user":
                for block in blocks:
                    if block["type"] != "text":
                        conversation.append(_read_result(block, unanswered))
                        continue
                    require(not unanswered, "tool_result blocks must come before any text")
                    conversation.append(Said("user", block["text"]))
                require(not unanswered, f"tool_use ids without tool_result: {sorted(unanswered)}")
                continue
            require(message["role"] == "assistant", f"Unexpected role {message['role']}")
            require(not unanswered, f"tool_use ids without tool_result: {sorted(unanswered)}")
            calls = [_read_call(block, used) for block in blocks if block["type"] == "tool_use"]
            unanswered = {each.id for each in calls}
            for block in blocks:
                if block["type"] == "thinking":
                    require_keys(block, ("type", "thinking", "signature"))
                    signature = _signature(block["thinking"], body, messages[:index])
                    require(block["signature"] == signature, "Invalid signature in thinking block")
            conversation.append(Said("assistant", "".join(texts), calls))
        require(not unanswered, f"tool_use ids without tool_result: {sorted(unanswered)}")
        last = messages[-1]
        require(
            last["role"] == "user" or _blocks(last) in self._paused,
            "This model does not support assistant message prefill.",
        )
        return conversation

    def write(self, answer, request, input_tokens, output_tokens, truncated):
        content = []
        if answer.thinking is not None:
            signature = _signature(answer.thinking, request, request["messages"])
            content += [{"type": "thinking", "thinking": answer.thinking, "signature": signature}]
        if answer.text:
            content += [{"type": "text", "text": answer.text}]
        for each in answer.calls:
            call_id = self.new_id("toolu_") if each.id is None else each.id
            content += [
                {"type": "tool_use", "id": call_id, "name": each.tool, "input": each.arguments}
            ]
        natural = "max_tokens" if truncated else "tool_use" if answer.calls else "end_turn"
        if answer.stop == "pause_turn":
            self._paused.append(content)
        return {
            "id": self.new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": request["model"],
            "content": content,
            "stop_reason": answer.stop or ("refusal" if answer.refused else natural),
            "stop_sequence": None,
            "usage": {
                "input_tokens": input_tokens - answer.cache_read_tokens - answer.cache_write_tokens,
                "cache_read_input_tokens": answer.cache_read_tokens,
                "cache_creation_input_tokens": answer.cache_write_tokens,
                "output_tokens": output_tokens,
            },
        }

    def write_error(self, error):
        general = "api_error" if error.status >= 500 else "invalid_request_error"
        described = {"type": _ERROR_TYPES.get(error.status, general), "message": error.message}
        if error.quota:
            described["details"] = {"error_code": "enforced_spend_limit_reached"}
        return {"type": "error", "error": described, "request_id": self.new_id("req_")}


def _blocks(message):
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _read_call(block, used):
    require_keys(block, ("type", "id", "name", "input"), ("caller",))
    require(_CALL_ID.fullmatch(block["id"]), "tool_use.id: does not match the pattern")
    require(block["id"] not in used, "tool_use ids must be unique")
    require(isinstance(block["input"], dict), "tool_use.input: must be an object")
    used.add(block["id"])
    return Call(block["name"], block["input"], block["id"])


def _read_result(block, unanswered):
    require_keys(block, ("type", "tool_use_id"), ("content", "is_error"))
    call_id, text = block["tool_use_id"], block.get("content", "")
    require(call_id in unanswered, f"unexpected tool_use_id in tool_result: {call_id}")
    require(text or not block.get("is_error"), "content cannot be empty if is_error is true")
    unanswered.remove(call_id)
    return Said("tool", text, call_id=call_id)


def _signature(thinking, request, earlier):
    """It binds the reasoning to the system prompt, the tools and every earlier message."""
    history = [(message["role"], _blocks(message)) for message in earlier]
    signed = [thinking, request.get("system"), request.get("tools"), history]
    return sha256(json.dumps(signed, sort_keys=True).encode()).hexdigest()


def _check_schema(schema):
    for node in subschemas(schema):
        require(not (found := _UNSUPPORTED & {*node}), f"Not supported: {sorted(found)}")
        require({"type", "anyOf", "allOf", "$ref", "enum", "const"} & {*node}, "Missing 'type'.")
        require(node.get("minItems", 0) in (0, 1), "minItems must be 0 or 1")
        if node.get("type") == "object":
            require(node.get("additionalProperties") is False, "additionalProperties must be false")
    _check_references(schema, schema.get("$defs", {}), ("#",))


def _check_references(schema, definitions, path):
    for node in subschemas({key: value for key, value in schema.items() if key != "$defs"}):
        if reference := node.get("$ref"):
            require(reference not in path, "Recursive schemas are not supported")
            target = definitions[reference.removeprefix("#/$defs/")]
            _check_references(target, definitions, (*path, reference))
