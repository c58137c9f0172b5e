"""Inputs and outputs that have Python types.

It is imported where it is used, so that a caller with only names and JSON never loads Pydantic.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from pydantic import BaseModel
from pydantic.dataclasses import is_pydantic_dataclass
from pydantic_core import to_jsonable_python

from tailrace.agent import Agent
from tailrace.errors import InvalidInput, InvalidOutput, RunError
from tailrace.shapes import Misfit, Shape


def input_for(agent: Agent[Any, Any] | str, input: object) -> object:
    if isinstance(agent, Agent):
        return _sendable(agent.input, input)
    # msgspec would write it without asking.
    return by_its_own_type(input) if is_pydantic_dataclass(type(input)) else input


def by_its_own_type(value: object) -> object:
    kind: type = type(value)
    if issubclass(kind, BaseModel) or is_pydantic_dataclass(kind):
        return _sendable(_shape_of(kind), value)
    return as_json(value)


@lru_cache(maxsize=256)
def _shape_of(kind: type) -> Shape[Any]:
    return Shape(kind, "The input")


def _sendable(shape: Shape[Any], input: object) -> object:
    try:
        return shape.sendable(input)
    except Misfit as misfit:
        raise InvalidInput(f"The input does not fit the agent: {misfit}") from None
    except Exception as error:
        raise RunError(f"The input's validator raised {type(error).__name__}.") from error


def as_json(value: object) -> object:
    return to_jsonable_python(value, round_trip=True)


def parser_of(output: Agent[Any, Any] | type[Any]) -> Callable[[Any], Any]:
    shape = output.output if isinstance(output, Agent) else Shape(output, "The output")

    def parse(value: object) -> Any:
        try:
            return shape.received(value, by_this_type=isinstance(output, Agent))
        except Misfit as misfit:
            raise InvalidOutput(f"The output does not fit the type asked for: {misfit}") from None

    return parse
