"""Calling a user's code, which may block for as long as it likes."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


async def in_own_thread(
    work: Callable[[], Any],
    name: str,
    if_abandoned: Callable[[asyncio.Future[Any]], None] = lambda _: None,
) -> Any:
    """Cancelling abandons the thread, but cannot stop it."""
    running = _start(work, name)
    try:
        value, error = await asyncio.shield(running)
    except asyncio.CancelledError:
        if_abandoned(running)
        raise
    if error is not None:
        raise error
    # A plain wrapper around an async function returns the work instead of doing it.
    return await value if inspect.isawaitable(value) else value


def _start(work: Callable[[], Any], name: str) -> asyncio.Future[tuple[Any, Any]]:
    """A daemon thread of its own: a hung call neither starves a pool nor holds up the exit."""
    loop = asyncio.get_running_loop()
    done: asyncio.Future[tuple[Any, Any]] = loop.create_future()

    def run() -> None:
        outcome: tuple[Any, BaseException | None]
        try:
            outcome = work(), None
        except BaseException as error:
            outcome = None, error
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(done.set_result, outcome)

    threading.Thread(
        target=contextvars.copy_context().run, args=(run,), name=name, daemon=True
    ).start()
    return done
