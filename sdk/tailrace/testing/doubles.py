"""Stand-ins for a model, for a tool, and for the context that a run gives a tool."""

import uuid
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Any

from tailrace.agent import Agent
from tailrace.config import Settings
from tailrace.context import ToolContext
from tailrace.delegates import AgentRef
from tailrace.errors import ConfigError
from tailrace.library import DEFAULT_TENANT
from tailrace.models.scripted import ScriptedModel, Turn
from tailrace.ports import ModelRequest
from tailrace.signatures import UserFunction
from tailrace.substitution import StandIn, with_each_tool
from tailrace.toolbox import Toolbox
from tailrace.tools import Tool


class FunctionModel(ScriptedModel):
    """Answers with a function of the request, and keeps each request in `requests`."""

    def __init__(
        self, answer: Callable[[ModelRequest], Turn | Awaitable[Turn]], **options: Any
    ) -> None:
        if not callable(answer):
            raise ConfigError("FunctionModel takes a function. For a list, use ScriptedModel.")
        self.requests: list[ModelRequest] = []

        def noting(request: ModelRequest) -> Turn | Awaitable[Turn]:
            # The run goes on adding to its own list.
            self.requests.append(replace(request, messages=tuple(request.messages), memo={}))
            return answer(self.requests[-1])

        super().__init__(noting, **options)


class FakeTool(Tool[..., Any]):
    """A tool with its schema, effect, key and authorize rule, and none of the code that acts.

    Each answer is a value, an exception to raise, or a function of some of the tool's arguments.
    They are used in turn, and the last one from then on.
    """

    def __init__(self, real: Callable[..., Any] | AgentRef[Any, Any], *answers: object) -> None:
        registry = Toolbox([real])
        tool = registry.get(registry.specs()[0].name)
        assert tool is not None
        vars(self).update(vars(tool), parse_arguments=tool.parse_arguments)
        self.is_question, self.opinions_of = False, ()
        self.undoer: FakeTool | None = FakeTool(tool.undoer) if tool.undoer else None
        self.calls: list[dict[str, Any]] = []
        """The arguments of each call, as validated."""
        self._answers = [self._checked(answer) for answer in answers or [None]]
        self._results: dict[str, object] = {}
        for name, function in vars(tool).items():
            if isinstance(function, UserFunction) and name not in ("key", "authorizer"):
                setattr(self, name, StandIn(function, _nothing, is_async=True))
        self.body = StandIn(tool.body, self._answer, is_async=True)
        self.reconciler = tool.reconciler and StandIn(tool.reconciler, self._find, is_async=True)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise ConfigError(f"Only a run calls the fake of {self.name}. Give it to with_fakes.")

    def _checked(self, answer: object) -> object:
        is_error = isinstance(answer, type) and issubclass(answer, BaseException)
        return self._hook(answer, "fake") if callable(answer) and not is_error else answer

    async def _answer(self, context: ToolContext[Any], arguments: Mapping[str, Any]) -> object:
        answer = self._answers[min(len(self.calls), len(self._answers) - 1)]
        self.calls.append(dict(arguments))
        if isinstance(answer, UserFunction):
            answer = await answer.call(context, arguments)
        elif isinstance(answer, BaseException | type):
            raise answer
        self._results[context.idempotency_key] = answer
        return answer

    async def _find(self, context: ToolContext[Any], _: Mapping[str, Any]) -> object:
        if context.idempotency_key not in self._results:
            return None
        result = self._results[context.idempotency_key]
        return result if result is not None and result is not False else f"{result}".lower()


async def _nothing(*_: object) -> None:
    return None


def with_fakes[Input, Output](
    agent: Agent[Input, Output], *fakes: FakeTool
) -> Agent[Input, Output]:
    """A copy with these in place of its tools, and its children's, of those names."""
    by_name = {fake.name: fake for fake in fakes}
    own = [spec.name for each in agent.family() for spec in each.tools.specs()]
    if strangers := [name for name in by_name if name not in own]:
        listed = ", ".join(own) or "none"
        raise ConfigError(f"The agent {agent.name} has no tool {strangers[0]}. It has: {listed}.")
    return with_each_tool(agent, lambda tool: by_name.get(tool.name, tool))


@dataclass(slots=True)
class _TestContext[Deps](ToolContext[Deps]):
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False, kw_only=True)

    def secret(self, name: str) -> str:
        if name not in self.secrets:  # Never the developer's real one, from the environment.
            raise ConfigError(f"This context has no secret {name!r}. Give it in secrets=.")
        return self.secrets[name]


def make_context[Deps](
    deps: Deps = None,  # type: ignore[assignment]
    *,
    tenant: str = DEFAULT_TENANT,
    user: str | None = None,
    context: Any = None,
    session: str | None = None,
    project: str | None = None,
    secrets: Mapping[str, str] | None = None,
    idempotency_key: str | None = None,
    timeout: float = 30,
    settings: Settings | None = None,
) -> ToolContext[Deps]:
    """A context with which to call a tool, or its authorize rule, as a plain function."""
    made = _TestContext(
        deps,
        tenant,
        user,
        f"run_{uuid.uuid4().hex}",
        datetime.now(UTC) + timedelta(seconds=timeout),
        context,
        session,
        project,
        idempotency_key or uuid.uuid4().hex,
        settings=settings,
        secrets=secrets or {},
    )
    made.is_paid = True
    return made
