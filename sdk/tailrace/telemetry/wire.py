"""Spans as OTLP's protobuf, written directly.

A run has some twenty-five spans and a few milliseconds of CPU, which leaves no time for the SDK's
objects. Here an attribute is bytes, so what spans have in common is encoded once.
Every text passes `redacted` on its way in: there is no other way to put one in a span.
"""

import struct
from collections.abc import Iterable
from functools import cache, lru_cache

from tailrace.logs import redacted

type Value = str | bool | int | float | tuple[str, ...]

INTERNAL, SERVER, CLIENT = 1, 2, 3

_LONGEST_TEXT = 2000
_SPAN_HEAD = struct.Struct("<2s16s2s8sBBBQBQ").pack
_DOUBLE = struct.Struct("<Bd").pack
_TIME = struct.Struct("<BQ").pack
_SHORT = [bytes([number]) for number in range(0x80)]
_LOW_64 = (1 << 64) - 1


def _varint(number: int) -> bytes:
    if number < 0x80:
        return _SHORT[number]
    if number < 0x4000:  # As a span's length is.
        return bytes((number & 0x7F | 0x80, number >> 7))
    return bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _field(number: int, body: bytes) -> bytes:
    return _SHORT[number << 3 | 2] + _varint(len(body)) + body


def _text(number: int, text: str) -> bytes:
    return _field(number, redacted(text)[:_LONGEST_TEXT].encode(errors="replace"))


def _value(value: Value) -> bytes:
    if isinstance(value, str):
        return _text(1, value)
    if isinstance(value, bool):
        return b"\x10" + _SHORT[value]
    if isinstance(value, int):
        return b"\x18" + _varint(value & _LOW_64)
    if isinstance(value, float):
        return _DOUBLE(0x21, value)
    return _field(5, b"".join([_field(1, _text(1, each)) for each in value]))


def _pair(number: int, key: str, value: Value) -> bytes:
    return _field(number, _field(1, key.encode()) + _field(2, _value(value)))


def attribute(key: str, value: Value | None) -> bytes:
    """Nothing, for a value that is absent or empty."""
    if type(value) is float:
        return _before_a_float(key) + _DOUBLE(0x21, value)
    return b"" if value is None or value in ("", ()) else _pair(9, key, value)


@cache
def _before_a_float(key: str) -> bytes:
    """Costs and holds seldom recur, but they all have one length."""
    return _pair(9, key, 0.0)[:-9]


@lru_cache(maxsize=4096, typed=True)
def common(key: str, value: Value | None) -> bytes:
    """An attribute whose value recurs, and is never a person's."""
    return attribute(key, value)


@lru_cache(maxsize=1024)
def name(text: str) -> bytes:
    return _text(5, text)


def failure(kind: str, message: str = "") -> bytes:
    return common("error.type", kind) + _field(15, _text(2, message) + b"\x18\x02")


def event(at: int, title: str, attributes: dict[str, Value]) -> bytes:
    pairs = [_pair(3, key, value) for key, value in attributes.items() if value not in ("", ())]
    return _field(11, _TIME(0x09, at & _LOW_64) + _text(2, title) + b"".join(pairs))


def link(trace: bytes, span: bytes) -> bytes:
    return _field(13, _field(1, trace) + _field(2, span))


def span(
    trace: bytes, id: bytes, parent: bytes, kind: int, began: int, ended: int, *parts: bytes
) -> bytes:
    """`parts` are its name, attributes, events, links and failure, in any order."""
    # Two machines' clocks may have stamped the two ends.
    times = 0x39, began & _LOW_64, 0x41, max(began, ended) & _LOW_64
    head = _SPAN_HEAD(b"\x0a\x10", trace, b"\x12\x08", id, 0x30, kind, *times)
    return _field(2, b"".join((head, parent and b"\x22\x08" + parent, *parts)))


def resource_spans(resource: dict[str, Value], spans: Iterable[bytes]) -> bytes:
    """Any number of these, joined, are a request."""
    described = b"".join([_pair(1, key, value) for key, value in resource.items()])
    scope = _field(1, _field(1, b"tailrace"))
    return _field(1, _field(1, described) + _field(2, scope + b"".join(spans)))
