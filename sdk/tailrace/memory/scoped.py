"""One scope's memory, and the tenant's vocabulary, through the gateway's HTTP API."""

import uuid
from collections.abc import AsyncIterator, Mapping
from datetime import datetime
from itertools import batched
from types import NoneType
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, overload
from urllib.parse import quote

from tailrace.errors import InvalidInput, InvalidOutput
from tailrace_schemas.remembering import (
    Episode,
    Fact,
    Forgotten,
    Graph,
    Kind,
    Recollection,
    Recollections,
    Remembered,
    Term,
    Terms,
    Values,
)

if TYPE_CHECKING:
    from pydantic import BaseModel

    from tailrace.client import Client

_PAGE = 1000


class WriteOptions(TypedDict, total=False):
    source: str
    trusted: bool
    """No outsider had a part in writing it."""
    write_id: str
    """A write with an id that has been seen is not made again. Each call has its own otherwise."""


class RecallOptions(TypedDict, total=False):
    kind: Kind | None
    as_of: datetime | None
    since: datetime | None
    until: datetime | None
    now: datetime | None


class ScopedMemory:
    """Get one from `Client.memory`."""

    def __init__(self, client: "Client", whose: Mapping[str, str | None]) -> None:
        self._client = client
        self._whose = whose

    async def remember(
        self, *memories: str | Fact | Episode, **options: Unpack[WriteOptions]
    ) -> Remembered:
        """Up to 100, all or none. Plain text is a fact."""
        given = [{"kind": "fact", "text": m} if isinstance(m, str) else m for m in memories]
        return await self._write("POST", "", Remembered, {"memories": given}, options)

    async def recall(
        self, query: str = "", k: int = 10, **options: Unpack[RecallOptions]
    ) -> list[Recollection]:
        """The best `k`, best first; with no query, the latest."""
        body = {"query": query, "k": k, **options}
        return (await self._read("POST", "/recall", Recollections, body)).memories

    async def all(self) -> AsyncIterator[Recollection]:
        """Every fact and episode, superseded or not."""
        page = await self._read("GET", "", Recollections, limit=_PAGE)
        while True:
            for memory in page.memories:
                yield memory
            if page.next is None:
                return
            page = await self._read("GET", "", Recollections, limit=_PAGE, after=page.next)

    async def walk(
        self, entity: str, depth: int = 2, *, as_of: datetime | None = None, limit: int = 200
    ) -> Graph:
        body = {"entity": entity, "depth": depth, "as_of": as_of, "limit": limit}
        return await self._read("POST", "/walk", Graph, body)

    async def forget(self, *ids: str) -> int:
        return (await self._write("POST", "/forget", Forgotten, {"ids": ids}, {})).count

    async def clear(self) -> int:
        """Remove every kind of memory, and return how many things that was."""
        return (await self._write("DELETE", "", Forgotten, None, {})).count

    @overload
    async def profile(self) -> dict[str, Any]: ...
    @overload
    async def profile[Profile: BaseModel](self, kind: type[Profile]) -> Profile: ...
    async def profile(self, kind: "type[BaseModel] | None" = None) -> Any:
        fields = (await self._read("GET", "/profile", Values)).values
        if kind is None:
            return fields
        from tailrace.memory.profile import ProfileType
        from tailrace.shapes import Misfit

        try:
            return ProfileType(kind).whole(fields)
        except Misfit as misfit:
            raise InvalidOutput(f"The profile does not fit {kind.__name__}: {misfit}") from None

    async def set_profile(
        self, fields: "BaseModel | Mapping[str, Any]", **options: Unpack[WriteOptions]
    ) -> dict[str, Any]:
        """Change the fields that are given; None removes one. Return the whole profile."""
        if not isinstance(fields, Mapping):
            fields = fields.model_dump(mode="json", exclude_unset=True)
        return (await self._write("PATCH", "/profile", Values, {"fields": fields}, options)).values

    async def working(self) -> dict[str, Any]:
        return (await self._read("GET", "/working", Values)).values

    async def set_working(
        self, key: str, value: object, *, ttl: float = 3600, **options: Unpack[WriteOptions]
    ) -> None:
        """Keep a JSON value for `ttl` seconds. None removes the key."""
        body = {"value": value, "ttl": ttl}
        await self._write("PUT", f"/working/{_segment(key)}", Values, body, options)

    async def _read[Answer](
        self, method: str, path: str, returns: type[Answer], body: object = None, **more: str | int
    ) -> Answer:
        query = {**self._whose, **more}
        return await self._client.request(
            method, f"/v1/memory{path}", returns, query=query, body=body, repeatable=True
        )

    async def _write[Answer](
        self, method: str, path: str, returns: type[Answer], body: object, options: WriteOptions
    ) -> Answer:
        more = {"write_id": uuid.uuid4().hex} | {
            name: str(value).lower() if name == "trusted" else str(value)
            for name, value in options.items()
        }
        return await self._read(method, path, returns, body, **more)


class Vocabulary:
    """Get it from `Client.vocabulary`."""

    def __init__(self, client: "Client") -> None:
        self._request = client.request

    async def define(self, *terms: Term) -> None:
        """Add these, or replace those of the same names."""
        for some in batched(terms, 200):
            query, body = {"write_id": uuid.uuid4().hex}, {"terms": some}
            await self._request(
                "POST", "/v1/vocabulary", NoneType, query=query, body=body, repeatable=True
            )

    async def remove(self, term: str) -> bool:
        path, query = f"/v1/vocabulary/terms/{_segment(term)}", {"write_id": uuid.uuid4().hex}
        return bool((await self._request("DELETE", path, Forgotten, query=query)).count)

    async def look_up(self, text: str) -> list[Term]:
        """The terms that the text mentions, by name or by a synonym."""
        path, body = "/v1/vocabulary/lookup", {"text": text}
        return (await self._request("POST", path, Terms, body=body, repeatable=True)).terms

    async def all(self) -> AsyncIterator[Term]:
        after = None
        while True:
            query: dict[str, str | int | None] = {"limit": _PAGE, "after": after}
            page = await self._request("GET", "/v1/vocabulary", Terms, query=query)
            for term in page.terms:
                yield term
            if (after := page.next) is None:
                return


def _segment(name: str) -> str:
    if name in ("", ".", ".."):
        raise InvalidInput(f"{name!r} cannot be a name.")
    return quote(name, safe="", errors="replace")
