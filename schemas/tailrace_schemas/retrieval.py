"""Collections, their documents and searches of them, as the API carries them."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, json

from tailrace_schemas import names

COLLECTION_NAME = names.AGENT

MAX_REQUEST_BYTES = 32 << 20
MAX_DOCUMENTS = 50_000
"""In one request."""
MAX_DOCUMENT_BYTES = 4 << 20
MAX_METADATA_BYTES = 8 << 10
MAX_TITLE_CHARACTERS = 1024

type Format = Literal["text", "markdown", "code"]
type Mode = Literal["hybrid", "keyword", "vector"]

DocumentId = Annotated[str, Meta(min_length=1, max_length=512, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")]
_Word = Annotated[str, Meta(max_length=1024, pattern=r"^[^\x00]*$")]
type Scalar = bool | int | float | _Word

_BATCH_DOCUMENTS = 256
_BATCH_CHARACTERS = 256 << 10


class Document(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """It replaces any document of the collection that has its id."""

    id: DocumentId
    text: str
    title: Annotated[str, Meta(max_length=MAX_TITLE_CHARACTERS)] | None = None
    format: Format = "text"
    """Decides where the text is cut into chunks."""
    metadata: dict[str, Any] = {}
    source: DocumentId | None = None
    """The file that it came from, by which an ingest finds what has since been deleted."""

    def flaw(self) -> str | None:
        """Why it cannot be stored, beyond what its types say."""
        metadata = json.encode(self.metadata)
        if self.id in (".", "..") or self.id.endswith("\n"):
            return "has an id that cannot be part of a URL"
        if len(self.text.encode()) > MAX_DOCUMENT_BYTES:
            return f"has more text than the limit of {MAX_DOCUMENT_BYTES >> 20} MiB"
        if len(metadata) > MAX_METADATA_BYTES:
            return f"has more metadata than the limit of {MAX_METADATA_BYTES >> 10} KiB"
        if b"\\u0000" in metadata.replace(b"\\\\", b""):
            return "has a NUL character in its metadata"
        return None


def in_batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    """Few enough at a time that storing them is quick. A large document goes alone."""
    batch: list[Document] = []
    size = 0
    for document in documents:
        own = len(document.text) + len(document.title or "") + len(json.encode(document.metadata))
        if batch and (size + own > _BATCH_CHARACTERS or len(batch) == _BATCH_DOCUMENTS):
            yield batch
            batch, size = [], 0
        batch.append(document)
        size += own
    if batch:
        yield batch


class NewDocuments(Struct, frozen=True, forbid_unknown_fields=True):
    documents: Annotated[list[Document], Meta(max_length=MAX_DOCUMENTS)]


class Stored(Struct, frozen=True):
    added: int = 0
    replaced: int = 0
    unchanged: int = 0
    redacted: int = 0
    """Documents from which a secret was removed."""
    mark: int = 0
    """Names the chunks that were then waiting for their vectors; 0 if none were."""

    def __add__(self, other: "Stored") -> "Stored":
        return Stored(
            self.added + other.added,
            self.replaced + other.replaced,
            self.unchanged + other.unchanged,
            self.redacted + other.redacted,
            max(self.mark, other.mark),
        )


class Mark(Struct, frozen=True, forbid_unknown_fields=True):
    mark: Annotated[int, Meta(ge=0, le=2**53)]


class Unembedded(Struct, frozen=True):
    chunks: int
    """How many of the marked chunks have no vector yet."""


class DocumentIds(Struct, frozen=True, forbid_unknown_fields=True):
    ids: Annotated[list[DocumentId], Meta(max_length=1000)]


class Removed(Struct, frozen=True):
    documents: int


class DocumentSummary(Struct, frozen=True):
    id: str
    title: str | None
    source: str | None
    characters: int
    updated_at: datetime


class DocumentPage(Struct, frozen=True, forbid_unknown_fields=True):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    after: Annotated[DocumentId | None, Meta(description="`next` of the page before.")] = None


class DocumentList(Struct, frozen=True):
    documents: list[DocumentSummary]
    next: str | None


class CollectionSummary(Struct, frozen=True):
    name: str
    documents: int
    chunks: int
    unembedded: int
    """Chunks that are found by keyword alone, until the present model has embedded them."""


class CollectionList(Struct, frozen=True):
    collections: list[CollectionSummary]


class Range(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Numbers are compared with numbers, and text (such as an ISO date) with text."""

    gt: int | float | _Word | None = None
    gte: int | float | _Word | None = None
    lt: int | float | _Word | None = None
    lte: int | float | _Word | None = None


type Condition = Scalar | Annotated[list[Scalar], Meta(max_length=1000)] | Range
"""A value, any of several values, or a range."""


class Search(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    query: Annotated[str, Meta(min_length=1, max_length=8192)]
    k: Annotated[int, Meta(ge=1, le=100)] = 10
    where: Annotated[dict[_Word, Condition], Meta(max_length=16)] = {}
    """Conditions on keys of the documents' metadata, all of which must hold."""
    mode: Mode = "hybrid"
    rerank: bool = False


class Hit(Struct, frozen=True):
    document_id: str
    text: str
    score: float
    """From 0 to 1. It orders the hits of one search, and means nothing between searches."""
    start: int
    end: int
    """`text` is `[start:end]` of the stored document, counted in code points."""
    citation: str
    """What an answer writes to cite this hit, such as `[guide.md#120-940]`."""
    title: str | None
    section: str
    """The headings above it, or its page."""
    metadata: dict[str, Any]


class Hits(Struct, frozen=True):
    hits: list[Hit]
