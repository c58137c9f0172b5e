"""The boundaries of memory. Any call may raise Unavailable, and may then be repeated."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, Protocol

from msgspec import Struct

from tailrace_schemas.remembering import (
    Forgotten,
    Graph,
    Recollections,
    Relation,
    Remembered,
    Terms,
    Values,
)
from tailrace_schemas.remembering_calls import (
    FindTerms,
    Forget,
    Question,
    Remember,
    SetProfile,
    SetWorking,
)
from tailrace_schemas.retrieval import Hits
from tailrace_schemas.retrieval_calls import Find, Scope


class Memories(Protocol):
    """What a run asks of memory: facts, episodes, profile, working values, terms and passages.

    A write is redacted first, and raises GuardBlocked if a policy refuses it. It raises Conflict
    if it was caused before an erasure or a clearing that would have removed it.
    """

    async def remember(self, asked: Remember) -> Remembered: ...

    async def recall(self, asked: Question) -> Recollections: ...

    async def forget(self, asked: Forget) -> Forgotten: ...

    async def profile(self, scope: Scope) -> Values: ...

    async def set_profile(self, asked: SetProfile) -> Values: ...

    async def working(self, scope: Scope) -> Values: ...

    async def set_working(self, asked: SetWorking) -> Values:
        """The key as it is now."""

    async def look_up(self, asked: FindTerms) -> Terms:
        """The terms that the text mentions, by name or by a synonym."""

    async def search(self, asked: Find) -> Hits:
        """As `Retrieval.search`."""


class Shelf(Struct, frozen=True):
    """A scope as a store knows it: by a digest, so that no store learns a name."""

    tenant: str
    scope: str


class Held(Struct, frozen=True):
    value: Any
    person: str
    """A digest of whose it is; empty if nobody's."""
    trusted: bool


class WorkingStore(Protocol):
    async def put(self, shelf: Shelf, key: str, held: Held, seconds: float) -> None: ...

    async def read(self, shelf: Shelf) -> dict[str, Held]:
        """Those that have not expired."""

    async def remove(self, shelf: Shelf, keys: Sequence[str]) -> None: ...

    async def erase(self, tenant: str, person: str | None) -> int: ...


class GraphStore(Protocol):
    """The relations that facts state. An entity is the same whatever its case and spacing."""

    async def put(self, shelf: Shelf, person: str, relation: Relation) -> None:
        """A fact that is there already takes the new times."""

    async def remove(self, shelf: Shelf, facts: Sequence[str]) -> None: ...

    async def walk(
        self, shelf: Shelf, entity: str, depth: int, as_of: datetime, limit: int
    ) -> Graph:
        """Along relations in either direction, the nearest first."""

    async def erase(self, tenant: str, person: str | None) -> None: ...
