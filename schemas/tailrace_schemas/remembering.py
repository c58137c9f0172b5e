"""The four kinds of memory, the graph and the vocabulary, as the API carries them."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

MAX_TEXT_CHARACTERS = 8000
MAX_VALUE_BYTES = 64 << 10
"""Of a working value, and of a whole profile."""
MAX_WORKING_KEYS = 256
MAX_MEMORIES = 20_000
"""Of each kind in one scope. Past it a fact is refused, and the oldest episode is dropped."""

type Kind = Literal["fact", "episode"]

Name = Annotated[str, Meta(min_length=1, max_length=256, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")]
Text = Annotated[str, Meta(min_length=1, max_length=MAX_TEXT_CHARACTERS)]
Moment = Annotated[datetime, Meta(tz=True)]
Ids = Annotated[tuple[Name, ...], Meta(max_length=100)]

_EARLIEST, _LATEST = datetime(1000, 1, 1, tzinfo=UTC), datetime(9000, 1, 1, tzinfo=UTC)


def require_moments(*moments: datetime | None) -> None:
    for moment in filter(None, moments):
        if moment.tzinfo is None or not _EARLIEST <= moment <= _LATEST:
            raise ValueError("a time needs a zone, and a year from 1000 to 9000")


class _Given(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Fact(_Given, frozen=True, tag="fact", tag_field="kind"):
    """Something that is so for a time. It supersedes any that gives its subject and predicate
    another object."""

    text: Text
    subject: Name | None = None
    predicate: Name | None = None
    object: Name | None = None
    many: bool = False
    """The subject can have several such objects at once, so this contradicts no other."""
    valid_from: Moment | None = None
    """If absent, when it is written."""
    valid_until: Moment | None = None
    replaces: Ids = ()
    """Further facts that it supersedes."""

    def __post_init__(self) -> None:
        require_moments(self.valid_from, self.valid_until)
        if not self.text.strip():
            raise ValueError("the text is blank")
        if (
            len({not (part or "").strip() for part in (self.subject, self.predicate, self.object)})
            > 1
        ):
            raise ValueError("give subject, predicate and object together, or none of them")
        if self.valid_from and self.valid_until and self.valid_until <= self.valid_from:
            raise ValueError("valid_until is not after valid_from")


class Episode(_Given, frozen=True, tag="episode", tag_field="kind"):
    """Something that happened."""

    text: Text
    at: Moment | None = None
    """If absent, when it is written."""

    def __post_init__(self) -> None:
        require_moments(self.at)
        if not self.text.strip():
            raise ValueError("the text is blank")


class NewMemories(_Given, frozen=True):
    memories: Annotated[list[Fact | Episode], Meta(max_length=100)]


class Remembered(Struct, frozen=True):
    ids: list[str]
    """One for each memory, in order. A fact that was known already keeps its id."""
    superseded: list[str] = []
    redacted: tuple[str, ...] = ()
    """The kinds of thing that were removed."""


class Provenance(Struct, frozen=True):
    run: str | None = None
    source: str = "api"
    trusted: bool = False
    """No outsider's text had a part in writing it."""


class Recollection(Struct, frozen=True):
    id: str
    kind: Kind
    text: str
    subject: str | None
    predicate: str | None
    object: str | None
    valid_from: datetime
    """For an episode, when it happened."""
    valid_until: datetime | None
    superseded_by: str | None
    provenance: Provenance
    score: float = 0.0
    """Orders the answers to one question, and means nothing between questions."""
    author: str = ""
    """In a part that is common to all: a digest of the user whose run wrote it."""


class Recall(_Given, frozen=True):
    query: Annotated[str, Meta(max_length=8192)] = ""
    """If blank, the latest are given."""
    k: Annotated[int, Meta(ge=1, le=100)] = 10
    kind: Kind | None = None
    as_of: Moment | None = None
    """Answer as things were then. If absent, the query's own time words are heeded."""
    since: Moment | None = None
    until: Moment | None = None
    """With `since`: only the episodes of this time, and the facts that held during it."""
    now: Moment | None = None
    """When the question is asked. Its zone decides what "yesterday" is."""

    def __post_init__(self) -> None:
        require_moments(self.as_of, self.since, self.until, self.now)


class Page(_Given, frozen=True):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    after: Name | None = None


class Recollections(Struct, frozen=True):
    memories: list[Recollection]
    next: str | None = None
    """Of a listing: pass it as `after` for the next page."""


class MemoryIds(_Given, frozen=True):
    ids: Ids


class Forgotten(Struct, frozen=True):
    count: int


class Walk(_Given, frozen=True):
    entity: Name
    depth: Annotated[int, Meta(ge=1, le=5)] = 2
    as_of: Moment | None = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 200

    def __post_init__(self) -> None:
        require_moments(self.as_of)


class Relation(Struct, frozen=True):
    fact: str
    subject: str
    predicate: str
    object: str
    valid_from: datetime
    valid_until: datetime | None
    depth: int = 0
    """How many steps a walk took to reach it."""


class Graph(Struct, frozen=True):
    relations: list[Relation]
    truncated: bool = False


class ProfileChange(_Given, frozen=True):
    fields: Annotated[dict[Name, Any], Meta(max_length=256)]
    """Each replaces the field of its name, and null removes it."""


class Values(Struct, frozen=True):
    """A profile's fields, or the keys of working memory."""

    values: dict[str, Any]
    untrusted: tuple[str, ...] = ()
    """The names of those whose provenance is not trusted."""
    authors: dict[str, str] | UnsetType = UNSET
    """In a part that is common to all: for those that a user's run wrote, a digest of that user."""


class WorkingValue(_Given, frozen=True):
    value: Any
    """Null removes the key."""
    ttl: Annotated[float, Meta(gt=0, le=30 * 86400, description="Seconds.")] = 3600


class Term(_Given, frozen=True):
    term: Name
    definition: Annotated[str, Meta(max_length=2000)] = ""
    synonyms: Annotated[tuple[Name, ...], Meta(max_length=32)] = ()


class NewTerms(_Given, frozen=True):
    terms: Annotated[list[Term], Meta(max_length=1000)]


class Terms(Struct, frozen=True):
    terms: list[Term]
    next: str | None = None


class Lookup(_Given, frozen=True):
    text: Annotated[str, Meta(max_length=8192)]
