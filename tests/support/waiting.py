"""Waiting on a condition, instead of for a time."""

import asyncio
import inspect
import time
from contextlib import contextmanager

import pytest

from tailrace import tasks


async def eventually(condition, *, timeout=30, interval=0.02):
    """Call `condition` (sync or async) until it returns something true, and return that.

    An AssertionError from it means "not yet", and is raised if it is the last word.
    A long wait asks less often, since asking takes the CPU from what it waits for.
    """
    began = time.monotonic()
    while True:
        waited = time.monotonic() - began
        expired = waited > timeout
        try:
            value = condition()
            if inspect.isawaitable(value):
                value = await value
        except AssertionError:
            if expired:
                raise
        else:
            if value:
                return value
            if expired:
                raise AssertionError(f"Still {value!r} after {timeout} s: {_describe(condition)}")
        await asyncio.sleep(max(interval, min(waited / 20, 0.1)))


@contextmanager
def impatient(*methods):
    """An old NATS tells a runner nothing of a service that is away, so each call is waited out."""
    with pytest.MonkeyPatch.context() as patch:
        for method in methods:
            patch.setitem(vars(method), "timeout", 0.2)
        # Nor does "Still waiting" keep quiet because this test, or the last, has just said it.
        patch.setattr(tasks, "_QUIET_SECONDS", 0)
        patch.setattr(tasks, "_waiting", tasks._OutageLog())
        yield


def _describe(condition):
    return inspect.getsource(condition).strip() if inspect.isfunction(condition) else condition
