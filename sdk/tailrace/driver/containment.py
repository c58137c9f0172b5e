"""Running the agent's own code, so that nothing it raises is mistaken for the driver's."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass


@dataclass(slots=True)
class Ended:
    value: object = None
    error: BaseException | None = None
    timed_out: bool = False


async def contained(work: Awaitable[object], seconds: float) -> Ended:
    """In a task of its own, which costs no turn of the loop unless the work waits."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task is not None
    deadline, cancels = loop.time() + seconds, task.cancelling()
    running = asyncio.Task(_caught(work), loop=loop, eager_start=True)
    if running.done():
        return running.result()
    limit = asyncio.timeout_at(deadline)
    with suppress(TimeoutError):
        async with limit:
            await running
    if task.cancelling() > cancels:  # Whatever the work made of it, the run was cancelled.
        raise asyncio.CancelledError
    ended = running.result()
    if limit.expired() and ended.error is not None:
        return Ended(error=TimeoutError(f"no answer within {seconds:g} s"), timed_out=True)
    return ended


async def _caught(work: Awaitable[object]) -> Ended:
    try:
        return Ended(await work)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        return Ended(error=error)
