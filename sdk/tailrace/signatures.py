"""Reading a user's function: what it takes, and how to call it without blocking the loop."""

import asyncio
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Annotated, Any, TypeAliasType, get_args, get_origin, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, create_model

from tailrace.context import ToolContext
from tailrace.errors import ConfigError
from tailrace.shapes import no_schema
from tailrace.threads import in_own_thread, is_async

# NaN compares false with everything, so it would slip past a rule such as `if amount > limit`.
_ARGUMENTS = ConfigDict(extra="forbid", allow_inf_nan=False)
_UNRESOLVED = NameError, AttributeError, SyntaxError, TypeError


class UserFunction:
    """A tool or a hook. Its first parameter gets the context if it is typed so, or named `ctx`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.layers = list(_layers(function))
        named = next((each for each in self.layers if hasattr(each, "__name__")), None)
        described = [each for each in self.layers if not isinstance(each, functools.partial)]
        if named is None or named.__name__ == "__call__":
            named = type(described[0])
        self.name: str = named.__name__
        self.doc = inspect.cleandoc(next((each.__doc__ for each in described if each.__doc__), ""))
        self.is_async = is_async(function)
        try:
            signature = inspect.signature(function)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"The signature of {self.name} cannot be read: {error}") from error
        # What a partial binds is its author's choice, which a model must not override.
        partials = [each for each in self.layers if isinstance(each, functools.partial)]
        bound = {name for each in partials for name in each.keywords}
        parameters = [p for p in signature.parameters.values() if p.name not in bound]
        takes_context = parameters and self._is_context(parameters[0])
        self._context = parameters.pop(0) if takes_context else None
        self.parameters = parameters
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in self.parameters)
        self._names = {p.name for p in self.parameters if p.kind is not p.VAR_KEYWORD}

    def require_subset_of(self, tool: "UserFunction", role: str, also: str = "") -> None:
        for parameter in self.parameters:
            optional = parameter.default is not parameter.empty or parameter.name not in self._names
            if parameter.name not in {*tool._names, also} and not optional:
                raise ConfigError(
                    f"The {role} of {tool.name} takes {parameter.name!r}, which is not one of the "
                    f"tool's arguments ({', '.join(sorted(tool._names)) or 'it has none'})."
                )

    def hint_of(self, name: str) -> Any:
        """None if it has no such parameter."""
        return next((self._hint(each) for each in self.parameters if each.name == name), None)

    def returns(self) -> Any:
        """The type of its result; `str` if it does not say."""
        hint = inspect.signature(self.function).return_annotation
        if hint is inspect.Signature.empty:
            return str
        return self._resolved(hint) or type(None)

    def call_now(self, context: ToolContext[Any], arguments: Mapping[str, Any]) -> Any:
        if not self._takes_all and len(arguments) and arguments.keys() != self._names:
            arguments = {name: value for name, value in arguments.items() if name in self._names}
        if self._context is None:
            return self.function(**arguments)
        if self._context.kind is self._context.KEYWORD_ONLY:
            return self.function(**{self._context.name: context}, **arguments)
        return self.function(context, **arguments)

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
        return await in_own_thread(begin, self.name, if_abandoned)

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
            return create_model(self.name, __config__=_ARGUMENTS, **fields)
        except PydanticUserError as error:
            raise no_schema(f"An argument of {self.name}", error) from error

    def _hint(self, parameter: inspect.Parameter) -> Any:
        where = f"The argument {parameter.name!r} of {self.name}"
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ConfigError(f"{where} cannot be passed by name; a model names each argument.")
        if self._is_context(parameter):
            raise ConfigError(f"{where} is the context, which must come first.")
        if parameter.annotation is parameter.empty:
            if parameter.name in ("self", "cls"):
                raise ConfigError(
                    f"{self.name} is a method. Bind it first: tool(instance.{self.name})."
                )
            raise ConfigError(f"{where} needs a type hint, from which its schema is made.")
        try:
            return self._resolved(parameter.annotation)
        except _UNRESOLVED as error:
            raise ConfigError(
                f"{where} has a type that is not defined at run time: {error}"
            ) from error

    def _is_context(self, parameter: inspect.Parameter) -> bool:
        if parameter.annotation is parameter.empty:
            return parameter.name == "ctx"
        try:
            hint = self._resolved(parameter.annotation)
            return _names_context(hint) or (parameter.name == "ctx" and hint is Any)
        except _UNRESOLVED:
            # It, or the type of its deps, may be imported only for the type checker.
            return parameter.name == "ctx" or "ToolContext" in str(parameter.annotation)

    def _resolved(self, annotation: object) -> Any:
        """One at a time: the return's hint, say, need not be importable at run time."""
        holder = SimpleNamespace(__annotations__={"it": annotation})
        return get_type_hints(holder, *_scopes(self.layers[-1]), include_extras=True)["it"]


def _layers(function: Any) -> Iterator[Any]:
    """A callable, then each that it stands for, down to the one that was written with `def`."""
    yield function
    if isinstance(function, functools.partial):
        yield from _layers(function.func)
    elif hasattr(function, "__wrapped__"):
        yield from _layers(function.__wrapped__)
    elif not inspect.isroutine(function) and not inspect.isclass(function):
        if not callable(function):
            raise ConfigError(f"Expected a function, and got {type(function).__name__}.")
        yield type(function).__call__


def _scopes(function: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """A function's globals, and the locals of those around it that are still running.

    A hint that is a string captures nothing, so a type defined in a function is found only here.
    """
    module = sys.modules.get(getattr(function, "__module__", ""))
    outermost = getattr(function, "__globals__", vars(module) if module else {})
    around: dict[str, Any] = {}
    place = getattr(function, "__qualname__", "")
    frame = inspect.currentframe() if "<locals>" in place else None
    while frame is not None:
        if frame.f_globals is outermost and place.startswith(f"{frame.f_code.co_qualname}."):
            around = {**frame.f_locals, **around}
        frame = frame.f_back
    return outermost, around


def _names_context(hint: Any) -> bool:
    kind = get_origin(hint) or hint
    if kind is Annotated:
        return _names_context(get_args(hint)[0])
    if isinstance(kind, TypeAliasType):
        return _names_context(kind.__value__)
    return kind is ToolContext
