"""What a restore means for the stores that no backup holds: pgvector, Qdrant and Redis.

They may hold what came after the backup, under ids that will now be given to other texts. So memory
takes a new name there. It begins as every earlier one did, by which their leftovers are found.
"""

import asyncio
import secrets
from contextlib import aclosing
from functools import partial
from importlib import import_module

from tailrace.config import Settings
from tailrace.postgres import Connection
from tailrace.tasks import until_available

_FIRST_NAME = 12
"""The length of a name that no restore has changed."""
_VECTOR_TABLES = """
    SELECT tablename FROM pg_tables
    WHERE schemaname = current_schema() AND tablename ~ '^vectors_[0-9]+$'
"""


async def leave_old_indexes(db: Connection, *, is_copy: bool) -> None:
    """A copy's name is unlike its original's, so that neither deletes what the other has."""
    fresh = secrets.token_hex(_FIRST_NAME // 2)
    kept = 0 if is_copy else _FIRST_NAME
    await db.execute("UPDATE deployment SET id = left(id, $1) || $2", kept, fresh)
    for (table,) in await db.fetch(_VECTOR_TABLES):
        await db.execute(f"DROP TABLE {table}")


async def drop_leftovers(settings: Settings, name: str) -> None:
    """Delete what is stored under earlier names, where no erasure would reach it."""
    config, first = settings.memory, name[:_FIRST_NAME]
    if name == first:
        return
    if config.redis_url is not None:
        from tailrace_memory.working_redis import RedisWorking

        async with aclosing(RedisWorking(config.redis_url.get_secret_value(), name)) as redis:
            await until_available(partial(redis.drop_others, first))
    if config.qdrant_url is not None:
        await asyncio.to_thread(import_module, "tailrace_memory.store_qdrant")  # It takes seconds.
        from tailrace_memory.store_qdrant import QdrantServer, client_for

        async with aclosing(QdrantServer(client_for(config, settings.tls.qdrant), name)) as qdrant:
            await until_available(partial(qdrant.drop_others, first))
