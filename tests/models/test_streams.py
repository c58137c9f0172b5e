"""Framing, cuts and silences, and the liberties that servers take with their streams."""

import asyncio
import json
from contextlib import suppress
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailrace.models.dialect import Unfinished
from tailrace.models.framing import MAX_EVENT_BYTES, aws_events, server_sent_events
from tailrace.models.streaming import BrokenStream, StreamReader
from tailrace.ports import CallFailed
from tailrace_schemas.errors import ErrorCode
from tests.models.asking import APIS, dialect_of, request
from tests.models.chunks import arriving, run_at_once
from tests.support.fake_anthropic import FakeAnthropic
from tests.support.fake_clouds import FakeBedrock
from tests.support.fake_openai import FakeOpenAI
from tests.support.fake_provider import Answer, Paced, Verbatim, call
from tests.support.fake_responses import FakeResponses

LINES = st.text(st.characters(codec="utf-8", exclude_characters="\r\n"), min_size=1, max_size=8)


def events_of(framing, *chunks):
    async def collect():
        return [event async for event in framing(arriving(*chunks))]

    return run_at_once(collect())


def split(data, body):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(body)), max_size=8)))
    return [body[start:end] for start, end in pairwise([0, *cuts, len(body)])]


@given(
    st.lists(st.lists(LINES, min_size=1, max_size=3), max_size=4),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["", "\ufeff"]),
    st.sampled_from([[], [": comment"], ["event: x", "id: 1"], [": ping", ""]]),
    st.data(),
)
def test_server_sent_events_however_they_are_split(events, newline, mark, noise, data):
    lines = [line for each in events for line in (*noise, *(f"data: {x}" for x in each), "")]
    body = (mark + "".join(line + newline for line in lines)).encode()
    assert events_of(server_sent_events, *split(data, body)) == ["\n".join(each) for each in events]


@given(st.lists(LINES, max_size=4), st.data())
def test_aws_events_however_they_are_split(texts, data):
    body = b"".join(FakeBedrock([]).frame({"text": text}) for text in texts)
    assert [json.loads(each)["text"] for each in events_of(aws_events, *split(data, body))] == texts


@given(st.data())
def test_a_corrupt_aws_frame_is_never_an_event(data):
    frame = bytearray(FakeBedrock([]).frame({"text": "Hi"}))
    frame[data.draw(st.integers(0, len(frame) - 1))] ^= data.draw(st.integers(1, 255))
    with suppress(Unfinished):
        assert events_of(aws_events, bytes(frame)) == []


