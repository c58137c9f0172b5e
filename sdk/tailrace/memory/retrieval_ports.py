"""The boundaries of retrieval. Any call may raise Unavailable, and may then be repeated."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from tailrace_schemas.retrieval import (
    CollectionList,
    Document,
    DocumentList,
    Hits,
    Removed,
    Stored,
    Unembedded,
)
from tailrace_schemas.retrieval_calls import (
    Await,
    CollectionKey,
    Fetch,
    Find,
    ListDocuments,
    Remove,
    Scope,
    Store,
)

type Vector = list[float]

type Scores = dict[int, float]
"""By the chunk's id, best first."""


class Retrieval(Protocol):
    """Collections of documents. All but `store` raise NotFound for one that does not exist."""

    async def store(self, asked: Store) -> Stored:
        """Keywords find the documents once this returns. Their vectors follow."""

    async def await_vectors(self, asked: Await) -> Unembedded:
        """Wait about a second for the marked chunks, and raise whatever stops their embedding."""

    async def search(self, asked: Find) -> Hits: ...

    async def collections(self, scope: Scope) -> CollectionList: ...

    async def documents(self, asked: ListDocuments) -> DocumentList: ...

    async def fetch(self, asked: Fetch) -> Document: ...

    async def remove(self, asked: Remove) -> Removed: ...

    async def drop(self, key: CollectionKey) -> Removed: ...


class Embedder(Protocol):
    @property
    def name(self) -> str:
        """Vectors made under one name can be compared. A new name reindexes everything."""

    @property
    def batch_size(self) -> int:
        """The most texts that `embed` is given."""

    async def embed(self, texts: Sequence[str], payer: Scope) -> list[Vector]: ...

    async def embed_query(self, text: str, payer: Scope) -> Vector:
        """It does not wait behind `embed`."""

    async def aclose(self) -> None: ...


class Reranker(Protocol):
    async def rerank(self, query: str, texts: Sequence[str]) -> list[float]:
        """Each text's relevance, from 0 to 1."""


@dataclass(frozen=True, slots=True)
class Place:
    """Where a store keeps one collection's vectors of one model."""

    model: int
    tenant: str
    collection: int
    user: str = ""
    """A digest of the user whose collection it is, so that no store learns a name."""


class VectorStore(Protocol):
    """An index that can be rebuilt from Postgres. Every query and delete filters by tenant."""

    @property
    def is_shared(self) -> bool:
        """Whether it outlives this process, and other replicas see it."""

    async def put(self, place: Place, vectors: Mapping[int, Vector]) -> None:
        """Ids are unique across tenants. The vectors can be found once this returns."""

    async def nearest(
        self, place: Place, vector: Vector, limit: int, among: Collection[int] | None = None
    ) -> Scores:
        """Cosine similarities."""

    async def ids(self, place: Place) -> set[int]: ...

    async def remove(self, place: Place, ids: Collection[int]) -> None: ...

    async def erase(
        self, tenant: str, *, user: str | None = None, collection: int | None = None
    ) -> None:
        """Of every model: all the tenant's vectors, or those of one user or collection."""

    async def drop_model(self, model: int) -> None: ...

    async def aclose(self) -> None: ...
