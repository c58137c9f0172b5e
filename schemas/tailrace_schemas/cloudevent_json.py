"""Reading JSON that may be very deep, or broken. Everything here is linear and does not recurse."""

import re
from codecs import BOM_UTF8
from itertools import accumulate
from operator import indexOf
from typing import Any

from msgspec import DecodeError, json

from tailrace_schemas.errors import ErrorCode, Invalid
from tailrace_schemas.task import MAX_TASK_DEPTH

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
# As signed bytes: 1 for a bracket that opens, -1 for one that closes, else 0.
_STEPS = bytes(1 if byte in b"[{" else 255 if byte in b"]}" else 0 for byte in range(256))

_KEY = re.compile(rb'\s*+[{,]\s*+"([^"]*+)"\s*+:\s*+')
_SCALAR = re.compile(rb'"[^"]*+"|[^,}]*+')
_MOST_MEMBERS = 64
# A half counts only if enough follows it to show that the text was not simply cut off there.
_SURROGATES = re.compile(
    rb"\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}"
    rb'|(?P<half>\\ud[89a-f][0-9a-f]{2})(?=.{6}|[^"]{0,5}")',
    re.IGNORECASE | re.DOTALL,
)


def decode(text: bytes, what: str, *, envelopes: int = 0, shape: Any = Any) -> Any:
    """Decode `text`, in which a task's data lies inside that many `envelopes`, or raise Invalid."""
    if deeper_than(text, MAX_TASK_DEPTH + envelopes):
        raise Invalid(
            ErrorCode.TOO_LARGE,
            f"{what} is nested too deeply; the limit for a task's data is {MAX_TASK_DEPTH} levels",
        )
    try:
        return json.decode(text.removeprefix(BOM_UTF8), type=shape)
    except (DecodeError, UnicodeDecodeError) as error:
        cause = _cause(text, str(error))
        raise Invalid(ErrorCode.INVALID_EVENT, f"{what} is not valid JSON: {cause}") from error


def _cause(text: bytes, error: str) -> str:
    if not text:
        return "it is empty"
    # The decoder has four messages for this, and one of them is "truncated".
    for escape in _SURROGATES.finditer(_mask_escapes(text)):
        if half := escape["half"]:
            return (
                f"{half.decode()} (byte {escape.start()}) is half of a surrogate pair, as when an "
                "emoji is cut in two; cut text between characters, or use toWellFormed()"
            )
    return error.removeprefix("JSON is malformed: ")


def deeper_than(text: bytes, limit: int) -> bool:
    if text.count(b"[") + text.count(b"{") <= limit:
        return False
    outside_strings = _mask_escapes(text).translate(None, _NOT_STRUCTURE).split(b'"')[::2]
    return limit + 1 in accumulate(_steps(b"".join(outside_strings)))


def leading_members(text: bytes) -> dict[str, bytes]:
    """The undecoded first members of an object, as far as it makes sense."""
    masked = _mask_escapes(text)
    pieces = masked.split(b'"')
    pieces[1::2] = map(bytes, map(len, pieces[1::2]))
    steps = _steps(b'"'.join(pieces))

    members: dict[str, bytes] = {}
    end = 0
    for _ in range(_MOST_MEMBERS):
        key = _KEY.match(masked, end)
        if key is None:
            break
        end = _end_of_value(masked, steps, key.end())
        members[key[1].decode("latin-1")] = text[key.end() : end]
    return members


def _end_of_value(masked: bytes, steps: memoryview, start: int) -> int:
    if not masked.startswith((b"[", b"{"), start):
        scalar = _SCALAR.match(masked, start)
        assert scalar is not None  # The pattern matches the empty string.
        return scalar.end()
    try:
        return start + indexOf(accumulate(steps[start:]), 0) + 1
    except ValueError:
        return len(masked)


def _mask_escapes(text: bytes) -> bytes:
    """Text of the same length in which every quote opens or closes a string."""
    return text.replace(b"\\\\", b"__").replace(b'\\"', b"__")


def _steps(text: bytes) -> memoryview:
    return memoryview(text.translate(_STEPS)).cast("b")
