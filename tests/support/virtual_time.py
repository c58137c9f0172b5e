"""Timeouts that a busy machine cannot miss."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from tailrace.recorder import SystemClock


@pytest.fixture
async def virtual_time():
    """Whenever the loop would sleep, its clock and the run's jump instead. Not for threads."""
    loop = asyncio.get_running_loop()
    select, began, start = loop._selector.select, loop.time(), datetime.now(UTC)
    elapsed = 0.0

    def jump(timeout):
        nonlocal elapsed
        elapsed += timeout or 0
        return select(None if timeout is None else 0)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop._selector, "select", jump)
        patch.setattr(loop, "time", lambda: began + elapsed)
        patch.setattr(SystemClock, "now", lambda _: start + timedelta(seconds=elapsed))
        yield
