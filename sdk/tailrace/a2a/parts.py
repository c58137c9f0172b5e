"""JSON values as the parts of A2A messages, and what Tailrace adds to the protocol."""

from contextlib import suppress
from typing import Any

import msgspec
from a2a.types import a2a_pb2 as wire
from google.protobuf.json_format import MessageToDict, ParseDict

from tailrace_schemas.cloudevent_json import decode
from tailrace_schemas.errors import Invalid

TEXT, JSON = "text/plain", "application/json"
SCHEMAS = "urn:tailrace:a2a:schemas:v1"
"""The card's extension that has the JSON Schemas of the input and the output."""
RESULT = "tailrace/result"
"""In the metadata of a task that has ended: its error, effects and cost."""

_EXACT_BELOW = 1 << 53
_MOST_LEVELS = 24


def is_exact(value: Any, levels: int = _MOST_LEVELS) -> bool:
    """Whether a data part can hold it: protobuf's numbers are doubles, and it nests only so far."""
    if isinstance(value, dict | list):
        inside = value.values() if isinstance(value, dict) else value
        return levels > 0 and all(is_exact(each, levels - 1) for each in inside)
    return not isinstance(value, int | float) or abs(value) < _EXACT_BELOW


def part_of(value: Any) -> wire.Part:
    if isinstance(value, str):
        return wire.Part(text=value)
    # A2A 0.3 has data parts only for objects.
    if isinstance(value, dict) and is_exact(value):
        return ParseDict({"data": value, "mediaType": JSON}, wire.Part())
    return wire.Part(text=msgspec.json.encode(value).decode(), media_type=JSON)


def is_file(part: wire.Part) -> bool:
    return part.HasField("raw") or part.HasField("url")


def value_of(part: wire.Part) -> Any:
    if part.HasField("data"):
        return MessageToDict(part.data)
    if part.media_type == JSON:
        with suppress(Invalid):
            return decode(part.text.encode(), "the part")
    return part.text
