"""An agent: a prompt, a model, tools, and the types of its input and output."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, TypedDict, Unpack, cast, get_args

import msgspec
from typing_extensions import TypeVar

from tailrace.budget import Budget
from tailrace.errors import ConfigError
from tailrace.outcome import Result
from tailrace.ports import (
    BudgetPolicy,
    Guardrail,
    Journal,
    KeyValueStore,
    Model,
    ToolRegistry,
    Tracer,
)
from tailrace.shapes import Shape
from tailrace.signatures import UserFunction
from tailrace.tools import Toolbox, is_count, is_seconds
from tailrace_schemas import names
from tailrace_schemas.catalogue import AgentSpec
from tailrace_schemas.facts import Limits
from tailrace_schemas.spending import CostKind

if TYPE_CHECKING:
    from tailrace.config import Settings

Input = TypeVar("Input", default=str)
Output = TypeVar("Output", default=str)

type Lifespan = Callable[[], AbstractAsyncContextManager[Any]]


class RunOptions(TypedDict, total=False):
    tenant: str
    user: str | None
    session: str | None
    project: str | None
    context: Any
    deps: Any
    """Used in place of the lifespan's value."""
    model: str | Model
    budget: Budget | None
    timeout: float | None
    settings: "Settings"
    guardrail: Guardrail
    budget_policy: BudgetPolicy
    journal: Journal
    keys: KeyValueStore
    tracer: Tracer


class Agent(Generic[Input, Output]):
    def __init__(
        self,
        name: str,
        *,
        model: str | Model = "smart",
        instructions: str | Callable[..., Any] = "",
        tools: Iterable[Callable[..., Any]] | ToolRegistry = (),
        input: type[Input] | None = None,
        output: type[Output] | None = None,
        lifespan: Lifespan | None = None,
        budget: Budget | None = None,
        version: str | None = None,
        timeout: float | None = None,
        max_steps: int = 50,
        max_calls_per_turn: int = 16,
        max_repairs: int = 2,
        max_model_attempts: int = 5,
        charge_as: CostKind = "model",
    ) -> None:
        self.name = name
        self.model = model
        if not isinstance(instructions, str) and not callable(instructions):
            raise ConfigError(f"Agent {name!r}: instructions are text, or a function of `ctx`.")
        self.instructions = (
            instructions if isinstance(instructions, str) else UserFunction(instructions)
        )
        self.tools = _registry(name, tools)
        self.input: Shape[Input] = Shape(input, f"The input of {name}")
        self.output: Shape[Output] = Shape(output, f"The output of {name}")
        self.lifespan = lifespan
        self.budget = budget
        self.timeout = timeout
        self.limits = Limits(max_steps, max_calls_per_turn, max_repairs, max_model_attempts)
        self.charge_as: CostKind = charge_as
        self._version = version
        self._require_sense()

    def __repr__(self) -> str:
        return f"Agent({self.name!r})"

    @cached_property
    def spec(self) -> AgentSpec:
        shapes = self.input.schema, self.output.schema, tuple(self.tools.specs())
        version = self._version or self._fingerprint(shapes)
        return AgentSpec(self.name, version, *shapes, self.timeout)

    async def run(self, input: Input, **options: Unpack[RunOptions]) -> Result[Output]:
        """Run in this process, with guards and a ceiling but no server. It survives no crash."""
        from tailrace.library import run_here

        return await run_here(self, input, options)

    def run_sync(self, input: Input, **options: Unpack[RunOptions]) -> Result[Output]:
        """`run`, for code that is not async."""
        from tailrace.residents import on_shared_loop

        return on_shared_loop(self.run(input, **options))

    def _fingerprint(self, shapes: object) -> str:
        prompt = self.instructions
        if isinstance(prompt, UserFunction):
            try:
                prompt = inspect.getsource(prompt.layers[-1])
            except (OSError, TypeError):
                prompt = self.name
        return names.digest(prompt, msgspec.json.encode(shapes, order="sorted").decode())[:12]

    def _require_sense(self) -> None:
        limits, prompt = self.limits, self.instructions
        counts = limits.max_steps, limits.max_calls_per_turn, limits.max_model_attempts
        kinds = get_args(CostKind.__value__)
        mistakes = [
            (
                not (isinstance(self.name, str) and names.AGENT.fullmatch(self.name)),
                "a name is 1 to 64 letters, digits, - or _, and starts with a letter or digit",
            ),
            (not is_model(self.model), "model is an alias from [models], or a Model"),
            (
                not all(is_count(count, 1) for count in counts),
                "max_steps, max_calls_per_turn and max_model_attempts are whole numbers, 1 or more",
            ),
            (not is_count(limits.max_repairs, 0), "max_repairs is a whole number, 0 or more"),
            (
                self.timeout is not None and not is_seconds(self.timeout),
                "timeout is a number of seconds above 0",
            ),
            (not isinstance(self._version, str | None), 'version is text, like "2"'),
            (self.charge_as not in kinds, f"charge_as is one of {', '.join(kinds)}"),
            (
                self.budget is not None and not isinstance(self.budget, Budget),
                'budget is written like Budget(usd="0.50")',
            ),
            (
                self.lifespan is not None and not _opens_a_context(self.lifespan),
                "lifespan is a function under @asynccontextmanager, not the result of calling it",
            ),
            (
                isinstance(prompt, UserFunction)
                and any(p.default is p.empty for p in prompt.parameters),
                "an instructions function takes only `ctx`",
            ),
        ]
        for wrong, rule in mistakes:
            if wrong:
                raise ConfigError(f"Agent {self.name!r}: {rule}.")


def is_model(value: object) -> bool:
    return isinstance(value, str) or (hasattr(value, "prepare") and not inspect.isclass(value))


def _opens_a_context(lifespan: object) -> bool:
    undecorated = inspect.isasyncgenfunction(lifespan) or inspect.iscoroutinefunction(lifespan)
    entered_once = hasattr(lifespan, "__aenter__") and not inspect.isclass(lifespan)
    return callable(lifespan) and not undecorated and not entered_once


def _registry(agent: str, tools: object) -> ToolRegistry:
    if hasattr(tools, "specs"):
        return cast("ToolRegistry", tools)
    if not isinstance(tools, Iterable) or isinstance(tools, str | dict):
        raise ConfigError(f"Agent {agent!r}: tools is a list of tools, or a ToolRegistry.")
    return Toolbox(tools)
