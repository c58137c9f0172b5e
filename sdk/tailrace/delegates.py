"""Agents as tools: each call is answered by child runs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Generic, Literal, TypedDict, Unpack

import msgspec
from msgspec import structs
from pydantic import Field
from typing_extensions import TypeVar

from tailrace.budget import Budget
from tailrace.engine.children import MOST_CHILDREN_A_CALL
from tailrace.errors import ConfigError
from tailrace.option_checks import is_count
from tailrace.shapes import Shape
from tailrace.tools import Tool, ToolOptions
from tailrace_schemas import names
from tailrace_schemas.task import RunBudget

Input = TypeVar("Input", default=str)
Output = TypeVar("Output", default=str)


class DelegateOptions(TypedDict, total=False):
    name: str
    description: str
    trusted: bool
    """Its answers do not taint the parent, unless the child has read untrusted text."""
    scopes: Sequence[str]
    on_failure: Literal["report", "fail"]
    """Tell the model that a child failed; or cancel the other children and fail the run."""
    budget: Callable[[Any], Budget]
    """A function of a child's input, which gives that child a lower ceiling."""


class AgentRef(Generic[Input, Output]):
    """An agent's name and types: enough to delegate to another team's without importing it."""

    def __init__(
        self,
        name: str,
        *,
        input: type[Input] | None = None,
        output: type[Output] | None = None,
        description: str = "",
    ) -> None:
        if not (isinstance(name, str) and names.AGENT.fullmatch(name)):
            raise ConfigError(
                f"Agent {name!r}: a name is 1 to 64 letters, digits, - or _, and starts with a "
                "letter or digit."
            )
        if not isinstance(description, str):
            raise ConfigError(f"Agent {name!r}: description is text.")
        self.name = name
        self.description = description
        self.input: Shape[Input] = Shape(input, f"The input of {name}")
        self.output: Shape[Output] = Shape(output, f"The output of {name}")

    def __repr__(self) -> str:
        return f"AgentRef({self.name!r})"

    def as_tool(self, **options: Unpack[DelegateOptions]) -> "Delegate":
        """The tool that `tools=[agent]` makes, with options."""
        return Delegate(self, None, options)


class Delegate(Tool[..., None]):
    """A read, as far as the parent goes: a child's own tools are judged in the child."""

    def __init__(
        self,
        agent: AgentRef[Any, Any],
        at_most: int | None,
        options: DelegateOptions,
    ) -> None:
        self.agent = agent
        self.is_scatter = at_most is not None
        self.is_vital = options.get("on_failure") == "fail"
        if options.get("on_failure", "report") not in ("report", "fail"):
            raise ConfigError(f'{agent!r} as a tool: on_failure is "report" or "fail".')
        self.budget_for = options.get("budget")
        if not (self.budget_for is None or callable(self.budget_for)):
            raise ConfigError(f"{agent!r} as a tool: budget is a function of the child's input.")

        def one(input: Any) -> None:
            raise ConfigError("Only a run can delegate.")

        def each(inputs: Any) -> None:
            raise ConfigError("Only a run can delegate.")

        kind: Any = agent.input.kind
        one.__annotations__["input"] = kind
        each.__annotations__["inputs"] = Annotated[
            list[kind], Field(min_length=1, max_length=at_most)
        ]
        body, about = (each, _EACH) if self.is_scatter else (one, _ONE)
        body.__doc__ = options.get("description") or " ".join(
            filter(None, [about.format(agent=agent.name), agent.description])
        )
        name = f"{agent.name}_each" if self.is_scatter else agent.name
        own = "description", "on_failure", "budget"
        passed: Any = {k: v for k, v in options.items() if k not in own}
        super().__init__(body, **ToolOptions(name=name, effect="read") | passed)
        schema = agent.input.schema or {}
        self.is_bare = not self.is_scatter and "properties" in schema
        if self.is_bare:  # An object's fields are the arguments, as a function's would be.
            fields = {key: value for key, value in schema.items() if key != "title"}
            self.spec = structs.replace(self.spec, parameters=fields)

    def parse_arguments(self, text: str) -> dict[str, Any]:
        if self.is_bare:
            return {"input": self.agent.input.parse_json(text.strip() or "{}")}
        return super().parse_arguments(text)

    def budget_of(self, arguments: Mapping[str, Any], place: int) -> RunBudget | None:
        if self.budget_for is None:
            return None
        given = arguments["inputs"][place] if self.is_scatter else arguments["input"]
        return RunBudget(self.budget_for(given).usd)

    def inputs_in(self, text: str) -> list[Any]:
        """As the model wrote them, since each child validates its own."""
        given = msgspec.json.decode(text.strip() or "{}")
        if self.is_scatter:
            return list(given["inputs"])
        return [given if self.is_bare else given["input"]]


_ONE = "Give a task to the agent {agent}, and get its answer."
_EACH = "Give several tasks at once to the agent {agent}, and get the answers in the same order."


def scatter(
    agent: AgentRef[Any, Any],
    *,
    at_most: int = 10,
    **options: Unpack[DelegateOptions],
) -> Delegate:
    """A tool that takes a list of inputs, and runs one child for each, all at once."""
    if not is_count(at_most, 1) or at_most > MOST_CHILDREN_A_CALL:
        raise ConfigError(f"scatter: at_most is a whole number from 1 to {MOST_CHILDREN_A_CALL}.")
    return Delegate(agent, at_most, options)
