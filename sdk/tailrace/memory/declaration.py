"""`Memory(...)`: what an agent remembers, of whom, and the tools that come with that."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

from msgspec import structs
from pydantic import BaseModel

from tailrace.errors import ConfigError
from tailrace.memory import tools
from tailrace.memory.learnt import learnt_shape
from tailrace.memory.profile import ProfileType
from tailrace.option_checks import is_count
from tailrace.ports import ToolRegistry
from tailrace.tools import Tolerance, Tool
from tailrace_schemas.conversation import Effect, ToolSpec
from tailrace_schemas.phrases import Phrases
from tailrace_schemas.retrieval import COLLECTION_NAME

type ScopeKind = Literal["user", "agent", "project"]


class Memory:
    """Its tools take an `authorize` rule like any other, as in `@memory.forget.authorize`."""

    def __init__(
        self,
        scope: ScopeKind | None = "user",
        *,
        across_users: bool = False,
        profile: type[BaseModel] | None = None,
        collections: Sequence[str] = (),
        tokens: int = 2000,
        extract: bool = False,
        extract_with: str | None = None,
    ) -> None:
        self.scope = scope
        self.across_users = across_users
        self.profile = None if profile is None else ProfileType(profile)
        self.collections = collections
        self.tokens = tokens
        self.extract = extract
        self.extract_with = extract_with
        self._require_sense()
        self.learnt = learnt_shape(self.profile)

        # A fact that one user's run adds to their own memory reaches nobody else, and comes back
        # marked. In a shared scope it may reach others. A removal is for good, and so is the loss
        # of a profile field's old value: no outsider's text may cause either.
        adding: Tolerance = "anything" if scope == "user" else "memory"
        removing: Tolerance = "memory" if scope == "user" else "nothing"
        self.recall = _built_in(tools.recall, "read")
        self.search = _built_in(tools.search, "read")
        self.remember = _built_in(tools.remember, "idempotent", adding)
        self.forget = _built_in(tools.forget, "idempotent", removing)
        self.tools: list[Tool[..., Any]] = [self.search] if collections else []
        if scope is not None:
            self.tools += [self.remember, self.recall, self.forget]
        if self.profile is not None:
            change = tools.profile_updater(self.profile)
            self.update_profile = _built_in(change, "idempotent", "memory")
            self.tools.append(self.update_profile)

    def _require_sense(self) -> None:
        names = self.collections
        mistakes = [
            (
                self.scope not in (None, *get_args(ScopeKind.__value__)),
                'scope is "user", "agent", "project" or None',
            ),
            (
                not isinstance(names, list | tuple)
                or not all(isinstance(n, str) and COLLECTION_NAME.fullmatch(n) for n in names),
                'collections is a list of their names, like ["docs"]',
            ),
            (not isinstance(self.across_users, bool), "across_users is True or False"),
            (
                self.across_users and self.scope not in ("agent", "project"),
                'across_users needs scope="agent" or scope="project"',
            ),
            (not is_count(self.tokens, 0), "tokens is a whole number, 0 or more"),
            (not isinstance(self.extract, bool), "extract is True or False"),
            (
                self.extract_with is not None
                and not (self.extract and isinstance(self.extract_with, str)),
                "extract_with is an alias from [models], and needs extract=True",
            ),
            (
                self.scope is None and (self.profile or self.extract or not names),
                "with scope=None it has collections, and no profile or extraction",
            ),
        ]
        for wrong, rule in mistakes:
            if wrong:
                raise ConfigError(f"Memory: {rule}.")


def _built_in(
    function: Callable[..., Any], effect: Effect, tolerates: Tolerance = "nothing"
) -> Tool[..., Any]:
    """It outlasts any outage. It is trusted only as `ctx.memory` itself marks the run."""
    made: Tool[..., Any] = Tool(function, effect=effect, trusted=True, retries=sys.maxsize)
    made.tolerates, made.handle = tolerates, f"memory.{made.name}"
    return made


class WithMemory:
    """An agent's own registry, and its memory's tools."""

    def __init__(self, own: ToolRegistry, memory: Memory, phrases: Phrases) -> None:
        self._own = own
        self._tools = {each.name: each for each in memory.tools}
        if taken := [spec.name for spec in own.specs() if spec.name in self._tools]:
            raise ConfigError(f"Memory has a tool named {taken[0]!r}; give yours another name=.")
        self._specs = [
            structs.replace(each.spec, description=getattr(phrases, f"about_{each.name}"))
            for each in memory.tools
        ]

    def specs(self) -> Sequence[ToolSpec]:
        return (*self._own.specs(), *self._specs)

    def get(self, name: str) -> Tool[..., Any] | None:
        return self._tools.get(name) or self._own.get(name)
