"""Small asyncio patterns that the driver and the services share."""

import asyncio
import logging
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from tailrace.errors import Unavailable

log = logging.getLogger("tailrace")

_QUIET_SECONDS = 10
_EARLY_SECONDS = 0.002
"""A loop's timers are in whole milliseconds, so one may fire just before its beat."""


class _OutageLog:
    """One line for all that wait, since an outage stops every run of the process at once."""

    _quiet_until = 0.0

    def warn(self, error: Unavailable) -> None:
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + _QUIET_SECONDS
            log.warning("Still waiting: %s", error)


_waiting = _OutageLog()


def backoff(attempt: int, *, first: float, cap: float, rng: random.Random | None = None) -> float:
    """Seconds before retry number `attempt` (from 1): doubling, with jitter in the upper half."""
    longest = min(cap, first * 2.0 ** min(attempt - 1, 32))
    return (rng or random).uniform(longest / 2, longest)


def until_beat(period: float) -> float:
    """Seconds until this machine's clock next reaches a multiple of `period`.

    Waking costs an idle process more than most of its checks do, so periodic work shares its
    moments: within the process, and with the servers that it asks.
    """
    return period - (time.monotonic() + _EARLY_SECONDS) % period + _EARLY_SECONDS


async def until_available[T](
    attempt: Callable[[], Awaitable[T]], rng: random.Random | None = None
) -> T:
    """Repeat an idempotent call for as long as the other side is away."""
    failures = 0
    while True:
        try:
            return await attempt()
        except Unavailable as error:
            failures += 1
            if failures >= 5:
                _waiting.warn(error)
        await asyncio.sleep(backoff(failures, first=0.05, cap=1.0, rng=rng))


@asynccontextmanager
async def background(*loops: Coroutine[Any, Any, object]) -> AsyncIterator[None]:
    """Run these beside the body. If one raises, the body is cancelled and the error comes out."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(loop) for loop in loops]
            yield
            for task in tasks:
                task.cancel()
    except BaseExceptionGroup as failures:
        # The first is the cause; a caller that catches Fenced or ConfigError must see it bare.
        first = failures.exceptions[0]
        raise first from first.__cause__


async def first_of[T](*work: Awaitable[T]) -> T:
    """The outcome of whichever ends first, or in a tie is given first. The rest are cancelled."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return min(done, key=tasks.index).result()


class Spawned:
    """Tasks that nobody awaits: kept alive, logged if they fail, and ended together."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start[T](self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("A background task failed", exc_info=error)

    async def finish(self, grace: float = 0) -> None:
        """Give the tasks `grace` seconds, then cancel what is left."""
        if self._tasks and grace:
            await asyncio.wait(self._tasks, timeout=grace)
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)
