"""The fakes earn trust by refusing what the real services refuse."""

import pytest

from tests.support.fake_anthropic import FakeAnthropic
from tests.support.fake_gemini import FakeGemini
from tests.support.fake_openai import FakeOpenAI
from tests.support.fake_provider import Received, Rejected
from tests.support.fake_responses import FakeResponses

USER = {"role": "user", "content": "Hi"}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "t", "input": {}}]}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": "ok"}
FORGED = {"type": "thinking", "thinking": "Hm.", "signature": "forged"}
CALL = {"id": "a", "type": "function", "function": {"name": "t", "arguments": "{}"}}
CALLED = {"role": "assistant", "tool_calls": [CALL]}
TOOL = {"role": "tool", "tool_call_id": "a", "content": "ok"}
OPEN = {"type": "object", "properties": {}}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def function(name):
    return {"type": "function", "function": {"name": name, "parameters": OPEN}}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"temperature": 0}, "Unknown field"),
        ({"model": "claude-opus-4-7", "thinking": {"type": "enabled"}}, "not supported"),
        ({"messages": [USER, USE, USER]}, "before any text"),
        ({"messages": [USER, USE]}, "without tool_result"),
        ({"messages": [user(RESULT)]}, "unexpected tool_use_id"),
        ({"messages": [USER, USE, user(RESULT), USE, user(RESULT)]}, "unique"),
        ({"messages": [USER, {"role": "assistant", "content": "So"}]}, "prefill"),
        ({"messages": [USER, {"role": "assistant", "content": [FORGED]}, USER]}, "signature"),
        ({"output_config": {"format": {"type": "json_schema", "schema": OPEN}}}, "additional"),
    ],
)
def test_anthropic(changes, words):
    body = {"model": "m", "max_tokens": 9, "messages": [USER]} | changes
    with pytest.raises(Rejected, match=words):
        FakeAnthropic([]).read(Received("", {"anthropic-version": "any"}, body))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"messages": [USER, CALLED, USER, TOOL]}, "no response"),
        ({"messages": [USER, TOOL]}, "must answer"),
        ({"messages": [USER, USER]}, "alternate"),
        ({"messages": [USER, CALLED, TOOL], "model": "gemini"}, "thought_signature"),
        ({"tools": [function("a.b")]}, "function name"),
        ({"tools": [function("t")], "model": "gpt-5.6"}, "reasoning_effort"),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "n", "schema": OPEN, "strict": True},
                }
            },
            "additionalProperties",
        ),
    ],
)
def test_openai(changes, words):
    with pytest.raises(Rejected, match=words):
        FakeOpenAI([]).read(Received("", {}, {"model": "m", "messages": [USER]} | changes))


ITEM = {"type": "function_call", "call_id": "a", "name": "t", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "a", "output": "ok"}
REASONING = {"type": "reasoning", "id": "rs_1", "summary": []}
SIGNED = REASONING | {"encrypted_content": FakeResponses([]).sign("rs_1", [])}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"input": [USER, ITEM, USER]}, "No tool output"),
        ({"input": [USER, OUTPUT]}, "No tool call"),
        ({"input": [USER, SIGNED, USER]}, "following item"),
        ({"input": [USER, REASONING, ITEM, OUTPUT]}, "not found"),
        ({"input": [USER, SIGNED | {"encrypted_content": "x"}, ITEM, OUTPUT]}, "encrypted"),
        ({"tools": [{"type": "function", "name": "t", "parameters": OPEN}]}, "additional"),
        ({"store": True}, "stores nothing"),
    ],
)
def test_responses(changes, words):
    body = {"model": "m", "store": False, "input": [USER]} | changes
    with pytest.raises(Rejected, match=words):
        FakeResponses([]).read(Received("", {}, body))


TEXT = {"text": "Hi"}
ASKS = {"functionCall": {"name": "t", "args": {}}}
SKIPS = ASKS | {"thoughtSignature": "skip_thought_signature_validator"}
ANSWERS = {"functionResponse": {"name": "t", "response": {"output": "ok"}}}


@pytest.mark.parametrize(
    ("turns", "words"),
    [
        ([[TEXT], [ASKS], [ANSWERS]], "missing a thought_signature"),
        ([[TEXT], [ASKS | {"thoughtSignature": "x"}], [ANSWERS]], "Corrupted"),
        ([[TEXT], [SKIPS, ASKS], [ANSWERS]], "number of function response"),
        ([[TEXT], [SKIPS], [ANSWERS, TEXT]], "number of function response"),
        ([[TEXT], [], [TEXT]], "must not be empty"),
        ([[TEXT], [TEXT]], "ending with a model turn"),
    ],
)
def test_gemini(turns, words):
    contents = [{"role": ("user", "model")[n % 2], "parts": each} for n, each in enumerate(turns)]
    with pytest.raises(Rejected, match=words):
        FakeGemini([]).read(Received("", {}, {"contents": contents}))
