"""The gateway's answers, from JSON to the types that the caller asked for."""

from collections.abc import Callable
from typing import Any

import msgspec

from tailrace.agent import Agent
from tailrace.errors import InvalidOutput, TailraceError
from tailrace.shapes import Misfit, Shape


def decode[Answer](answer: bytes, kind: type[Answer]) -> Answer:
    try:
        return msgspec.json.decode(answer, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise TailraceError(f"The gateway's answer is not what was expected: {error}") from error


def output_parser(output: Agent[Any, Any] | type[Any] | None) -> Callable[[Any], Any]:
    if output is None:
        return lambda value: value
    shape = output.output if isinstance(output, Agent) else Shape(output, "The output")

    def parse(value: object) -> Any:
        try:
            return shape.received(value, by_this_type=isinstance(output, Agent))
        except Misfit as misfit:
            raise InvalidOutput(f"The output does not fit the type asked for: {misfit}") from None

    return parse
