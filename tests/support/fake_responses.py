"""The Responses API, as strict as OpenAI's."""

import json

from tests.support.fake_openai import FakeOpenAIBase, check_strict, read_data_url
from tests.support.fake_provider import (
    TOOL_NAME,
    Call,
    Conversation,
    Said,
    pieces,
    rejecting_as,
    require,
    require_keys,
)

_OPTIONS = (
    *("instructions", "max_output_tokens", "tools", "text", "reasoning", "include"),
    *("prompt_cache_key", "service_tier", "stream", "tool_choice", "parallel_tool_calls"),
)
_RULERS = "system", "developer"


class FakeResponses(FakeOpenAIBase):
    api = "openai-responses"
    path = "/responses"
    too_long = "Your input exceeds the context window of this model. Please adjust your input."

    def __init__(self, script, **options):
        super().__init__(script, **options)
        self._follows = {}
        """For each item that came after reasoning, the id of that reasoning."""

    def read(self, received):
        body = received.body
        require_keys(body, ("model", "input", "store"), _OPTIONS)
        require(body["store"] is False, "A client that keeps its own history stores nothing.")
        require(body.get("max_output_tokens", 16) >= 16, "max_output_tokens: expected at least 16.")
        require_keys(body.get("reasoning", {}), (), ("effort", "summary"))
        require(body.get("tool_choice", "auto") == "auto", "tool_choice: only auto is faked")
        tools = _functions(body.get("tools", ()))
        for tool in tools:
            require_keys(tool, ("type", "name", "parameters"), ("description", "strict"))
            require(TOOL_NAME.fullmatch(tool["name"]), "Invalid function name.")
            if tool.get("strict", True):
                check_strict(tool["parameters"])
        rules = [_read_said(each).text for each in body["input"] if each.get("role") in _RULERS]
        items = [each for each in body["input"] if each.get("role") not in _RULERS]
        return Conversation(
            instructions="".join([body.get("instructions", ""), *rules]),
            messages=self._read_items(items),
            tools=[tool["name"] for tool in tools],
            output_schema=self._read_format(body["text"]["format"]) if "text" in body else None,
            cap=body.get("max_output_tokens"),
            definitions=body.get("tools", []),
        )

    def _read_format(self, described):
        require(self.structured_output, "'text.format' of type 'json_schema' is not supported.")
        with rejecting_as("Invalid schema for response_format"):
            require_keys(described, ("type", "name", "schema"), ("strict",))
            check_strict(described["schema"])
        return described["schema"]

    def _read_items(self, items):
        require(items, "'input' is empty.")
        conversation, unanswered, used, reasoning = [], set(), set(), None
        for item in items:
            kind = item.get("type", "message")
            if kind == "function_call_output" or item.get("role") == "user":
                require(not reasoning, "A reasoning item came without its following item.")
                conversation.append(_read_input(item, unanswered))
                continue
            if not conversation or conversation[-1].role != "assistant":
                require(not unanswered, f"No tool output found for {sorted(unanswered)}.")
                conversation.append(Said("assistant", ""))
            if kind == "reasoning":
                require_keys(item, ("type", "id", "summary"), ("encrypted_content", "status"))
                require("encrypted_content" in item, f"Item {item['id']} not found.", 404)
                expected = self.sign(item["id"], item["summary"])
                require(item["encrypted_content"] == expected, "Invalid encrypted content.")
                reasoning = item["id"]
                continue
            needed = self._follows.get(item.get("id"), reasoning)
            require(needed == reasoning, "An item came without its required 'reasoning' item.")
            reasoning = None
            if kind == "function_call":
                conversation[-1].calls.append(_read_call(item, used))
                unanswered.add(item["call_id"])
            else:
                conversation[-1].text += _read_message(item)
        require(not reasoning, "A reasoning item came without its following item.")
        require(not unanswered, f"No tool output found for {sorted(unanswered)}.")
        return conversation

    def write(self, answer, request, input_tokens, output_tokens, truncated):
        status = answer.stop or ("incomplete" if truncated else "completed")
        finished = status == "completed"
        output = []
        if answer.refused or answer.text:
            part = {"type": "output_text", "text": answer.text, "annotations": []}
            if answer.refused:
                part = {"type": "refusal", "refusal": answer.text or "I cannot help with that."}
            message = {"type": "message", "id": self.new_id("msg_"), "role": "assistant"}
            output += [message | {"status": "completed", "content": [part]}]
            if answer.thinking is not None:
                output[0]["phase"] = "commentary" if answer.calls else "final_answer"
        for each in answer.calls:
            text = each.arguments if isinstance(each.arguments, str) else json.dumps(each.arguments)
            call = {"type": "function_call", "id": self.new_id("fc_"), "name": each.tool}
            call["call_id"] = self.new_id("call_") if each.id is None else each.id
            output += [call | {"arguments": text, "status": status if finished else "incomplete"}]
        if answer.thinking is not None:
            item_id, summary = (
                self.new_id("rs_"),
                [{"type": "summary_text", "text": answer.thinking}],
            )
            self._follows |= {item["id"]: item_id for item in output[:1]}
            item = {"type": "reasoning", "id": item_id, "summary": summary}
            output.insert(0, item | {"encrypted_content": self.sign(item_id, summary)})
        return {
            "id": self.new_id("resp_"),
            "object": "response",
            "model": request["model"],
            "status": "completed" if finished else "incomplete",
            "error": None,
            "incomplete_details": None
            if finished
            else {"reason": answer.stop or "max_output_tokens"},
            "output": output,
            "usage": {
                "input_tokens": input_tokens,
                "output_tokens": output_tokens,
                "total_tokens": input_tokens + output_tokens,
                "input_tokens_details": {
                    "cached_tokens": answer.cache_read_tokens,
                    "cache_write_tokens": answer.cache_write_tokens,
                },
            },
        }

    def events(self, body, request):
        started = body | {"status": "in_progress", "output": [], "usage": None}
        events = [("created", {"response": started})]
        for index, item in enumerate(body["output"]):
            empty, deltas = _deltas(item)
            inner = [("output_item.added", {"item": empty}), *deltas]
            inner += [("output_item.done", {"item": item})]
            events += [(kind, {"output_index": index} | fields) for kind, fields in inner]
        events += [(body["status"], {"response": body})]
        return [
            (
                {"type": f"response.{kind}", "sequence_number": n} | fields,
                kind == "output_text.delta",
            )
            for n, (kind, fields) in enumerate(events)
        ]

    def frame_error(self, error):
        described = self.write_error(error)["error"]
        code = described["code"] or ("server_error" if error.status >= 500 else "invalid_prompt")
        return self.frame({"type": "error", "code": code, "message": error.message, "param": None})


