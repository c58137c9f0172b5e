"""One collection, through the gateway's HTTP API."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import batched
from os import PathLike
from typing import TYPE_CHECKING, Literal
from urllib.parse import quote

from tailrace.errors import InvalidInput, NotFound
from tailrace_schemas.retrieval import (
    COLLECTION_NAME,
    Condition,
    Document,
    DocumentIds,
    DocumentList,
    DocumentSummary,
    Hit,
    Hits,
    Mark,
    Mode,
    NewDocuments,
    Removed,
    Search,
    Stored,
    Unembedded,
    in_batches,
)

if TYPE_CHECKING:
    from tailrace.client import Client

type OnProgress = Callable[[Literal["storing", "embedding"], int], None]
"""Told how many documents are stored so far, and then how many chunks are left to embed."""

_PAGE = 1000


@dataclass(frozen=True, slots=True)
class Ingested:
    added: int
    replaced: int
    unchanged: int
    removed: int
    redacted: int
    """Documents from which a secret was removed."""
    ignored: int
    """Files in a folder that are of no known kind."""
    problems: list[str] = field(default_factory=list)
    """What could not be read, and why. Whatever an earlier ingest stored of it is kept."""


def require_collection_name(name: str) -> str:
    if not COLLECTION_NAME.fullmatch(name):
        raise InvalidInput(
            f"{name[:80]!r} cannot name a collection. Use up to 64 letters, digits, - and _, "
            "beginning with a letter or a digit."
        )
    return name


class Collection:
    """Get one from `Client.collection`. It comes into being with its first `add` or `ingest`."""

    def __init__(self, client: "Client", name: str) -> None:
        self.name = require_collection_name(name)
        self._client = client
        self._path = f"/v1/collections/{name}"

    async def add(
        self, documents: Iterable[Document], *, on_progress: OnProgress | None = None
    ) -> Stored:
        """Store any number of documents, and return once they are searchable."""
        stored = await self._store(documents, on_progress)
        await self._await_vectors(stored, on_progress)
        return stored

    async def ingest(
        self, *paths: str | PathLike[str], keep: bool = False, on_progress: OnProgress | None = None
    ) -> Ingested:
        """Bring the collection up to date with these files and folders.

        Unless `keep`, documents that came from under them and are no longer there are removed.
        """
        from tailrace.memory.files import Files

        files = Files(paths)
        stored = await self._store(files, on_progress)
        # After storing, so that a file that was moved finds its vectors still there.
        gone = [] if keep else [d.id async for d in self.documents() if files.has_lost(d)]
        removed = await self.remove(*gone)
        await self._await_vectors(stored, on_progress)
        counts = stored.added, stored.replaced, stored.unchanged, removed, stored.redacted
        return Ingested(*counts, files.ignored, files.problems)

    async def search(
        self,
        query: str,
        k: int = 10,
        *,
        where: Mapping[str, Condition] | None = None,
        mode: Mode = "hybrid",
        rerank: bool = False,
    ) -> list[Hit]:
        """The best `k` chunks, best first."""
        search = Search(query, k, dict(where or {}), mode, rerank)
        return (await self._post("search", Hits, search)).hits

    async def documents(self) -> AsyncIterator[DocumentSummary]:
        """Every document, in the order of their ids."""
        after = None
        while True:
            query = {"limit": _PAGE, "after": after}
            page = await self._client.request(
                "GET", f"{self._path}/documents", DocumentList, query=query
            )
            for document in page.documents:
                yield document
            if (after := page.next) is None:
                return

    async def get(self, id: str) -> Document:
        """The document as it is stored, which is the text that hits' offsets count in."""
        if id in ("", ".", ".."):
            raise NotFound(f"No document can have the id {id!r}.")
        path = f"{self._path}/documents/{quote(id, safe='')}"
        return await self._client.request("GET", path, Document)

    async def remove(self, *ids: str) -> int:
        """Return how many of these documents there were."""
        pages = [DocumentIds(list(page)) for page in batched(ids, _PAGE)]
        return sum([(await self._post("remove", Removed, page)).documents for page in pages])

    async def drop(self) -> int:
        """Delete the collection, and return how many documents it had."""
        return (await self._client.request("DELETE", self._path, Removed)).documents

    async def _store(self, documents: Iterable[Document], on_progress: OnProgress | None) -> Stored:
        async def send(batch: list[Document]) -> Stored:
            return await self._post("documents", Stored, NewDocuments(batch), wait="false")

        total, batches = await send([]), in_batches(documents)
        # In a thread, since the next batch may have to be parsed out of files.
        while batch := await asyncio.to_thread(next, batches, None):
            total += await send(batch)
            if on_progress:
                on_progress("storing", total.added + total.replaced + total.unchanged)
        return total

    async def _await_vectors(self, stored: Stored, on_progress: OnProgress | None) -> None:
        left = stored.mark
        while left:
            left = (await self._post("await", Unembedded, Mark(stored.mark))).chunks
            if on_progress:
                on_progress("embedding", left)

    async def _post[Answer](
        self, action: str, returns: type[Answer], body: object, **query: str
    ) -> Answer:
        return await self._client.request(
            "POST", f"{self._path}/{action}", returns, body=body, query=query, repeatable=True
        )
