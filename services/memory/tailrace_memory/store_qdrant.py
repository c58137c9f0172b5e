"""A Qdrant server, with one of its collections for each embedding model."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import batched
from typing import Any

from qdrant_client import AsyncQdrantClient, models
from qdrant_client.common.client_exceptions import QdrantException
from qdrant_client.http.exceptions import ApiException, UnexpectedResponse

from tailrace.config import MemoryConfig
from tailrace.config.tls import TlsFiles, tls_context
from tailrace.errors import ConfigError, Conflict, NotFound, Unavailable
from tailrace.memory.retrieval_ports import Place, Scores, Vector

_POINTS_AT_ONCE = 128
_IDS_AT_ONCE = 8192


def client_for(config: MemoryConfig, tls: TlsFiles | None = None) -> AsyncQdrantClient:
    if tls is not None and not str(config.qdrant_url).startswith("https:"):
        raise ConfigError("With [tls.qdrant], memory.qdrant_url must begin with https://.")
    key = config.qdrant_api_key
    return AsyncQdrantClient(
        url=config.qdrant_url,
        port=None,  # Or an address with no port would get 6333, whatever its scheme.
        api_key=key.get_secret_value() if key else None,
        timeout=8,
        check_compatibility=False,
        verify=tls_context(tls) or True,
    )


class QdrantServer:
    is_shared = True

    def __init__(self, client: AsyncQdrantClient, deployment: str) -> None:
        self._client = client
        self._prefix = f"tailrace_{deployment}_"
        self._indexed: set[str] = set()

    async def put(self, place: Place, vectors: Mapping[int, Vector]) -> None:
        name = self._name(place.model)
        payload = {"tenant": place.tenant, "collection": str(place.collection), "user": place.user}
        for number, page in enumerate(batched(vectors.items(), _POINTS_AT_ONCE)):
            if number == 0:
                await self._prepare(name, len(page[0][1]))
            points = [models.PointStruct(id=n, vector=each, payload=payload) for n, each in page]
            with _translated():
                await self._client.upsert(name, points, wait=True)

    async def nearest(
        self, place: Place, vector: Vector, limit: int, among: Collection[int] | None = None
    ) -> Scores:
        with suppress(NotFound), _translated():
            found = await self._client.query_points(
                self._name(place.model),
                vector,
                query_filter=_at(place, among),
                limit=limit,
                with_payload=False,
            )
            return {int(point.id): point.score for point in found.points}
        return {}

    async def ids(self, place: Place) -> set[int]:
        ids: set[int] = set()
        offset = None
        with suppress(NotFound), _translated():
            while True:
                points, offset = await self._client.scroll(
                    self._name(place.model),
                    _at(place),
                    limit=_IDS_AT_ONCE,
                    offset=offset,
                    with_payload=False,
                )
                ids.update(int(point.id) for point in points)
                if offset is None:
                    break
        return ids

    async def remove(self, place: Place, ids: Collection[int]) -> None:
        for page in batched(ids, _IDS_AT_ONCE):
            await self._delete(self._name(place.model), _at(place, page))

    async def erase(
        self, tenant: str, *, user: str | None = None, collection: int | None = None
    ) -> None:
        which = _filter(None, tenant=tenant, user=user, collection=collection)
        with _translated():
            listed = await self._client.get_collections()
        for each in listed.collections:
            if each.name.startswith(self._prefix):
                await self._delete(each.name, which)

    async def drop_model(self, model: int) -> None:
        with suppress(NotFound), _translated():
            await self._client.delete_collection(self._name(model))

    async def drop_others(self, start: str) -> None:
        """The collections of every other deployment whose name has this start."""
        with _translated():
            listed = await self._client.get_collections()
        for name in (each.name for each in listed.collections):
            if name.startswith(f"tailrace_{start}") and not name.startswith(self._prefix):
                with suppress(NotFound), _translated():
                    await self._client.delete_collection(name)

    async def aclose(self) -> None:
        await self._client.close()

    def _name(self, model: int) -> str:
        return f"{self._prefix}{model}"

    async def _delete(self, name: str, which: models.Filter) -> None:
        with suppress(NotFound), _translated():
            await self._client.delete(name, models.FilterSelector(filter=which), wait=True)

    async def _prepare(self, name: str, dimension: int) -> None:
        with suppress(Conflict), _translated():  # Another replica may make it first.
            if not await self._client.collection_exists(name):
                self._indexed.discard(name)
                await self._client.create_collection(
                    name,
                    models.VectorParams(size=dimension, distance=models.Distance.COSINE),
                    # No search crosses tenants, so each has a graph and there is none of the whole.
                    hnsw_config=models.HnswConfigDiff(m=0, payload_m=16),
                )
        if name not in self._indexed:
            for field in ("tenant", "collection", "user"):
                schema = models.KeywordIndexParams(
                    type=models.KeywordIndexType.KEYWORD, is_tenant=field == "tenant"
                )
                with _translated():
                    await self._client.create_payload_index(name, field, schema)
            self._indexed.add(name)


def _at(place: Place, among: Collection[int] | None = None) -> models.Filter:
    return _filter(among, tenant=place.tenant, collection=place.collection)


def _filter(among: Collection[int] | None, **fields: str | int | None) -> models.Filter:
    must: list[Any] = [
        models.FieldCondition(key=field, match=models.MatchValue(value=str(value)))
        for field, value in fields.items()
        if value is not None
    ]
    if among is not None:
        must.append(models.HasIdCondition(has_id=list(among)))
    return models.Filter(must=must)


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except UnexpectedResponse as error:
        said = (
            f"Qdrant answered {error.status_code}: {error.content[:300].decode(errors='replace')}"
        )
        if error.status_code in (401, 403):
            raise ConfigError(f"{said}. Check memory.qdrant_api_key.") from None
        raise {404: NotFound, 409: Conflict}.get(error.status_code or 0, Unavailable)(
            said
        ) from None
    except (ApiException, QdrantException) as error:
        raise Unavailable(f"Qdrant is not answering: {error}") from None
