"""Any history is accepted, and any body is read or refused cleanly."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailrace.models.dialect import Unfinished, unique_ids
from tailrace.models.failures import UNREADABLE, read_complaint
from tailrace.models.transcript import Transcript
from tailrace_schemas.conversation import Reply, ToolCall, ToolResult, UserMessage
from tests.models.asking import APIS, HELLO, dialect_of, request
from tests.support.fake_provider import Answer, Received, call

DIALECTS = pytest.mark.parametrize(
    ("dialect", "fake"),
    [(dialect_of(fake.api), fake([])) for fake in APIS],
    ids=[fake.api for fake in APIS],
)
TEXT = st.text(max_size=8) | st.sampled_from(["", " \n"])
OUTSIDE_TEXT = TEXT | st.just("file-\udcff")
CALL_IDS = st.sampled_from(["a", "b", "", "call00002", "f.x:0", "x" * 65])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=4,
)


def transcript_of(dialect):
    return Transcript(dialect, request(), "origin", attach=None)


@st.composite
def histories(draw):
    messages, ids = [], ["orphan"]
    for kind in draw(st.lists(st.sampled_from([UserMessage, Reply, ToolResult]), max_size=10)):
        if kind is UserMessage:
            messages.append(UserMessage(draw(OUTSIDE_TEXT)))
        elif kind is ToolResult:
            call_id = draw(st.sampled_from(ids[-4:]))
            messages.append(ToolResult(call_id, "t", draw(OUTSIDE_TEXT), draw(st.booleans())))
        else:
            new = draw(st.lists(CALL_IDS, max_size=3))
            arguments = TEXT | JSON.map(json.dumps)
            calls = tuple(ToolCall(each, draw(TEXT), draw(arguments)) for each in new)
            messages.append(Reply("tool_calls" if calls else "end", draw(TEXT), calls))
            ids += new
    return messages


@st.composite
def damaged(draw, value):
    """The value with one part, at any depth, removed or replaced."""
    if not isinstance(value, dict | list) or not value or draw(st.integers(0, 5)) == 5:
        return draw(JSON)
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy = value.copy()
    if draw(st.integers(0, 5)) == 5:
        del copy[key]
    else:
        copy[key] = draw(damaged(value[key]))
    return copy


@DIALECTS
@given(messages=histories())
def test_any_history_is_accepted_however_it_was_built(dialect, fake, messages):
    stepwise = transcript_of(dialect)
    for length in range(len(messages) + 1):
        encoded = stepwise.encode(messages[:length])
    assert encoded == transcript_of(dialect).encode(messages)
    body = dialect.settings(request(), 99, set())
    body[dialect.history_field] = json.loads(b"[%b]" % encoded)
    conversation = fake.read(Received("", {"anthropic-version": "any"}, body))
    calls = sum(len(each.calls) for each in messages if isinstance(each, Reply))
    assert len(conversation.results) == calls


def test_a_message_is_encoded_once():
    encoded, dialect = [], dialect_of("openai-chat")
    dialect.user_turn = lambda turn: encoded.extend(turn.content) or b"{}"
    transcript = transcript_of(dialect)
    messages = [UserMessage("a"), Reply("end"), UserMessage("b")]
    for length in (1, 1, 3, 3):
        transcript.encode(messages[:length])
    assert encoded == ["a", "b"]


def written_by(fake):
    answer = Answer("Hi", [call("a", x=1), call("b")], "Hm.", cache_read_tokens=3)
    return fake.write(answer, {"model": "m", "messages": []}, 10, 5, truncated=False)


def check_refused_or_sound(dialect, make_body):
    try:
        reply, metered = dialect.read(make_body(), 99, set())
    except (Unfinished, *UNREADABLE):
        return
    assert bool(reply.calls) == (reply.stop == "tool_calls")
    transcript = transcript_of(dialect)
    transcript.encode([HELLO])
    sealed = Reply(reply.stop, reply.text, reply.calls, {transcript.seal(): reply.native})
    assert json.loads(b"[%b]" % transcript.encode([HELLO, sealed]))
    if metered:
        usage = metered.usage
        assert 0 <= usage.cache_read_tokens + usage.cache_write_tokens <= usage.input_tokens


@DIALECTS
@given(data=st.data())
def test_a_damaged_reply_is_refused_or_sound(dialect, fake, data):
    body = json.dumps(data.draw(damaged(written_by(fake)))).encode()
    check_refused_or_sound(dialect, lambda: body)


@DIALECTS
@given(data=st.data())
def test_a_damaged_stream_is_refused_or_sound(dialect, fake, data):
    asked = {"stream_options": {"include_usage": True}}
    events = [event for event, _ in fake.events(written_by(fake), asked)]
    spoilt = data.draw(st.integers(0, len(events) - 1))
    events[spoilt] = data.draw(damaged(events[spoilt]))

    def assemble():
        assembler = dialect.assembler()
        for event in events:
            assert isinstance(
                assembler.feed(event if event == "[DONE]" else json.dumps(event)), str
            )
        return assembler.body()

    check_refused_or_sound(dialect, assemble)


@given(damaged({"error": {"message": "No.", "type": "t", "code": 429, "details": {"a": 1}}}))
def test_a_damaged_error_is_still_read(body):
    complaint = read_complaint(json.dumps(body).encode())
    assert complaint is None or isinstance(complaint.message, str)


IDS = st.sampled_from(["a", "b", "call00001", "call00002", "call00003"])


@given(st.lists(st.none() | st.just("") | IDS), st.sets(IDS))
def test_ids_come_out_unique(offered, used):
    ids = unique_ids(offered, used)
    assert len({*ids} - used - {"", None}) == len(offered)
