"""HTTP: a tenant's collections of documents. The memory service answers."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct, structs

from tailrace.errors import InvalidInput, NotFound
from tailrace.memory.collection import require_collection_name
from tailrace.memory.retrieval_remote import RemoteRetrieval, store_all, until_embedded
from tailrace_gateway.routing import Call, Route
from tailrace_schemas.retrieval import (
    MAX_REQUEST_BYTES,
    CollectionList,
    Document,
    DocumentId,
    DocumentIds,
    DocumentList,
    DocumentPage,
    Hits,
    Mark,
    NewDocuments,
    Removed,
    Search,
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
)


class StoreOptions(Struct, forbid_unknown_fields=True):
    wait: Annotated[bool, Meta(description="If false, answer before the vectors are made.")] = True


async def list_collections(call: Call) -> CollectionList:
    """The tenant's collections."""
    return await _memory(call).collections(Scope(call.tenant))


async def drop_collection(call: Call) -> Removed:
    """Delete a collection, with its documents and their vectors."""
    return await _memory(call).drop(_key(call))


async def store_documents(call: Call) -> Stored:
    """Add or replace documents, and answer once they are searchable.

    The collection is made if need be. After a failure some may be stored: send them all again,
    as those that are unchanged cost nothing.
    """
    key, memory = _key(call), _memory(call)
    _require_storable(call.body.documents)
    stored = await store_all(memory, key, call.body.documents)
    if not call.query.wait:
        return stored
    await until_embedded(memory, key, stored)
    return structs.replace(stored, mark=0)


async def await_vectors(call: Call) -> Unembedded:
    """Wait about a second for the vectors of documents that were stored with `wait=false`.

    It fails with whatever stops them from being made, such as a budget.
    """
    return await _memory(call).await_vectors(Await(_key(call), call.body.mark))


async def search_collection(call: Call) -> Hits:
    """The chunks that best answer a query, each with its document and offsets."""
    if not call.body.query.strip():
        raise InvalidInput("The query is blank.")
    return await _memory(call).search(Find(_key(call), call.body))


async def list_documents(call: Call) -> DocumentList:
    """A page of a collection's documents, in the order of their ids."""
    return await _memory(call).documents(ListDocuments(_key(call), call.query))


async def get_document(call: Call) -> Document:
    """A document as it is stored, after redaction. Hits' offsets count in this text."""
    return await _memory(call).fetch(Fetch(_key(call), _document_id(call)))


async def remove_document(call: Call) -> Removed:
    """Remove a document, if it is there."""
    return await _memory(call).remove(Remove(_key(call), [_document_id(call)]))


async def remove_documents(call: Call) -> Removed:
    """Remove those of these documents that are there."""
    return await _memory(call).remove(Remove(_key(call), call.body.ids))


def _memory(call: Call) -> RemoteRetrieval:
    return RemoteRetrieval(call.gateway.bus)


def _key(call: Call) -> CollectionKey:
    return CollectionKey(Scope(call.tenant), require_collection_name(call.path("name")))


def _document_id(call: Call) -> str:
    try:
        return str(msgspec.convert(call.path("id"), DocumentId))
    except msgspec.ValidationError:
        raise NotFound(f"No document can have the id {call.path('id')[:80]!r}.") from None


def _require_storable(documents: list[Document]) -> None:
    seen = set()
    for document in documents:
        if flaw := "comes twice" if document.id in seen else document.flaw():
            raise InvalidInput(f"Document {document.id!r} {flaw}. Nothing was stored.")
        seen.add(document.id)


_ONE = "/v1/collections/{name}"
ROUTES = [
    Route("GET", "/v1/collections", list_collections, CollectionList, scope="collections:read"),
    Route("DELETE", _ONE, drop_collection, Removed, scope="collections:write"),
    Route(
        "POST",
        f"{_ONE}/documents",
        store_documents,
        Stored,
        query=StoreOptions,
        body=NewDocuments,
        max_body_bytes=MAX_REQUEST_BYTES,
        scope="collections:write",
        audit="no",
    ),
    Route(
        "GET",
        f"{_ONE}/documents",
        list_documents,
        DocumentList,
        query=DocumentPage,
        scope="collections:read",
    ),
    Route(
        "GET",
        f"{_ONE}/documents/{{id}}",
        get_document,
        Document,
        takes_slashes=True,
        scope="collections:read",
    ),
    Route(
        "DELETE",
        f"{_ONE}/documents/{{id}}",
        remove_document,
        Removed,
        takes_slashes=True,
        scope="collections:write",
        audit="no",
    ),
    Route(
        "POST",
        f"{_ONE}/remove",
        remove_documents,
        Removed,
        body=DocumentIds,
        scope="collections:write",
        audit="no",
    ),
    Route(
        "POST",
        f"{_ONE}/await",
        await_vectors,
        Unembedded,
        body=Mark,
        scope="collections:write",
        audit="no",
    ),
    Route(
        "POST",
        f"{_ONE}/search",
        search_collection,
        Hits,
        body=Search,
        scope="collections:read",
        audit="no",
    ),
]
