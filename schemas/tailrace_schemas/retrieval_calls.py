"""What the memory service is asked on the bus."""

from msgspec import Struct

from tailrace_schemas.retrieval import Document, DocumentPage, Search


class Scope(Struct, frozen=True, omit_defaults=True):
    """Whose something is. It comes from a credential or a run, never from a model's argument.

    Scopes do not nest: what is a user's is not found in the tenant's scope, nor the reverse.
    """

    tenant: str
    user: str = ""
    agent: str = ""
    project: str = ""


class CollectionKey(Struct, frozen=True):
    scope: Scope
    name: str


class Store(Struct, frozen=True):
    key: CollectionKey
    documents: list[Document]


class Await(Struct, frozen=True):
    key: CollectionKey
    mark: int


class Find(Struct, frozen=True):
    key: CollectionKey
    search: Search


class ListDocuments(Struct, frozen=True):
    key: CollectionKey
    page: DocumentPage


class Fetch(Struct, frozen=True):
    key: CollectionKey
    id: str


class Remove(Struct, frozen=True):
    key: CollectionKey
    ids: list[str]
