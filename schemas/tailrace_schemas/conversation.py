"""A conversation with a model, in no provider's format."""

from typing import Any, Literal

from msgspec import Struct

type Effect = Literal["read", "idempotent", "write", "irreversible"]
type JsonSchema = dict[str, Any]

type Stop = Literal["end", "tool_calls", "truncated", "refused", "paused"]
"""Why the model stopped. Calls run only after `tool_calls`; `paused` asks for another turn."""


class ToolSpec(Struct, frozen=True):
    """What a model, and a later version of the agent, may assume of a tool."""

    name: str
    description: str
    parameters: JsonSchema
    effect: Effect = "write"


class ToolCall(Struct, frozen=True, omit_defaults=True):
    id: str
    name: str
    arguments: str
    """JSON text as the model wrote it, which need not be valid."""
    erased: bool = False
    """An erasure took something out of its arguments before it had ended, so it is not made."""


class Media(Struct, frozen=True, omit_defaults=True):
    """An image or a document."""

    media_type: str
    data: bytes
    name: str = ""


class UserMessage(Struct, frozen=True, omit_defaults=True, tag="user", tag_field="role"):
    text: str
    media: tuple[Media, ...] = ()
    recap: bool = False
    """The kit's account of earlier turns, and not something new that the user said."""


class Reply(Struct, frozen=True, omit_defaults=True, tag="assistant", tag_field="role"):
    stop: Stop
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    native: dict[str, Any] | None = None
    """What else the provider needs back verbatim (signed reasoning, say), keyed by its API."""


class ToolResult(Struct, frozen=True, omit_defaults=True, tag="tool", tag_field="role"):
    call_id: str
    tool: str
    content: str
    is_error: bool = False
    media: tuple[Media, ...] = ()


type Message = UserMessage | Reply | ToolResult


class Usage(Struct, frozen=True):
    """Tokens, counted alike for every provider: input includes cache, output includes reasoning."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
        )
