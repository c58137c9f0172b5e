"""Keeping a run's permit current, beside the run and never in its way."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from tailrace.bus import seals
from tailrace.bus.pool import PoolBus, permit_in_hand
from tailrace.bus.seals import Permit
from tailrace.tasks import until_available


@contextmanager
def holding(bus: PoolBus, permit: Permit, on_ended: Callable[[], None]) -> Iterator[None]:
    """Most claims end before half of the permit's time has passed, and cost only a timer."""
    half = seals.PERMIT_SECONDS / 2
    renewing: asyncio.Task[None] | None = None

    async def keep_renewing() -> None:
        while fresh := await until_available(partial(bus.renewed, permit)):
            # In place, since every task of the run has its own copy of the context.
            permit.until, permit.signature = fresh.until, fresh.signature
            await asyncio.sleep(half)
        on_ended()

    def begin() -> None:
        nonlocal renewing
        renewing = asyncio.create_task(keep_renewing())

    permit_in_hand.set(permit)
    timer = asyncio.get_running_loop().call_later(permit.seconds_left - half, begin)
    try:
        yield
    finally:
        timer.cancel()
        if renewing is not None:
            renewing.cancel()
