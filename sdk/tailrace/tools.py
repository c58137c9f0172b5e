"""`@tool`: a function that a model may call, with what is true of its effect."""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, Literal, TypedDict, Unpack, get_args, overload

import docstring_parser

from tailrace.budget import dollars
from tailrace.engine.requests import PAGER
from tailrace.errors import ConfigError
from tailrace.option_checks import is_count, is_seconds, scope_list
from tailrace.quarantine import free_text_in
from tailrace.shapes import Shape
from tailrace.signatures import UserFunction
from tailrace_schemas import names
from tailrace_schemas.conversation import Effect, ToolSpec
from tailrace_schemas.money import to_nanos
from tailrace_schemas.spending import CostKind

# Where each docstring style lists the parameters. Their text goes in the schema; the rest stays.
_PARAMETER_LIST = re.compile(
    r"""^(?:Args|Arguments|Parameters|Params):\s*\n(?:[ \t].*\n|\n)*     # Google
      | ^Parameters\n-+\n(?:(?!.+\n-+\n).*\n)*                          # NumPy
      | ^[:@](?:param|parameter|arg|type)\b.*\n(?:[ \t].*\n)*           # Sphinx, Epydoc""",
    re.MULTILINE | re.VERBOSE,
)

type Tolerance = Literal["nothing", "memory", "anything"]


class ToolOptions(TypedDict, total=False):
    effect: Effect
    name: str
    key: Callable[..., object]
    """Names the business operation, from the tool's arguments, so that it happens once."""
    timeout: float
    retries: int
    concurrency: int
    """The most calls at once in one event loop; a runner has one."""
    trusted: bool
    """Its results hold no text that an outsider could have written."""
    sends: bool
    """A read that takes data outside."""
    cost: str | Decimal
    """The most that one call costs, in dollars."""
    charge_as: CostKind
    scopes: Sequence[str]
    """What both the caller and the agent must hold for it to run."""
    extract: type
    """Quarantine its results: the model sees only values of this narrow type, read from them."""


class UndoOptions(TypedDict, total=False):
    effect: Literal["write", "idempotent"]
    timeout: float
    retries: int


