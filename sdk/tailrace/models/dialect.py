"""What an HTTP provider's adapter supplies, and the rules that every adapter shares."""

import re
from collections.abc import Sequence, Set
from dataclasses import dataclass
from itertools import count
from typing import Annotated, Any, Protocol

import msgspec

from tailrace.models.failures import UNREADABLE
from tailrace.models.pricing import Metered
from tailrace.ports import ModelRequest
from tailrace_schemas.conversation import Reply, ToolCall, ToolResult

Tokens = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]

_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")
_OBJECT = msgspec.json.Decoder(dict[str, msgspec.Raw])


class Unfinished(Exception):
    """A well-formed body that does not hold a finished reply."""


@dataclass(frozen=True, slots=True)
class Negotiable:
    """A request field that some servers refuse, which only their answer can tell."""

    field: str
    refusal: re.Pattern[str]
    instead: str | None = None
    """The field that then takes its value."""


class Dialect(Protocol):
    """One API's JSON. It does no I/O."""

    @property
    def history_field(self) -> str: ...

    @property
    def negotiable(self) -> Sequence[Negotiable]: ...

    def settings(self, request: ModelRequest) -> dict[str, Any]:
        """Every field of the request but the history."""

    def preamble(self, instructions: str) -> bytes:
        """The history's first item, or nothing."""

    def user_text(self, text: str) -> bytes: ...

    def tool_result(self, result: ToolResult) -> bytes: ...

    def user_turn(self, parts: Sequence[bytes]) -> bytes:
        """The history's items for the results and texts that come between two replies."""

    def model_turn(self, reply: Reply) -> bytes:
        """The history's items for a reply, or nothing."""

    def read(self, body: bytes, used_ids: Set[str]) -> tuple[Reply, Metered | None]:
        """Raise Unfinished, or one of UNREADABLE, if the body is not a reply."""


def unique_ids(given: Sequence[str | None], used: Set[str]) -> list[str]:
    """The calls' ids, with a new one wherever a server gave none or repeated itself."""
    ids: dict[str, None] = {}
    spare = (f"call{number:05}" for number in count(len(used) + 1))
    for call_id in given:
        while not call_id or call_id in used or call_id in ids:
            call_id = next(spare)
        ids[call_id] = None
    return list(ids)


def replayable(call: ToolCall) -> tuple[str, str]:
    """A past call's name and arguments, in a form that servers accept in a history.

    They refuse a whole request over what their own model wrote. Such a call never ran, and its
    result says why.
    """
    name = _NOT_IN_A_NAME.sub("_", call.name[:64]) or "_"
    try:
        _OBJECT.decode(call.arguments)
    except UNREADABLE:
        return name, "{}"
    return name, call.arguments


def read_usage[T](decoder: msgspec.json.Decoder[T], raw: msgspec.Raw) -> T | None:
    """A reply with missing or senseless usage is still a reply; it is charged at its bound."""
    try:
        return decoder.decode(raw)
    except UNREADABLE:
        return None
