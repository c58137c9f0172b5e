"""Qdrant's REST API, answered by qdrant-client's own local engine, for want of a server.

Bodies must fit the models that Qdrant generates from its OpenAPI document. It has no HNSW.
"""

from contextlib import asynccontextmanager

from aiohttp import web
from pydantic_core import to_jsonable_python
from qdrant_client import QdrantClient, models

_DONE = {"status": "completed"}


@asynccontextmanager
async def qdrant_stand_in(api_key):
    """Yields its URL."""
    engine = QdrantClient(":memory:")

    def result(method, action, name, body):
        exists = engine.collection_exists(name) if name else True
        match method, action:
            case "GET", "":
                return engine.get_collections()
            case "GET", "exists":
                return {"exists": exists}
            case "DELETE", "":
                return engine.delete_collection(name)
            case "PUT", "":
                if exists:
                    raise web.HTTPConflict
                return engine.create_collection(name, models.CreateCollection(**body).vectors)
            case _ if not exists:
                raise web.HTTPNotFound
            case "PUT", "index":
                models.CreateFieldIndex(**body)
                return _DONE
            case "PUT", "points":
                return engine.upsert(name, models.PointsList(**body).points)
            case "POST", "points/delete":
                return engine.delete(name, models.FilterSelector(**body))
            case "POST", "points/query":
                ask = models.QueryRequest(**body)
                return engine.query_points(
                    name, ask.query, query_filter=ask.filter, limit=ask.limit
                )
            case "POST", "points/scroll":
                ask = models.ScrollRequest(**body)
                points, offset = engine.scroll(name, ask.filter, ask.limit, offset=ask.offset)
                return {"points": points, "next_page_offset": offset}
        raise web.HTTPBadRequest

    async def handle(request):
        if request.headers.get("api-key") != api_key:
            raise web.HTTPUnauthorized
        name, _, action = request.path.removeprefix("/collections").lstrip("/").partition("/")
        body = await request.json() if request.can_read_body else None
        answer = {"result": result(request.method, action, name, body), "status": "ok", "time": 0}
        return web.json_response(to_jsonable_python(answer))

    runner = web.ServerRunner(web.Server(handle))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
