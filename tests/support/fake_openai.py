"""Chat Completions, as strict as OpenAI's, or as the compatible servers'."""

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

_OPTIONS = (
    *("max_tokens", "max_completion_tokens", "tools", "response_format", "store"),
    *("reasoning_effort", "prompt_cache_key", "service_tier", "stream", "stream_options"),
    "tool_choice",
)
_NOT_STRICT = {"allOf", "oneOf", "not", "if", "then", "else", "patternProperties", "prefixItems"}


class FakeOpenAIBase(FakeProvider):
    """What OpenAI's two APIs share."""

    prefix = "/v1"

    def use_cache(self, received):
        read, written = self.cache.use(received.body.get("prompt_cache_key"), received.prefixes)
        return read, written if received.body["model"].startswith("gpt-5.6") else 0

    def write_error(self, error):
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        code = "rate_limit_exceeded" if error.status == 429 else None
        param = None
        if error.quota:
            kind = code = "insufficient_quota"
        if error.message.startswith("Unsupported parameter: 'max_tokens'"):
            code, param = "unsupported_parameter", "max_tokens"
        return {"error": {"message": error.message, "type": kind, "param": param, "code": code}}


class FakeOpenAI(FakeOpenAIBase):
    """`caps` says which output caps the server knows.

    - `both`: either, as vLLM does.
    - `max_tokens`: it silently ignores `max_completion_tokens`, as Ollama does.
    - `max_completion_tokens`: it rejects `max_tokens`, as OpenAI's reasoning models do.

    For a model with `gemini` in its name, it signs calls and wants the signatures back. Like many
    chat templates, it refuses two turns in a row from one role.
    """

    api = "openai-chat"
    path = "/chat/completions"
    after_the_end = 2
    too_long = (
        "This model's maximum context length is {window} tokens. However, your messages resulted "
        "in {tokens} tokens. Please reduce the length of the messages."
    )

    def __init__(self, script, *, caps="both", **options):
        super().__init__(script, **options)
        self.caps = caps
        self._signatures = {"skip_thought_signature_validator"}
        self._reasoning = {None}

    def read(self, received):
        body = received.body
        require_keys(body, ("model", "messages"), _OPTIONS)
        require("stream_options" not in body or body.get("stream"), "stream_options needs stream.")
        require(body["messages"], "'messages' is empty.")
        require(body.get("tools") != [], "'tools' is empty.")
        require("tool_choice" not in body or "tools" in body, "'tool_choice' needs 'tools'.")
        require(body.get("tool_choice", "auto") == "auto", "tool_choice: only auto is faked")
        for tool in body.get("tools", ()):
            require_keys(tool, ("type", "function"))
            function = tool["function"]
            require_keys(function, ("name",), ("description", "parameters", "strict"))
            require(TOOL_NAME.fullmatch(function["name"]), "Invalid function name.")
            require(function["parameters"].get("type") == "object", "Parameters must be an object.")
            if function.get("strict"):
                check_strict(function["parameters"])
        if body["model"].startswith("gpt-5.6") and "tools" in body:
            require(
                body.get("reasoning_effort") == "none",
                "Function tools with reasoning_effort are not supported in /v1/chat/completions.",
            )
        messages = self._read_messages(body["messages"], body["model"])
        return Conversation(
            instructions="".join(said.text for said in messages if said.role == "system"),
            messages=[said for said in messages if said.role != "system"],
            tools=[tool["function"]["name"] for tool in body.get("tools", ())],
            output_schema=self._read_format(body.get("response_format")),
            cap=self._read_cap(body),
            definitions=body.get("tools", []),
        )

    def _read_format(self, response_format):
        if response_format is None:
            return None
        require(self.structured_output, "This response_format type is unavailable now")
        with rejecting_as("Invalid schema for response_format"):
            return _read_schema(response_format)

    def _read_cap(self, body):
        if self.caps == "max_tokens":
            return body.get("max_tokens")
        require(
            self.caps == "both" or "max_tokens" not in body,
            "Unsupported parameter: 'max_tokens' is not supported with this model. "
            "Use 'max_completion_tokens' instead.",
        )
        return body.get("max_completion_tokens", body.get("max_tokens"))

    def _read_messages(self, messages, model):
        conversation, unanswered = [], set()
        for message in messages:
            role, text = message.get("role"), message.get("content")
            if role == "tool":
                require_keys(message, ("role", "content", "tool_call_id"))
                call_id = message["tool_call_id"]
                require(
                    call_id in unanswered, "A 'tool' message must answer preceding 'tool_calls'."
                )
                require(isinstance(text, str), "'content' must be a string.")
                unanswered.remove(call_id)
                conversation.append(Said("tool", text, call_id=call_id))
                continue
            require(not unanswered, f"These tool_call_ids have no response: {sorted(unanswered)}")
            require(not conversation or conversation[-1].role != role, "Roles must alternate.")
            if role == "assistant":
                extras = ("content", "tool_calls", "refusal", "reasoning_content", "extra_content")
                require_keys(message, ("role",), extras)
                require(message.get("tool_calls") != [], "'tool_calls' is empty.")
                calls = [self._read_call(each) for each in message.get("tool_calls", ())]
                require(calls or text, "'content' is required without calls.")
                reasoning = message.get("reasoning_content")
                require(reasoning in self._reasoning, "'reasoning_content' is unsupported.")
                if calls and "gemini" in model:
                    self._check_signature(message["tool_calls"][0])
                unanswered = {each.id for each in calls}
                require(len(unanswered) == len(calls), "Duplicate tool call id.")
                conversation.append(Said(role, text or "", calls))
            else:
                require(role in ("system", "user"), f"Invalid role: {role}")
                require_keys(message, ("role", "content"))
                text, media = _read_content(text)
                conversation.append(Said(role, text, media=media))
        require(not unanswered, f"These tool_call_ids have no response: {sorted(unanswered)}")
        return conversation

    def _check_signature(self, call):
        signature = call.get("extra_content", {}).get("google", {}).get("thought_signature")
        require(signature in self._signatures, "Function call is missing a thought_signature.")

    def _read_call(self, call):
        require_keys(call, ("id", "type", "function"), ("extra_content",))
        require_keys(call["function"], ("name", "arguments"))
        require(0 < len(call["id"]) <= 40, "A tool call id has 1 to 40 characters.")
        require(TOOL_NAME.fullmatch(call["function"]["name"]), "Invalid function name.")
        try:  # vLLM and Ollama parse the arguments of earlier calls, for the chat template.
            arguments = json.loads(call["function"]["arguments"])
        except (ValueError, TypeError):
            arguments = None
        require(isinstance(arguments, dict), "Invalid tool call arguments.")
        return Call(call["function"]["name"], arguments, call["id"])

    def write(self, answer, request, input_tokens, output_tokens, truncated):
        message = {"role": "assistant", "content": answer.text or None, "refusal": None}
        if answer.refused:
            message |= {"content": None, "refusal": answer.text or "I cannot help with that."}
        if answer.thinking is not None:
            message["reasoning_content"] = answer.thinking
            self._reasoning.add(answer.thinking)
        if answer.calls:
            message["tool_calls"] = [self._write_call(each) for each in answer.calls]
            if "gemini" in request["model"]:
                self._signatures.add(signature := self.new_id("signature-"))
                extra = {"google": {"thought_signature": signature}}
                message["tool_calls"][0]["extra_content"] = extra
        natural = "length" if truncated else "tool_calls" if answer.calls else "stop"
        return {
            "id": self.new_id("chatcmpl-"),
            "object": "chat.completion",
            "created": 0,
            "model": request["model"],
            "choices": [{"index": 0, "message": message, "finish_reason": answer.stop or natural}],
            "usage": {
                "prompt_tokens": input_tokens,
                "completion_tokens": output_tokens,
                "total_tokens": input_tokens + output_tokens,
                "prompt_tokens_details": {
                    "cached_tokens": answer.cache_read_tokens,
                    "cache_write_tokens": answer.cache_write_tokens,
                },
            },
        }

    def events(self, body, request):
        [choice] = body["choices"]
        message, deltas = choice["message"], [{"role": "assistant", "content": ""}]
        for name in ("reasoning_content", "content", "refusal"):
            if message.get(name) is not None:
                deltas += [{name: piece} for piece in pieces(message[name]) or [""]]
        for index, each in enumerate(message.get("tool_calls", ())):
            text = each["function"]["arguments"]
            fragments = [each | {"function": each["function"] | {"arguments": ""}}]
            fragments += [{"function": {"arguments": p}} for p in pieces(text, 5 + len(text) // 20)]
            deltas += [{"tool_calls": [{"index": index} | fragment]} for fragment in fragments]
        chunk = {key: body[key] for key in ("id", "created", "model")}
        chunk["object"] = "chat.completion.chunk"

        def with_choice(delta, reason=None):
            return chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}

        wanted = request.get("stream_options", {}).get("include_usage")
        usage = chunk | {"choices": [], "usage": body.get("usage") if wanted else None}
        ending = [with_choice({}, choice["finish_reason"]), usage, "[DONE]"]
        said = [(with_choice(delta), bool(delta.get("content"))) for delta in deltas]
        return said + [(event, False) for event in ending]

    def frame(self, event):
        return b"data: [DONE]\n\n" if event == "[DONE]" else super().frame(event)

    def _write_call(self, call):
        arguments = (
            call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments)
        )
        return {
            "id": self.new_id("call_") if call.id is None else call.id,
            "type": "function",
            "function": {"name": call.tool, "arguments": arguments},
        }


