"""An agent's tools, by name."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from tailrace.errors import ConfigError
from tailrace.tools import Tool
from tailrace_schemas.conversation import ToolSpec

if TYPE_CHECKING:
    from tailrace.delegates import AgentRef


def _as_tool(given: Any) -> Tool[..., Any]:
    if isinstance(given, Tool):
        return given
    made: Tool[..., Any] = given.as_tool() if hasattr(given, "as_tool") else Tool(given)
    return made


class Toolbox:
    """The registry behind `tools=[...]`."""

    def __init__(self, tools: Iterable["Callable[..., Any] | AgentRef[Any, Any]"]) -> None:
        self._tools: dict[str, Tool[..., Any]] = {}
        for given in tools:
            each = _as_tool(given)
            if self._tools.setdefault(each.name, each) is not each:
                raise ConfigError(f"Two tools are named {each.name!r}; give one of them name=.")
        self._specs = tuple(each.spec for each in self._tools.values())

    def specs(self) -> Sequence[ToolSpec]:
        return self._specs

    def get(self, name: str) -> Tool[..., Any] | None:
        return self._tools.get(name)
