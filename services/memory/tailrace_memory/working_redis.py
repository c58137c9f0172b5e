"""Working memory in Redis 7 or later: a key for each value, and a set that lists a scope's."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec
from redis import exceptions
from redis.asyncio import Redis

from tailrace.errors import ConfigError, Unavailable
from tailrace.memory.memory_ports import Held, Shelf

_SECONDS = 3

# One script, so that a key which is set again meanwhile is not dropped from the list.
_READ = """
    local found = {}
    for _, key in ipairs(redis.call('SMEMBERS', KEYS[1])) do
        local value = redis.call('GET', KEYS[1] .. ':' .. key)
        if value then found[#found + 1] = {key, value} else redis.call('SREM', KEYS[1], key) end
    end
    return found
"""


class RedisWorking:
    def __init__(self, url: str, deployment: str) -> None:
        try:
            self._redis: Redis = Redis.from_url(
                url, socket_timeout=_SECONDS, socket_connect_timeout=_SECONDS, decode_responses=True
            )
        except ValueError:
            raise ConfigError("memory.redis_url is not a Redis URL.") from None
        self._prefix = f"tailrace:{deployment}"
        self._read = self._redis.register_script(_READ)

    async def put(self, shelf: Shelf, key: str, held: Held, seconds: float) -> None:
        listing, life = self._listing(shelf), math.ceil(seconds * 1000)
        with _translated():
            async with self._redis.pipeline(transaction=True) as steps:
                steps.set(f"{listing}:{key}", msgspec.json.encode(held), px=life)
                steps.sadd(listing, key)
                steps.pexpire(listing, life, nx=True)
                steps.pexpire(listing, life, gt=True)
                await steps.execute()

    async def read(self, shelf: Shelf) -> dict[str, Held]:
        with _translated():
            found = await self._read([self._listing(shelf)])
        return {key: msgspec.json.decode(value, type=Held) for key, value in found}

    async def remove(self, shelf: Shelf, keys: Sequence[str]) -> None:
        if not keys:
            return
        listing = self._listing(shelf)
        with _translated():
            async with self._redis.pipeline(transaction=True) as steps:
                steps.delete(*(f"{listing}:{key}" for key in keys))
                steps.srem(listing, *keys)
                await steps.execute()

    async def erase(self, tenant: str, person: str | None) -> int:
        start, erased = self._listing(Shelf(tenant, "")), 0
        with _translated():
            async for listing in self._redis.scan_iter(f"{start}*", count=1000, _type="set"):
                shelf = Shelf(tenant, listing.removeprefix(start))
                held = await self.read(shelf)
                keys = [key for key in held if person in (None, held[key].person)]
                await self.remove(shelf, keys)
                erased += len(keys)
        return erased

    async def drop_others(self, start: str) -> None:
        """The keys of every other deployment whose name has this start."""
        with _translated():
            async for key in self._redis.scan_iter(f"tailrace:{start}*", count=1000):
                if not key.startswith(f"{self._prefix}:"):
                    await self._redis.unlink(key)

    async def aclose(self) -> None:
        await self._redis.aclose()

    def _listing(self, shelf: Shelf) -> str:
        return f"{self._prefix}:{shelf.tenant}:{shelf.scope}"


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except (exceptions.AuthenticationError, exceptions.NoPermissionError) as error:
        raise ConfigError(f"Redis refused memory.redis_url: {error}") from None
    except exceptions.RedisError as error:
        # Its message can quote a command, and so a value.
        raise Unavailable(f"Redis is not answering: {type(error).__name__}.") from None