def test_an_endless_event_is_refused():
    with pytest.raises(Unfinished, match="limit"):
        events_of(server_sent_events, b"data: ", *[b"x" * 4096] * (MAX_EVENT_BYTES // 4096 + 1))


@pytest.mark.parametrize("kind", [*APIS, FakeBedrock], ids=lambda kind: kind.__name__)
async def test_a_stream_cut_at_any_byte_is_a_failure_or_the_whole_reply(kind):
    fake, dialect = kind([]), dialect_of(kind.api)
    answer = Answer("Hi é", [call("refund", order="A1")])
    whole = fake.write(answer, {"model": "m"}, 10, 5, truncated=False)
    events = fake.events(whole, {"stream_options": {"include_usage": True}})
    frames = [fake.frame(event) for event, _ in events]
    body, framing = b"".join(frames), aws_events if kind is FakeBedrock else server_sent_events
    expected, read = dialect.read(json.dumps(whole).encode(), 99, set()), []
    for length in range(len(body) + 1):
        reader = StreamReader(dialect.assembler(), lambda _: None)
        with suppress(BrokenStream):
            assembled = await reader.read(arriving(body[:length]), framing)
            assert dialect.read(assembled, 99, set()) == expected
            read.append(length)
    assert read[-1] == len(body)
    assert read[0] >= len(b"".join(frames[: len(frames) - fake.after_the_end]).rstrip())


async def test_a_silent_stream_is_given_up(api, connect):
    model = await connect(api([Paced("Hello", asyncio.Event().wait)]), idle_timeout=0.05)
    with pytest.raises(CallFailed, match="idle_timeout") as raised:
        await model.prepare(request()).send(lambda _: None)
    assert (raised.value.code, raised.value.maybe_billed) == (ErrorCode.MODEL_UNAVAILABLE, True)


@pytest.mark.parametrize("error", [OSError, Unfinished, TimeoutError])
async def test_the_callbacks_own_error_comes_out_as_it_is(api, connect, error):
    def on_text(_):
        raise error

    with pytest.raises(error):
        await (await connect(api(["Hello"]))).prepare(request()).send(on_text)


async def test_streams_share_a_connection(api, connect):
    model = await connect(fake := api(["Hello"]))
    for _ in range(5):
        await model.prepare(request()).send(lambda _: None)
    assert len({each.peer for each in fake.requests}) < 5


async def test_a_server_that_cannot_stream_gives_one_piece(connect):
    body = {"choices": [{"message": {"content": "All of it."}, "finish_reason": "stop"}]}
    model, pieces = await connect(FakeOpenAI([Verbatim(body)])), []
    await model.prepare(request()).send(pieces.append)
    assert pieces == ["All of it."]


async def test_a_failed_response_is_classified_by_its_error(connect):
    failed = {"status": "failed", "error": {"code": "insufficient_quota", "message": "Pay."}}
    frame = FakeResponses([]).frame({"type": "response.failed", "response": failed})
    model = await connect(FakeResponses([Verbatim(frame)]))
    with pytest.raises(CallFailed, match="Pay") as raised:
        await model.prepare(request()).send(lambda _: None)
    assert raised.value.code == ErrorCode.MODEL_QUOTA


def reply_from(api, events):
    dialect = dialect_of(api)
    assembler = dialect.assembler()
    for event in events:
        assembler.feed(event if isinstance(event, str) else json.dumps(event))
    return dialect.read(assembler.body(), 99, set())[0]


def chat_reply(*deltas):
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    return reply_from("openai-chat", [*chunks, {"choices": [{"finish_reason": "stop"}]}, "[DONE]"])


def fragment(name, arguments, **fields):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}, **fields}]}


@pytest.mark.parametrize(
    "deltas",
    [
        [fragment("a", "{}", id=""), fragment("b", '{"x":1}', id="")],
        [fragment("a", "{}", id="1", index=0), fragment("b", {"x": 1}, id="2", index=0)],
        [
            fragment("a", "{", id="1", index=0),
            fragment("b", '{"x"', id="2", index=1),
            fragment("a", "}", id="1", index=0),
            fragment(None, ":1}", id="3", index=1),
        ],
    ],
    ids=["no index", "one index", "interleaved"],
)
def test_compatible_servers_number_their_calls_loosely(deltas):
    calls = [(each.name, each.arguments) for each in chat_reply(*deltas).calls]
    assert calls == [("a", "{}"), ("b", '{"x":1}')]


def test_openrouters_reasoning_is_joined_with_its_signature():
    block = {"type": "reasoning.text", "index": 0}
    pieces = [{"text": "Let "}, {"text": "me."}, {"signature": "s"}]
    reply = chat_reply(*({"reasoning_details": [block | piece]} for piece in pieces))
    assert reply.native["message"] == {
        "reasoning_details": [block | {"text": "Let me.", "signature": "s"}]
    }


def test_half_a_call_does_not_run_whatever_the_stop_reason():
    fake = FakeAnthropic([])
    whole = fake.write(Answer(calls=[call("refund", order="A1")]), {}, 10, 5, truncated=False)
    events = [event for event, _ in fake.events(whole, {})]
    del events[-4]
    reply = reply_from("anthropic", events)
    assert (reply.stop, reply.calls) == ("truncated", ())
