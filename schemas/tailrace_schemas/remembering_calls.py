"""What the memory service is asked on the bus, about memories and the vocabulary."""

from datetime import datetime
from typing import Any

from msgspec import Struct

from tailrace_schemas.remembering import (
    Episode,
    Fact,
    Moment,
    Name,
    Page,
    Provenance,
    Recall,
    Term,
    Walk,
    WorkingValue,
)
from tailrace_schemas.retrieval_calls import Scope


class Write(Struct, frozen=True):
    """What every change says of itself."""

    scope: Scope
    id: str
    """Within the scope, a change with an id that has been seen is not made again."""
    caused_at: Moment
    """When the request arrived, or the run was accepted. An erasure since then refuses it."""
    user: str = ""
    """Whose run or credential it comes from. In a user's scope it is always that user."""
    agent: str = ""
    """Whose guardrail policy applies."""
    provenance: Provenance = Provenance()

    @property
    def person(self) -> str:
        return self.scope.user or self.user


class Remember(Struct, frozen=True):
    write: Write
    memories: list[Fact | Episode]


class Question(Struct, frozen=True):
    scope: Scope
    recall: Recall
    reader: str | None = None
    """If given, other people's episodes are left out."""


class Browse(Struct, frozen=True):
    scope: Scope
    page: Page


class Explore(Struct, frozen=True):
    scope: Scope
    walk: Walk


class Forget(Struct, frozen=True):
    write: Write
    ids: tuple[str, ...] | None
    """None clears every kind of memory in the scope."""
    only_own: bool = False
    """Leave whatever someone other than `write.person` wrote."""


class SetProfile(Struct, frozen=True):
    write: Write
    fields: dict[Name, Any]


class SetWorking(Struct, frozen=True):
    write: Write
    key: Name
    given: WorkingValue


class Define(Struct, frozen=True):
    write: Write
    terms: list[Term]
    remove: tuple[str, ...] = ()


class FindTerms(Struct, frozen=True):
    tenant: str
    text: str


class ListTerms(Struct, frozen=True):
    tenant: str
    page: Page


class Erase(Struct, frozen=True):
    tenant: str
    user: str | None = None


class Unquote(Struct, frozen=True):
    """Take an erased person's words out of what another user's run remembered."""

    reach: Scope
    """The run's user, agent and project."""
    run: str
    marks: tuple[int, ...]
    name: str
    only_looks: bool


class Erased(Struct, frozen=True):
    """How much one call removed."""

    memories: int
    profile_fields: int
    working_keys: int
    terms: int
    documents: int
    at: datetime
