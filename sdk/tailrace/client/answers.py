"""The gateway's answers, from JSON to the types that the caller asked for."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from tailrace.errors import TailraceError

if TYPE_CHECKING:
    from tailrace.agent import Agent


def decode[Answer](answer: bytes, kind: type[Answer]) -> Answer:
    try:
        return msgspec.json.decode(answer, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise TailraceError(f"The gateway's answer is not what was expected: {error}") from error


def output_parser(output: "Agent[Any, Any] | type[Any] | None") -> Callable[[Any], Any]:
    if output is None:
        return lambda value: value
    from tailrace.client.typed import parser_of

    return parser_of(output)