class Tool[**Params, Returns]:
    is_question = False
    """A person answers the call, in place of the function."""
    opinions_of: tuple[str, ...] = ()
    """Child runs on these aliases answer the call, in place of the function."""
    tolerates: Tolerance = "nothing"
    """What untrusted text a run may have read and still make the call. For memory's own tools."""
    handle: str | None = None
    """How an agent's code refers to a tool that the kit made."""
    made_by = "memory = Memory(...)"
    """The line of that code which makes it."""
    described_by: str | None = None
    """An outsider who wrote its description, which taints a run from the start."""

    def __init__(self, function: Callable[Params, Returns], **options: Unpack[ToolOptions]) -> None:
        self.body = UserFunction(function)
        functools.update_wrapper(self, function, updated=())
        if self.body.is_async:
            inspect.markcoroutinefunction(self)
        self._function = function
        self.name = options.get("name", self.body.name)
        self.effect: Effect = options.get("effect", "write")
        self.timeout = options.get("timeout", 30.0)
        self.retries = options.get("retries", 2)
        self.concurrency = options.get("concurrency")
        self.trusted = options.get("trusted", False)
        self.sends = options.get("sends", False)
        try:
            self.cost = to_nanos(dollars(options.get("cost", "0")))
        except ValueError as error:
            raise ConfigError(f"Tool {self.name!r}: cost {error}.") from None
        self.charge_as: CostKind = options.get("charge_as", "tool")
        self.scopes = scope_list(options.get("scopes", ()), f"Tool {self.name!r}")
        self.extract = self._narrow(options["extract"]) if "extract" in options else None
        key = options.get("key")
        if key is not None and not callable(key):
            raise ConfigError(f"Tool {self.name!r}: key is a function, like lambda id: id.")
        self.key = None if key is None else self._hook(key, "key")
        self.authorizer: UserFunction | None = None
        self.reconciler: UserFunction | None = None
        self.undoer: Tool[..., Any] | None = None
        self._require_sense(options)

        doc = self.body.doc
        described = {p.arg_name: p.description for p in docstring_parser.parse(doc).params}
        if described:
            doc = _PARAMETER_LIST.sub("", f"{doc}\n")
        model = self.body.arguments_model(described)
        self._arguments = Shape(model, f"An argument of {self.name}")
        schema = {
            key: value for key, value in (self._arguments.schema or {}).items() if key != "title"
        }
        self.spec = ToolSpec(self.name, doc.strip(), schema, self.effect)

    def __call__(self, /, *args: Params.args, **kwargs: Params.kwargs) -> Returns:
        return self._function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"Tool({self.name!r}, effect={self.effect!r})"

    def authorize[Rule: Callable[..., Any]](self, rule: Rule) -> Rule:
        """Decide each call in code: return True, False, or Ask("why") for a person."""
        if self.authorizer is not None:
            raise ConfigError(f"{self.name} already has an authorize rule; put both checks in one.")
        self.authorizer = self._hook(rule, "authorize rule")
        return rule

    def reconcile[Lookup: Callable[..., Any]](self, lookup: Lookup) -> Lookup:
        """After an unknown outcome, return the result, or None if it can no longer happen."""
        if self.effect == "read":
            raise ConfigError(f"{self.name} is a read, so it has no outcome to reconcile.")
        if self.reconciler is not None:
            raise ConfigError(f"{self.name} already has a reconcile function.")
        self.reconciler = self._hook(lookup, "reconcile function")
        return lookup

    @overload
    def undo[**P, R](self, function: Callable[P, R], /) -> "Tool[P, R]": ...
    @overload
    def undo[**P, R](
        self, /, **options: Unpack[UndoOptions]
    ) -> "Callable[[Callable[P, R]], Tool[P, R]]": ...
    def undo(
        self, function: Callable[..., Any] | None = None, /, **options: Unpack[UndoOptions]
    ) -> Any:
        """Take the effect back if the run then fails. It may take any argument, and `result`.

        It is a write like any other, so it can have a `reconcile` of its own.
        """
        if function is None:
            return lambda function: self.undo(function, **options)  # type: ignore[call-overload]
        if self.effect == "read" or self.undoer is not None:
            raise ConfigError(f"{self.name} is a read, or already has an undo.")
        if options.keys() - UndoOptions.__optional_keys__ or options.get("effect") in (
            "read",
            "irreversible",
        ):
            raise ConfigError(
                f'The undo of {self.name} takes only timeout, retries and effect="idempotent".'
            )
        undoer = Tool(function, name=f"undo_{self.name}"[:64], **options)
        undoer.body.require_subset_of(self.body, "undo", also="result")
        self.undoer = undoer
        return undoer

    def undo_arguments(self, text: str, result: str) -> dict[str, Any]:
        """What its undo gets, from a call's arguments and its recorded result; or raise Misfit."""
        assert self.undoer is not None
        arguments = self.parse_arguments(text)
        if "result" not in arguments and (kind := self.undoer.body.hint_of("result")):
            shape: Shape[Any] = Shape(kind, f"The result of {self.name}")
            arguments["result"] = result if shape.is_text else shape.parse_json(result)
        return arguments

    def parse_arguments(self, text: str) -> dict[str, Any]:
        """Validate what the model wrote, or raise Misfit."""
        parsed = self._arguments.parse_json(text.strip() or "{}")
        return {
            parameter.name: getattr(parsed, f"argument_{position}")
            for position, parameter in enumerate(self.body.parameters)
        }

    def _narrow(self, kind: type) -> Shape[Any]:
        shape: Shape[Any] = Shape(kind, f"What is extracted from {self.name}")
        if place := free_text_in(shape):
            raise ConfigError(
                f"Tool {self.name!r}: in extract=, {place} is free text, which could carry an "
                "instruction. Use a number, bool, date, UUID, Literal or Enum, or a string with "
                'a narrow pattern, such as Field(pattern=r"^A-[0-9]+$").'
            )
        return shape

    def _hook(self, function: Callable[..., Any], role: str) -> UserFunction:
        hook = UserFunction(function)
        hook.require_subset_of(self.body, role)
        return hook

    def _require_sense(self, options: ToolOptions) -> None:
        effects, kinds = get_args(Effect.__value__), get_args(CostKind.__value__)
        unknown = options.keys() - ToolOptions.__annotations__.keys()
        function = self._function
        mistakes = [
            (self.name == PAGER, "that name is the kit's own"),
            (unknown, f"there is no option {', '.join(sorted(unknown))}"),
            (
                # Its effect and its authorize rule would be lost without a word.
                any(isinstance(layer, Tool) for layer in self.body.layers),
                "it wraps another tool; apply @tool once, after any other decorator or partial",
            ),
            (
                inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function),
                "a tool returns its result, and cannot yield",
            ),
            (
                not (isinstance(self.name, str) and names.TOOL.fullmatch(self.name)),
                "a name is 1 to 64 letters, digits, - or _; give one with name=",
            ),
            (self.effect not in effects, f"effect is one of {', '.join(effects)}"),
            (self.charge_as not in kinds, f"charge_as is one of {', '.join(kinds)}"),
            (not is_seconds(self.timeout), "timeout is a number of seconds above 0"),
            (not is_count(self.retries, 0), "retries is a whole number, 0 or more"),
            (
                self.concurrency is not None and not is_count(self.concurrency, 1),
                "concurrency is a whole number, 1 or more",
            ),
            (
                not (isinstance(self.trusted, bool) and isinstance(self.sends, bool)),
                "trusted and sends are True or False",
            ),
            (self.key and self.effect == "read", "a read needs no key"),
            (self.key and self.key.is_async, "key is a plain function of the arguments"),
        ]
        for wrong, rule in mistakes:
            if wrong:
                raise ConfigError(f"Tool {self.name!r}: {rule}.")


@overload
def tool[**Params, Returns](
    function: Callable[Params, Returns], /, **options: Unpack[ToolOptions]
) -> Tool[Params, Returns]: ...


@overload
def tool[**Params, Returns](
    **options: Unpack[ToolOptions],
) -> Callable[[Callable[Params, Returns]], Tool[Params, Returns]]: ...


def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a function a tool, bare or with options. It is still callable as it was."""
    if function is None:
        return functools.partial(Tool, **options)
    if not callable(function):
        raise ConfigError(f'tool() takes options by name, like effect="read"; got {function!r}.')
    return Tool(function, **options)


def second_opinions(
    *aliases: str, description: str = "Ask other models a question, and get each one's answer."
) -> Tool[[str], None]:
    """A tool that puts a question to these aliases, as read-only children of the run."""
    if not aliases or not all(isinstance(alias, str) for alias in aliases):
        raise ConfigError('second_opinions takes aliases, like second_opinions("opus", "kimi").')

    def ask_other_models(question: str) -> None:
        raise ConfigError("Only a run can ask for second opinions.")

    ask_other_models.__doc__ = description
    asking = Tool(ask_other_models, effect="read")
    asking.opinions_of = tuple(dict.fromkeys(aliases))
    return asking
