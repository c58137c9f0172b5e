"""The Messages API, as strict as Anthropic's."""

import json
import re

from tests.support.fake_provider import (
    TOOL_NAME,
    Call,
    Conversation,
    FakeProvider,
    Said,
    pieces,
    read_media,
    rejecting_as,
    require,
    require_keys,
    subschemas,
)

REQUIRED = ("max_tokens", "messages")
OPTIONS = ("system", "tools", "tool_choice", "output_config", "thinking")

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
    too_long = "prompt is too long: {tokens} tokens > {window} maximum"

    def __init__(self, script, **options):
        super().__init__(script, **options)
        self._paused = []

    def read(self, received):
        body = received.body
        model = self.read_envelope(received)
        require(
            len(_marked(body)) <= 4, "A maximum of 4 blocks with cache_control may be provided."
        )
        _check_thinking(body, model)
        if "tool_choice" in body:
            require(body.get("tools"), "tool_choice may only be given with tools.")
            require(body["tool_choice"] == {"type": "auto"}, "tool_choice: only auto is faked")
        for tool in body.get("tools", ()):
            require_keys(tool, ("name", "input_schema"), ("description", "strict"))
            require(TOOL_NAME.fullmatch(tool["name"]), "tools.name: does not match the pattern")
            require(tool["input_schema"].get("type") == "object", "input_schema: must be an object")
            if tool.get("strict"):
                _check_schema(tool["input_schema"])
        schema = None
        require_keys(body.get("output_config", {}), (), ("format", "effort"))
        if "format" in body.get("output_config", {}):
            require_keys(body["output_config"]["format"], ("type", "schema"))
            require(self.structured_output, f"{model!r} does not support output format.")
            with rejecting_as("output_config.format.schema"):
                _check_schema(schema := body["output_config"]["format"]["schema"])
        return Conversation(
            instructions="".join(each["text"] for each in _blocks(body.get("system", []))),
            messages=self._read_messages(body),
            tools=[tool["name"] for tool in body.get("tools", ())],
            output_schema=schema,
            cap=body["max_tokens"],
            definitions=body.get("tools", []),
        )

    def read_envelope(self, received):
        """Checks the fields that differ between clouds, and gives the model's name."""
        require("anthropic-version" in received.headers, "anthropic-version: header is required")
        require_keys(received.body, ("model", *REQUIRED), (*OPTIONS, "cache_control", "stream"))
        return received.body["model"]

    def image_tokens(self, width, height):
        return min(width * height // 750 + 1, 4784)

    def use_cache(self, received):
        body, prefixes = received.body, received.prefixes
        last = _blocks(body["messages"][-1]["content"])[-1]
        marks = [0] * any("cache_control" in each for each in _blocks(body.get("system", [])))
        marks += [len(prefixes) - 1] * ("cache_control" in body or "cache_control" in last)
        return self.cache.use(None, prefixes, marks)

    def _signature(self, thinking, request, earlier):
        """It binds the reasoning to the system prompt, the tools and every earlier message."""
        history = [(message["role"], _unmarked(message["content"])) for message in earlier]
        system = _unmarked(request.get("system", []))
        return self.sign(thinking, system, request.get("tools"), history)

    def _read_messages(self, body):
        messages = body["messages"]
        require(messages, "messages: at least one message is required")
        conversation, unanswered, used = [], set(), set()
        for index, message in enumerate(messages):
            require_keys(message, ("role", "content"))
            require(message["content"], f"messages.{index}: content must not be empty")
            blocks = _unmarked(message["content"])
            texts = [block["text"] for block in blocks if block["type"] == "text"]
            require(all(text.strip() for text in texts), "text blocks must contain non-whitespace")
            if message["role"] == "user":
                for block in blocks:
                    if block["type"] == "tool_result":
                        conversation.append(_read_result(block, unanswered))
                        continue
                    require(not unanswered, "tool_result blocks must come before any text")
                    text, media = _read_content([block])
                    conversation.append(Said("user", text, media=media))
                require(not unanswered, f"tool_use ids without tool_result: {sorted(unanswered)}")
                continue
            require(message["role"] == "assistant", f"Unexpected role {message['role']}")
            require(not unanswered, f"tool_use ids without tool_result: {sorted(unanswered)}")
            calls = [_read_call(block, used) for block in blocks if block["type"] == "tool_use"]
            unanswered = {each.id for each in calls}
            for block in blocks:
                if block["type"] == "thinking":
                    require_keys(block, ("type", "thinking", "signature"))
                    signature = self._signature(block["thinking"], body, messages[:index])
                    require(block["signature"] == signature, "Invalid signature in thinking block")
            require(
                blocks[-1]["type"] != "thinking" or blocks in self._paused,
                "The final block in an assistant message cannot be `thinking`.",
            )
            conversation.append(Said("assistant", "".join(texts), calls))
        require(not unanswered, f"tool_use ids without tool_result: {sorted(unanswered)}")
        last = messages[-1]
        require(
            last["role"] == "user" or _unmarked(last["content"]) in self._paused,
            "This model does not support assistant message prefill.",
        )
        return conversation

    def write(self, answer, request, input_tokens, output_tokens, truncated):
        content = []
        if answer.thinking is not None:
            signature = self._signature(answer.thinking, request, request["messages"])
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
            "model": request.get("model", "fake"),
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

    def events(self, body, request):
        start = body | {"content": [], "stop_reason": None}
        end = {"type": "message_delta", "delta": {"stop_reason": body["stop_reason"]}}
        if "usage" in body:
            start["usage"] = body["usage"] | {"output_tokens": 1}
            end["usage"] = {"output_tokens": body["usage"]["output_tokens"], "input_tokens": None}
        events = [{"type": "message_start", "message": start}, {"type": "ping"}]
        for index, block in enumerate(body["content"]):
            empty, deltas = _deltas(block, cut=body["stop_reason"] == "max_tokens")
            events += [{"type": "content_block_start", "index": index, "content_block": empty}]
            events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
            events += [{"type": "content_block_stop", "index": index}]
        events += [end, {"type": "message_stop"}]
        return [(event, "text" in event.get("delta", ())) for event in events]

    def write_error(self, error):
        general = "api_error" if error.status >= 500 else "invalid_request_error"
        described = {"type": _ERROR_TYPES.get(error.status, general), "message": error.message}
        if error.quota:
            described["details"] = {"error_code": "enforced_spend_limit_reached"}
        return {"type": "error", "error": described, "request_id": self.new_id("req_")}


def generation(model):
    found = re.search(r"claude-[a-z]+-(\d)(?:-(\d)\b)?", model)
    return found and (int(found[1]), int(found[2] or 0))


def _check_thinking(body, model):
    thinking = body.get("thinking", {"type": "disabled"})
    known = generation(model)
    if thinking["type"] == "enabled":
        require(
            not known or known < (4, 7), "thinking.type.enabled is not supported for this model"
        )
        budget = thinking["budget_tokens"]
        require(1024 <= budget < body["max_tokens"], "budget_tokens: from 1024 to below max_tokens")
    elif thinking["type"] == "adaptive":
        require(not known or known >= (4, 6), "adaptive thinking is not supported on this model")
    effort = body.get("output_config", {}).get("effort", "high")
    require(effort in ("low", "medium", "high", "xhigh", "max"), "output_config.effort: unknown")


def _deltas(block, cut):
    match block["type"]:
        case "text":
            deltas = [{"type": "text_delta", "text": each} for each in pieces(block["text"])]
            return block | {"text": ""}, deltas
        case "thinking":
            deltas = [{"type": "thinking_delta", "thinking": p} for p in pieces(block["thinking"])]
            deltas += [{"type": "signature_delta", "signature": block["signature"]}]
            return block | {"thinking": "", "signature": ""}, deltas
    text = json.dumps(block["input"], ensure_ascii=False) if block["input"] else ""
    fragments = ["", *pieces(text[:-2] if cut else text, 5 + len(text) // 20)]
    return block | {"input": {}}, [
        {"type": "input_json_delta", "partial_json": p} for p in fragments
    ]


def _blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _unmarked(content):
    return [{k: v for k, v in block.items() if k != "cache_control"} for block in _blocks(content)]


def _marked(body):
    blocks = [block for each in body["messages"] for block in _blocks(each["content"])]
    places = [body, *_blocks(body.get("system", [])), *blocks]
    return [each["cache_control"] for each in places if "cache_control" in each]


def _read_content(content):
    texts, media = [], []
    for block in _blocks(content):
        if block["type"] == "text":
            require_keys(block, ("type", "text"))
            texts.append(block["text"])
            continue
        require_keys(block, ("type", "source"), ("title",) * (block["type"] == "document"))
        require_keys(source := block["source"], ("type", "media_type", "data"))
        medium = read_media(source["media_type"], source["data"])
        require(block["type"] == ("image" if medium.size else "document"), "Wrong media_type.")
        if medium.size:
            require(max(medium.size) <= 8000, "image dimensions exceed 8000 pixels")
            require(len(source["data"]) <= 5 << 20, "image exceeds 5 MB maximum")
        media.append(medium)
    return "".join(texts), media


def _read_call(block, used):
    require_keys(block, ("type", "id", "name", "input"), ("caller",))
    require(_CALL_ID.fullmatch(block["id"]), "tool_use.id: does not match the pattern")
    require(block["id"] not in used, "tool_use ids must be unique")
    require(isinstance(block["input"], dict), "tool_use.input: must be an object")
    used.add(block["id"])
    return Call(block["name"], block["input"], block["id"])


def _read_result(block, unanswered):
    require_keys(block, ("type", "tool_use_id"), ("content", "is_error"))
    call_id, (text, media) = block["tool_use_id"], _read_content(block.get("content", ""))
    require(call_id in unanswered, f"unexpected tool_use_id in tool_result: {call_id}")
    require(text or not block.get("is_error"), "content cannot be empty if is_error is true")
    unanswered.remove(call_id)
    return Said("tool", text, call_id=call_id, media=media)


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
