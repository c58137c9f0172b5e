"""Bodies that the real services sent, replayed through the adapters."""

import json
from pathlib import Path

import pytest

from tailrace_schemas.conversation import Usage
from tailrace_schemas.errors import ErrorCode
from tests.models.asking import HELLO, ask, failure_of
from tests.support.fake_anthropic import FakeAnthropic
from tests.support.fake_openai import FakeOpenAI
from tests.support.fake_provider import Verbatim

RECORDINGS = Path(__file__).parents[3] / "shared/data/provider-responses"
pytestmark = pytest.mark.skipif(not RECORDINGS.is_dir(), reason="the recordings are absent")


@pytest.fixture
def replay(connect):
    async def replay(name, status=200):
        provider = FakeAnthropic if name.startswith("anthropic") else FakeOpenAI
        turns = [Verbatim((RECORDINGS / f"{name}.json").read_bytes(), status), "Accepted."]
        return await connect(fake := provider(turns)), fake

    return replay


@pytest.mark.parametrize(
    ("name", "stop", "text", "calls", "usage"),
    [
        ("anthropic-parallel-tools", "tool_calls", "I'll help", 4, Usage(423, 202)),
        ("anthropic-cache-read", "end", "Python is", 0, Usage(1532, 33, 1111, 418)),
        ("anthropic-redacted-thinking", "end", "I notice", 0, Usage(92, 196)),
        ("openai-chat-cached", "end", "OK", 0, Usage(4020, 4, 4012)),
        ("openai-compatible-deepseek-reasoning-tool", "tool_calls", "Let", 1, Usage(563, 116, 512)),
        ("openai-compatible-tool-without-id", "tool_calls", "", 1, Usage(35, 74)),
        ("openai-compatible-huggingface-truncated", "truncated", "<think>", 0, Usage(4, 100)),
    ],
)
async def test_replies(replay, name, stop, text, calls, usage):
    model, _ = await replay(name)
    completion = await ask(model)
    reply = completion.reply
    assert (reply.stop, completion.usage) == (stop, usage)
    assert reply.text.startswith(text)
    assert len({each.id for each in reply.calls} - {""}) == calls
    assert all(isinstance(json.loads(each.arguments), dict) for each in reply.calls)
    assert (await ask(model, HELLO, reply, HELLO)).reply.text == "Accepted."


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("anthropic-redacted-thinking", "content"),
        ("openai-compatible-deepseek-reasoning-tool", "reasoning_content"),
        ("openai-compatible-tool-without-id", "extra_content"),
    ],
)
async def test_reasoning_goes_back_verbatim(replay, name, field):
    model, fake = await replay(name)
    await ask(model, HELLO, (await ask(model)).reply, HELLO)
    recorded = json.loads((RECORDINGS / f"{name}.json").read_bytes())
    original = recorded["choices"][0]["message"] if "choices" in recorded else recorded
    [sent] = [each for each in fake.requests[1].body["messages"] if each["role"] == "assistant"]
    assert sent[field] == original[field]


@pytest.mark.parametrize(
    ("name", "status", "code", "words"),
    [
        ("anthropic-not-found", 404, ErrorCode.MODEL_REJECTED, "claude-sonet-4-5"),
        ("openai-chat-bad-request", 400, ErrorCode.MODEL_REJECTED, "does not support 'system'"),
        ("openai-compatible-openrouter-rate-limit", 429, ErrorCode.MODEL_UNAVAILABLE, "Provider"),
    ],
)
async def test_errors(replay, name, status, code, words):
    model, _ = await replay(name, status)
    failure = await failure_of(model)
    assert (failure.code, failure.maybe_billed) == (code, False)
    assert words in failure.message
