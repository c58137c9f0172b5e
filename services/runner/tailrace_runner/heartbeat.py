"""Keeps a runner's wakes from being redelivered, from a thread that a blocked loop cannot stop."""

import asyncio
import faulthandler
import logging
import os
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from tailrace.bus import Bus
from tailrace.config import Settings
from tailrace.tasks import background

log = logging.getLogger("tailrace.runner")

_BEATS_PER_ACK_WAIT = 4
_EXIT_FROZEN = 70
_STDERR = 2


class Heartbeat:
    def __init__(self, settings: Settings, held: Callable[[], set[str]]) -> None:
        self._settings = settings
        self._held = held
        self._main = asyncio.get_running_loop()
        self._interval = settings.runner.ack_wait / _BEATS_PER_ACK_WAIT
        self._unanswered = 0

    @asynccontextmanager
    async def beating(self) -> AsyncIterator[None]:
        loop, stop = asyncio.new_event_loop(), asyncio.Event()

        async def until_stopped() -> None:
            async with background(self._beat()):
                await stop.wait()

        thread = threading.Thread(
            target=loop.run_until_complete, args=(until_stopped(),), name="heartbeat", daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            loop.call_soon_threadsafe(stop.set)
            await asyncio.to_thread(thread.join)
            loop.close()

    async def _beat(self) -> None:
        bus = Bus(self._settings, "heartbeat")
        try:
            await bus.open()
            earlier: set[str] = set()
            while True:
                self._require_live_loop()
                await asyncio.sleep(self._interval)
                held = self._held()
                for reply in held & earlier:  # Most runs end before they need a beat.
                    await bus.publish(reply, b"+WPI")
                earlier = held
        finally:
            faulthandler.cancel_dump_traceback_later()
            await bus.close()

    def _require_live_loop(self) -> None:
        # Code that keeps the interpreter's lock (a runaway regular expression, say) stops this
        # thread too. Then only faulthandler's own, which needs no lock, can end the process.
        patience = 2 * (self._settings.runner.frozen_after + self._interval)
        faulthandler.dump_traceback_later(patience, exit=True, file=_STDERR)
        # Counted in beats, not seconds: a process that was stopped and continued is not frozen.
        self._unanswered += 1
        if self._unanswered * self._interval > self._settings.runner.frozen_after + self._interval:
            log.critical("The event loop is blocked; exiting so that other runners take the runs.")
            faulthandler.dump_traceback(_STDERR)
            os._exit(_EXIT_FROZEN)
        self._main.call_soon_threadsafe(self._answer)

    def _answer(self) -> None:
        self._unanswered = 0