def _deltas(item):
    match item:
        case {"type": "reasoning", "summary": [{"text": text}]}:
            kind, empty = "reasoning_summary_text", {"summary": [], "encrypted_content": "partial"}
        case {"type": "function_call", "arguments": text}:
            kind, empty = "function_call_arguments", {"arguments": "", "status": "in_progress"}
        case {"content": [{"type": kind, "text": text} | {"type": kind, "refusal": text}]}:
            empty = {"content": [], "status": "in_progress"}
    return item | empty, [
        (f"{kind}.delta", {"item_id": item["id"], "delta": p})
        for p in pieces(text, 5 + len(text) // 99)
    ]


def _functions(tools):
    found = []
    for tool in tools:
        if tool.get("type") == "namespace":
            require_keys(tool, ("type", "name", "description", "tools"))
        found += tool["tools"] if tool.get("type") == "namespace" else [tool]
    return found


def _read_said(item):
    require_keys(item, ("role", "content"), ("type", "id"))
    require(item.get("id", "msg").startswith("msg"), "Expected an ID that begins with 'msg'.")
    text, media = _read_content(item["content"])
    return Said(item["role"], text, media=media)


def _read_input(item, unanswered):
    if item.get("role") == "user":
        return _read_said(item)
    require_keys(item, ("type", "call_id", "output"), ("id",))
    require(item["call_id"] in unanswered, f"No tool call found for output {item['call_id']}.")
    unanswered.remove(item["call_id"])
    text, media = _read_content(item["output"])
    return Said("tool", text, call_id=item["call_id"], media=media)


def _read_content(content):
    if isinstance(content, str):
        return content, []
    texts, media = [], []
    for part in content:
        if part["type"] == "input_image":
            require_keys(part, ("type", "image_url"), ("detail",))
            media.append(read_data_url(part["image_url"]))
        elif part["type"] == "input_file":
            require_keys(part, ("type", "filename", "file_data"), ("detail",))
            media.append(read_data_url(part["file_data"]))
        else:
            require(part["type"] == "input_text", f"Invalid value: {part['type']!r}.")
            texts.append(part["text"])
    return "".join(texts), media


def _read_call(item, used):
    require_keys(item, ("type", "call_id", "name", "arguments"), ("id", "status"))
    require(item.get("id", "fc").startswith("fc"), "Expected an ID that begins with 'fc'.")
    require(0 < len(item["call_id"]) <= 64, "A call_id has 1 to 64 characters.")
    require(item["call_id"] not in used, "Duplicate call_id.")
    require(TOOL_NAME.fullmatch(item["name"]), "Invalid function name.")
    used.add(item["call_id"])
    return Call(item["name"], json.loads(item["arguments"]), item["call_id"])


def _read_message(item):
    require_keys(item, ("role", "content"), ("type", "id", "status", "phase"))
    require(item["role"] == "assistant", f"Invalid role: {item['role']}")
    if isinstance(item["content"], str):
        return item["content"]
    require(all(part["type"] == "output_text" for part in item["content"]), "Expected output_text.")
    return "".join(part["text"] for part in item["content"])
