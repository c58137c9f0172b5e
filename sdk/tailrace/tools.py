"""`@tool`: a function that a model may call, with what is true of its effect."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from typing import Any, TypedDict, Unpack, get_args, overload

import docstring_parser

from tailrace.budget import Budget
from tailrace.errors import ConfigError
from tailrace.shapes import Shape
from tailrace.signatures import UserFunction
from tailrace_schemas import names
from tailrace_schemas.conversation import Effect, ToolSpec
from tailrace_schemas.money import to_nanos
from tailrace_schemas.spending import CostKind


class ToolOptions(TypedDict, total=False):
    effect: Effect
    name: str
    key: Callable[..., object]
    """Names the business operation, from the tool's arguments, so that it happens once."""
    timeout: float
    retries: int
    concurrency: int
    """The most calls at once in one process."""
    trusted: bool
    """Its results hold no text that an outsider could have written."""
    sends: bool
    """A read that takes data outside."""
    cost: str | Decimal
    """The most that one call costs, in dollars."""
    charge_as: CostKind


class Tool[**Params, Returns]:
    def __init__(self, function: Callable[Params, Returns], **options: Unpack[ToolOptions]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self.body = UserFunction(function)
        self.name = options.get("name", self.body.name)
        self.effect: Effect = options.get("effect", "write")
        self.timeout = options.get("timeout", 30.0)
        self.retries = options.get("retries", 2)
        self.concurrency = options.get("concurrency")
        self.trusted = options.get("trusted", False)
        self.sends = options.get("sends", False)
        self.cost = to_nanos(Budget(options.get("cost", "0")).usd)
        self.charge_as: CostKind = options.get("charge_as", "tool")
        self.key = self._hook(options["key"], "key") if "key" in options else None
        self.authorizer: UserFunction | None = None
        self.reconciler: UserFunction | None = None
        self._require_sense(options)

        doc = docstring_parser.parse(inspect.getdoc(function) or "")
        model = self.body.arguments_model({p.arg_name: p.description for p in doc.params})
        self._arguments = Shape(model, f"An argument of {self.name}")
        schema = {
            key: value for key, value in (self._arguments.schema or {}).items() if key != "title"
        }
        self.spec = ToolSpec(self.name, (doc.description or "").strip(), schema, self.effect)

    def __call__(self, *args: Params.args, **kwargs: Params.kwargs) -> Returns:
        return self._function(*args, **kwargs)

    def authorize[Rule: Callable[..., Any]](self, rule: Rule) -> Rule:
        """Decide each call in code: return True, False, or Ask("why") for a person."""
        self.authorizer = self._hook(rule, "authorize rule")
        return rule

    def reconcile[Lookup: Callable[..., Any]](self, lookup: Lookup) -> Lookup:
        """After an unknown outcome, return the result, or None if it can no longer happen."""
        if self.effect == "read":
            raise ConfigError(f"{self.name} is a read, so it has no outcome to reconcile.")
        self.reconciler = self._hook(lookup, "reconcile function")
        return lookup

    def parse_arguments(self, text: str) -> dict[str, Any]:
        """Validate what the model wrote, or raise Misfit."""
        parsed = self._arguments.parse_json(text.strip() or "{}")
        return {
            parameter.name: getattr(parsed, f"argument_{position}")
            for position, parameter in enumerate(self.body.parameters)
        }

    def _hook(self, function: Callable[..., Any], role: str) -> UserFunction:
        hook = UserFunction(function)
        hook.require_subset_of(self.body, role)
        return hook

    def _require_sense(self, options: ToolOptions) -> None:
        effects, kinds = get_args(Effect.__value__), get_args(CostKind.__value__)
        unknown = options.keys() - ToolOptions.__annotations__.keys()
        mistakes = [
            (unknown, f"there is no option {', '.join(sorted(unknown))}"),
            (not names.TOOL.fullmatch(self.name), "a name is 1 to 64 letters, digits, - or _"),
            (self.effect not in effects, f"effect is one of {', '.join(effects)}"),
            (self.charge_as not in kinds, f"charge_as is one of {', '.join(kinds)}"),
            (not 0 < self.timeout <= 1e8, "timeout is a number of seconds above 0"),
            (self.retries < 0, "retries cannot be negative"),
            (self.concurrency is not None and self.concurrency < 1, "concurrency is at least 1"),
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
    return Tool(function, **options)


class Toolbox:
    """The registry behind `tools=[...]`."""

    def __init__(self, tools: Iterable[Callable[..., Any]]) -> None:
        self._tools: dict[str, Tool[..., Any]] = {}
        for given in tools:
            each = given if isinstance(given, Tool) else Tool(given)
            if self._tools.setdefault(each.name, each) is not each:
                raise ConfigError(f"Two tools are named {each.name!r}; give one of them name=.")
        self._specs = tuple(each.spec for each in self._tools.values())

    def specs(self) -> Sequence[ToolSpec]:
        return self._specs

    def get(self, name: str) -> Tool[..., Any] | None:
        return self._tools.get(name)
