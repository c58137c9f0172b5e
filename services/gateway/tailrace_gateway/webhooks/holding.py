"""Events that came during an outage. GitHub and Plane will not send them again."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress

from tailrace.errors import RateLimited
from tailrace.tasks import Spawned, until_available

MAX_HELD_BYTES = 16 << 20
"""For each sender, in each gateway."""
_LEAST_BYTES = 4096


class Holding:
    """In memory, so the sender is still told 503. Whichever copy comes second is a redelivery."""

    def __init__(self, spawned: Spawned) -> None:
        self._spawned = spawned
        self._bytes = Counter[str]()
        self._turns = defaultdict[str, asyncio.Lock](asyncio.Lock)

    def hold(self, sender: str, size: int, store: Callable[[], Awaitable[object]]) -> None:
        size = max(size, _LEAST_BYTES)
        if self._bytes[sender] + size <= MAX_HELD_BYTES:
            self._bytes[sender] += size
            self._spawned.start(self._keep_trying(sender, size, store))

    async def _keep_trying(
        self, sender: str, size: int, store: Callable[[], Awaitable[object]]
    ) -> None:
        async def unless_full() -> None:
            with suppress(RateLimited):  # Each try is audited, so none waits for a full queue.
                await store()

        try:
            async with self._turns[sender]:  # One at a time, in the order of their coming.
                await until_available(unless_full)
        finally:
            self._bytes[sender] -= size
