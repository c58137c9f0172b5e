"""One search: keywords and vectors, fused, and perhaps reranked."""

from array import array
from itertools import islice

from msgspec import structs

from tailrace.errors import Unavailable
from tailrace.memory.retrieval_ports import Embedder, Reranker, Scores, Vector, VectorStore
from tailrace.postgres import Pool
from tailrace_memory import catalogue, documents
from tailrace_memory.catalogue import Collection, Model
from tailrace_memory.chunking import with_context
from tailrace_memory.fusion import DEPTH, fused
from tailrace_memory.lazy import Lazy
from tailrace_memory.mirror import Mirror, View
from tailrace_schemas import names
from tailrace_schemas.retrieval import Hit, Search
from tailrace_schemas.retrieval_calls import CollectionKey

RERANK_DEPTH = 30

_TRIES = 3
_QUERIES_KEPT = 32


class _StoreIsEmpty(Exception):
    """It has lost what this replica put there."""


class Searcher:
    def __init__(
        self,
        pool: Pool,
        mirror: Mirror,
        store: Lazy[VectorStore],
        model: Model,
        embedder: Embedder,
        reranker: Reranker,
    ) -> None:
        self._pool = pool
        self._mirror = mirror
        self._store = store
        self._model = model
        self._embedder = embedder
        self._reranker = reranker

    async def search(self, key: CollectionKey, search: Search) -> list[Hit]:
        wanted = max(search.k, RERANK_DEPTH) if search.rerank else search.k
        hits: list[Hit] = []
        # A document that is replaced during a search would be missing in both its versions.
        for tries in range(1, _TRIES + 1):
            collection = await catalogue.find(self._pool, key)
            view = await self._mirror.view(collection)
            try:
                best = dict(islice((await self._scores(view, search)).items(), wanted))
            except _StoreIsEmpty:
                await self._mirror.discard(collection.id)
                if tries == _TRIES:
                    raise Unavailable("The vector store does not keep what it is given.") from None
                continue
            hits = await documents.hits(self._pool, collection, best)
            if len(hits) == len(best):
                break
        if search.rerank and hits:
            texts = [with_context(hit.title, hit.section, hit.text) for hit in hits]
            scores = await self._reranker.rerank(search.query, texts)
            hits = [structs.replace(hit, score=s) for hit, s in zip(hits, scores, strict=True)]
            hits.sort(key=lambda hit: -hit.score)
        return hits[: search.k]

    async def _scores(self, view: View, search: Search) -> Scores:
        among = None
        if search.where:
            among = await documents.matching(self._pool, view.collection, search.where)
            if not among:
                return {}
        # The depth does not vary with k, so that asking for more hits never reorders the first.
        keyword: Scores = {}
        nearest: Scores = {}
        if search.mode != "vector":
            keyword = view.keywords.search(search.query, DEPTH, among)
        if search.mode != "keyword":
            nearest = await self._nearest(view, search.query, among, DEPTH)
        return fused(keyword, nearest, view.embedded)

    async def candidates(
        self, collection: Collection, words: str, meaning: str, among: list[int], depth: int
    ) -> tuple[Scores, Scores]:
        """The best chunks by keywords and by vectors, for a caller that fuses them itself."""
        # Read again, since `among` may be newer than the collection as the caller knows it.
        key = CollectionKey(collection.scope, collection.name)
        view = await self._mirror.view(await catalogue.find(self._pool, key))
        try:
            nearest = await self._nearest(view, meaning, among, depth)
        except _StoreIsEmpty:
            await self._mirror.discard(collection.id)
            raise Unavailable("The vector store has lost its vectors, and is refilled.") from None
        return view.keywords.search(words, depth, among), nearest

    async def vectors(self, chunks: list[int]) -> dict[int, bytes]:
        query = "SELECT id, vector FROM chunks WHERE id = ANY ($1) AND model = $2"
        rows = await self._pool.fetch(query, chunks, self._model.id)
        return {row["id"]: row["vector"] for row in rows if row["vector"]}

    async def _nearest(self, view: View, query: str, among: list[int] | None, depth: int) -> Scores:
        if not view.embedded:
            return {}
        store, place = await self._store.get(), view.collection.place(self._model.id)
        nearest = await store.nearest(place, await self._query_vector(view, query), depth, among)
        if not nearest and (among is None or not view.embedded.isdisjoint(among)):
            raise _StoreIsEmpty
        return {chunk: nearest[chunk] for chunk in nearest if chunk in view.embedded}

    async def _query_vector(self, view: View, query: str) -> Vector:
        digest = names.digest(query)
        if (kept := view.queries.pop(digest, None)) is None:
            vector = await self._embedder.embed_query(query, view.collection.scope)
            await self._model.require_fit([vector])
            kept = array("f", vector)
        view.queries[digest] = kept
        if len(view.queries) > _QUERIES_KEPT:
            view.queries.popitem(last=False)
        return kept.tolist()