def read_data_url(url):
    found = re.fullmatch(r"data:([a-z/]+);base64,(.*)", url)
    require(found, "Expected a base64 data URL.")
    return read_media(*found.groups())


def _read_content(content):
    if isinstance(content, str):
        return content, []
    texts, media = [], []
    for part in content:
        require(part["type"] in ("text", "image_url", "file"), "Invalid content part type.")
        require_keys(part, ("type", part["type"]))
        if part["type"] == "text":
            texts.append(part["text"])
        elif part["type"] == "file":
            require_keys(part["file"], ("filename", "file_data"))
            media.append(read_data_url(part["file"]["file_data"]))
        else:
            media.append(read_data_url(part["image_url"]["url"]))
    return "".join(texts), media


def _read_schema(response_format):
    require_keys(response_format, ("type", "json_schema"))
    described = response_format["json_schema"]
    require_keys(described, ("name", "schema"), ("strict", "description"))
    require(TOOL_NAME.fullmatch(described["name"]), "Invalid schema name.")
    schema = described["schema"]
    require(schema.get("type") == "object", "The schema must be of type 'object'.")
    if described.get("strict"):
        check_strict(schema)
    return schema


def check_strict(schema):
    require("anyOf" not in schema, "The root must not be 'anyOf'.")
    require(_levels(schema) <= 10, "More than 10 levels of nesting.")
    nodes = list(subschemas(schema))
    require(sum(len(node.get("properties", ())) for node in nodes) <= 5000, "Too many properties.")
    for node in nodes:
        require(not (found := _NOT_STRICT & {*node}), f"Not permitted: {sorted(found)}")
        require({"type", "anyOf", "$ref"} & {*node}, "A schema must have a 'type' key.")
        require("$ref" not in node or len(node) == 1, "$ref cannot have keywords.")
        require(node.get("type") != "array" or "items" in node, "An array needs 'items'.")
        if node.get("type") == "object":
            require(
                node.get("additionalProperties") is False, "additionalProperties must be false."
            )
            names = {*node.get("properties", ())}
            require({*node.get("required", ())} == names, "'required' must list every property.")


def _levels(schema):
    inner = [*schema.get("properties", {}).values(), *schema.get("anyOf", ())]
    inner += [schema["items"]] if "items" in schema else []
    return ("properties" in schema) + max(map(_levels, inner), default=0)
