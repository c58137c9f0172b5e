"""Where a server is, and what it is given for one call."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tailrace.context import ToolContext
from tailrace.errors import ConfigError

type PerCall[T] = T | Callable[[ToolContext[Any]], T]

_INHERITED = "HOME", "LANG", "LC_ALL", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "TZ", "USER"


@dataclass(frozen=True, slots=True)
class Address:
    """Two calls share a connection only if theirs are equal, credentials included."""

    target: str | tuple[str, ...]
    """A URL, or a command."""
    values: Mapping[str, str] = field(repr=False)
    """Its headers, or the command's whole environment."""


@dataclass(frozen=True, slots=True)
class Endpoint:
    name: str
    target: str | PerCall[Sequence[str]]
    values: PerCall[Mapping[str, str]] = field(repr=False)
    folder: Path
    connections: int
    max_answer_bytes: int

    def address_for(self, ctx: ToolContext[Any]) -> Address:
        values = self.values(ctx) if callable(self.values) else self.values
        if not (isinstance(values, Mapping) and all(map(_is_words, values.items()))):
            raise ConfigError(f"MCP server {self.name!r}: headers and env map text to text.")
        if isinstance(self.target, str):
            own = {name.lower(): value for name, value in values.items()}
            return Address(self.target, {"tailrace-tenant": ctx.tenant} | own)
        command = self.target(ctx) if callable(self.target) else self.target
        if not _is_words(command):
            raise ConfigError(f'MCP server {self.name!r}: a command is a list, like ["npx", "x"].')
        inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        return Address(tuple(command), {**inherited, "TAILRACE_TENANT": ctx.tenant, **values})


def _is_words(given: object) -> bool:
    return isinstance(given, list | tuple) and {type(word) for word in given} == {str}
