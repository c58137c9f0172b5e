"""An agent: a prompt, a model, tools, and the types of its input and output."""

import inspect
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack, cast, get_args

import msgspec
from typing_extensions import TypeVar

from tailrace.approvals import DEFAULT_WAITING, Approver, Waiting
from tailrace.budget import Budget
from tailrace.delegates import AgentRef, Delegate
from tailrace.engine.children import MOST_DEPTH
from tailrace.errors import ConfigError
from tailrace.option_checks import is_count, is_seconds, scope_list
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
from tailrace.prompts import Fragment
from tailrace.signatures import UserFunction
from tailrace.streaming import Discard, Text
from tailrace.toolbox import Toolbox
from tailrace_schemas import names
from tailrace_schemas.catalogue import AgentSpec
from tailrace_schemas.facts import Limits
from tailrace_schemas.phrases import DEFAULT_PHRASES, Phrases
from tailrace_schemas.scopes import ANY
from tailrace_schemas.spending import CostKind

if TYPE_CHECKING:
    from tailrace.config import Settings
    from tailrace.memory.declaration import Memory
    from tailrace.memory.memory_ports import Memories

Input = TypeVar("Input", default=str)
Output = TypeVar("Output", default=str)

type Lifespan = Callable[[], AbstractAsyncContextManager[Any]]
type PromptPart = str | Fragment | Callable[..., Any]

_OUTPUT_TIERS = {"8k": 8192, "16k": 16_384, "32k": 32_768}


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
    scopes: Sequence[str]
    """The caller's; all of them unless given."""
    models: Sequence[str]
    """Aliases to ask for second opinions."""
    untrusted: bool
    """An outsider wrote the input, so the taint rule holds from the start."""
    settings: "Settings"
    guardrail: Guardrail
    budget_policy: BudgetPolicy
    journal: Journal
    keys: KeyValueStore
    tracer: Tracer
    memory: "Memories"
    """Where an agent that declares memory keeps it."""
    approve: Approver
    """Decides approvals and answers questions. Without it, a call that needs a person is denied."""
    agents: "Sequence[Agent[Any, Any]]"
    """Those that an AgentRef names."""


