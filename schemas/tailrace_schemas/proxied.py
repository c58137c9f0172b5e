"""The journal's events for model calls that a tool makes through the model proxy."""

from typing import Any

from msgspec import Struct

from tailrace_schemas.conversation import Reply
from tailrace_schemas.errors import ErrorInfo
from tailrace_schemas.spending import Charge, Held


class Piece(Struct, frozen=True, omit_defaults=True):
    """One field of a request: the first `kept` items that it had in an earlier one, then more."""

    added: tuple[Any, ...] = ()
    base: int = 0
    """The ordinal of that earlier request's event."""
    kept: int = 0
    single: bool = False
    """The field is its one item, and not a list."""


class ProxyRequested(Struct, frozen=True):
    """Written before the request is sent. Several may be in flight."""

    call: int
    """The place, in the latest reply, of the tool call that made it."""
    alias: str
    held: Held
    fields: dict[str, Piece]


class ProxyAnswered(Struct, frozen=True, omit_defaults=True):
    """Ends the request whose hold the charge names."""

    charge: Charge
    latency_ms: int = 0
    reply: Reply | None = None
    error: ErrorInfo | None = None
