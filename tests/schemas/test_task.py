import json
from base64 import b64encode

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailrace_schemas import names
from tailrace_schemas.cloudevent import Salvaged, from_nats, salvage, task_in
from tailrace_schemas.cloudevent_json import leading_members
from tailrace_schemas.errors import ErrorCode, Invalid
from tailrace_schemas.task import MAX_TASK_BYTES, RunBudget, Task
from tailrace_schemas.trace import is_traceparent, traceparent_for
from tests.schemas.samples import ATTRIBUTES, BINARY, JSON_VALUES, TRACE, event


def with_fields(**fields):
    return event(data={"agent": "support", "input": "hi"} | fields)


def read(body):
    return task_in(from_nats(None, body))


@given(JSON_VALUES, JSON_VALUES)
def test_a_task_arrives_as_sent_but_for_its_tenant(input, context):
    body = with_fields(input=input, context=context, user="é", timeout=5, tenant="other")
    assert read(body) == Task("support", input, user="é", context=context, timeout=5.0)


@pytest.mark.parametrize(
    ("given", "usd"),
    [
        ({"usd": "0.10"}, "0.10"),
        ("0.10", "0.10"),
        (0.1, "0.1"),
        ({"usd": 2}, "2"),
        (1e-7, "0.0000001"),
    ],
)
def test_budget_forms(given, usd):
    assert read(with_fields(budget=given)).budget == RunBudget(usd)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (event(type="order.placed"), "order.placed"),
        (event(data=None), "no data"),
        (event(data="x", datacontenttype="text/plain"), "not JSON"),
        (event(data=[]), "JSON object"),
        (event(data={"input": 1}), "agent"),
        (event(data={"agent": "a"}), "input"),
        (with_fields(budjet=1), "did you mean 'budget'"),
        (with_fields(zzz=1), "context"),
        *((with_fields(agent=bad), "agent") for bad in ("a.b", "*", "a\n", "", 1, None)),
        *((with_fields(user=bad), "user") for bad in (7, "", "u\n", "u" * 257, True)),
        *((with_fields(timeout=bad), "timeout") for bad in (0, "5", True, 10**400)),
        *(
            (with_fields(budget=bad), "budget")
            for bad in ("1\n", -1, True, 1e-10, 1e300, {}, {"usd": None}, {"usd": "1", "per": 1})
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_task_is_refused_with_its_cause(body, cause):
    with pytest.raises(Invalid, match=cause) as raised:
        read(body)
    assert raised.value.info.code is ErrorCode.INVALID_TASK


def test_a_budget_with_a_final_newline_is_refused_wherever_it_is_decoded():
    with pytest.raises(msgspec.ValidationError):
        msgspec.json.decode(b'{"usd": "1\\n"}', type=RunBudget)


@pytest.mark.parametrize(
    "input",
    [
        b"[" * 100_000 + b"]" * 100_000,
        b'{"id":' * 100_000 + b"1" + b"}" * 100_000,
        b'"%b"' % (b"x" * 3 * MAX_TASK_BYTES),
        b"oops",
        b'"\xff\\"}"',
    ],
    ids=["deep arrays", "deep objects", "large", "malformed", "not UTF-8"],
)
def test_salvage_reads_past_a_bad_input(input):
    data = b'{"input": %b, "agent": "support", "user": "u", "context": {"n": [1]}}' % input
    expected = Salvaged("t-1", "/shop", "support", "u", {"n": [1]}, TRACE)
    attributes = json.dumps(ATTRIBUTES | {"traceparent": TRACE}).encode()
    assert salvage(None, b'{"data": %b, %b' % (data, attributes[1:])) == expected
    assert salvage(BINARY | {"traceparent": TRACE}, data) == expected
    encoded = event(data=None, data_base64=b64encode(data).decode(), traceparent=TRACE)
    assert salvage(None, encoded) == expected


def test_salvage_reads_a_message_that_is_cut_short():
    assert salvage(None, event()[:-6]) == Salvaged("t-1", "/shop", "support", "", None, None)


@pytest.mark.parametrize(
    "context", ["x" * 100_000, json.loads("[" * 64 + "]" * 64)], ids=["large", "deep"]
)
def test_salvage_keeps_nothing_invalid(context):
    data = {"agent": "a.>", "user": "u\n", "context": context}
    nothing = Salvaged("", "", names.NO_AGENT, "", None, None)
    assert salvage(None, event(id=7, source="a b", traceparent="x", data=data)) == nothing
    assert salvage(None, b"\xff") == nothing


@given(st.dictionaries(st.text("abc"), JSON_VALUES, max_size=5), st.sampled_from([None, 1]))
def test_leading_members_agree_with_a_parser(members, indent):
    found = leading_members(json.dumps(members, indent=indent).encode())
    assert {name: json.loads(text) for name, text in found.items()} == members


@pytest.mark.parametrize(
    "text",
    [
        TRACE.upper(),
        f"{TRACE}\n",
        f"{TRACE}-more",
        f"ff{TRACE[2:]}",
        TRACE.replace("a", "0"),
        TRACE.replace("1", "0"),
    ],
)
def test_an_invalid_traceparent_is_replaced(text):
    run = names.run_id("a")
    assert not is_traceparent(text)
    assert traceparent_for(run, text) == traceparent_for(run, None)


@given(st.text())
def test_each_run_has_a_valid_traceparent(origin):
    run = names.run_id(origin)
    assert is_traceparent(traceparent_for(run, None))
    assert traceparent_for(run, None).split("-")[1] == run[4:]
    for kept in (TRACE, f"01{TRACE[2:]}-more"):
        assert traceparent_for(run, kept) == kept