class Agent(AgentRef[Input, Output]):
    def __init__(
        self,
        name: str,
        *,
        model: str | Model = "smart",
        instructions: PromptPart | Sequence[PromptPart] = "",
        description: str = "",
        tools: Iterable[Callable[..., Any] | AgentRef[Any, Any]] | ToolRegistry = (),
        input: type[Input] | None = None,
        output: type[Output] | None = None,
        lifespan: Lifespan | None = None,
        memory: "Memory | None" = None,
        budget: Budget | None = None,
        version: str | None = None,
        timeout: float | None = None,
        max_steps: int = 50,
        max_calls_per_turn: int = 16,
        max_depth: int = 5,
        max_repairs: int = 2,
        max_model_attempts: int = 5,
        max_result_chars: int = 100_000,
        output_tokens: Literal["8k", "16k", "32k"] | None = None,
        scopes: Sequence[str] = (ANY,),
        phrases: Phrases = DEFAULT_PHRASES,
        charge_as: CostKind = "model",
        waiting: Waiting = DEFAULT_WAITING,
    ) -> None:
        super().__init__(name, input=input, output=output, description=description)
        self.waiting = waiting
        self.model = model
        parts = instructions if isinstance(instructions, list | tuple) else [instructions]
        self.instructions = tuple(_prompt_part(name, part) for part in parts)
        self.tools = _registry(name, tools)
        self.lifespan = lifespan
        self.budget = budget
        self.timeout = timeout
        self.limits = Limits(
            max_steps,
            max_calls_per_turn,
            max_repairs,
            max_model_attempts,
            max_result_chars,
            max_depth,
        )
        if output_tokens is not None and output_tokens not in _OUTPUT_TIERS:
            raise ConfigError(
                f"Agent {name!r}: output_tokens is one of {', '.join(_OUTPUT_TIERS)}."
            )
        self.max_output_tokens = None if output_tokens is None else _OUTPUT_TIERS[output_tokens]
        self.scopes = scope_list(scopes, f"Agent {name!r}")
        self.phrases = phrases
        self.charge_as: CostKind = charge_as
        self.fragments = [part for part in self.instructions if isinstance(part, Fragment)]
        self._version = version
        self._specs: dict[tuple[str, ...], AgentSpec] = {}
        self._require_sense()
        self.memory = memory
        if memory is not None:
            from tailrace.memory.declaration import Memory, WithMemory

            if not isinstance(memory, Memory):
                raise ConfigError(f'Agent {name!r}: memory is written like Memory(scope="user").')
            self.tools = WithMemory(self.tools, memory, phrases)

    def __repr__(self) -> str:
        return f"Agent({self.name!r})"

    def family(self) -> "list[Agent[Any, Any]]":
        """This agent, and each that it delegates to by more than a name, at any depth."""
        found: list[Agent[Any, Any]] = [self]
        for agent in found:
            for spec in agent.tools.specs():
                tool = agent.tools.get(spec.name)
                child = tool.agent if isinstance(tool, Delegate) else None
                if isinstance(child, Agent) and child not in found:
                    found.append(child)
        return found

    @cached_property
    def spec(self) -> AgentSpec:
        return self.spec_under({})

    def spec_under(self, pins: Mapping[str, str]) -> AgentSpec:
        """Its version names each fragment that is held at an earlier one, as in `3f9a+tone@1`."""
        in_use = tuple(fragment.version(pins) for fragment in self.fragments)
        if in_use not in self._specs:
            shapes = self.input.schema, self.output.schema, tuple(self.tools.specs())
            pinned = "".join(
                f"+{fragment.name}@{version}"
                for fragment, version in zip(self.fragments, in_use, strict=True)
                if version != fragment.latest
            )
            version = (self._version or self._fingerprint(shapes, pins)) + pinned
            self._specs[in_use] = AgentSpec(
                self.name,
                version,
                *shapes,
                self.timeout,
                self.input.lenient_schema,
                self.description,
            )
        return self._specs[in_use]

    async def run(self, input: Input, **options: Unpack[RunOptions]) -> Result[Output]:
        """Run in this process, with guards and a ceiling but no server. It survives no crash."""
        from tailrace.library import run_here

        return await run_here(self, input, options)

    def stream(
        self, input: Input, **options: Unpack[RunOptions]
    ) -> AsyncGenerator[Text | Discard | Result[Output], None]:
        """`run`, giving the model's text as it is written, and last the result."""
        from tailrace.library import stream_here

        return stream_here(self, input, options)

    def run_sync(self, input: Input, **options: Unpack[RunOptions]) -> Result[Output]:
        """`run`, for code that is not async."""
        from tailrace.residents import on_shared_loop

        return on_shared_loop(self.run(input, **options))

    def _fingerprint(self, shapes: object, pins: Mapping[str, str]) -> str:
        fixed = msgspec.json.encode((shapes, self.phrases), order="sorted").decode()
        return names.digest(*(_source_of(part, pins) for part in self.instructions), fixed)[:12]

    def _require_sense(self) -> None:
        limits = self.limits
        functions = [part for part in self.instructions if isinstance(part, UserFunction)]
        fragments = [fragment.name for fragment in self.fragments]
        counts = limits.max_steps, limits.max_calls_per_turn, limits.max_model_attempts
        kinds = get_args(CostKind.__value__)
        mistakes = [
            (
                not is_count(limits.max_depth, 1) or limits.max_depth > MOST_DEPTH,
                f"max_depth is a whole number from 1 to {MOST_DEPTH}",
            ),
            (not isinstance(self.waiting, Waiting), "waiting is written like Waiting(close=3600)"),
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
                any(p.default is p.empty for function in functions for p in function.parameters),
                "an instructions function takes only `ctx`",
            ),
            (len(set(fragments)) < len(fragments), "two fragments have one name"),
            (not is_count(limits.max_result_chars, 1000), "max_result_chars is 1000 or more"),
            (
                not isinstance(self.phrases, Phrases),
                'phrases is written like Phrases(repair="...")',
            ),
        ]
        for wrong, rule in mistakes:
            if wrong:
                raise ConfigError(f"Agent {self.name!r}: {rule}.")


def _prompt_part(agent: str, part: object) -> str | Fragment | UserFunction:
    if isinstance(part, str | Fragment):
        return part
    if not callable(part):
        raise ConfigError(
            f"Agent {agent!r}: instructions are text, a Fragment, a function of `ctx`, "
            "or a list of those."
        )
    return UserFunction(part)


def _source_of(part: str | Fragment | UserFunction, pins: Mapping[str, str]) -> str:
    if isinstance(part, Fragment):
        return part.text(pins)
    try:
        return part if isinstance(part, str) else inspect.getsource(part.layers[-1])
    except (OSError, TypeError):
        return ""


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
