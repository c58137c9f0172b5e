"""Whether a process is alive, and whether it is ready for work."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Literal

PROBE_SECONDS = 2.0

type Probe = Callable[[], Awaitable[object]]

_needed: list[tuple[str, Probe]] = []


@contextmanager
def needing(name: str, probe: Probe) -> Iterator[None]:
    """Meanwhile the process is ready only if `probe` returns in time."""
    _needed.append((name, probe))
    try:
        yield
    finally:
        _needed.remove((name, probe))


class Health:
    def __init__(self, frozen_after: float) -> None:
        self.phase: Literal["starting", "serving", "draining"] = "starting"
        self.loop = asyncio.get_running_loop()
        self._frozen_after = frozen_after
        self._asked_at: float | None = None
        self._probing: dict[Probe, asyncio.Task[bool]] = {}

    def is_alive(self) -> bool:
        """From another thread. No outage counts, since a restart would not end it."""
        if (asked_at := self._asked_at) is not None:
            return time.monotonic() - asked_at < self._frozen_after
        self._asked_at = time.monotonic()
        self.loop.call_soon_threadsafe(setattr, self, "_asked_at", None)
        return True

    async def problems(self) -> list[str]:
        """Why it is not ready."""
        if self.phase != "serving":
            return [self.phase]
        asked = {self._under_way(probe): name for name, probe in _needed}
        if asked:
            await asyncio.wait(asked, timeout=PROBE_SECONDS)
        silent = {name for task, name in asked.items() if not (task.done() and task.result())}
        return [f"{name} is not answering" for name in sorted(silent)]

    def _under_way(self, probe: Probe) -> asyncio.Task[bool]:
        """One at a time: cancelling a query waits for the server, and holds its connection."""
        if probe not in self._probing:
            task = self._probing[probe] = asyncio.create_task(_answers(probe))
            task.add_done_callback(lambda _: self._probing.pop(probe))
        return self._probing[probe]


async def _answers(probe: Probe) -> bool:
    try:
        async with asyncio.timeout(PROBE_SECONDS):
            await probe()
    except Exception:
        return False
    return True
