"""Heavy things, made when they are first needed."""

import asyncio
from collections.abc import Callable


class Lazy[T]:
    """Made once, in a thread. A failure is not remembered, so the next use tries again."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._making: asyncio.Task[T] | None = None

    async def get(self) -> T:
        making = self._making
        if making is None or (making.done() and (making.cancelled() or making.exception())):
            making = self._making = asyncio.create_task(asyncio.to_thread(self._make))
        return making.result() if making.done() else await asyncio.shield(making)

    async def if_made(self) -> T | None:
        if self._making is None:
            return None
        await asyncio.wait([self._making])
        return None if self._making.exception() else self._making.result()
