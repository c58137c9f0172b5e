import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nats.aio.client import Client

from tailrace.bus.nats_client import NatsClient

_NAMES = st.from_regex(rb"[ \t]?[!-9;-~]{1,12}[ \t]?", fullmatch=True)
_VALUES = st.binary(max_size=20).filter(lambda value: b"\r" not in value)
_LINES = st.one_of(
    st.tuples(_NAMES, _VALUES).map(b":".join),
    st.sampled_from([b"", b"no colon", b"two words: x", "naïve: x".encode()]),
)


@settings(derandomize=True)
@given(st.lists(_LINES, max_size=5).map(lambda lines: b"\r\n".join([*lines, b"", b""])))
def test_headers_are_read_as_nats_py_reads_them(block):
    assert NatsClient._parse_header_lines(block) == Client._parse_header_lines(block)


@pytest.mark.parametrize(
    ("sent", "heard"),
    [
        (None, None),
        ({"A": "1", "B": "naïve: yes"}, {"A": "1", "B": "naïve: yes"}),
        ({"A": "1\r\nB: 2"}, {"A": "1  B: 2"}),
    ],
)
async def test_headers_arrive_and_a_value_cannot_add_one(bus, sent, heard):
    arrived = asyncio.Queue()
    async with bus.subscribed(subject := bus.new_inbox(), arrived.put):
        await bus.publish(subject, b"body", sent)
        message = await arrived.get()
    assert (message.headers, message.data) == (heard, b"body")
