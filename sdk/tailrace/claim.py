"""One runner's hold on a run, as the run's tools see it."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any, cast


class Claim:
    def __init__(self, number: int) -> None:
        self.number = number
        """From 1. Whoever takes the run next has a higher one, so it serves as a fencing token."""
        self._kept: dict[object, Any] = {}
        self._exits = AsyncExitStack()
        self._opening = asyncio.Lock()

    async def keep[T](self, key: object, opener: Callable[[], AbstractAsyncContextManager[T]]) -> T:
        """Open it once, for all calls until the run ends, is released or is lost."""
        async with self._opening:
            if key not in self._kept:
                self._kept[key] = await self._exits.enter_async_context(opener())
            return cast("T", self._kept[key])

    async def aclose(self) -> None:
        await self._exits.aclose()
