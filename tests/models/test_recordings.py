"""Bodies that the real services sent, replayed through the adapters."""

import json
from pathlib import Path

import pytest

from tailrace.models.framing import server_sent_events
from tailrace.models.streaming import BrokenStream, StreamReader
from tailrace.ports import CallFailed
from tailrace_schemas.conversation import ToolResult, Usage
from tailrace_schemas.errors import ErrorCode
from tests.models.asking import APIS, HELLO, dialect_of, request
from tests.models.chunks import arriving, run_at_once
from tests.support.fake_provider import Verbatim

RECORDINGS = Path(__file__).parents[3] / "shared/data/provider-responses"
pytestmark = pytest.mark.skipif(not RECORDINGS.is_dir(), reason="the recordings are absent")

CALLS = "tool_calls"
REPLIES = {
    "anthropic-parallel-tools.json": (CALLS, "I'll help", 4, Usage(423, 202)),
    "anthropic-cache-read.json": ("end", "Python is", 0, Usage(1532, 33, 1111, 418)),
    "anthropic-redacted-thinking.json": ("end", "I notice", 0, Usage(92, 196)),
    "anthropic-thinking.sse": ("end", "Here are", 0, Usage(43, 282)),
    "anthropic-tool.sse": (CALLS, "I'll check the current weather", 1, Usage(377, 65)),
    "openai-chat-cached.json": ("end", "OK", 0, Usage(4020, 4, 4012)),
    "openai-chat-parallel-tools.sse": (CALLS, "", 2, Usage(149, 60)),
    "openai-chat-refusal.sse": ("refused", "I'm sorry", 0, Usage(79, 11)),
    "openai-compatible-deepseek-reasoning-tool.json": (CALLS, "Let", 1, Usage(563, 116, 512)),
    "openai-compatible-tool-without-id.json": (CALLS, "", 1, Usage(35, 74)),
    "openai-compatible-huggingface-truncated.json": ("truncated", "<think>", 0, Usage(4, 100)),
    "openai-responses-cached.json": ("end", "OK", 0, Usage(4020, 5, 4012)),
    "openai-responses-reasoning-tool.json": (CALLS, "", 1, Usage(40, 148)),
    "openai-responses-tool.sse": (CALLS, "", 1, Usage(255, 16)),
    "gemini-parallel-tools.json": (CALLS, "", 3, Usage(83, 220)),
    "gemini-tool-signature.sse": (CALLS, "", 1, Usage(29, 212)),
    "gemini-truncated.json": ("truncated", "The capital of France is", 0, Usage(15, 5)),
    "gemini-safety.json": ("refused", "", 0, Usage(14, 0)),
    "gemini-text.sse": ("end", "The capital of France is Paris.\n", 0, Usage(13, 8)),
}
REJECTED, AGAIN = ErrorCode.MODEL_REJECTED, ErrorCode.MODEL_UNAVAILABLE
ERRORS = {
    "anthropic-not-found.json": (404, REJECTED, "claude-sonet-4-5"),
    "openai-chat-bad-request.json": (400, REJECTED, "does not support 'system'"),
    "openai-responses-bad-request.json": (400, REJECTED, "below minimum"),
    "openai-compatible-openrouter-rate-limit.json": (429, AGAIN, "Provider"),
    "openai-compatible-openrouter-stream-error.sse": (200, REJECTED, "Token limit reached"),
}
STREAMS = [name for name in REPLIES | ERRORS if name.endswith(".sse")]
PIECES = pytest.mark.parametrize("piece_bytes", [None, 7])


def fake_for(name):
    return next(fake for fake in APIS if name.replace("compatible", "chat").startswith(fake.api))


@pytest.fixture
def replay(connect):
    async def replay(name, status=200, piece_bytes=None):
        turn = Verbatim((RECORDINGS / name).read_bytes(), status, piece_bytes=piece_bytes)
        model, pieces = await connect(fake_for(name)([turn])), []
        completion = await model.prepare(request()).send(pieces.append if name in STREAMS else None)
        assert name not in STREAMS or "".join(pieces) == completion.reply.text
        return model, completion

    return replay


@PIECES
@pytest.mark.parametrize("name", REPLIES)
async def test_replies(replay, name, piece_bytes):
    stop, text, calls, usage = REPLIES[name]
    _, completion = await replay(name, piece_bytes=piece_bytes)
    reply = completion.reply
    assert (reply.stop, completion.usage) == (stop, usage)
    assert reply.text.startswith(text) if text else not reply.text
    assert len({each.id for each in reply.calls} - {""}) == calls
    assert all(isinstance(json.loads(each.arguments), dict) for each in reply.calls)


@pytest.mark.parametrize(
    ("name", "tool", "arguments"),
    [
        ("anthropic-tool.sse", "get_weather", {"location": "Paris"}),
        (
            "openai-chat-parallel-tools.sse",
            "get_stock_price",
            {"ticker": "AAPL", "exchange": "NASDAQ"},
        ),
        ("openai-responses-tool.sse", "get_capital", {"country": "France"}),
    ],
)
async def test_fragments_make_a_call(replay, name, tool, arguments):
    last = (await replay(name))[1].reply.calls[-1]
    assert (last.name, json.loads(last.arguments)) == (tool, arguments)


@PIECES
@pytest.mark.parametrize("name", ERRORS)
async def test_errors(replay, name, piece_bytes):
    status, code, words = ERRORS[name]
    with pytest.raises(CallFailed, match=words) as raised:
        await replay(name, status, piece_bytes)
    assert (raised.value.code, raised.value.maybe_billed) == (code, status == 200)


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("anthropic-redacted-thinking.json", "data"),
        ("anthropic-thinking.sse", "signature"),
        ("openai-compatible-deepseek-reasoning-tool.json", "reasoning_content"),
        ("openai-compatible-tool-without-id.json", "thought_signature"),
        ("openai-responses-reasoning-tool.json", "encrypted_content"),
        ("openai-responses-cached.json", "phase"),
        ("gemini-parallel-tools.json", "thoughtSignature"),
        ("gemini-tool-signature.sse", "thoughtSignature"),
    ],
)
async def test_reasoning_goes_back_verbatim(replay, name, field):
    def value(text):
        return json.JSONDecoder().raw_decode(text.rpartition(f'"{field}":')[2].lstrip())[0]

    model, completion = await replay(name)
    results = [ToolResult(each.id, each.name, "ok") for each in completion.reply.calls]
    sent = model.prepare(request(HELLO, completion.reply, *results, HELLO)).body
    assert value(sent.decode()) == value((RECORDINGS / name).read_text())


def assembled(name, *chunks):
    dialect, pieces = dialect_of(fake_for(name).api), []
    reader = StreamReader(dialect.assembler(), pieces.append)
    try:
        body = run_at_once(reader.read(arriving(*chunks), server_sent_events))
    except BrokenStream as broken:
        return broken.complaint
    return dialect.read(body, 9999, set()), pieces


@pytest.mark.parametrize("name", STREAMS)
async def test_a_stream_split_at_every_byte(name):
    body = (RECORDINGS / name).read_bytes()
    assert assembled(name, *(body[n : n + 1] for n in range(len(body)))) == assembled(name, body)


@pytest.mark.slow
@pytest.mark.parametrize("name", STREAMS)
async def test_a_stream_split_in_two_at_any_byte(name):
    body = (RECORDINGS / name).read_bytes()
    whole = assembled(name, body)
    assert all(assembled(name, body[:n], body[n:]) == whole for n in range(len(body)))
