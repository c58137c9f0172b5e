import json
from base64 import b64encode
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote

import pytest
from cloudevents.core.bindings import http
from cloudevents.core.v1.event import CloudEvent
from hypothesis import given
from hypothesis import strategies as st

from tailrace_schemas.cloudevent import Incoming, NoData, from_http, from_nats, salvage, task_in
from tailrace_schemas.cloudevent_json import deeper_than
from tailrace_schemas.errors import ErrorCode, Invalid
from tailrace_schemas.task import (
    MAX_BATCH_BYTES,
    MAX_BATCH_TASKS,
    MAX_TASK_BYTES,
    MAX_TASK_DEPTH,
)
from tests.schemas.samples import BINARY, JSON_VALUES, STRUCTURED, TRACE, event

CASES = Path(__file__).parents[3] / "shared/data/cloudevents/cases.jsonl"
BATCH = {"content-type": "application/cloudevents-batch+json"}
ATTRIBUTE_TEXT = st.text(st.characters(exclude_categories=["Cc", "Cs", "Cn"]), min_size=1)


def refusal(headers, body, read=from_http):
    with pytest.raises(Invalid) as raised:
        read(headers, body)
    return raised.value.info


@pytest.mark.skipif(not CASES.exists(), reason="the conformance cases are not here")
def test_conformance_cases():
    def is_accepted(case):
        try:
            from_http(case["headers"], case["body"].encode())
        except Invalid:
            return False
        return True

    cases = [json.loads(line) for line in CASES.read_text().splitlines()]
    assert cases
    assert [case["name"] for case in cases if is_accepted(case) != case["valid"]] == []


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("specversion", ["1.0"], [None, "0.3", "1", 1.0, ""]),
        ("id", ["a b", "é" * 512, "\u00a0"], [None, "", 7, "é" * 513, "a\n", "\x85", "\U0001fffe"]),
        ("type", ["x"], [None, "", ["x"], "\ufdd0"]),
        (
            "source",
            ["shop", "urn:a:b", "?q", "a/b:c", "//[::1]:80/x", "//[v1.a]", "s://u:p@h/%20?/#?"],
            ["", "a b", "é", "1:x", "/%zz", "//[1::2::3]", "//h:x", "a#b#c", "/[", "/" * 1025],
        ),
        (
            "time",
            [None, "2024-02-29t23:59:60.123456789012z", "0000-01-01T00:00:00-23:59"],
            [
                "2023-02-29T00:00:00Z",
                "2024-01-01 00:00:00Z",
                "2024-01-01T00:00:00",
                "2024-01-01T24:00:00Z",
                "2024-01-01T00:00:00Z\n",
                "\u0662024-01-01T00:00:00Z",
                1,
            ],
        ),
        (
            "datacontenttype",
            [None, "text/json", 'application/x+json; a="b;\\"c"; d=e'],
            ["", "json", "a/", "a/b; c", "a/b/c"],
        ),
        ("dataschema", [None, "urn:x", "https://h/s#/a"], ["", "/relative"]),
        ("subject", [None, "x"], ["", 1]),
        ("ext1", [None, "", True, 2**31 - 1, -(2**31)], [2**31, -(2**31) - 1, 1.0, [], {}, "\0"]),
        ("Ext", [], ["x"]),
        ("a_b", [], ["x"]),
        ("data_base64", [None], ["e30="]),
    ],
)
def test_attributes(name, good, bad):
    for value in good:
        assert isinstance(from_http(STRUCTURED, event(**{name: value})), Incoming)
    for value in bad:
        error = refusal(STRUCTURED, event(**{name: value}))
        assert error.code is ErrorCode.INVALID_EVENT
        assert name in error.message


@pytest.mark.parametrize(
    ("fields", "data"),
    [
        ({"data": None}, NoData.ABSENT),
        ({"data": "{}"}, "{}"),
        ({"data": "{}", "datacontenttype": "text/plain"}, NoData.NOT_JSON),
        ({"data": None, "data_base64": "e30="}, {}),
        ({"data": None, "data_base64": "/w=="}, NoData.NOT_JSON),
    ],
)
def test_structured_data(fields, data):
    assert from_http(STRUCTURED, event(**fields)).data == data


@pytest.mark.parametrize(
    ("headers", "body", "cause"),
    [
        (STRUCTURED, b"", "empty"),
        (STRUCTURED, b'{"id": }', "not valid JSON"),
        (STRUCTURED, b'{"id": "\xff"}', "UTF-8"),
        (STRUCTURED, b"[]", "JSON object"),
        (STRUCTURED, b"{}", "specversion, id, source, type"),
        (STRUCTURED, event(data=None, data_base64="e30"), "Base64"),
        (STRUCTURED, event(data=None, data_base64=7), "Base64"),
        (STRUCTURED, event(datacontenttype="text/xml"), "must be a string"),
        (BATCH, event(), "array"),
        (BATCH, b"[%b, {}]" % event(), "index 1"),
        ({"content-type": "application/cloudevents+xml"}, b"<a/>", "not supported"),
        ({"content-type": "text/plain"}, event(), "Content-Type"),
        (BINARY | {"content-type": "application/json"}, b"{", "not valid JSON"),
        (BINARY | {"ce-datacontenttype": "application/json"}, b"{}", "Content-Type"),
        (BINARY | {"ce-data": "x"}, b"{}", "'data'"),
        (BINARY | {"ce-id": "%C0%A0"}, b"{}", "ce-id"),
        (BINARY | {"ce-id": "100%"}, b"{}", "ce-id"),
        (BINARY | {"ce-id": "é"}, b"{}", "ce-id"),
        (BINARY | {"ce-id": "a%0Ab"}, b"{}", "U+000A"),
    ],
)
def test_a_refusal_names_its_cause(headers, body, cause):
    error = refusal(headers, body)
    assert error.code is ErrorCode.INVALID_EVENT
    assert cause in error.message


