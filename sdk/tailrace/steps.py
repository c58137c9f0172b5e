"""What a program yields: calls of its tools, and how their recorded results become values."""

import functools
from collections.abc import Awaitable, Generator
from dataclasses import dataclass
from typing import Any, overload

import msgspec
import pydantic_core

from tailrace.delegates import AgentRef, Delegate
from tailrace.errors import RunError
from tailrace.shapes import Misfit, Shape
from tailrace.tools import Tool
from tailrace_schemas.conversation import ToolResult
from tailrace_schemas.phrases import Phrases

type Steps[Returns] = Generator[tuple[Step[Any], ...], list[Any], Returns]
"""The type of a program's function, and of any part that it runs with `yield from`."""

PHRASES = Phrases(done_earlier="{result}", edited="")
"""A result comes with no words around it, so that it can be parsed."""

_WITHHELD = PHRASES.withheld.format(reason="").rstrip()


class StepFailed(RunError):
    """Raised in a program where a step gave no value. Uncaught, it fails the run."""

    def __init__(self, tool: str, told: str, *, happened: bool) -> None:
        super().__init__(f"The step {tool} gave no value: {told[:2000]}")
        self.tool = tool
        self.told = told
        """What a model would have been told."""
        self.happened = happened
        """The tool succeeded, but its result is withheld or does not fit its type."""


@dataclass(frozen=True, slots=True)
class Step[Returns]:
    tool: str
    given: tuple[Any, ...]
    arguments: dict[str, Any]

    def __iter__(self) -> Steps[Returns]:
        value: Returns
        [value] = yield (self,)
        return value

    def arguments_for(self, tool: Tool[..., Any] | None) -> str:
        if not self.given:
            return pydantic_core.to_json(self.arguments).decode()
        if not isinstance(tool, Delegate) or len(self.given) > 1 or self.arguments:
            raise TypeError(f"step({self.tool}) takes a tool's arguments by name.")
        [given] = self.given
        if tool.is_scatter:
            arguments = {"inputs": [tool.agent.input.sendable(each) for each in given]}
        else:
            arguments = tool.agent.input.sendable(given)
            arguments = arguments if tool.is_bare else {"input": arguments}
        return msgspec.json.encode(arguments).decode()


@overload
def step[Input, Output](agent: AgentRef[Input, Output], input: Input, /) -> Step[Output]: ...
@overload
def step(delegate: Delegate | str, /, *input: Any, **arguments: Any) -> Step[Any]: ...
@overload
def step[Returns](tool: Tool[..., Awaitable[Returns]], /, **arguments: Any) -> Step[Returns]: ...
@overload
def step[Returns](tool: Tool[..., Returns], /, **arguments: Any) -> Step[Returns]: ...
def step(tool: Any, /, *input: Any, **arguments: Any) -> Step[Any]:
    """`value = yield from step(...)` calls one of the program's tools or agents."""
    if not isinstance(tool, str | Tool | AgentRef):
        raise TypeError("step() takes a @tool, an agent, or the name of one.")
    return Step(tool if isinstance(tool, str) else tool.name, input, arguments)


def together[Returns](*steps: Step[Returns]) -> Steps[list[Returns]]:
    """One turn of several steps. Once all have ended, the first failure among them is raised."""
    return (yield steps) if steps else []


def value_of(result: ToolResult, tool: Tool[..., Any] | None) -> Any:
    """As the tool's return type; or raise StepFailed."""
    if result.is_error or tool is None:
        raise StepFailed(result.tool, result.content, happened=False)
    if result.content.startswith(_WITHHELD):
        raise StepFailed(result.tool, result.content, happened=True)
    shape = _result_shape(tool)
    if shape is None:
        return None
    try:
        if isinstance(tool, Delegate) and tool.is_scatter:
            return [_answer(tool, each) for each in msgspec.json.decode(result.content)]
        return read(shape, result.content)
    except Misfit as misfit:
        told = f"Its result does not fit its return type: {misfit}"
        raise StepFailed(result.tool, told, happened=True) from None


def read[T](shape: Shape[T], text: str) -> T:
    """A string is recorded bare, and any other value as JSON."""
    if shape.is_text:
        return shape.parse(text)
    try:
        return shape.received(msgspec.json.decode(text), by_this_type=True)
    except (msgspec.DecodeError, Misfit) as error:
        try:
            return shape.parse(text)
        except Misfit:
            raise Misfit(str(error)) from None


def _answer(tool: Delegate, answer: dict[str, Any]) -> Any:
    if "error" in answer:
        return StepFailed(tool.name, answer["error"], happened=False)
    return tool.agent.output.received(answer["output"], by_this_type=True)


@functools.lru_cache(maxsize=1024)
def _result_shape(tool: Tool[..., Any]) -> Shape[Any] | None:
    """None for a tool that returns nothing."""
    if isinstance(tool, Delegate):
        return tool.agent.output
    kind = str if tool.is_question else dict if tool.opinions_of else tool.body.returns()
    return None if kind is type(None) else Shape(kind, f"The result of {tool.name}")
