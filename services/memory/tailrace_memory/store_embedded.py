"""Qdrant inside this process: a private index in a scratch folder, refilled from Postgres.

Nothing is shared or kept, so any number of replicas may each have one. Qdrant Edge holds the GIL
throughout a call, so calls are kept short instead of being sent to a thread, and `optimize`, which
would freeze the process for many seconds, is never called. Searches are therefore exact scans of
one collection.
"""

import asyncio
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import Any

import qdrant_edge as edge

from tailrace.memory.retrieval_ports import Place, Scores, Vector

_PREFIX = "tailrace-vectors-"
_POINTS_AT_ONCE = 64
_IDS_AT_ONCE = 2048


class EmbeddedQdrant:
    is_shared = False

    def __init__(self) -> None:
        _remove_abandoned()
        self.folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
        self._lock = os.open(self.folder, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self._shards: dict[int, tuple[edge.EdgeShard, int]] = {}

    async def put(self, place: Place, vectors: Mapping[int, Vector]) -> None:
        payload = {"tenant": place.tenant, "collection": str(place.collection), "user": place.user}
        for page in batched(vectors.items(), _POINTS_AT_ONCE):
            if place.model not in self._shards:
                self._create(place.model, len(page[0][1]))
            points = [edge.Point(chunk, vector, payload) for chunk, vector in page]
            self._shards[place.model][0].update(edge.UpdateOperation.upsert_points(points))
            await asyncio.sleep(0)

    async def nearest(
        self, place: Place, vector: Vector, limit: int, among: Collection[int] | None = None
    ) -> Scores:
        if place.model not in self._shards:
            return {}
        query = edge.Query.Nearest(vector)
        request = edge.QueryRequest(limit, query=query, filter=_at(place, among))
        found: list[Any] = self._shards[place.model][0].query(request)
        return {point.id: point.score for point in found}

    async def ids(self, place: Place) -> set[int]:
        return await self._matching(place.model, _at(place))

    async def remove(self, place: Place, ids: Collection[int]) -> None:
        await self._wipe(place.model, _at(place, ids))

    async def erase(
        self, tenant: str, *, user: str | None = None, collection: int | None = None
    ) -> None:
        for model in list(self._shards):
            await self._wipe(model, _filter(None, tenant=tenant, user=user, collection=collection))

    async def drop_model(self, model: int) -> None:
        if model in self._shards:
            self._shards.pop(model)[0].close()
            shutil.rmtree(self.folder / str(model))

    async def aclose(self) -> None:
        for model in list(self._shards):
            await self.drop_model(model)
        shutil.rmtree(self.folder)
        os.close(self._lock)

    def _create(self, model: int, dimension: int) -> None:
        vectors = edge.EdgeVectorParams(dimension, edge.Distance.Cosine)
        config = edge.EdgeConfig(vectors, max_search_threads=1, wal_enabled=False)
        shard = edge.EdgeShard.create(str(self.folder / str(model)), config)
        for field in ("tenant", "collection", "user"):
            schema = edge.KeywordIndexParams(is_tenant=field == "tenant")
            shard.update(edge.UpdateOperation.create_field_index(field, schema))
        self._shards[model] = shard, dimension

    async def _matching(self, model: int, which: edge.Filter) -> set[int]:
        ids: set[Any] = set()
        offset = None
        while model in self._shards:
            request = edge.ScrollRequest(offset, _IDS_AT_ONCE, which, with_payload=False)
            points, offset = self._shards[model][0].scroll(request)
            ids.update(point.id for point in points)
            if offset is None:
                break
            await asyncio.sleep(0)
        return ids

    async def _wipe(self, model: int, which: edge.Filter) -> None:
        """A delete only marks a point, and a vector can betray its text, so it is overwritten."""
        for page in batched(await self._matching(model, which), _POINTS_AT_ONCE):
            if model not in self._shards:
                return
            shard, dimension = self._shards[model]
            blanks = [edge.Point(chunk, [1.0] * dimension) for chunk in page]
            shard.update(edge.UpdateOperation.upsert_points(blanks))
            shard.update(edge.UpdateOperation.delete_points(list(page)))
            await asyncio.sleep(0)


def _at(place: Place, among: Collection[int] | None = None) -> edge.Filter:
    return _filter(among, tenant=place.tenant, collection=place.collection)


def _filter(among: Collection[int] | None, **fields: str | int | None) -> edge.Filter:
    must: list[Any] = [
        edge.FieldCondition(field, match=edge.MatchValue(str(value)))
        for field, value in fields.items()
        if value is not None
    ]
    return edge.Filter(must if among is None else [*must, edge.HasIdCondition(set(among))])


def _remove_abandoned() -> None:
    """Those of processes that were killed. A new, empty one may not be locked just yet."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                status = os.fstat(descriptor)
                is_new = time.time() - status.st_mtime < 60 and not any(folder.iterdir())
                if status.st_uid == os.geteuid() and not is_new:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
            finally:
                os.close(descriptor)
