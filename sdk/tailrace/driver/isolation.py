"""Finding which run kills its runner: a run is blamed only for a crash that it had to itself."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Floor:
    """Any number of runs' steps share it, or one has it alone."""

    def __init__(self) -> None:
        self._sharing = 0
        self._vacated = asyncio.Event()
        self._claimed = asyncio.Lock()
        self._claimants = 0

    async def join(self) -> None:
        if self._claimants:
            async with self._claimed:  # In turn, so that neither kind keeps the other out.
                pass
        self._sharing += 1

    def leave(self) -> None:
        self._sharing -= 1
        if not self._sharing:
            self._vacated.set()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        self._claimants += 1
        try:
            async with self._claimed:
                while self._sharing:
                    self._vacated.clear()
                    await self._vacated.wait()
                yield
        finally:
            self._claimants -= 1
