"""What outlives a single run: lifespans' values and models' connections, per event loop."""

import asyncio
import atexit
import os
import threading
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager, aclosing, suppress
from math import inf
from typing import Any

from tailrace.config import ModelConfig, Settings
from tailrace.driver.host import Gates
from tailrace.errors import ConfigError
from tailrace.models import build_model
from tailrace.ports import Model


class Residents:
    """Each context is entered once, in a task of its own, and left when that task is cancelled.

    `asyncio.run` cancels what is left when it returns, so a script needs no clean-up call.
    """

    def __init__(self) -> None:
        self.gates = Gates()
        self._values: dict[object, asyncio.Future[Any]] = {}
        self._limits: dict[str, int] = {}
        self._models: dict[ModelConfig, Model] = {}
        self._keepers: list[asyncio.Task[None]] = []

    async def entered[T](self, open_it: Callable[[], AbstractAsyncContextManager[T]]) -> T:
        ready: asyncio.Future[T] = self._values.get(open_it) or self._enter(open_it, open_it)
        return ready.result() if ready.done() else await asyncio.shield(ready)

    def model(self, alias: str, settings: Settings) -> Model:
        config = settings.models.get(alias)
        if config is None:
            raise ConfigError(
                f"No model has the alias {alias!r} "
                f"(configured: {', '.join(settings.models) or 'none'}). "
                f"Add a [models.{alias}] table to tailrace.toml."
            )
        if (model := self._models.get(config)) is None:
            model = self._models[config] = build_model(alias, config)
            self._enter(config, lambda: aclosing(model))
            if config.concurrency and config.concurrency < self._limits.get(model.provider, inf):
                self._limits[model.provider] = config.concurrency
                self.gates.providers[model.provider] = asyncio.Semaphore(config.concurrency)
        return model

    def _enter[T](
        self, key: object, open_it: Callable[[], AbstractAsyncContextManager[T]]
    ) -> asyncio.Future[T]:
        ready: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._values[key] = ready
        self._keepers = [keeper for keeper in self._keepers if not keeper.done()]
        self._keepers.append(asyncio.create_task(self._keep(key, open_it, ready)))
        return ready

    async def _keep[T](
        self,
        key: object,
        open_it: Callable[[], AbstractAsyncContextManager[T]],
        ready: asyncio.Future[T],
    ) -> None:
        try:
            async with open_it() as value:
                ready.set_result(value)
                try:
                    await asyncio.get_running_loop().create_future()
                except asyncio.CancelledError:
                    return  # Leave normally, so that the code after a lifespan's `yield` runs.
        except Exception as error:
            if ready.done():
                raise
            ready.set_exception(error)
        finally:
            del self._values[key]
            ready.cancel()

    async def aclose(self) -> None:
        while self._keepers:
            keeper = self._keepers.pop()
            keeper.cancel()
            await asyncio.wait([keeper])


_by_loop: dict[asyncio.AbstractEventLoop, Residents] = {}


def residents_here() -> Residents:
    loop = asyncio.get_running_loop()
    if loop not in _by_loop:
        for closed in [other for other in list(_by_loop) if other.is_closed()]:
            _by_loop.pop(closed, None)
        _by_loop[loop] = Residents()
    return _by_loop[loop]


def on_shared_loop[T](work: Coroutine[Any, Any, T]) -> T:
    """Block until `work` is done. All calls share one loop, so a lifespan is entered once."""
    shared = _shared_loops.get(os.getpid()) or _shared_loops.setdefault(os.getpid(), _SharedLoop())
    return shared.run(work)


class _SharedLoop:
    def __init__(self) -> None:
        self._pid = os.getpid()
        self._starting = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="tailrace", daemon=True)

    def run[T](self, work: Coroutine[Any, Any, T]) -> T:
        if threading.current_thread() is self._thread:
            work.close()
            raise ConfigError(
                "run_sync would block the event loop that it needs. Use `await agent.run(...)`."
            )
        with self._starting:
            if self._thread.ident is None:
                self._loop = asyncio.new_event_loop()
                self._thread.start()
                atexit.register(self._leave)
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def _serve(self) -> None:
        while True:
            # These stop a loop. The task that raised one still hands it to its caller.
            with suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_forever()

    def _leave(self) -> None:
        async def leave() -> None:
            await residents_here().aclose()

        if os.getpid() == self._pid:
            self.run(leave())


_shared_loops: dict[int, _SharedLoop] = {}
"""By process, since a fork copies the loop but not its thread."""
