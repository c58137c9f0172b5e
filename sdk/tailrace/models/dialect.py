"""What an HTTP provider's adapter supplies, and the rules that every adapter shares."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence, Set
from dataclasses import dataclass
from itertools import count
from typing import Annotated, Any, Protocol

import msgspec

from tailrace.config import ModelConfig
from tailrace.models.failures import UNREADABLE
from tailrace.models.media import Part
from tailrace.models.pricing import Metered
from tailrace.ports import ModelRequest
from tailrace_schemas.conversation import Reply, ToolCall
from tailrace_schemas.phrases import DEFAULT_PHRASES, Phrases

Tokens = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]

SCHEMA = "the output schema"
CACHE_KEY = "prompt_cache_key"
UNSIGNED = "skip_thought_signature_validator"
"""Gemini refuses a past call that has no signature; this is its stand-in for another model's."""

_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")
_OBJECT = msgspec.json.Decoder(dict[str, msgspec.Raw])


class Unfinished(Exception):
    """Well-formed JSON that is not, or that ends the hope of, a finished reply."""


@dataclass(frozen=True, slots=True)
class Negotiable:
    """A feature of a request that some servers refuse, which only their answer can tell."""

    feature: str
    refusal: re.Pattern[str]


class Result(msgspec.Struct):
    call: ToolCall
    text: str
    is_error: bool
    media: Sequence[Part] = ()


class Turn(msgspec.Struct):
    """All that comes between two replies. It is never empty."""

    results: list[Result]
    """One for each call of the last reply, in the calls' order."""
    content: list[Part]
    """None of it is blank."""
    native: dict[str, Any] | None = None
    """The last reply's."""
    phrases: Phrases = DEFAULT_PHRASES

    def with_results_media(self) -> list[Part]:
        """The content, for an API whose tool results hold only text."""
        moved: list[Part] = []
        for result in self.results:
            if result.media:
                moved += [self.phrases.attached_to.format(tool=result.call.name), *result.media]
        return moved + self.content


class Assembler(Protocol):
    """Puts a stream's events together into the body that the API sends when it does not stream."""

    @property
    def complete(self) -> bool:
        """Whether the last event has come. Some streams say so only by ending."""

    def feed(self, event: str) -> str:
        """The answer text that the event adds. Raise Unfinished, or one of UNREADABLE."""

    def body(self) -> bytes:
        """Raise Unfinished if the stream was cut."""


class Dialect(ABC):
    """One API's JSON. It does no I/O.

    In the replies that it reads and writes, `native` is its own, with no key around it.
    """

    history_field = "messages"
    stream_flags = b',"stream":true'
    negotiable: Sequence[Negotiable] = ()
    call_id = re.compile(r"[A-Za-z0-9_-]{1,64}")
    """The ids that the API takes in a history."""
    binds_reasoning = False
    """Whether reasoning is valid only after exactly the prompt that it followed."""
    write_premium = False
    """Whether the provider bills cache writes at a quarter more than other input."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config

    @abstractmethod
    def settings(self, request: ModelRequest, cap: int, without: Set[str]) -> dict[str, Any]:
        """Every field of the request but the history, less the features in `without`."""

    def preamble(self, instructions: str) -> bytes:
        """The history's first item, or nothing."""
        return b""

    @abstractmethod
    def user_turn(self, turn: Turn) -> bytes:
        """The history's items, separated by commas."""

    @abstractmethod
    def model_turn(self, reply: Reply, phrases: Phrases) -> bytes:
        """The history's items for a reply: at least one."""

    def last_turn(self, encoded: bytes) -> bytes:
        """A user turn as it is sent while it ends the history."""
        return encoded

    @abstractmethod
    def read(self, body: bytes, cap: int, used_ids: Set[str]) -> tuple[Reply, Metered | None]:
        """Raise Unfinished, or one of UNREADABLE, if the body is not a reply."""

    @abstractmethod
    def assembler(self) -> Assembler: ...


def or_blank(text: str, phrases: Phrases) -> str:
    """Most APIs refuse text that is empty or all white space."""
    return phrases.blank if not text or text.isspace() else text


def unique_ids(given: Sequence[str | None], used: Set[str]) -> list[str]:
    """The calls' ids, with a new one wherever a server gave none or repeated itself."""
    ids: dict[str, None] = {}
    spare = count(len(used) + 1)
    for call_id in given:
        while not call_id or call_id in used or call_id in ids:
            call_id = f"call{next(spare):05}"
        ids[call_id] = None
    return list(ids)


def is_object(text: str) -> bool:
    try:
        _OBJECT.decode(text)
    except UNREADABLE:
        return False
    return True


def compact(json: msgspec.Raw) -> str:
    """Without the white space, which differs between a stream and a whole body."""
    return msgspec.json.format(json, indent=-1).decode()


def replayable(call: ToolCall, call_id: str) -> ToolCall:
    """A past call in a form that servers accept in a history.

    They refuse a whole request over what their own model wrote. Such a call never ran, and its
    result says why.
    """
    name = _NOT_IN_A_NAME.sub("_", call.name[:64]) or "_"
    return ToolCall(call_id, name, call.arguments if is_object(call.arguments) else "{}")


def read_usage[T](decoder: msgspec.json.Decoder[T], raw: msgspec.Raw) -> T | None:
    """A reply with missing or senseless usage is still a reply; it is charged at its bound."""
    try:
        return decoder.decode(raw)
    except UNREADABLE:
        return None
