"""Reading a user's function: what it takes, and how to call it without blocking the loop."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Annotated, Any, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, create_model

from tailrace.context import ToolContext
from tailrace.errors import ConfigError


class UserFunction:
    """A tool or a hook. Its first parameter gets the context if it is typed so, or named `ctx`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self.is_async = inspect.iscoroutinefunction(function)
        parameters = list(inspect.signature(function).parameters.values())
        self.takes_context = bool(parameters) and _is_context(parameters[0])
        self.parameters = parameters[self.takes_context :]
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in self.parameters)
        self._names = {p.name for p in self.parameters if p.kind is not p.VAR_KEYWORD}

    def require_subset_of(self, tool: "UserFunction", role: str) -> None:
        for parameter in self.parameters:
            optional = parameter.default is not parameter.empty or parameter.name not in self._names
            if parameter.name not in tool._names and not optional:
                raise ConfigError(
                    f"The {role} of {tool.name} takes {parameter.name!r}, which is not one of the "
                    f"tool's arguments ({', '.join(sorted(tool._names)) or 'it has none'})."
                )

    def call_now(self, context: ToolContext[Any], arguments: Mapping[str, Any]) -> Any:
        if not self._takes_all and len(arguments) and arguments.keys() != self._names:
            arguments = {name: value for name, value in arguments.items() if name in self._names}
        if self.takes_context:
            return self.function(context, **arguments)
        return self.function(**arguments)

    async def call(
        self,
        context: ToolContext[Any],
        arguments: Mapping[str, Any],
        just_before: Callable[[], None] = lambda: None,
        if_abandoned: Callable[[asyncio.Future[Any]], None] = lambda _: None,
    ) -> Any:
        """A plain function gets a thread, which a timeout abandons but cannot stop."""

        def begin() -> Any:
            just_before()
            return self.call_now(context, arguments)

        if self.is_async:
            return await begin()
        running = _in_thread(begin, self.name)
        try:
            value, error = await asyncio.shield(running)
        except asyncio.CancelledError:
            if_abandoned(running)
            raise
        if error is not None:
            raise error
        # A plain wrapper around an async function returns the work instead of doing it.
        return await value if inspect.isawaitable(value) else value

    def arguments_model(self, descriptions: Mapping[str, str | None]) -> type[BaseModel]:
        """Fields are aliased, so that an argument may be called `json`, `schema` or `_id`."""
        fields: dict[str, Any] = {}
        for position, parameter in enumerate(self.parameters):
            described = descriptions.get(parameter.name)
            notes = [Field(description=described)] if described else []
            hint = Annotated[self._hint(parameter), *notes, Field(alias=parameter.name)]  # type: ignore[valid-type]
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[f"argument_{position}"] = (hint, default)
        try:
            return create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)
        except PydanticUserError as error:
            raise ConfigError(
                f"The arguments of {self.name} are not JSON: {error.message}"
            ) from error

    def _hint(self, parameter: inspect.Parameter) -> Any:
        where = f"The argument {parameter.name!r} of {self.name}"
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ConfigError(f"{where} cannot be passed by name; a model names each argument.")
        if parameter.annotation is parameter.empty:
            raise ConfigError(f"{where} needs a type hint, from which its schema is made.")
        if _is_context(parameter):
            raise ConfigError(f"{where} is the context, which must come first.")
        # One at a time: the context's and the return's hints need not be importable at run time.
        holder = SimpleNamespace(__annotations__={"it": parameter.annotation})
        scope = getattr(inspect.unwrap(self.function), "__globals__", {})
        try:
            return get_type_hints(holder, scope, include_extras=True)["it"]
        except NameError as error:
            raise ConfigError(f"{where} has a type that is not defined: {error}") from error


def _is_context(parameter: inspect.Parameter) -> bool:
    if parameter.annotation is parameter.empty:
        return parameter.name == "ctx"
    hint = getattr(parameter.annotation, "__value__", parameter.annotation)  # a `type` alias
    return "ToolContext" in str(hint) or (parameter.name == "ctx" and isinstance(hint, str))


def _in_thread(work: Callable[[], Any], name: str) -> asyncio.Future[tuple[Any, Any]]:
    """A daemon thread of its own: a hung call neither starves a pool nor holds up the exit."""
    loop = asyncio.get_running_loop()
    done: asyncio.Future[tuple[Any, Any]] = loop.create_future()

    def run() -> None:
        outcome: tuple[Any, BaseException | None]
        try:
            outcome = work(), None
        except BaseException as error:
            outcome = None, error
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(done.set_result, outcome)

    threading.Thread(
        target=contextvars.copy_context().run, args=(run,), name=name, daemon=True
    ).start()
    return done