@pytest.mark.parametrize(
    "content_type",
    ["", "application/json", "application/x-www-form-urlencoded", "Application/CloudEvents+JSON"],
)
def test_a_careless_sender_is_understood(content_type):
    read = from_http({"Content-Type": content_type}, b"\xef\xbb\xbf" + event())
    assert read == from_http(STRUCTURED, event())


def test_a_header_is_unquoted_then_decoded_once():
    assert from_http(BINARY | {"ce-id": r'"a \"%2541%e2%82%AC"'}, b"").id == 'a "%41€'


def test_nats_modes():
    assert from_nats(None, event()) == from_http(STRUCTURED, event())
    assert from_nats(BINARY | STRUCTURED, event(id="body")).id == "body"
    assert from_nats({name.upper(): value for name, value in BINARY.items()}, b"[1]").data == [1]
    assert from_nats(BINARY | {"ce-datacontenttype": "text%2Fplain"}, b"1").data is NoData.NOT_JSON
    assert "no batch" in refusal(BATCH, b"[]", from_nats).message


def test_the_events_trace_comes_before_the_transports_unless_invalid():
    other = TRACE.replace("a", "b")
    headers = STRUCTURED | {"Traceparent": other}
    assert from_http(headers, event(traceparent=TRACE)).traceparent == TRACE
    assert from_http(headers, event(traceparent="junk")).traceparent == other
    assert from_http(STRUCTURED, event(traceparent=7)).traceparent is None


@pytest.mark.parametrize(
    "wrap",
    [
        lambda data: (BINARY, data),
        lambda data: (STRUCTURED, event(data="@").replace(b'"@"', data)),
        lambda data: (BATCH, b"[%b]" % event(data="@").replace(b'"@"', data)),
        lambda data: (STRUCTURED, event(data=None, data_base64=b64encode(data).decode())),
    ],
)
def test_limits_are_the_same_in_every_mode(wrap):
    assert from_http(*wrap(b"[" * MAX_TASK_DEPTH + b"]" * MAX_TASK_DEPTH))
    assert from_http(*wrap(b'"\\"%b"' % (b"[" * 1000)))
    for depth in (MAX_TASK_DEPTH + 1, 200_000):
        error = refusal(*wrap(b"[" * depth + b"]" * depth))
        assert (error.code, "nested" in error.message) == (ErrorCode.TOO_LARGE, True)
    error = refusal(*wrap(b'"%b"' % (b"x" * MAX_TASK_BYTES)))
    assert (error.code, str(MAX_TASK_BYTES) in error.message) == (ErrorCode.TOO_LARGE, True)


def test_batch_limits():
    def batch(size):
        return b"[%b]" % b",".join([event()] * size)

    assert len(from_http(BATCH, batch(MAX_BATCH_TASKS))) == MAX_BATCH_TASKS
    assert refusal(BATCH, batch(MAX_BATCH_TASKS + 1)).code is ErrorCode.TOO_LARGE
    assert refusal(BATCH, batch(1) + b" " * MAX_BATCH_BYTES).code is ErrorCode.TOO_LARGE


def test_an_integer_is_kept_exactly_or_refused():
    for number in (2**63, -(2**64) - 1, 10**400 + 1):
        assert from_http(STRUCTURED, event(data=number)).data == number
    body = event(data="@").replace(b'"@"', b"1" * 5000)
    assert "out of range" in refusal(STRUCTURED, body).message


@given(JSON_VALUES, st.integers(0, 4))
def test_depth_is_measured_exactly(value, limit):
    def depth(value):
        if not isinstance(value, dict | list):
            return 0
        return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)

    assert deeper_than(json.dumps(value).encode(), limit) == (depth(value) > limit)


@given(ATTRIBUTE_TEXT, ATTRIBUTE_TEXT, JSON_VALUES)
def test_reads_what_the_official_sdk_writes(id, path, value):
    attributes = {
        "id": id,
        "source": f"/s/{quote(path[:50])}",
        "type": "t",
        "time": datetime(2030, 1, 1, 0, 0, 0, 5, UTC),
        "datacontenttype": "application/json",
        "traceparent": TRACE,
        "count": 3,
    }
    expected = Incoming(id, attributes["source"], "t", {"input": value}, TRACE)
    for write in (http.to_structured_event, http.to_binary_event):
        message = write(CloudEvent(dict(attributes), {"input": value}))
        assert from_http(message.headers, message.body) == expected
        assert from_nats(message.headers, message.body) == expected


@given(
    st.sampled_from([{}, STRUCTURED, BINARY, BATCH]),
    st.dictionaries(st.sampled_from([*BINARY, "content-type", "ce-time", "ce-"]), st.text()),
    st.dictionaries(st.sampled_from(["id", "time", "data", "data_base64", "x"]), JSON_VALUES),
    st.tuples(st.integers(0, 200), st.integers(0, 3), st.binary(max_size=3)),
)
def test_damaged_input_raises_only_invalid(mode, headers, fields, damage):
    at, cut, inserted = damage
    whole = event(**fields)
    for body in (whole, whole[:at] + inserted + whole[at + cut :]):
        try:
            assert task_in(from_nats(mode | headers, body)).agent
        except Invalid as error:
            assert 0 < len(error.info.message.encode()) < 2000
        try:
            assert isinstance(from_http(mode | headers, body), Incoming | list)
        except Invalid as error:
            assert error.info.code is ErrorCode.INVALID_EVENT
        assert salvage(mode | headers, body).agent
