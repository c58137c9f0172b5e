"""Running the agent's own code, so that nothing it raises is mistaken for the driver's."""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass

_CLEAN_UP_SECONDS = 1.0
_abandoned: set[asyncio.Task["Ended"]] = set()


@dataclass(slots=True)
class Ended:
    value: object = None
    error: BaseException | None = None
    timed_out: bool = False


async def contained(work: Awaitable[object], seconds: float) -> Ended:
    """In a task of its own, which costs no turn of the loop unless the work waits."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    running = asyncio.Task(_caught(work), loop=loop, eager_start=True)
    if not running.done():
        try:
            await asyncio.wait([running], timeout=deadline - loop.time())
        finally:
            if cut_short := running.cancel():
                await _give_time_to_clean_up(running)
        if cut_short:  # Whatever it then returned or raised, it could not know.
            return Ended(error=TimeoutError(f"no answer within {seconds:g} s"), timed_out=True)
    return running.result()


async def _give_time_to_clean_up(running: asyncio.Task[Ended]) -> None:
    """Code that swallows its cancellation is abandoned, so that it holds up no run."""
    _abandoned.add(running)
    running.add_done_callback(_abandoned.discard)
    await asyncio.wait([running], timeout=_CLEAN_UP_SECONDS)


async def _caught(work: Awaitable[object]) -> Ended:
    try:
        return Ended(await work)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        return Ended(error=error)
